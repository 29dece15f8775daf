"""Which columns hold the prompt, the answer and the id."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from typing import Any

from solorl.settings import UNREAD_LINE_BREAK
from solorl.tasks.files.companions import SYSTEM, TEMPLATE_OPTIONS, Companions, find_companions
from solorl.tasks.files.names import Column, Names, fold
from solorl.tasks.files.reading import MAX_COLUMNS, BadRow, Reading, listed, quoted
from solorl.tasks.files.template import parse_template
from solorl.tasks.files.unseen import is_aside

CHATS = ("messages", "conversations", "conversation")
"""Columns that hold a whole conversation, which may end with the solution."""
PROMPTS = ("prompt", "problem", "question", "query", "instruction", "input", *CHATS)
FINAL_ANSWERS = ("reward_model.ground_truth", "expected_answer", "final_answer", "correct_answer", "answer")
ANSWERS = (*FINAL_ANSWERS, "ground_truth", "gold_answer", "solution", "reference", "target", "label", "output")
"""Like `PROMPTS`, in order of preference."""
_GLANCED_COLUMNS = 100
_OPTION_ANSWERS = ("answer_key", "answer_index", "answer_idx", "correct_option", "correct_choice", "correct", "cop")


def _candidates(named: str | None, usual: Sequence[str], names: Names) -> list[Column]:
    found = [column for wanted in ([named] if named else usual) if (column := names.find(wanted))]
    return found if found or named else [column for wanted in usual if (column := names.find(wanted + "s"))]


def recognised(names: Sequence[str], reading: Reading) -> int:
    """How much `names` look like a header: 2 for a prompt column, plus 1 for an answer column."""
    options, folded = reading.options, set(map(fold, names))
    if options.template:
        has_prompt = any(fold(name) in folded for name in parse_template(options.template).columns)
    else:
        has_prompt = bool(folded & _spellings(options.prompt_column, PROMPTS))
    return 2 * has_prompt + bool(folded & _spellings(options.answer_column, ANSWERS))


@lru_cache(maxsize=16)
def _spellings(named: str | None, usual: tuple[str, ...]) -> frozenset[str]:
    """The folded names in which `_candidates` finds something."""
    wanted = [named] if named else [*usual, *(name + "s" for name in usual)]
    return frozenset(fold(part) for name in wanted for part in (name, name.partition(".")[0]))


def value_at(row: Mapping[str, Any], column: Column) -> Any:
    value = row[column[0]]
    if len(column) == 1:
        return value
    for key in column[1:]:
        if isinstance(value, str):  # A CSV file holds a nested object as JSON in a cell.
            try:
                value = json.loads(value)
            except (ValueError, RecursionError):
                raise BadRow(f"{quoted(column[0])} is not a JSON object", "Save the data as JSON Lines") from None
        if not isinstance(value, Mapping) or not (
            found := [key] if key in value else Names(map(str, value)).spelling(key)
        ):
            return None
        value = value.get(found[0])
    return value


@dataclass(frozen=True)
class Layout:
    """The columns to read in rows that have the same names."""

    prompt: Column
    """Under a template, the first of `parts`."""
    answer: Column | None
    id: Column | None
    others: dict[str, str]
    """The row's name for each column that reward functions get."""
    chat: bool
    """Whether a closing assistant message is the solution, and no part of the prompt."""
    doubts: tuple[str, ...]
    parts: tuple[str, ...] = ()
    """The row's name for each column that `task.template` names."""
    companions: Companions | None = None
    settings: dict[str, str] = field(default_factory=dict)
    """The columns with a system prompt or with options for the chat template, by their adaptation."""

    def __str__(self) -> str:
        parts = {"prompt": self.prompt, "answer": self.answer, "id": self.id}
        chosen = [f"{role} from {quoted('.'.join(column))}" for role, column in parts.items() if column]
        if self.parts:
            chosen[0] = f"prompt from {listed(dict.fromkeys(self.parts))}"
        if not self.answer:
            chosen.append("answer from the last assistant message" if self.chat else "no answer")
        return ", ".join(chosen)


