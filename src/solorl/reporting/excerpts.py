"""Users' and models' text, cut down to what a page has room for."""

import json
from typing import Any

LONGEST_TEXT = 20_000
_TURNS_AT_EACH_END = 20


def encode(value: Any) -> str:
    """JSON that can stand in a script element: with no `<`, nothing in it can end the element."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")


def size(value: Any) -> int:
    """Its bytes in the page."""
    return len(encode(value).encode(errors="backslashreplace")) + 1


def said(row: dict[str, Any], text: str, limit: int) -> dict[str, Any]:
    """A reply, or an episode's messages and why it ended. Of many messages, those in the middle go."""
    if not row.get("ended"):
        return {"text": clip(text, limit)}
    turns = [(message["role"], _spoken(message)) for message in row["messages"]]
    if (spare := len(turns) - 2 * _TURNS_AT_EACH_END) > 1:
        turns[_TURNS_AT_EACH_END:-_TURNS_AT_EACH_END] = [("…", f"{spare:,} messages left out")]
    share = max(limit // max(len(turns), 1), 2)
    return {"turns": [[clip(role, 20), clip(each, share)] for role, each in turns], "ended": row["ended"]}


def _spoken(message: dict[str, Any]) -> str:
    functions = [call.get("function", call) for call in message.get("tool_calls") or ()]
    calls = [f"{each.get('name')}({json.dumps(each.get('arguments'), ensure_ascii=False)})" for each in functions]
    return "\n".join(filter(None, [message["content"], *calls]))


def clip(text: str | None, limit: int) -> str | None:
    """The middle goes, since the answer is at the end."""
    if text is None or len(text) <= limit + 50:
        return text
    half = limit // 2
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out …]\n{text[len(text) - half :]}"


def rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.4g}")
