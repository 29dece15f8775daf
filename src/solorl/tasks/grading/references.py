"""Reads the final answer out of a reference, which may be bare or a whole solution."""

import re

from solorl.tasks.grading.box_lists import boxed_answer
from solorl.tasks.grading.boxes import has_box
from solorl.tasks.grading.statements import stated_answer

_PLACEHOLDER = re.compile(
    r"NA|(?i:null|none|nan|n/a|<na>|#n/a|proof|not[ _-]?found|no[ _-]answer|tbd|todo)\.?"
    r"|[\s?.$#{}_*\u2013\u2014-]*"
)
_ELSEWHERE = (
    r"(?:diagram|fig|figure|graph|chart|plot|table|picture|image|drawing|sketch|illustration|solution|explanation"
    r"|analysis|proof|derivation|working|work|answer|key|text|textbook|book|page|pp?|appendix|attachment|note|hint"
    r"|example|exercise|problem|question|section|chapter|part|link|video|rubric|mark[ ]scheme|detail)s?"
    r"|(?:above|below|attached|overleaf|previous|back)(?![ ]\w)"
)
_POINTER = re.compile(
    rf"""(?:\\text\{{|[(\[$])*(?:
        (?:please[ ])?(?:see|cf\.?|refer[ ]to|look[ ]at|as[ ](?:in|per)|same[ ]as
            |(?:as[ ])?(?:shown|given|drawn|explained|proved)(?:[ ](?:in|on))?)
        (?:[ ][a-z']+){{0,3}}?[ ](?:{_ELSEWHERE})\b[^=\\]{{0,60}}
      | as[ ](?:shown|above|below) | omitted | in[ ]the[ ](?:diagram|figure|picture|image|graph)
      | (?:\w+[ ]){{0,2}}(?:answers?|responses?|solutions?|results?|graphs?)[ ](?:(?:will|may|can)[ ])?var(?:y|ies)\b.*
      | (?:(?:the[ ])?(?:proof|solution|answer|graph|figure|diagram)[ ](?:is[ ])?)?
        (?:left[ ](?:to|for)[ ]the[ ](?:reader|student)\b.*|left[ ]as[ ]an[ ]exercise\b.*)
      | (?:the[ ])?(?:proof|solution|answer|graph|figure|diagram)[ ](?:is[ ])?(?:omitted|above|below|attached)
      | (?:\u8bc1\u660e|\u7b54\u6848)?(?:\u7565|\u8be6?\u89c1(?:\u89e3\u6790|\u89e3\u7b54|\u8be6\u89e3))
      | \u5982\u56fe(?:\u6240\u793a)?
    )[.\u3002)\]}}$]*""",
    re.IGNORECASE | re.VERBOSE,
)
_MAX_POINTER = 120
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
        answer = boxed_answer(text)
        if answer is None:
            answer = stated_answer(text)
        if answer is None:
            return None if has_box(text) or _points_elsewhere(text) else text
        text = answer.strip()
    return None


def _points_elsewhere(text: str) -> bool:
    """As "see the diagram" and "answers will vary" do."""
    return len(text) <= _MAX_POINTER and _POINTER.fullmatch(text) is not None
