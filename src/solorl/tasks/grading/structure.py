"""Splits normalized text into the members of a list, set, union, tuple, interval or matrix."""

import re
from typing import NamedTuple

_BRACKET = r"(?P<open>\\begin|\\?\{|[(\[])|(?P<close>\\end|\\?\}|[)\]])"
_THOUSANDS = re.compile(r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")
_MATRIX = re.compile(r"\\begin\{([pbB]?matrix)\}((?:(?!\\end).)*)\\end\{\1\}")
_SEPARATOR = r"(?:[,;] ?)?\b(?:and|or)\b|[,;]"
_INEQUALITY = r"<|>|\\le\b|\\ge\b|\\le(?=\d)|\\ge(?=\d)"
_VARIABLE = re.compile(r"[A-Za-z]|\\theta")


class Collection(NamedTuple):
    kind: str
    """A list, set or union, in which order is free; else "rows", or the two brackets, such as "(]"."""
    members: list[str]

    @property
    def ordered(self) -> bool:
        return self.kind not in ("list", "set", "union")


class Inequality(NamedTuple):
    variable: str
    interval: str


def split(text: str, separator: str) -> list[str]:
    """Split at a pattern, outside all brackets. The separators are returned too, at the odd places."""
    parts, start, depth = [], 0, 0
    for token in re.finditer(f"{_BRACKET}|{separator}", text):
        depth += (token.lastgroup == "open") - (token.lastgroup == "close")
        if depth == 0 and token.lastgroup is None:
            parts += [text[start : token.start()].strip(), token[0]]
            start = token.end()
    return [*parts, text[start:].strip()]


def without_thousands(text: str) -> str:
    """Join digit groups, except where the commas may part the members of a pair such as `(1,200)`."""
    if "," not in text or (re.search(r"^[(\[].*[)\]]$|[(\[][^()\[\]]*,|\\\{", text) and ", " not in text):
        return text
    return _THOUSANDS.sub(lambda number: number[0].replace(",", ""), text)


def read_collection(text: str) -> Collection | None:
    if len(members := split(text, _SEPARATOR)[::2]) > 1 or (r"\pm" in text and not _is_enclosed(text)):
        names = re.findall(r"\b([a-z]) ?=", text)
        # Only a plain list may stand for a tuple: "1 or 2" and "y = 1, x = 2" are not (1, 2).
        plain = names == sorted(names) and not re.search(r"\bor\b|\\pm", text)
        return Collection("list" if plain else "set", _with_both_signs(members))
    if len(members := split(text, r"\\cup|(?<=[)\]]) ?U")[::2]) > 1:
        return Collection("union", members)
    if matrix := _MATRIX.fullmatch(text):
        rows = [row.strip() for row in matrix[2].split(";") if row.strip()]
        if "&" not in text:
            return Collection("()", rows)
        return Collection("rows", rows) if len(rows) > 1 else read_collection(rows[0])
    if len(members := split(text, "&")[::2]) > 1:
        return Collection("()", members)
    if not _is_enclosed(text):
        return None
    if text.startswith(r"\{"):
        return Collection("set", _with_both_signs([member for member in split(text[2:-2], ",")[::2] if member]))
    members = split(text[1:-1], "[,;]")[::2]
    if len(members) == 1:
        return None
    return Collection("set" if text[0] == "{" else text[0] + text[-1], members)


def read_inequality(text: str) -> Inequality | None:
    """One that bounds a variable, such as `1 < x \\le 3`."""
    parts = split(text, _INEQUALITY)
    signs = parts[1::2]
    if signs and all(sign in (">", r"\ge") for sign in signs):
        parts.reverse()
    elif not all(sign in ("<", r"\le") for sign in signs):
        return None
    if len(parts) == 3:
        # Of two letters, the later is the variable, as in `a < x`.
        variable = max(filter(_VARIABLE.fullmatch, parts[::2]), default=None)
        parts = [r"-\infty", "<", *parts] if variable == parts[0] else [*parts, "<", r"\infty"]
    if len(parts) != 5 or not _VARIABLE.fullmatch(parts[2]):
        return None
    opener, closer = "(" if parts[1] in "<>" else "[", ")" if parts[3] in "<>" else "]"
    return Inequality(parts[2], f"{opener}{parts[0]}, {parts[4]}{closer}")


def unwrapped(text: str) -> str:
    """Without the braces or parentheses around a single value."""
    for _ in range(20):
        if text[:1] + text[-1:] not in ("{}", "()") or not _is_enclosed(text) or len(split(text[1:-1], "[,;]")) > 1:
            break
        text = text[1:-1].strip()
    return text


def _is_enclosed(text: str) -> bool:
    if not text.startswith(("(", "[", "{", r"\{")):
        return False
    depth = 0
    for bracket in re.finditer(_BRACKET, text):
        depth += 1 if bracket.lastgroup == "open" else -1
        if depth == 0:
            return bracket.end() == len(text)
    return False


def _with_both_signs(members: list[str]) -> list[str]:
    signed = []
    for member in members:
        signed += [member.replace(r"\pm", sign) for sign in "+-"] if r"\pm" in member else [member]
    return signed
