"""Reads the final answer out of a reference, which may be bare or a whole solution."""

import re

from solorl.tasks.grading.boxes import has_box, last_box
from solorl.tasks.grading.statements import stated_answer

_PLACEHOLDER = re.compile(
    r"NA|(?i:null|none|nan|n/a|<na>|#n/a|proof|not[ _-]?found|no[ _-]answer|tbd|todo|see (?:the )?solution)\.?"
    r"|[\s?.$#{}_*\u2013\u2014-]*"
)
_MAX_LAYERS = 8


def reference_answer(text: str | None) -> str | None:
    """The final answer that `text` gives, or None if it gives none that a reply could be held to."""
    if text is None:
        return None
    text = text.strip()
    for _ in range(_MAX_LAYERS):
        if text.isdecimal():
            return text
        if _PLACEHOLDER.fullmatch(text):
            return None
        answer = last_box(text)
        if answer is None:
            answer = stated_answer(text)
        if answer is None:
            return None if has_box(text) else text
        text = answer.strip()
    return None
