"""Rewrites the many ways of writing an answer as one small dialect of LaTeX."""

import re
import unicodedata

from solorl.tasks.grading.boxes import closing_brace
from solorl.tasks.grading.python_notation import without_code

FUNCTIONS = "sqrt|pi|arcsin|arccos|arctan|sinh|cosh|tanh|sin|cos|tan|cot|sec|csc|log|ln|exp"

_SIGNS = str.maketrans(
    {
        **dict.fromkeys("\u2212\u2010\u2011\u2012\u2013", "-"),
        **dict.fromkeys("\u00d7\u00b7\u22c5", "*"),
        **dict.fromkeys("\u00f7\u2044", "/"),
        **dict.fromkeys("\u00b0\u00ba", r"^\circ "),
        **dict.fromkeys('\u2705\u2713\u2714\ufe0f\u220e\u200b\ufeff`\u201c\u201d"', ""),
        "π": r"\pi ",
        "∞": r"\infty ",
        "√": r"\sqrt ",
        "±": r"\pm ",
        "≤": r"\le ",
        "≥": r"\ge ",
        "≠": r"\ne ",
        "≈": r"\approx ",
        "∈": r"\in ",
        "∅": r"\{\}",
        "\u222a": r"\cup ",
        "\u2229": r"\cap ",
        "\u2216": r"\setminus ",
        "\u2209": r"\notin ",
        "\u2223": "|",
        "\u6216": " or ",
        "\u4e14": " and ",
        "θ": r"\theta ",
        "¢": " cents",
        "Ω": " ohms",
        "~": " ",
    }
)
_SUPERSCRIPT = re.compile("[\u207b\u2070\u00b9\u00b2\u00b3\u2074-\u2079]+")
_VULGAR_FRACTION = re.compile("[\u00bc-\u00be\u2150-\u215e]")
_STYLE = re.compile(
    r"\\(?:text(?:bf|it|rm|tt|sf|normal)?|math(?:rm|bf|it|sf|tt)|mbox|operatorname"
    r"|boldsymbol|bm|emph|underline|(?:text)?color\{\w+\}) ?\{"
)
_BARE_FACTOR = re.compile(r"(\}|\\pi) +(?!cm|mm|km|ft|in|or)(?=[a-z]{1,2}\b)")

