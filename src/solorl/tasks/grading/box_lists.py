"""Reads boxes that stand side by side as one answer: a list of results, or of guesses."""

import re

from solorl.tasks.grading.boxes import MAX_ANSWER, Box, boxes_from_last

_MAX_GAP = 120
_MARKUP = re.compile(
    r"\\(?:begin|end)\{[a-z*]+\}|\\(?:text[a-z]*|mathrm|mbox|q?quad|displaystyle|item|left|right|circ|boxed)(?![a-z])"
    r"|\\[\\,;:! ()\[\]{}%]|[$&*~{}^%`\u00b0\u2022]"
)
_LABEL = re.compile(r"(?<![^\s,;])(?:\(?(?:[a-h]|\d|i{1,3}|iv)\)|\d\.(?= )|-(?= )|(?i:part|case) \(?\w\)?)")
_NAME = re.compile(r"(?<![\w\\])(?:(?P<letter>[A-Za-z])|[A-Za-z] ?_ ?\w|\\[a-z]+) ?= ?$")
_GUESS = re.compile(
    r"\b(?:l?or|vee|maybe|perhaps|possibly|alternatively|otherwise|might|could|may|versus|vs|unless)\b"
    r"|\u6216|^ ?[/|] ?$"
)
CORRECTION = re.compile(
    r"\b(?:rather|wait|actually|really|no|not|wrong|instead|mistake|correct\w*|sorry|oops|should)\b|n't"
)
_CONSEQUENCE = re.compile(
    r"\b(?:so|then|thus|therefore|hence|final\w*|total|\w*together|answer|results?|giv\w+|gets?|which|that|this|after"
    r"|now|again|sum|product|\w+ing)\b|^ ?(?:is|are|equals|makes|means|yields) ?$|[=+]"
    r"|\u6240\u4ee5|\u56e0\u6b64|\u6545|\u7b54"
)
_ADDITION = re.compile(
    r"[\s,;.:()\u3001\uff0c]*| ?,? ?[^\W\d_]{1,6} ?|(?: ?[a-z]++){0,2} ?[,;] ?"
    r"|[^.!?]{0,24}\b(?:and|while|as well as)\b[^.!?]{0,40}"
)
_LETTER = re.compile(r"(?:\\[a-z]+\{)?\(?([A-E])\)?\}?")


def boxed_answer(text: str) -> str | None:
    """The last closed box, joined to those that stand beside it. None if there is no box."""
    boxes: list[Box] = []
    links: list[str] = []
    for box in boxes_from_last(text):
        if boxes:
            if not box.content:
                continue
            if not (boxes[0].content and (link := _link(text[box.end : boxes[0].start]))):
                break
            links.insert(0, link)
        boxes.insert(0, box)
    if not links:
        return boxes[0].content if boxes else None
    answer = _joined(_with_names(text, boxes), links)
    return answer if len(answer) <= MAX_ANSWER else ""


def _link(gap: str) -> str | None:
    """How the text between two boxes joins them. None if the second takes the place of the first."""
    if len(gap) > 2 * _MAX_GAP:
        return None
    words = _LABEL.sub(" ", _NAME.sub("", _plain(gap))).lower()
    if len(words) > _MAX_GAP or CORRECTION.search(words):
        return None
    *earlier, sentence = re.split(r"[.!?](?= )", words)
    if _GUESS.search(sentence) and not any(map(str.strip, earlier[1:])) and not re.search(r"[\d=]", sentence):
        return " or "
    if not words.strip():
        return " "
    return ", " if _ADDITION.fullmatch(words) and not _CONSEQUENCE.search(words) else None


def _plain(gap: str) -> str:
    return re.sub(r"\s+", " ", _MARKUP.sub(" ", gap))


def _with_names(text: str, boxes: list[Box]) -> list[str]:
    r"""In `x = \boxed{2}, y = \boxed{1}` the names are part of the answer."""
    named = [_NAME.search(_plain(text[max(box.start - 20, 0) : box.start])) for box in boxes]
    letters = [name["letter"] for name in named if name and name["letter"]]
    if len(set(letters)) < len(boxes):
        return [box.content for box in boxes]
    return [f"{letter} = {box.content}" for letter, box in zip(letters, boxes, strict=True)]


def _joined(members: list[str], links: list[str]) -> str:
    spellings = [member.replace(" ", "") for member in members]
    if len(set(spellings)) == 1 or ",".join(spellings[:-1]) == spellings[-1]:
        return members[-1]
    if spellings[: (half := len(members) // 2)] == spellings[half:]:  # The whole list was said twice.
        return _joined(members[half:], links[half:])
    letters = [_LETTER.fullmatch(spelling) for spelling in spellings]
    if links == [" "] and letters.count(None) == 1:
        return f"({next(filter(None, letters))[1]}) {members[letters.index(None)]}"
    return (" or " if " or " in links else ", ").join(members)
