"""Finds the final answer in what a model said: the last closed boxes, else the last statement, else the last number."""

import re

from solorl.tasks.grading.box_lists import boxed_answer
from solorl.tasks.grading.boxes import MAX_ANSWER, has_box
from solorl.tasks.grading.quantities import QUALIFIER
from solorl.tasks.grading.statements import stated_answer

# The digits of cm^2 and H2O are not numbers.
_LAST_DIGIT = re.compile(r"(?s:.*)(?<!m\^)(?<!m\^\{)(?<!ft\^)(?<!\}\^)(?<!s\^)(?<![A-Z])\d")
_SEPARATOR = r",|\{,\}|,\\!|\\,|[\u00a0\u2009\u202f]"
_DIGITS = rf"(?:\d{{1,3}}(?:(?:(?:{_SEPARATOR})\d{{3}}(?!\d))+|(?:[ ]\d{{3}}\b){{2,}}|[ ]000\b)|\d+)"
_NUMBER = re.compile(
    rf"""(?:(?<![\w)%\u2212-])[-\u2212]|\b(?:negative|minus)[ ](?<![\d)][ ]minus[ ])|(?:\\pm|\u00b1)[ ]?)?
    (?:\\?[$\u20ac\u00a3\u00a5]-?)?
    (?:\d{{1,9}}[ ]\d{{1,9}}/\d+ | \d{{1,9}}(?::\d{{1,9}})+ | (?:{_DIGITS}(?:\.\d+)? | (?<![\w.])\.\d+)
       (?:[eE][-+]?\d+ | [ ]?/[ ]?\d+(?:\.\d+)? | [ ]?(?:[x*\u00d7]|\\times)[ ]?10\^\{{?-?\d+\}}?)?)
    [\u00bc-\u00be]?(?:[ ]?(?:\\?%|percent\b|thousand\b|[mb]illion\b|trillion\b))?""",
    re.VERBOSE,
)
_FORMULA = re.compile(
    r"\$\$?(?P<dollars>(?:\\.|[^$\\])+)(?<! )\$(?!\d)|\\[(\[](?P<brackets>.{1,500}?)\\[)\]]"
    r"|(?P<tuple>[(\[][-\d./ ]+(?:,(?!\d{3}\b)[-\d./ ]+)+[)\]])"
    r"|(?<!\S)(?P<token>\S*(?:\\[a-z]{2}|[\^\u221a\u03c0\u00b1]|sqrt)\S*)"
)
_PROSE = re.compile(r"(?<![\\\w])[A-Za-z]{2,} [A-Za-z\d]")
_GUESS_BEFORE = re.compile(
    r"\d\S{0,3}(?: [a-z]+){0,2},? \(?(?:or|maybe|perhaps|possibly)(?: [a-z]+){0,3} \W{0,3}$"
    r"|between \S+ and \W{0,3}$|\d, \S+\d?, (?:and )?\W{0,3}$|^[-\d., ]*\d,? $",
    re.IGNORECASE,
)
_SENTENCE = re.compile(r"[A-Za-z]{2,} |[AI] [a-z]{2}")
_VERB = re.compile(r".*\b(?:is|are|was|were|be|has|have|equals)\b:? (?=\D{0,20}\d)")


def final_answer(text: str) -> str | None:
    """The final answer as it was written, or None if the text gives none."""
    if (boxed := boxed_answer(text)) is not None:
        return boxed or None
    if (stated := stated_answer(text)) is not None:
        return None if has_box(stated) else _without_narration(stated) or None
    if has_box(text):
        # The digits in a box that never closed may be the start of a longer answer.
        text = text[max(text.rfind("\\boxed"), text.rfind("\\fbox")) :].partition("\n")[2]
    return _last_number(text)


def _without_narration(clause: str) -> str:
    """Shorten a whole sentence, such as "the cost of 3 pens is $12", to what it concludes."""
    if not _SENTENCE.match(clause) or QUALIFIER.search(clause) or len(_NUMBER.findall(clause)) < 2:
        return clause
    if verb := _VERB.match(clause):
        return stated_answer("####" + clause[verb.end() :]) or ""
    return _last_number(clause) or ""


def _last_number(text: str) -> str | None:
    if not (digit := _LAST_DIGIT.match(text)):
        return None
    start = text.rfind("\n", 0, digit.end()) + 1
    clipped = digit.end() - start > MAX_ANSWER
    start = max(start, digit.end() - MAX_ANSWER)
    line, position = text[start : digit.end() + 100].partition("\n")[0], digit.end() - 1 - start
    number = next((match.span() for match in _NUMBER.finditer(line) if match.end() > position), (0, len(line)))
    formula = _formula_around(line, position) or number
    begin, end = min(number[0], formula[0]), max(number[1], formula[1])
    if clipped and begin < 4:
        return None
    before = line[max(begin - 60, 0) : begin]
    if guess := _GUESS_BEFORE.search(before):
        return line[begin - len(before) + before.rfind(" ", 0, guess.start()) + 1 : end]
    return re.split(r"=|>>", line[begin:end])[-1].lstrip(" *").rstrip(" .,;*") or None


def _formula_around(line: str, position: int) -> tuple[int, int] | None:
    r"""The 3 of `2\sqrt{3}` is not a number of its own."""
    if not re.search(r"[\\^(\[\u221a\u03c0\u00b1]|\S\$", line):
        return None
    for formula in _FORMULA.finditer(line):
        begin, end = formula.span(formula.lastgroup or 0)
        if begin <= position < end and not _PROSE.search(re.sub(r"\\text\{[^{}]*\}", "", line[begin:end])):
            return begin, end
    return None
