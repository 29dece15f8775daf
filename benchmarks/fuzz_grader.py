"""Feeds the grader and the built-in reward terms random replies and references, and reports what they cannot bear.

A fault is an exception, a case that takes too long, or too much memory. Each is printed with the number of its case,
which `--case` runs alone. The exit status is 1 if there was any. It needs Linux.

Usage: python benchmarks/fuzz_grader.py [--seconds 200] [--seed 0] [--case NUMBER]
"""

import itertools
import random
import re
import resource
import signal
import sys
import time
import traceback
import zlib
from pathlib import Path

from fuzzing import cap_memory, parse_options

from solorl.records import Problem, Reply
from solorl.tasks.grading import grader, reference_answer
from solorl.tasks.grading.doubts import reference_doubt
from solorl.tasks.grading.worker import Worker
from solorl.tasks.rewards import Rewards
from solorl.tasks.rewards.options import RewardOptions

CPU_SECONDS = 2
"""For one case under all terms, in this process. The worker for symbolic comparisons has its own limit."""
WALL_SECONDS = 60
MEMORY_BYTES = 1 << 30

LABELLED = Path(__file__).parents[1] / "tests/tasks/grading/hard_cases.txt"
TOKEN = re.compile(r"\\(?:begin|end)\{\w+\}|\\[A-Za-z]+\{?|\\.|<[^<> ]+>|[A-Za-z]+|\d+|.", re.DOTALL)
ODD_PIECES = [
    *"\0\r\t\x1c\x85\u2028\ud800\u0663\u00b2\u2460\uff11\u0130\u00df\ufdfa\U0001d7d8",
    *["1e999999", "1e-999", "9" * 4400, "0." + "3" * 70, "/0", "^{-1}", "\\u", "\\ud83d", "nan", "inf"],
]
FORMS = ["%s", r"\boxed{%s}", "Answer: %s", "So it is $%s$."]
TERMS = ["math", "think", "exact", "choice", "first_integer"]


class Overdue(BaseException):
    """No `except Exception` in the grader can hide it."""


class SparedWorker(Worker):
    """Gets one long comparison in 200. Most run into its time limit, and would leave the rules no time to be tried."""

    def equal(self, answer: str, reference: str) -> bool:
        both = ascii((answer, reference)).encode()
        return (len(both) < 80 or zlib.crc32(both) % 200 == 0) and super().equal(answer, reference)


class Cases:
    def __init__(self, seed: int) -> None:
        lines = LABELLED.read_text(encoding="utf-8").split("\n")
        self.pairs = [line[2:].replace("¶", "\n").split(" ::: ") for line in lines if line.startswith(("+ ", "- "))]
        self.pieces = sorted({token for pair in self.pairs for text in pair for token in TOKEN.findall(text)})
        self.seed = seed

    def __getitem__(self, number: int) -> tuple[str, str]:
        draw = random.Random(f"{self.seed} {number}")
        reply, reference = draw.choice(self.pairs)
        if draw.random() < 0.3:
            reply = draw.choice(FORMS) % self._mutated(draw.choice([reference, draw.choice(self.pairs)[1]]), draw)
        elif draw.random() < 0.7:
            reply = self._mutated(reply, draw)
        return reply, self._mutated(reference, draw) if draw.random() < 0.6 else reference

    def _mutated(self, text: str, draw: random.Random) -> str:
        tokens = TOKEN.findall(text)
        for _ in range(draw.choice([1, 1, 2, 4])):
            start = draw.randint(0, len(tokens))
            end = start + draw.choice([0, 1, 1, 2, 3, 8])
            tokens[start:end] = self._replacement(tokens[start:end], draw)
        return "".join(tokens)

    def _replacement(self, tokens: list[str], draw: random.Random) -> list[str]:
        (kind,) = draw.choices(["cut", "pieces", "odd", "splice", "flood", "nest"], [3, 4, 2, 3, 3, 1])
        if kind == "cut":
            return []
        if kind == "pieces":
            return draw.choices(self.pieces, k=draw.randint(1, 4))
        if kind == "odd":
            return [draw.choice(ODD_PIECES), *tokens[1:]]
        if kind == "splice":
            return TOKEN.findall(draw.choice(draw.choice(self.pairs)))
        # Mostly just under the longest answer that is read, where slow patterns have the most room.
        (size,) = draw.choices([40, 400, 4800, 200_000], [4, 4, 8, 1])
        if kind == "flood":
            text = "".join(tokens) or draw.choice(self.pieces)
            return [text * max(size // len(text), 1)]
        opener, closer = draw.choice(["()", "[]", "{}", (r"\{", r"\}"), ("np.sqrt(", ")"), (r"\boxed{", "}")])
        depth = size // len(opener + closer)
        return [opener * depth, *tokens, closer * depth]


def overdue(*_: object) -> None:
    raise Overdue("it took too long")


def try_case(rewards: Rewards, text: str, reference: str) -> str | None:
    """Where it failed, if it did."""
    try:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        signal.alarm(WALL_SECONDS)
        question = f"Which is it? (A) {reference} (B) {text}"
        rewards.score([Reply(Problem("fuzz", question, reference), text)])
        reference_doubt(question, reference, reference_answer(reference) or "")
    except (Exception, Overdue) as error:
        frame = [frame for frame in traceback.extract_tb(error.__traceback__) if "solorl" in frame.filename][-1]
        return f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.alarm(0)
    return None


def main() -> None:
    options = parse_options(__doc__)
    cases, rewards = Cases(options.seed), Rewards(RewardOptions(rewards=TERMS))
    grader.WORKER = SparedWorker()
    for timer in (signal.SIGPROF, signal.SIGALRM):
        signal.signal(timer, overdue)
    cap_memory(MEMORY_BYTES)

    faults, tried, slowest, end = set(), 0, (0.0, 0), time.monotonic() + options.seconds
    for number in itertools.count() if options.case is None else [options.case]:
        case, started = cases[number], time.process_time()
        if options.case is not None:
            print(*map(ascii, case), sep="\n")
        if (fault := try_case(rewards, *case)) and fault not in faults:
            faults.add(fault)
            print(f"case {number}: {fault}\n  reply {case[0]!a:.200}\n  reference {case[1]!a:.200}", flush=True)
        tried, slowest = tried + 1, max(slowest, (time.process_time() - started, number))
        if time.monotonic() > end:
            break
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{tried:,} cases, {len(faults)} faults, {peak:.0f} MiB at most; case {slowest[1]} took {slowest[0]:.2f} s")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
