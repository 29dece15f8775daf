"""From a source to a set of problems."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from solorl.errors import InputError
from solorl.records import Message
from solorl.tasks.files.companions import template_options
from solorl.tasks.files.joining import Joiner
from solorl.tasks.files.layout import Layout, choose_layout, value_at
from solorl.tasks.files.names import Column, fold
from solorl.tasks.files.numbers import MAX_NUMBER, NumberStyle
from solorl.tasks.files.options import FileOptions
from solorl.tasks.files.problem_set import Fields, ProblemSet
from solorl.tasks.files.reading import (
    HEAD_ROWS,
    MAX_ROW,
    MAX_ROWS,
    TOO_LONG,
    BadRow,
    Reading,
    Row,
    Table,
    listed,
    quoted,
)
from solorl.tasks.files.sources import blamed_on, tables
from solorl.tasks.files.template import parse_template
from solorl.tasks.files.unseen import unseen_note, unseen_texts
from solorl.tasks.files.values import (
    answer_text,
    clean_text,
    damage,
    final_answer,
    json_value,
    lost_backslash,
    marks_no_value,
    part_text,
    read_prompt,
)
from solorl.tasks.grading.doubts import reference_doubt

NAMED_SKIPS = 10
"""Skipped rows that get a note of their own."""
_PROSE = re.compile(r"(?:(?<![\\\w])[^\W\d]{2,}[,.]? ){6}")


def load_problems(
    source: Any,
    options: FileOptions,
    *,
    split: str = "train",
    need_reference: bool = True,
    columns: Collection[str] | None = None,
) -> ProblemSet:
    """Read problems, or raise `InputError` with the file and row at fault.

    `source` is a path, folder, glob or `hf://owner/name[:config][@split]`; a list of dicts, a data frame or a
    `datasets.Dataset`; or a list of those. `split` is read where a source has several and names none. Without
    `need_reference`, a row may lack an answer. `columns` are wanted in `Problem.columns`; None is all but the prompt.
    """
    reading = Reading(options, split, need_reference, columns)
    problems = ProblemSet()
    origins = []
    for table in tables(source, reading):
        origins.append(table.origin)
        before = len(problems) + reading.skipped
        _TableReader(table, reading, problems).read()
        if len(problems) + reading.skipped == before:
            reading.note(table.origin, "there are no rows")
    if not problems:
        subject = origins[0] if len(origins) == 1 else listed(origins, 3)
        if reading.skipped:
            raise InputError(f"{subject}: every row is bad, so no problems are left. {reading.notes()[-1]}")
        raise InputError(f"{subject}: there are no problems, as it is empty or has only a header. Add some rows.")
    problems.skipped, problems.notes, problems.adaptations = reading.skipped, reading.notes(), reading.adaptations
    if reading.skipped:
        problems.notes.insert(0, f"Skipped {reading.skipped:,} of {reading.skipped + len(problems):,} rows.")
    problems.finish(named_ids=bool(options.id_column))
    return problems


def _head(rows: Iterator[Row]) -> list[Row]:
    """The first rows, which are fewer where they are large."""
    head, size = [], 0
    for row in rows:
        head.append(row)
        size += _size(row[1])
        if len(head) == HEAD_ROWS or size > MAX_ROW:
            break
    return head


def _size(value: Any, depth: int = 3) -> int:
    if depth and isinstance(value, dict | list):
        return sum(_size(item, depth - 1) for item in (value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str | bytes) else 16


class _TableReader:
    """Adds one table's rows to `problems`. Rows of JSON may differ in their keys, so each set of keys has a layout."""

    def __init__(self, table: Table, reading: Reading, problems: ProblemSet) -> None:
        self._table, self._reading, self._problems = table, reading, problems
        self._layouts: dict[tuple[Any, ...], Layout] = {}
        self._styles: dict[str, NumberStyle] = {}
        self._number = 0

    def read(self) -> None:
        rows = self._rows()
        head = _head(rows)
        self._check_columns(head)
        self._joiner = Joiner(self._laid_out(head), self._reading, self._table.origin)
        if not self._problems:
            self._look_for_unseen_text(head)
        room = MAX_ROWS - len(self._problems) - self._reading.skipped
        for self._number, row in chain(head, rows):
            if (room := room - 1) < 0:
                raise InputError(
                    f"{self._where()}: the data has more than the limit of {MAX_ROWS:,} rows. Give a part."
                )
            try:
                self._problems.add(self._problem(row), self._table.origin, self._number)
            except BadRow as fault:
                self._reject(fault)

    def _rows(self) -> Iterator[Row]:
        with blamed_on(self._table.origin):
            yield from self._table.rows()

    def _where(self) -> str:
        return f"{self._table.origin}, row {self._number}"

    def _note(self, doubt: str) -> None:
        self._reading.note(self._where(), doubt)

    def _reject(self, fault: BadRow) -> None:
        reading = self._reading
        if not reading.options.skip_invalid:
            raise InputError(f"{self._where()}: {fault}. {fault.remedy}, or set task.skip_invalid = true.") from None
        reading.skipped += 1
        self._note(f"skipped, because {fault}" if reading.skipped <= NAMED_SKIPS else "skipped as well")

    def _check_columns(self, head: list[Row]) -> None:
        """Columns that no row has are a fault of the file or the settings, which skipping rows would not mend."""
        faults = []
        for self._number, row in head:
            if isinstance(row, Mapping) and row:
                try:
                    self._layout(tuple(row))
                    return
                except BadRow as fault:
                    faults.append(f"{self._where()}: {fault}. {fault.remedy}.")
        if faults:
            raise InputError(faults[0])

    def _laid_out(self, rows: list[Row]) -> Iterator[tuple[Mapping[str, Any], Layout]]:
        """Those that have the needed columns."""
        for self._number, row in rows:
            if isinstance(row, Mapping):
                with suppress(BadRow):
                    yield row, self._layout(tuple(row))

    def _look_for_unseen_text(self, head: list[Row]) -> None:
        with self._reading.looking_ahead(glancing=True):
            if self._table.selective and self._reading.columns is not None:
                with suppress(InputError):  # Damage to a column that is not needed stops nothing.
                    head = _head(islice(self._rows(), 8))
            layouts = self._layouts.copy()
            for row, layout in self._laid_out(head):
                shown = {layout.prompt[0], *layout.parts, *layout.settings.values(), *self._joiner.joined(row, layout)}
                others = {column[0] for column in (layout.answer, layout.id) if column}
                for name, text in islice(unseen_texts(row, shown, others), NAMED_SKIPS):
                    self._problems.unseen.setdefault(name, unseen_note(name, self._where(), text))
            self._layouts = layouts

    def _layout(self, names: tuple[Any, ...]) -> Layout:
        if (layout := self._layouts.get(names)) is None:
            if len(self._layouts) > 100_000 // (len(names) + 100):  # Rows with keys of their own would fill the memory.
                self._layouts.clear()
            layout = choose_layout([name for name in names if isinstance(name, str)], self._reading)
            self._layouts[names] = layout
            first = self._problems.layouts.setdefault(self._table.origin, str(layout))
            if fold(first) != fold(str(layout)):
                self._note(f"the keys differ from those of earlier rows; reading {layout}")
            for doubt in layout.doubts:
                self._reading.note(self._table.origin, doubt)
        return layout

    def _problem(self, row: Any) -> Fields:
        if isinstance(row, BadRow):
            raise row
        if type(row) is not dict and not isinstance(row, Mapping):
            raise BadRow(f"the row is a {type(row).__name__} and not an object with a prompt and an answer")
        layout = self._layout(tuple(row))
        option = self._joiner.reference(row, layout) if layout.companions else None
        has_style = self._table.cells or self._reading.options.decimal
        if layout.answer and len(layout.answer) == 1 and has_style and not option:
            row = self._with_plain_number(row, layout.answer[0])
        prompt = self._filled_template(row, layout) if layout.parts else read_prompt(value_at(row, layout.prompt))
        solution = None
        if layout.chat and not isinstance(prompt, str) and prompt[-1]["role"] == "assistant":
            prompt, solution = prompt[:-1], prompt[-1]["content"]
        if layout.companions:
            prompt = self._joiner.prompt(prompt, row, layout)
        self._look_for_damage(prompt)
        try:
            answer = value_at(row, layout.answer) if layout.answer else solution
            reference = option or self._reference(answer, layout, prompt)
        except BadRow:
            if self._reading.need_reference:
                raise
            reference = None
        columns = {name: json_value(row[key]) for name, key in layout.others.items()}
        if layout.settings:
            self._reading.adaptations.update(layout.settings)
            template_options(columns)
        return self._id(row, layout.id) if layout.id else "", prompt, reference, columns

    def _filled_template(self, row: Mapping[str, Any], layout: Layout) -> str:
        texts = parse_template(self._reading.options.template).texts
        values = {name: part_text(row[name], name) for name in layout.parts}
        empty = [name for name, value in values.items() if not value.strip()]
        if len(empty) == len(values):
            raise BadRow(f"the prompt is empty, with nothing in {listed(empty)}", "Fill it in")
        if sum(len(values[name]) for name in layout.parts) > MAX_ROW:
            raise BadRow(TOO_LONG)
        for name, value in values.items():
            if name in empty:
                self._note(f"{quoted(name)} is empty, and adds nothing to the prompt")
            elif marks_no_value(value):
                self._note(f"{quoted(name)} looks like the mark of a missing value, and goes into the prompt as it is")
        prompt = texts[0] + "".join(values[name] + text for name, text in zip(layout.parts, texts[1:], strict=True))
        return clean_text(prompt.strip() if empty else prompt)

    def _with_plain_number(self, row: Mapping[str, Any], column: str) -> Mapping[str, Any]:
        if not isinstance(cell := row[column], str) or len(cell) > MAX_NUMBER:
            return row
        if column not in self._styles:
            self._styles[column] = NumberStyle(replace(self._table, rows=self._rows), column, self._reading)
        return {**row, column: self._styles[column].plain(cell, self._number)}

    def _look_for_damage(self, prompt: str | tuple[Message, ...]) -> None:
        if doubt := damage(prompt if isinstance(prompt, str) else " ".join(message["content"] for message in prompt)):
            self._note(doubt)

    def _reference(self, value: Any, layout: Layout, prompt: str | tuple[Message, ...]) -> str:
        text = answer_text(value)
        reference = final_answer(text)
        if reference is None:
            raise BadRow(f"the answer {quoted(text)} gives nothing to grade against", "Fill in a final answer")
        if lost_backslash(value if reference == text else reference):
            raise BadRow(f"the answer {quoted(value)} lost a backslash to an escape", "Double each backslash")
        if len(reference) > 30 and self._reading.need_reference and _PROSE.search(reference):
            if not layout.answer or (fold(layout.answer[-1]) == "solution" and not self._reading.options.answer_column):
                raise BadRow(f"the solution {quoted(text)} marks no final answer", "End it with \\boxed{...} or ####")
            self._note(
                "the answer is prose, which a reply will hardly match; mark its result with \\boxed{...} or ####"
            )
        question = prompt if isinstance(prompt, str) else prompt[-1]["content"]
        if self._reading.need_reference and (doubt := reference_doubt(question, text, reference)):
            self._note(doubt)
        return reference

    def _id(self, row: Mapping[str, Any], column: Column) -> str:
        name = json_value(value_at(row, column))
        if name is None or not str(name).strip():
            raise BadRow("the id is empty", "Fill it in")
        return answer_text(name) if isinstance(name, float) else str(name).strip()
