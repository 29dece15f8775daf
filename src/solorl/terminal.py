"""Text for a terminal: what users and models wrote, made safe to print, and tables."""

import io
import re
from collections.abc import Sequence

_CONTROLS = re.compile("[\0-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, keep: str = "\n\t") -> str:
    """`text` with all that a terminal would obey spelled out, except the characters in `keep`."""
    return _CONTROLS.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(text, keep="")


def text_table(rows: Sequence[Sequence[str]]) -> str:
    """Plain, aligned columns that are never wrapped."""
    from rich.console import Console
    from rich.table import Table

    table, text = Table.grid(padding=(0, 2)), io.StringIO()
    for row in rows:
        table.add_row(*row)
    Console(file=text, width=100_000, markup=False, emoji=False, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
