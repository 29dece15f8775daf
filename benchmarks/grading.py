"""Times solorl's grader against math-verify on GSM8K's model solutions, and on answers built to be slow.

Usage: python benchmarks/grading.py model_solutions.jsonl
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path

from solorl.tasks.grading import grade

Case = tuple[str, str, bool]

PIECES = [
    "{",
    "}",
    "{}",
    "(",
    "9",
    "1,",
    "1+",
    "x",
    "x^",
    "a ",
    " ",
    "$",
    "\\",
    r"\boxed{",
    r"\frac{",
    "<think>",
    "####",
]
BOMBS = [
    r"\pi + 7^{7^{7^{7}}}",
    "(x+10^9)!",
    "(a+b+c+d)^{999999}",
    r"\sqrt{" * 500 + "2" + "}" * 500,
    "3000!+" * 800 + "1",
]


def read_cases(path: Path) -> list[Case]:
    rows = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    samples = [(row, sample) for row in rows for sample in row.values() if isinstance(sample, dict)]
    return [(sample["solution"], row["ground_truth"], sample["is_correct"]) for row, sample in samples]


def measure(name: str, grader: Callable[[str, str], bool], cases: list[Case]) -> float:
    seconds, agreed = [], 0
    for completion, reference, label in cases:
        start = time.perf_counter()
        agreed += grader(completion, reference) == label
        seconds.append(time.perf_counter() - start)
    print(f"{name}: {agreed} of {len(cases)} agree, {sum(seconds):.3f} s in all, slowest {max(seconds):.3f} s")
    return sum(seconds)


def hostile_cases() -> list[Case]:
    """A time bomb comes first, so that it also pays for starting the worker."""
    floods = [piece * (size // len(piece)) for piece in PIECES for size in (4000, 2_000_000)]
    forms = (r"\boxed{%s}", "The answer is %s", "%s 5")
    return [(forms[0] % bomb, "3", False) for bomb in BOMBS] + [
        (f % text, "3", False) for text in floods for f in forms
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("solutions", type=Path, help="rows of GSM8K's example_model_solutions.jsonl")
    cases = read_cases(parser.parse_args().solutions)

    from math_verify import parse, verify

    def math_verify(completion: str, reference: str) -> bool:
        return verify(parse(reference.rpartition("A: ")[2]), parse(completion))

    math_verify("1", "1")
    ours = measure("solorl", grade, cases)
    print(f"ratio: {measure('math-verify', math_verify, cases) / ours:.1f}")
    measure("solorl, hostile", grade, hostile_cases())


if __name__ == "__main__":
    main()
