"""Turns a row's values into a prompt, a reference and columns that JSON can hold."""

import base64
import json
import math
import re
import unicodedata
from collections.abc import Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any

import numpy as np

from solorl.records import Message
from solorl.tasks.files.numbers import JsonFloat, number_text
from solorl.tasks.files.reading import MAX_DEPTH, MAX_ROW, TOO_DEEP, TOO_LONG, BadRow, quoted
from solorl.tasks.grading import reference_answer

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant"}
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*(["'])(?:role|content|from)\1\s*:""")
_NO_VALUE = re.compile(
    r"nan|n/a|null|<na>|\\N|#+|#(?:N/A|NV|DIV/0!|NAME\?|NULL!|NUM!|REF!|VALUE!|SPILL!|CALC!|ERROR!)", re.IGNORECASE
)
_LOST_BACKSLASH = re.compile(r"\x08(?:oxed|eta|egin|inom|ar)|\x0crac|\t(?:imes|heta|ext\{|frac)|\right\b")
_DAMAGE = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ufffd]|Ã[\xa0-\xbf]|â€")


def clean_text(text: str) -> str:
    """`text` as it is on every system: composed accents, and `\\n` for line ends."""
    if len(text) > MAX_ROW:
        raise BadRow(TOO_LONG)
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            near = quoted(text[max(error.start - 20, 0) : error.end + 20])
            raise BadRow(
                f"{near} holds a broken character, perhaps of another encoding", "Correct it or set task.encoding"
            ) from None
        text = unicodedata.normalize("NFC", text)
    if "\r" in text and not _LOST_BACKSLASH.search(text):
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text


def damage(text: str) -> str | None:
    """What suggests that `text` was damaged before it got here."""
    if text.isascii() and text.replace("\n", "").isprintable():
        return None
    if not (found := _DAMAGE.search(text) or _LOST_BACKSLASH.search(text)):
        return None
    if _LOST_BACKSLASH.search(text):
        return "a LaTeX command lost its backslash to an escape; in JSON, write \\\\frac for \\frac"
    if found[0][0] in "Ãâ\ufffd":
        return "the text looks as if it was once saved in the wrong encoding, and is used as it is"
    return "the text holds control characters, and is used as it is"


def json_value(value: Any, depth: int = 0) -> Any:
    """`value` in JSON's types, with None for whatever marks a missing value."""
    if isinstance(value, str):
        return clean_text(value if type(value) is str else str.__str__(value))  # NumPy's strings and enums made plain.
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        if value.bit_length() > 14_000:
            raise BadRow("a number has over 4,200 digits", "Store it as text")
        return int(value)
    if isinstance(value, float | np.floating):
        return float(str(value) if isinstance(value, np.floating) else value) if math.isfinite(value) else None
    if depth >= MAX_DEPTH:
        raise BadRow(TOO_DEEP)
    if isinstance(value, Mapping):
        return {clean_text(str(key)): json_value(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_value(item, depth + 1) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(json_value(list(value), depth), key=str)
    if isinstance(value, np.ndarray | np.generic):
        return json_value(value.tolist(), depth + 1)
    if isinstance(value, bytes):
        try:
            return clean_text(value.decode())
        except UnicodeDecodeError:
            return base64.b64encode(value).decode()
    if type(value).__name__ in ("NAType", "NaTType"):  # Those of pandas, which need not be installed.
        return None
    if type(value).__str__ is object.__str__:
        raise BadRow(f"a column holds a {type(value).__name__}, which JSON cannot", "Convert or drop that column")
    return json_value(str(value))


def read_prompt(value: Any) -> str | tuple[Message, ...]:
    if type(value) is str and len(value) > 8 and value[0].isalnum():
        return clean_text(value)  # The usual case, to which none of the checks below can apply.
    if isinstance(value, str) and (quote := _MESSAGES_AS_TEXT.match(value)):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            if quote[1] == "'":
                raise BadRow("the prompt is a printed Python list", "Save the data as JSON Lines or Parquet") from None
    value = json_value(value)
    if isinstance(value, dict | list) and value:
        messages = tuple(map(_read_message, value if isinstance(value, list) else [value]))
        if not any(message["content"].strip() for message in messages if message["role"] != "assistant"):
            raise BadRow("the prompt's messages are empty", "Fill them in")
        return messages
    text = "" if value is None or isinstance(value, dict | list) else str(value)
    if not text or text.isspace():
        raise BadRow("the prompt is empty", "Fill it in")
    if len(text) < 9 and _NO_VALUE.fullmatch(text):
        raise BadRow(f"the prompt {quoted(text)} marks a missing value", "Fill it in")
    return text


def part_text(value: Any, column: str) -> str:
    """A value as it stands in a prompt from `task.template`. A missing one is empty, and a list or object is JSON."""
    if (plain := json_value(value)) is None:
        return ""
    if isinstance(value, float | np.floating | Decimal):
        return number_text(value.text if isinstance(value, JsonFloat) else str(value))
    if isinstance(plain, list) and any(isinstance(item, dict) and {"role", "content"} <= item.keys() for item in plain):
        raise BadRow(f"the column {quoted(column)} holds chat messages", "Read it with task.prompt_column")
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)


def marks_no_value(text: str) -> bool:
    return len(text) < 20 and _NO_VALUE.fullmatch(text) is not None


def _read_message(message: Any) -> Message:
    fields = {key.casefold(): value for key, value in message.items()} if isinstance(message, dict) else {}
    role, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in content]
        if not all(isinstance(part, str) for part in parts):
            raise BadRow("a message holds something other than text, such as an image", "Remove it")
        content = "".join(map(str, parts))
    if not isinstance(role, str) or not isinstance(content, str):
        raise BadRow(f"the prompt holds {quoted(message)}, which is not a message with a 'role' and a 'content'")
    if (known := _ROLES.get(role.strip().casefold())) is None:
        raise BadRow(f"a message has the role {quoted(role)}", "Use system, user, assistant or tool")
    return {"role": known, "content": content}