def choose_layout(columns: Sequence[str], reading: Reading) -> Layout:
    """The layout of rows with these column names. Raises `BadRow` if they lack one that is needed."""
    if len(columns) > MAX_COLUMNS:
        raise BadRow(f"the row has more than the limit of {MAX_COLUMNS:,} columns", "Drop those that are not needed")
    options, names = reading.options, Names(columns)

    def missing(role: str, named: str | None, usual: Sequence[str]) -> BadRow:
        looked_for = f"{quoted(named)} (task.{role}_column)" if named else f"for the {role}, such as {listed(usual)},"
        return BadRow(
            f"there is no column {looked_for} among {listed(names) or 'its values'}",
            f"Name the right one with task.{role}_column",
        )

    parts = _template_columns(options.template, names) if options.template else ()
    prompts: list[Column] = [parts[:1]] if parts else _candidates(options.prompt_column, PROMPTS, names)
    if options.answer_column and not parts:
        prompts = [column for column in prompts if column != names.find(options.answer_column)]
    if not prompts:
        raise missing("prompt", options.prompt_column, PROMPTS[:3])
    prompt = prompts[0]
    chat = not parts and fold(prompt[-1]) in CHATS
    answers = [column for column in _candidates(options.answer_column, ANSWERS, names) if parts or column != prompt]
    answers = [column for column in answers if column[0] not in parts] or answers
    id_column = names.find(options.id_column) if options.id_column else None
    taken = {*parts, *(column[0] for column in (prompt, *answers[:1], id_column) if column)}
    companions = (
        find_companions(names, prompt[0], taken)
        if options.adapt_prompts and not (parts or options.prompt_column)
        else None
    )
    if companions and companions.options and not (answers or options.answer_column):
        answers = _candidates(None, _OPTION_ANSWERS, names)
    if not answers and (options.answer_column or (reading.need_reference and not chat)):
        raise missing("answer", options.answer_column, ("answer", "solution"))
    answer = answers[0] if answers else None
    if options.id_column and not id_column:
        raise missing("id", options.id_column, ())

    doubts = []
    prompts = [column for column in prompts if not companions or column[0] not in companions.names]
    for role, column, rivals in (("prompt", None if parts else prompt, prompts[1:]), ("answer", answer, answers[1:])):
        if column and len(twins := names.spelling(column[0])) > 1 and not _singled_out(role, twins, reading):
            raise BadRow(f"the columns {listed(twins)} could each be the {role}", "Rename all but one")
        # A worked solution beside a final answer, or a chat beside a question, is usual and no cause for doubt.
        if column and (rivals := [rival for rival in rivals if fold(rival[0]) not in (*CHATS, "solution")]):
            doubts.append(
                f"the {role} is read from {quoted('.'.join(column))} and not from "
                f"{listed(map('.'.join, rivals))}; task.{role}_column chooses"
            )
    if options.template:
        doubts += _template_doubts(options.template, names, answer if answer and answer[0] in parts else None)

    if reading.columns is None:
        others = {name.encode(errors="replace").decode(): name for name in names if parts or (name,) != prompt}
    else:
        others = {wanted: found[0] for wanted in sorted(reading.columns) if (found := names.spelling(wanted))}
    found_settings = {"system_column": names.first(*SYSTEM), "options_column": names.first(TEMPLATE_OPTIONS)}
    settings = {
        kind: name for kind, name in found_settings.items() if options.adapt_prompts and name and name not in taken
    }
    others |= {name: name for name in settings.values()}
    companions = companions if companions and companions.names else None
    return Layout(prompt, answer, id_column, others, chat, tuple(doubts), parts, companions, settings)


def _template_columns(template: str, names: Names) -> tuple[str, ...]:
    parts = []
    for wanted in parse_template(template).columns:
        if not (found := names.spelling(wanted)):
            raise BadRow(
                f"there is no column {quoted(wanted)} (task.template) among {listed(names) or 'its values'}",
                "Put a column's whole name in the braces, or double braces that are only text",
            )
        if len(found) > 1 and found.count(wanted) != 1:
            raise BadRow(f"the columns {listed(found)} could each be {quoted(wanted)} (task.template)", "Rename one")
        parts.append(found[0])
    return tuple(parts)


def _template_doubts(template: str, names: Names, shown_answer: Column | None) -> Iterator[str]:
    if kept := [name for name in parse_template(template).kept if names.spelling(name)]:
        yield f"task.template keeps {listed(kept)} in braces as LaTeX; three braces on each side put the column there"
    if UNREAD_LINE_BREAK.search(template):
        yield "task.template holds a backslash and an n; for a line break, use double quotes in TOML"
    if shown_answer:
        yield f"task.template puts {quoted(shown_answer[0])}, from which the answer is read, into the prompt"


def _singled_out(role: str, twins: list[str], reading: Reading) -> bool:
    return twins.count(getattr(reading.options, f"{role}_column")) == 1


def needed_columns(names: Sequence[str], origin: str, reading: Reading) -> list[str]:
    """The columns to fetch from a store that can fetch some without the others."""
    try:
        layout = choose_layout(names, reading)
    except BadRow:
        return list(names)  # The first rows will raise it again, with their place.
    needed = {column[0] for column in (layout.prompt, layout.answer, layout.id) if column}
    needed |= {*layout.parts, *layout.others.values(), *(layout.companions.names if layout.companions else ())}
    if reading.glancing:
        needed.update(islice((name for name in names if not is_aside(name)), _GLANCED_COLUMNS))
    for doubt in layout.doubts:
        reading.note(origin, doubt)
    return [name for name in names if name in needed]
