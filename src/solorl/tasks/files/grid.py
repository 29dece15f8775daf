"""Finds the header of a CSV file or a worksheet, and the data rows below it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from solorl.errors import InputError
from solorl.tasks.files.layout import choose_layout, recognised
from solorl.tasks.files.names import fold
from solorl.tasks.files.reading import MAX_COLUMNS, BadRow, Reading, Row

_TOTALS = {"total", "totals", "grandtotal", "subtotal", "sum", "summe", "gesamt"}


def _names(cells: Sequence[Any]) -> list[str]:
    names = ["" if cell is None else str(cell).strip(" \t\xa0\ufeff") for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def find_header(head: Iterable[Row], reading: Reading) -> tuple[tuple[int, int], Row | None]:
    """The row that is most like a header, and a score to compare it with that of another sheet or delimiter."""
    best: tuple[tuple[int, int], Row | None] = (0, 0), None
    for number, cells in head:
        if isinstance(cells, BadRow) or not (names := _names(cells)):
            continue
        likeness = recognised([name for name in names[: 2 * MAX_COLUMNS] if len(name) < 200], reading)
        # Among rows with no known name, the first of two cells or more is the likeliest header.
        score = likeness, len(names) if likeness else min(sum(map(bool, names)), 2)
        if score > best[0]:
            best = score, (number, names)
        if likeness == 3:
            break
    return best


def data_rows(grid: Iterable[Row], header: Row | None, origin: str, reading: Reading, *, ragged: bool) -> Iterator[Row]:
    """The rows below `header`, by column name. `ragged` allows remarks in cells to the right of the table."""
    if header is None:
        yield from (row for row in grid if isinstance(row[1], BadRow))
        return
    header_number, names = header
    try:
        layout = choose_layout(names if len(names) > MAX_COLUMNS else [*filter(None, names)], reading)
    except BadRow as fault:
        advice = "" if len(names) > MAX_COLUMNS or recognised(names, reading) else ", or add a header row"
        raise InputError(f"{origin}, row {header_number}: {fault}. {fault.remedy}{advice}.") from None
    prompt = layout.prompt[0]
    position, width = names.index(prompt), len(names)
    other_parts = {names.index(name) for name in layout.parts} - {position}
    first = {name: index for index, name in reversed(list(enumerate(names)))}
    keys = [f"{name}.{index + 1}" if name and index != first[name] else name for index, name in enumerate(names)]
    for number, cells in grid:
        if number <= header_number:
            continue
        if isinstance(cells, BadRow):
            yield number, cells
            continue
        cells += [""] * (width - len(cells))
        if len(str(cells[position])) <= 14 + len(prompt):  # No label is longer.
            if all(cell == "" for cell in cells):
                continue
            if kind := _not_data(cells, names, position, other_parts):
                reading.note(f"{origin}, row {number}", f"left out as {kind}")
                continue
        if not ragged and any(cells[width:]):
            excess = f"the row has {len(cells)} cells and the header {width}"
            yield number, BadRow(excess, "Put quotes around a cell that holds a delimiter")
            continue
        row = dict(zip(keys, cells, strict=False))
        row.pop("", None)
        yield number, row


def _not_data(cells: list[Any], names: list[str], position: int, other_parts: set[int]) -> str | None:
    """`position` is that of the prompt, or of the first of its parts."""
    prompt = str(cells[position])
    if prompt.strip('\ufeff"') == names[position] and _names(cells)[1:] == names[1:]:  # The first may follow a BOM.
        return "a repeat of the header"
    label = prompt or str(next(cell for cell in cells if cell != ""))
    # One part of a prompt may well be a word such as "sum".
    is_whole = other_parts and all(cells[place] != "" for place in other_parts)
    if fold(label[:20]) in _TOTALS and not is_whole:
        return "a row of totals"
    if not "".join(map(str, cells)).strip("-=:_ "):
        return "a rule or a row of dashes"
    return None
