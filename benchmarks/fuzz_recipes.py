"""Feeds the recipe loader damaged files, odd values and odd overrides. Exits with 1 if any gives more than a message.

    python benchmarks/fuzz_recipes.py --seconds 200 --seed 0

A fault is another exception than `InputError`, a message that fills the screen, or a case that passes the caps on
processor time and memory. `--case N` runs that case alone, with its traceback. It needs POSIX.
"""

import datetime
import json
import math
import os
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import chdir
from itertools import count
from pathlib import Path

from fuzzing import parse_options

from solorl.errors import InputError
from solorl.recipes import built_in_recipes, limits
from solorl.recipes.identity import as_json, recipe_identity
from solorl.recipes.loading import arm_recipe, known_fields, load_recipe
from solorl.reporting.recipe_text import as_toml

MOST_SECONDS, MOST_BYTES, LONGEST_MESSAGE = 10, 1 << 30, 10_000
RECIPES = built_in_recipes()
KEYS = [*known_fields(), *sorted({key.partition(".")[0] for key in known_fields()})]
NUMBERS = [0, 1, -1, 2, 7, 0.5, -0.0, 1e-300, 5e-324, 1e308, 2**31, 2**63, 10**19, 10**400, math.inf, math.nan]
WORDS = [
    *["kernel", "group", "tfidf", "probe", "ppo", "ray", "tinker", "muon", "regex", "auto", "none", "tokens", "cuda:0"],
    *[".", "~", "~nobody/x", "~nobody/x.py:f", ":", ".py:", "mine.py:f", "mine.py:", "loop/x.py:f", "*.csv", "a/b"],
    *["", " ", "\0", "a\0.py:f", "\ud800", "\udce9.py:f", "\n", "\x1b[2J", "é", "٣", "{", "{a}", "{0.x}", "(", "[["],
    *["http://[", "http://127.0.0.1:99999", "127.0.0.1:0", "\\boxed{}", "\b", "1e999", "0x1f", "1,2", "1979-05-27"],
]
PIECES = ["[", "]", "[[", "{", "}", "=", ".", ",", '"', "'", '"""', "\\", "#", "\n", "\r", "\0", "\ufeff", "a.", '"a".']
PIECES += ["{a=", "0", "9", "f", "0x", "_", "e", " ", "\xa0", "[arms.a]\n", "[task]\n", "type", ',"', "inf", "\\u"]


class TooSlow(BaseException):
    pass


def repeats(rng):
    return rng.choices([1, 2, 70, 300, 5000, 200_000], [60, 15, 10, 8, 6, 1])[0]


def key(rng):
    name = rng.choice(KEYS)
    return rng.choice(
        [
            *[name] * 8,
            f"arms.{rng.choice(['kernel', 'a', rng.choice(WORDS)])}.{name}",
            f"{name}.{rng.choice([*WORDS, *KEYS])}",
            name[: rng.randrange(len(name))],
            name + rng.choice([".a", "x", "."]) * repeats(rng),
        ]
    )


def value(rng, depth=0):
    kind = rng.randrange(8 if depth < 3 else 5)
    if kind < 2:
        return rng.choice(NUMBERS)
    if kind < 4:
        return rng.choice(WORDS) * (1 if depth else repeats(rng))
    if kind == 4:
        return rng.choice([None, True, False, b"x", datetime.date(2000, 1, 1), Path("x"), len, int, {1}, range(3)])
    if kind == 5:
        return [value(rng, depth + 1) for _ in range(rng.randrange(4))] * (1 if depth else repeats(rng))
    if kind == 6:
        names = ["type", "question", "answer", "kernel", 1, None, rng.choice(WORDS), rng.choice(KEYS)]
        return {rng.choice(names): value(rng, depth + 1) for _ in range(rng.randrange(4))}
    nested = value(rng, 3)
    for _ in range(min(repeats(rng), 5000)):
        nested = rng.choice([[nested], {"a": nested}])
    return nested


