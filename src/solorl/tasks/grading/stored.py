"""Undoes what storing an answer did to it: an array or a printed list around it, an accountant's sign, rounding."""

import json
import math
import re
from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any

from solorl.errors import InputError

_MAX_NESTING = 8
_STRING = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""
_STRINGS = re.compile(
    rf"(?:(?:np\.)?array\()?[\[({{]{{1,2}}\s*((?:b?(?:{_STRING}),?\s*)++)[\])}}]{{1,2}}(?:, dtype=[^()]+\)|\))?"
    rf"|b?((?='){_STRING})",
    re.DOTALL,
)
_ESCAPE = re.compile(r"""(?:\\u[0-9a-fA-F]{4})+|\\[\\"']|\\n(?![a-z])""")
_CURRENCY = r"(?:\\?[$\u20ac\u00a3\u00a5\u20b9] ?)"
_AMOUNT = r"(?:(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)"
_DEBIT = re.compile(
    rf"{_CURRENCY}?\( ?{_CURRENCY}?({_AMOUNT}(?:\\?%)?) ?\)((?:\\?%| [A-Za-z]{{3,}})?)|{_CURRENCY}?({_AMOUNT})-"
)
OPTION_NUMBER = re.compile(r"\([1-5]\)")
_ROUNDED = re.compile(r"-?([0-9]{0,30}\.[0-9]{4,60})(?:[eE][-+]?[0-9]{1,3})?")


def reference_text(value: Any) -> str | None:
    """A reference from Python as text. A list or an array of one stands for its member."""
    for _ in range(_MAX_NESTING):
        if isinstance(value, str | None):
            return value
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        if isinstance(value, Mapping):
            raise InputError("grade needs one reference, not a mapping. Pass the entry that holds the answer.")
        if isinstance(value, list | tuple) and len(value) <= 1:
            value = value[0] if value else None
        elif hasattr(value, "__array__") and (array := value.__array__()).dtype.kind != "V":
            if array.size > 1:
                raise InputError(
                    f"grade needs one reference, not an array of {array.size:,}. "
                    "Call it for each, or join the parts of one answer with commas."
                )
            value = array.flat[0] if array.size else None  # A NumPy scalar prints only the digits that it holds.
            if array.dtype.kind in "biufc":
                break
        else:
            break
    try:
        return None if value is None else str(value)
    except (ValueError, RecursionError):
        raise InputError("The reference is too large to be written out. Pass it as text.") from None


def listed_strings(text: str) -> list[str] | None:
    """The members of a list of strings as JSON, Python or NumPy print it, or None if `text` is no such list."""
    if not text.endswith(("]", ")", "}", "'")) or not (members := _STRINGS.fullmatch(text)):
        return None
    # A backslash that starts no escape is LaTeX's: `["\frac{1}{2}"]` holds no form feed.
    return [
        _ESCAPE.sub(_unescaped, member[1:-1]) for member in re.findall(_STRING, members[1] or members[2], re.DOTALL)
    ]


def _unescaped(escape: re.Match[str]) -> str:
    # Half of a surrogate pair could not be written to the journal.
    return "'" if escape[0] == r"\'" else json.loads(f'"{escape[0]}"').encode(errors="replace").decode()


def signed(reference: str) -> str:
    """An accountant's `(12)` or `12-` as `-12`. Up to `(5)` it is an option's number, and stays."""
    if OPTION_NUMBER.fullmatch(reference) or not (debit := _DEBIT.fullmatch(reference)):
        return reference
    return "-" + "".join(filter(None, debit.groups()))


def is_rounded(reference: str) -> bool:
    """Whether a decimal is so long that a machine cut it off: eight significant digits, and four after the point."""
    number = _ROUNDED.fullmatch(reference)
    return number is not None and len(number[1].replace(".", "").lstrip("0")) >= 8


def rounds_to(value: Fraction, reference: str) -> bool:
    """Whether a rounded reference is `value` with its last digit rounded or cut, or as a float came to it."""
    _, digits, exponent = Decimal(reference).as_tuple()
    stored, unit = Fraction(reference), Fraction(10) ** int(exponent)
    if 16 <= len(digits) <= 17:
        is_float32 = (math.frexp(float(reference))[0] * 2**24).is_integer()
        if abs(value - stored) <= abs(stored) / (2**24 if is_float32 and stored != float(reference) else 2**51):
            return True
    # A decimal that ends, such as 1234.56789, is held to its rounding.
    ends = 10**60 % value.denominator == 0
    return value * stored > 0 and -unit / 2 <= abs(value) - abs(stored) < (unit / 2 if ends else unit)
