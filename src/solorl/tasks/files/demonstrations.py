"""Reads demonstrations: rows that hold a prompt, and what the assistant should make of it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from solorl.errors import InputError
from solorl.records import Message, Problem
from solorl.tasks.files.companions import SYSTEM, TEMPLATE_OPTIONS
from solorl.tasks.files.conversations import Turn, messages_in, read_messages, read_tools
from solorl.tasks.files.joining import Joiner
from solorl.tasks.files.layout import CHATS, Layout, choose_layout, value_at
from solorl.tasks.files.load import NAMED_SKIPS
from solorl.tasks.files.names import Names
from solorl.tasks.files.options import FileOptions
from solorl.tasks.files.reading import MAX_ROWS, BadRow, Reading, Row, Table, listed, quoted
from solorl.tasks.files.sources import blamed_on, tables
from solorl.tasks.files.template import parse_template
from solorl.tasks.files.values import clean_text, damage, json_value, marks_no_value, part_text, read_prompt

T = TypeVar("T")

COMPLETIONS = ("completion", "response", "output", "reply", "solution", "chosen", "answer", "target")
"""In order of preference."""


class Demonstration(NamedTuple):
    problem: Problem
    """All before the first reply, with the row's system prompt and options for the chat template as its columns."""
    turns: list[Turn]
    """From the first reply to the last."""
    tools: list[dict[str, Any]]


def load_demonstrations(
    source: Any, task: FileOptions, completion_column: str | None, encode: Callable[[Demonstration, str], T]
) -> tuple[list[T], list[str]]:
    """What `encode` makes of each row and its place, and notes on anything doubtful. `encode` may raise `BadRow`."""
    reading, kept, origins = _reading(source, task), list[T](), []
    for table in tables(source, reading):
        origins.append(table.origin)
        reader = _RowReader(reading, table.origin, completion_column)
        for number, row in _rows(table):
            where = f"{table.origin}, row {number}"
            if len(kept) + reading.skipped == MAX_ROWS:
                raise InputError(f"{where}: the data has more than the limit of {MAX_ROWS:,} rows. Give a part.")
            try:
                kept.append(encode(reader.read(row, where), where))
            except BadRow as fault:
                if not task.skip_invalid:
                    raise InputError(f"{where}: {fault}. {fault.remedy}, or set task.skip_invalid = true.") from None
                reading.skipped += 1
                reading.note(
                    where, f"skipped, because {fault}" if reading.skipped <= NAMED_SKIPS else "skipped as well"
                )
    if not kept:
        cause = f"every row is bad. {reading.notes()[-1]}" if reading.skipped else "there are no rows. Add some."
        raise InputError(f"warm_start.data: in {', '.join(origins[:3])}, {cause}")
    skipped = f"Skipped {reading.skipped:,} of {reading.skipped + len(kept):,} demonstrations."
    return kept, [skipped] * bool(reading.skipped) + reading.notes()


def _rows(table: Table) -> Iterator[Row]:
    with blamed_on(table.origin):
        yield from table.rows()


def _reading(source: Any, task: FileOptions) -> Reading:
    """With `task.template` or `task.prompt_column` if the first row has those columns."""
    usual = FileOptions(**task.model_dump(include={"skip_invalid", "encoding", "delimiter", "sheet", "adapt_prompts"}))
    as_task = usual.model_copy(update={"template": task.template, "prompt_column": task.prompt_column})
    if as_task != usual and not isinstance(source, Iterator):
        with suppress(InputError, BadRow):
            trial = Reading(as_task, "train", False, None)
            rows = (row for table in tables(source, trial) for _, row in _rows(table) if isinstance(row, Mapping))
            choose_layout([*map(str, next(rows, ()))], trial)
            return Reading(as_task, "train", False, None)
    return Reading(usual, "train", False, None)


