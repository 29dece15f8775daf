"""Reads the answer that follows a marker such as `####`, `answer is` or `Answer:`."""

import re

from solorl.tasks.grading.arithmetic import PLAIN_NUMBER
from solorl.tasks.grading.boxes import MAX_ANSWER

_LAST_MARKER = re.compile(
    r"""(?s:.*)(?:
        \#\#\#\# (?!\#|[ *]{0,4}(?:step|part|case|solution|explanation|conclusion|check|verif|summary))  # not a heading
      | answer[*_]{0,2}[ ]{1,4}is\b (?![ ](?:in)?correct|[ ]right\b|[ ]wrong|[ ]verified|[ ]confirmed|[ ]consistent)
      | answer[*_ ]{0,3}[:\uff1a]
      | \#[ ](?:final[ ])?answer(?=[ ]{0,4}\r?\n)
      | <answer>
      | \nA:(?=[^\n]{1,200}\Z)
    )""",
    re.IGNORECASE | re.VERBOSE,
)
_DISPLAY = re.compile(r"\$\$(.+?)\$\$|\\\[(.+?)\\\]", re.DOTALL)
_LINE = re.compile(r"[^\n]*(?:\n\s{0,4}(?i:or)\b[^\n]*)*")
_SENTENCE_END = re.compile(
    r"(?<!approx)(?<!\b(?:Rs|St|Mr|Dr|Mt|sq))(?<!\bMrs)(?<!\\right)(?<![.\\])[.!?](?:$| (?!(?i:or|maybe|perhaps)\b))"
    r"|</|\u3002"
)
_REASON = re.compile(r"[,;]? \(?(?:because|since|which|given that)\b|[,;] (?:as|so|not)\b| \(not\b", re.IGNORECASE)
_HEDGE = re.compile(
    r"\b(?:or|maybe|perhaps|possibly|alternatively|otherwise|might|could)\b\D{0,24}\d|\bor (?:more|less|fewer|so)\b",
    re.IGNORECASE,
)
_ASIDE = re.compile(
    r",? (?:in(?= )|for|after|before|per(?! cent)|at|on|with|from|(?<!out )of|when|if|as"
    r"|and (?:th\w+(?<!three)|it|s?he|so|we|I))\b"
    r"|[,;] (?!and\b)[A-Za-z]{2,}\b(?![(^])| [\u2013\u2014-] (?=[A-Za-z]{2})|\u2014"
    r"|(?<=[\w%]) \((?=i\.e|[^(),\\]{0,40}(?:=|[A-Za-z]{3})|[\d .]+[-+*/\u00d7][-+*/\u00d7\d .]+\)$)"
)
_RAMBLE = re.compile(r"[^A-Za-z{]+(?: [A-Za-z']+){4}|[^A-Za-z{]*\d(?= [A-Z][a-z]+ [a-z])")
_DIGIT = re.compile(r"\d")


def stated_answer(text: str) -> str | None:
    """The clause after the last marker, without the reasons given for it. None if there is no marker."""
    if not (marker := _LAST_MARKER.match(text.rstrip())):
        return None
    rest = text[marker.end() :].lstrip(":* \t\r\n").removeprefix("...").lstrip()[: MAX_ANSWER + 1]
    if PLAIN_NUMBER.fullmatch(rest):
        return rest
    if display := _DISPLAY.match(rest):
        return " ".join((display[1] or display[2]).split())
    line = _LINE.match(rest)
    assert line
    clause = " ".join(re.sub(r"(?<![\w)])\*\*|\*\*(?![\w(])", "", line[0]).split())
    for end in (_SENTENCE_END, _REASON):
        clause = end.split(clause, maxsplit=1)[0]
    # A second guess stays in, so that it counts against the reply.
    if (digit := _DIGIT.search(clause)) and not _HEDGE.search(clause, digit.end()):
        clause = _without_aside(clause, digit.end())
    if len(line[0]) > MAX_ANSWER and len(clause) > MAX_ANSWER // 2:
        return ""
    return clause.removesuffix("...").strip(" ,;*")


def _without_aside(clause: str, start: int) -> str:
    """Keep "14 marbles" of "14 marbles in 2 bags". A clause that opens with words may reach its value later."""
    if re.match("[A-Za-z]{2,} |[AI] [a-z]", clause) and not re.match("(?i)about|approx|around|exactly", clause):
        return clause
    aside = _ASIDE.search(clause, start)
    if aside and clause.count("{", 0, aside.start()) == clause.count("}", 0, aside.start()):
        clause = clause[: aside.start()]
    return ramble[0] if (ramble := _RAMBLE.match(clause)) else clause