_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\\\(?:\[\d+\w\w\])?|\\cr(?![a-z])", " ; "),
        (r"(?:(?<=\bR)|(?<=\{[RZQNC]\})|(?<=[)\]])) ?\\ (?=\\?\{)", r"\\setminus "),
        (r"\\[()\[\]]|\\?[$\u20ac\u00a3\u00a5\u20b9]|\\(?:pounds|euro|textdollar)\b", ""),
        (r"\\(?:left|middle|right)(?![a-z])\.?|\\(?:[bB]igg?[lr]?|displaystyle|textstyle|rm|bf)(?![a-z])", ""),
        (r"(?<=\d)(?:,\\! ?|\{,\}|\\[,;: ] ?| )(?=\d{3}(?![\d/]))", "\0"),
        (r"(?<![\d.])\d{1,3}(?:\0\d{3})+", lambda number: number[0].replace("\0", "")),
        (r"\0|\\[,;: ]|\\q?quad(?![a-z])", " "),
        (r"\{,\}", "."),
        (r"\\!", ""),
        (r"\\Omega\b", " ohms"),
        (r"(?<=\d) ?/ ?(?=(?:hour|day|week|month|year)\b)", " per "),
        (r"\\[dtc](frac|binom)", r"\\\1"),
        (r"\\(?:cdot|times|ast)(?![a-z])", "*"),
        (r"\\div(?![a-z])", "/"),
        (r"^\*\*(.+)\*\*\.?$", r"\1"),
        (r"\*\*", "^"),
        (r"\\%|\bper ?cent\b", "%"),
        (r"\^\{ ?\\circ ?\}|\\(?:text)?degree\b", r"^\\circ "),
        (r"\\(le|ge|ne)q(?:slant)?(?![a-z])", r"\\\1 "),
        (r"<=", r"\\le "),
        (r">=", r"\\ge "),
        (r"\\lt(?![a-z])", "<"),
        (r"\\gt(?![a-z])", ">"),
        (r"\\(?:[lr]?vert|mid)(?![a-z])", "|"),
        (r"\\colon(?![a-z])", ":"),
        (r"\\not ?=|(?<=[A-Za-z] )!=|(?<=\b[xyt])!=", r"\\ne "),
        (r"\\not ?\\in(?![a-z])", r"\\notin "),
        (r"\\lbrace", r"\\{"),
        (r"\\rbrace", r"\\}"),
        (r"\\(?:backslash|smallsetminus)(?![a-z])|(?<=[A-Z})\]]) ?- ?(?=\\\{)", r"\\setminus "),
        (r"\\lbrack", "["),
        (r"\\rbrack", "]"),
        (r"\\begin\{array\} ?(?:\[[tcb]\] ?)?\{(?:[^{}]|\{[^{}]{0,20}\}){0,80}\}", r"\\begin{matrix}"),
        (r"\\end\{array\}", r"\\end{matrix}"),
        (r"(\\(?:begin|end)\{[pbB]?)(?:smallmatrix\}|matrix\*\}(?:\[[clr]\])?)", r"\1matrix}"),
        (r"\\hline(?![a-z])", ""),
        (r"[(\[] ?(\\begin\{matrix\}(?:(?!\\begin|\\end).)*\\end\{matrix\}) ?[)\]]", r"\1"),
        (r"^ ?\[ ?((?:\[[^\[\]]+\],? ?){2,})\] ?$", lambda rows: _matrix(rows[1])),
        (r"\\angle ?(?=[A-Z])", "angle "),
        (r"\\langle", "("),
        (r"\\rangle", ")"),
        (r"\\(?:emptyset|varnothing)", r"\\{\\}"),
        (r"\\mathbb ?(?:\{R\}|R)|(?i:\ball real(?: number)?s\b)", r"(-\\infty,\\infty)"),
        (r"(?<![\\\w])(?i:inf(?:inity)?)\b", r"\\infty "),
        (r"\+ ?\\infty", r"\\infty"),
        (r"^ ?(?i:negative|minus) (?=[\d\\])", "-"),
        (r"\+/-", r"\\pm "),
        (r"(?<![\\A-Za-z])(sqrt|pi)(?![A-Za-z])", r"\\\1"),
        (rf"(?<![\\A-Za-z])({FUNCTIONS})(?= ?[(\d_^\\]| [a-z]\b)", r"\\\1"),
        (r"\\sqrt ?\(((?:[^()]|\([^()]*\))*)\)", r"\\sqrt{\1}"),
        (r"\\sqrt ?(\d+|[A-Za-z]|\\pi)", r"\\sqrt{\1}"),
        (r"\\frac ?(\w|\\pi)", r"\\frac{\1}"),
        (r"(\\frac ?\{[^{}]*\}) ?(\w|\\pi|\\sqrt\{\w+\})", r"\1{\2}"),
        (r"\{([^{}]*)\\over(?![a-z])([^{}]*)\}|^([^{}]*)\\over(?![a-z])([^{}]*)$", r"\\frac{\1\3}{\2\4}"),
        (r"\^ ?\(([^()]*)\)", r"^{\1}"),
        (r"([\^_]) ?(-?\d+(?:\.\d+)?|[A-Za-z](?![A-Za-z]))", r"\1{\2}"),
        (r"(?<=\d) ?x ?(?=10\^)", "*"),
        # Mixed numbers: a whole number and a fraction of whole numbers, side by side.
        (r"(?<![\w.])(\d+)(?: ?\\frac\{(\d+)\}\{(\d+)\}| (\d+)/(\d+)(?![\d.]))", r"(\1+\2\4/\3\5)"),
    ]
]


def normalize(answer: str) -> str:
    """Drop styling, spacing and currency signs, and spell each sign, fraction and power in one way."""
    answer = without_code(answer)
    if not answer.isascii():
        answer = answer.replace("\u211d", r"\mathbb{R}")
        answer = _SUPERSCRIPT.sub(lambda power: f"^{{{power[0]}}}", answer)
        answer = _VULGAR_FRACTION.sub(r" \g<0>", answer).replace("\u00ba", "\u00b0")
        answer = unicodedata.normalize("NFKC", answer).translate(_SIGNS)
    else:
        answer = answer.translate(_SIGNS)
    # Outside \text, a letter after a formula is a factor and not a unit, as in `2\pi h`.
    answer = _BARE_FACTOR.sub(lambda left: "}" if left[1] == "}" else r"\pi*", " ".join(answer.split()))
    answer = " ".join(_unstyled(answer).split()).replace(" ^", "^")
    for pattern, replacement in _REWRITES:
        answer = pattern.sub(replacement, answer)  # type: ignore[call-overload]
    return " ".join(answer.split()).removesuffix(".").strip()


def _matrix(rows: str) -> str:
    """Nested lists, as code writes a matrix."""
    cells = [row.replace(",", " & ") for row in re.findall(r"\[([^\]]+)\]", rows)]
    return rf"\begin{{matrix}} {' ; '.join(cells)} \end{{matrix}}"


def _unstyled(answer: str) -> str:
    r"""Replace `\text{...}` and its kind by their content, set off by a space so that a unit stays apart."""
    for _ in range(100):
        style = _STYLE.search(answer)
        if not style or (close := closing_brace(answer, style.end(), len(answer))) is None:
            break
        answer = f"{answer[: style.start()]} {answer[style.end() : close]} {answer[close + 1 :]}"
    return answer
