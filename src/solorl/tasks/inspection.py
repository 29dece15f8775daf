"""The check before any training: what the model will see, what it will not, and which rows can never be paid."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from solorl import codehash
from solorl.records import Reply
from solorl.tasks.files.reading import quoted
from solorl.tasks.rewards import Rewards
from solorl.tasks.splits import Split

SHOWN_ENDS = 400
"""Characters from each end of the first prompt."""
_NAMED_COLUMNS = 5
_REMEMBERED = 100_000
_WANTED = {
    "choice": "an option's letter, or its text as the question has it",
    "first_integer": "a whole number",
}


def framed(text: str, ends: int | None = None) -> str:
    """A prompt behind a margin, so that its blank lines and its end can be seen."""
    if ends and len(text) > 3 * ends:
        text = f"{text[:ends]}\n[... {len(text) - 2 * ends:,} more characters ...]\n{text[-ends:]}"
    return "\n".join(f"  | {line}" for line in text.split("\n"))


def unseen_notes(splits: Collection[Split], code: Collection[Any], used: Collection[str]) -> list[str]:
    """`code` is the user's. It is taken to read each column that it names anywhere."""
    unseen = {name: note for split in reversed([*splits]) for name, note in split.source.unseen.items()}
    source = repr([codehash.describe(each) for each in code]) if unseen else ""
    notes = [note for name, note in unseen.items() if name not in used and not _names(source, name)]
    return notes[:_NAMED_COLUMNS]


def _names(source: str, name: str) -> bool:
    return re.search(rf"(?<!\w){re.escape(name)}(?!\w)", source) is not None


def unpayable_notes(splits: Collection[Split], rewards: Rewards) -> Iterator[str]:
    """Grade each reference against itself. Users' functions may cost money, and are not called."""
    if not (judge := rewards.builtin_judge):
        return
    name, term = judge
    known: dict[str | None, bool] = {}
    refused: list[tuple[Split, int]] = []
    for split in splits:
        for index, problem in enumerate(split):
            if (paid := known.get(problem.reference)) is None:
                ideal = rewards.ideal_reply(problem)
                paid = ideal is None or bool(term.score(Reply(problem, ideal)).correct)
                # Under `choice`, what anything but a letter means depends on the question.
                if len(known) < _REMEMBERED and (name != "choice" or re.fullmatch("[A-Z]", problem.reference or "")):
                    known[problem.reference] = paid
            if not paid:
                refused.append((split, index))
    if refused:
        (split, index), total = refused[0], sum(map(len, splits))
        rows = "; ".join(split.where(index) for split, index in refused[1:4])
        yield (
            f"{split.where(index)}: no reply can be paid, since the term {name} refuses even the answer itself, "
            f"{quoted(split[index].reference)}. That holds for {len(refused):,} of {total:,} problems"
            f"{f', also {rows}' if rows else ''}. Write {_WANTED.get(name, 'a short final answer')}, or change "
            "task.rewards."
        )