class _RowReader:
    def __init__(self, reading: Reading, origin: str, completion_column: str | None) -> None:
        self._reading, self._origin, self._completion_column = reading, origin, completion_column
        self._joiner = Joiner((), reading, origin)

    def read(self, row: Any, where: str) -> Demonstration:
        if isinstance(row, BadRow):
            raise row
        if not isinstance(row, Mapping):
            raise BadRow(f"the row is a {type(row).__name__} and not an object with a demonstration")
        row = {name: value for name, value in row.items() if isinstance(name, str)}
        names = Names(row)
        chat = next((name for name in map(names.first, CHATS) if name and json_value(row[name])), None)
        prompt: str | tuple[Message, ...]
        if chat and not self._completion_column:
            prompt, turns = self._conversation(row, names, chat)
        else:
            prompt, turns = self._pair(row, names)
        while turns and (turns[-1]["role"] != "assistant" or "weight" in turns[-1]):
            turns.pop()
        if not turns:
            raise BadRow("there is no assistant's message to train on", "Add one")
        for turn in turns:
            if turn["role"] == "assistant" and not (turn["content"].strip() or turn.keys() - {"role", "content"}):
                raise BadRow("the assistant's reply is empty, so there is nothing to train on", "Fill it in")
            if doubt := damage(turn["content"]):
                self._reading.note(where, doubt)
        columns = {
            name: json_value(row[name]) for name in (names.first(*SYSTEM), names.first(TEMPLATE_OPTIONS)) if name
        }
        tools = read_tools(row[name]) if (name := names.first("tools", "functions")) else []
        return Demonstration(Problem("", prompt, None, columns), turns, tools)

    def _conversation(self, row: dict[str, Any], names: Names, chat: str) -> tuple[tuple[Message, ...], list[Turn]]:
        if (turns := messages_in(row[chat])) is None:
            raise BadRow(f"{quoted(chat)} is {quoted(row[chat])}", "Give messages that have a role and a content")
        if turns[-1]["role"] != "assistant" and names.first(*COMPLETIONS[:4]):
            turns = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in turns]
            turns += self._completion(row, names)
        return _split(turns)

    def _pair(self, row: dict[str, Any], names: Names) -> tuple[str | tuple[Message, ...], list[Turn]]:
        # Rows of several layouts that went through one table have each other's columns, with nothing in them.
        filled = [name for name in names if row[name] is not None]
        try:
            layout = choose_layout(filled, self._reading)
        except BadRow:
            layout = choose_layout([*names], self._reading)
        if not layout.parts and (asked := messages_in(value_at(row, layout.prompt))):
            earlier = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in asked]
            return _split(earlier + self._completion(row, names))
        prompt = self._prompt(row, layout)
        history = json_value(row[name]) if (name := names.first("history")) else None
        if not (history and isinstance(history, list) and all(isinstance(p, list) and len(p) == 2 for p in history)):
            return prompt, self._completion(row, names)
        said = [text for pair in history for text in pair] + [prompt]
        turns = read_messages([{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(said)])
        return _split(turns + self._completion(row, names))

    def _prompt(self, row: dict[str, Any], layout: Layout) -> str | tuple[Message, ...]:
        if layout.parts:
            texts = parse_template(self._reading.options.template).texts
            parts = [part_text(row[name], name) for name in layout.parts]
            whole = "".join(text + part for text, part in zip(texts, [*parts, ""], strict=True))
            if not any(map(str.strip, parts)):
                raise BadRow(f"the prompt is empty, with nothing in {listed(layout.parts)}", "Fill it in")
            return clean_text(whole if all(map(str.strip, parts)) else whole.strip())
        prompt = read_prompt(value_at(row, layout.prompt))
        with self._reading.looking_ahead():  # an instruction with its input is no cause for doubt
            return self._joiner.prompt(prompt, row, layout) if layout.companions else prompt

    def _completion(self, row: dict[str, Any], names: Names) -> list[Turn]:
        wanted = [self._completion_column] if self._completion_column else COMPLETIONS
        if not (columns := [column for column in map(names.find, wanted) if column]):
            raise BadRow(
                f"there is no column of replies, such as {listed(wanted[:3])}, among {listed(names)}",
                "Name it with warm_start.completion_column",
            )
        column = next((each for each in columns if value_at(row, each) is not None), columns[0])
        value = value_at(row, column)
        if (turns := messages_in(value)) is not None:
            # A set of preferences repeats the prompt's messages in `chosen`.
            return turns[-1:] if turns[0]["role"] != "assistant" else turns
        text = part_text(value, column[-1])
        if marks_no_value(text):
            raise BadRow(f"the reply {quoted(text)} marks a missing value", "Fill it in")
        return [{"role": "assistant", "content": text}]


def _split(turns: list[Turn]) -> tuple[tuple[Message, ...], list[Turn]]:
    """Earlier replies that are not trained on belong to the prompt, unless they call tools."""
    replies = [n for n, turn in enumerate(turns) if turn["role"] == "assistant"]
    first = next((n for n in replies if "weight" not in turns[n] or "tool_calls" in turns[n]), len(turns))
    if replies and not first:
        raise BadRow("the conversation begins with the assistant's reply", "Put a user's message before it")
    return tuple({"role": turn["role"], "content": turn["content"]} for turn in turns[:first]), turns[first:]