def typed(rng):
    """A value as a file or a shell gives it."""
    return rng.choice(
        [
            str(rng.choice(NUMBERS)),
            json.dumps(rng.choice(WORDS) * repeats(rng)),
            rng.choice(WORDS),
            "0x" + "f" * repeats(rng),
            f"[{','.join(map(str, range(repeats(rng))))}]",
            rng.choice(PIECES) * repeats(rng),
        ]
    )


def damaged_file(rng):
    text = rng.choice([*RECIPES.values()])
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(text) + 1)
        text = rng.choice(
            [
                text[:start] + rng.choice(PIECES) * repeats(rng) + text[start:],
                text[:start] + text[start + rng.randrange(30) :],
                f"{key(rng)} = {typed(rng)}\n{text}",
                f"{text}\n[arms.b]\n{key(rng)} = {typed(rng)}\n",
                text + "".join(f"k{n} = 1\n" for n in range(min(repeats(rng), 5000))),
            ]
        )
    data = text.encode(rng.choice(["utf-8"] * 8 + ["utf-8-sig", "utf-16", "utf-32", "cp1252"]), "replace")
    Path("recipe.toml").write_bytes(data[: rng.choice([None] * 9 + [rng.randrange(len(data) + 1)])])
    return "recipe.toml"


def arguments(rng):
    name, changes = rng.choice([*RECIPES]), range(rng.choice([1, 1, 1, 2, 3]))
    kind = rng.randrange(10)
    if kind < 3:
        return [damaged_file(rng)]
    if kind < 6:
        return [name, [f"{key(rng)}={typed(rng)}" for _ in changes]]
    if kind < 8:
        return [name, {key(rng): value(rng) for _ in changes}]
    if kind == 8 and rng.random() < 0.3:
        return [name, {rng.choice(["baseline", "curriculum"]): {"type": "mine.py:f", "option": value(rng)}}]
    if kind == 8:
        return [{"model.name": "a/b", "task.name": "largest"} | {key(rng): value(rng) for _ in changes}]
    return [rng.choice([*WORDS, "huge.toml"]) * rng.choice([1, 1, repeats(rng)])]


def use(*given):
    """All that a run does with a recipe before it reads data or a model."""
    recipe = load_recipe(*given)
    for each in (recipe, *(arm_recipe(recipe, arm, 0) for arm in recipe.arms)):
        signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)  # each arm is a run, with a limit of its own
        as_toml(json.loads(json.dumps(each.to_json(), allow_nan=False)))
        as_json(recipe_identity(each))


def outcome(given):
    signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
    try:
        use(*given)
    except InputError as error:
        if len(str(error)) > LONGEST_MESSAGE:
            raise AssertionError(f"a message of {len(str(error)):,} characters: {error!s:.100}") from error
        return "refused"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return "loaded"


def too_slow(number, frame):
    raise TooSlow(f"over {MOST_SECONDS} s")


def main():
    options = parse_options(__doc__)
    signal.signal(signal.SIGPROF, too_slow)
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    tally, faults, end = Counter(), set(), time.monotonic() + options.seconds
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        Path("mine.py").write_text("def f(**columns): ...\n")
        Path("loop").symlink_to("loop")
        Path("huge.toml").touch()
        os.truncate("huge.toml", 1000 * limits.MOST_BYTES)
        for case in count() if options.case is None else [options.case]:
            if time.monotonic() > end:
                break
            try:
                tally[outcome(arguments(random.Random(f"{options.seed}/{case}")))] += 1
            except (Exception, TooSlow) as error:
                if options.case is not None:
                    raise
                tally["faults"] += 1
                frames = traceback.extract_tb((error.__cause__ or error).__traceback__)
                place = [f"{Path(f.filename).name}:{f.lineno}" for f in frames if "solorl" in f.filename][-1:]
                if (kind := f"{type(error).__name__} at {''.join(place)}") not in faults:
                    faults.add(kind)
                    print(f"case {case}: {kind}: {error!a:.200}", flush=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> (20 if sys.platform == "darwin" else 10)
    counts = ", ".join(f"{tally[name]:,} {name}" for name in ("loaded", "refused", "faults"))
    print(f"{tally.total():,} cases: {counts}. Peak memory {peak} MB.")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