def answer_text(value: Any) -> str:
    """An answer or a solution as text. Text stays as written; a number loses no digit."""
    text = (clean_text(value) if isinstance(value, str) else _spelled(value)).strip()
    if not text:
        raise BadRow("the answer is empty", "Fill it in")
    if marks_no_value(text):
        raise BadRow(f"the answer {quoted(text)} marks a missing value", "Fill it in")
    return str(text)


def _spelled(value: Any) -> str:
    if isinstance(value, JsonFloat):
        return number_text(value.text)
    if isinstance(value, float | np.floating | Decimal):
        if str(value).lstrip("-").lower().startswith("inf"):
            raise BadRow("the answer is an infinite number", "Write it as the text \\infty")
        return number_text(str(value))
    if isinstance(value, date | time | timedelta) and json_value(value):
        raise BadRow(
            f"the answer is the date or time {value}, which a spreadsheet makes of such answers as 1/2",
            "Format the column as text and type it again",
        )
    value = json_value(value)
    if isinstance(value, list) and value and isinstance(value[-1], dict) and "role" in value[-1]:
        value = value[-1]
    if isinstance(value, dict) and value.get("role") == "assistant":
        return _read_message(value)["content"]
    if isinstance(value, list) and len(value) <= 1:
        return _spelled(value[0]) if value else ""
    if isinstance(value, list | dict):
        raise BadRow(
            f"the answer {quoted(json.dumps(value, ensure_ascii=False))} has several parts",
            "Join them into one text, name one with task.answer_column as in 'answer.value', or grade with only your "
            "own reward (in `solorl data`: --no-answers)",
        )
    return "" if value is None else value if isinstance(value, str) else json.dumps(value)


def final_answer(text: str) -> str | None:
    """`reference_answer`, with a short cut for a solution in GSM8K's style, which saves a quarter of a file's time."""
    solution, marker, number = text.rpartition("\n#### ")
    if marker and number.isdecimal() and number.isascii() and len(number) < 100 and "\\" not in solution:
        return number
    return reference_answer(text)


def lost_backslash(value: Any) -> bool:
    """Whether `value` holds what JSON makes of a LaTeX command with a single backslash."""
    return isinstance(value, str) and _LOST_BACKSLASH.search(value) is not None
