"""The term that runs a reply's program against its row's tests."""

import math
import re
import textwrap
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from solorl import progress
from solorl.errors import RewardError, RewardStopped
from solorl.records import Reply
from solorl.tasks.files.reading import BadRow
from solorl.tasks.grading.thoughts import split_thought
from solorl.tasks.rewards import sandbox
from solorl.tasks.rewards.cases import COLUMN, Asserts, read_tests
from solorl.tasks.rewards.patience import Overdue, Patience, signal_received
from solorl.tasks.rewards.sandbox.client import AT_ONCE
from solorl.tasks.rewards.terms import Builtin, Outcome

_FENCE = re.compile(r"(?:^|(?<=[\s:>.]))(`{3,}+)[ \t]*+([\w+#-]*+)[^`\n]{0,80}+$")
_PYTHON = ("python", "python3", "py")
_LONGEST_PREDICTION = 200


def term(limits: sandbox.Limits) -> Builtin:
    return Builtin(
        partial(_score, limits),
        judges=True,
        identity=sandbox.identity(limits),
        columns=frozenset({COLUMN}),
        score_all=partial(_score_all, limits),
    )


def program_of(text: str) -> str:
    """The last block that is marked as Python, else the last unmarked one, else all. A block may be left open."""
    blocks: list[tuple[str, list[str]]] = []
    fence = None
    for line in text.replace("\r\n", "\n").split("\n"):
        if fence is None:
            if opening := _FENCE.search(line):
                fence = opening[1]
                blocks.append((opening[2].lower(), []))
        elif (end := line.rstrip()).endswith(fence) or end.lstrip().startswith(f"{fence}<"):
            blocks[-1][1].append(end.partition(fence)[0])
            fence = None
        else:
            blocks[-1][1].append(line)
    filled = [(language, "\n".join(lines)) for language, lines in blocks if any(map(str.strip, lines))]
    for wanted in _PYTHON, ("",):
        if found := [code for language, code in filled if language in wanted]:
            return textwrap.dedent(found[-1])
    return textwrap.dedent(text.rstrip().removesuffix("```"))


def _lines(output: str) -> list[str]:
    return [line.rstrip() for line in output.rstrip().split("\n")]


def _fault(reply: Reply, limits: sandbox.Limits, given_up: threading.Event | None) -> str | None:
    """The first thing that is wrong with the program."""
    try:
        tests = read_tests(reply.problem)
    except BadRow as fault:
        raise RewardError(f"Problem {reply.problem.id}: {fault}. {fault.remedy}.") from None
    program = program_of(split_thought(reply.text, reply.thinking).said)
    if not program.strip():
        return "no program"
    if isinstance(tests, Asserts):
        ran = sandbox.run(program, limits, tests=tests._asdict())
        return ran.failure and _last_words(ran)
    for number, case in enumerate(tests, 1):
        if given_up and given_up.is_set():
            return "not run"
        ran = sandbox.run(program, limits, stdin=case.input.removesuffix("\n") + "\n" if case.input else "")
        if ran.failure or _lines(ran.output) != _lines(case.output):
            return f"test {number}: {_last_words(ran) if ran.failure else f'printed {ran.output[:80]!r}'}"
    return None


def _last_words(ran: sandbox.Ran) -> str:
    return ran.errors.strip().rpartition("\n")[2] if ran.raised else f"the program {ran.failure}"


def _score(limits: sandbox.Limits, reply: Reply, given_up: threading.Event | None = None) -> Outcome:
    try:
        fault = _fault(reply, limits, given_up)
    except sandbox.SandboxError as error:
        return Outcome(None, error=str(error))
    return Outcome(float(not fault), not fault, (fault or "passed")[:_LONGEST_PREDICTION])


def _score_all(limits: sandbox.Limits, replies: Sequence[Reply]) -> list[Outcome]:
    """Side by side. Replies that are alike, as many of a group are, run once."""
    keys = [(reply.problem.id, repr(reply.problem.columns), reply.text, reply.thinking) for reply in replies]
    patience, given_up, threads = Patience(math.inf), threading.Event(), ThreadPoolExecutor(AT_ONCE)
    try:
        with progress.phase("running programs", counted=False):
            distinct = dict(zip(keys, replies, strict=True))
            running = {key: threads.submit(_score, limits, reply, given_up) for key, reply in distinct.items()}
            outcomes = [patience.wait_for(running[key]) for key in keys]
    except Overdue:
        raise RewardStopped(
            f"Stopped by {signal_received()} while running programs. Nothing is lost: run the same command to resume."
        ) from None
    finally:
        given_up.set()
        threads.shutdown(wait=False, cancel_futures=True)
    if all(outcome.value is None for outcome in outcomes):
        raise sandbox.SandboxError(f"{outcomes[0].error} Nothing is lost: mend that, and run the same command again.")
    return outcomes
