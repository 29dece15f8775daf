"""Rewrites an answer in Python's notation, such as `np.sqrt(2)/2`, as LaTeX. It is text throughout, and never run."""

import re

_MAX_CALLS = 100
_MODULE = r"(?<![\w.\\])(?:np|numpy|c?math|sympy|sp|torch|fractions|scipy\.special)\."
_TRIGONOMETRY = {
    **{name: name for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "arcsin", "arccos", "arctan")},
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan")},
}
_FORMS = {
    name: form
    for names, form in {
        **{name: rf"(\{latex}(#))" for name, latex in _TRIGONOMETRY.items()},
        "sqrt": r"\sqrt{#}",
        "cbrt": r"\sqrt[3]{#}",
        "square": "((#)^{2})",
        "exp": "(e^{#})",
        "log ln": r"(\ln(#))",
        "log10": r"(\log_{10}(#))",
        "log2": r"(\log_{2}(#))",
        "abs fabs absolute Abs": "(|#|)",
        "floor": r"(\lfloor # \rfloor)",
        "ceil ceiling": r"(\lceil # \rceil)",
        "factorial": "((#)!)",
        "radians deg2rad": r"((#)*\pi/180)",
        "degrees rad2deg": r"((#)*180/\pi)",
        "float int64 int32 float64 float32 Integer": "(#)",
        "array Matrix tensor": "#",
        "comb binomial": r"\binom{#}{#}",
        "pow power": "((#)^{#})",
        "Fraction Rational divide": r"(\frac{#}{#})",
    }.items()
    for name in names.split()
}
"""Each `#` takes one argument."""
_LOG_TO_BASE = r"(\frac{\ln(#)}{\ln(#)})"
_CONSTANTS = {"pi": r"(\pi)", "e": "e", "E": "e", "I": "i", "inf": r"\infty ", "oo": r"\infty ", "tau": r"(2\pi)"}
# Without a module, these names are read as in print, where log may have any base.
_AS_IN_PRINT = "sqrt|exp|log|ln|(?:arc)?(?:sin|cos|tan)h?"
_CALL = re.compile(rf"(?:{_MODULE}|(?<![\w.\\])(?!(?:{_AS_IN_PRINT})\())({'|'.join(_FORMS)})\(")
_CONSTANT = re.compile(rf"{_MODULE}({'|'.join(_CONSTANTS)})\b")
_ANY_CALL = re.compile(rf"{_MODULE}[\w.]+\(\W*\d")
_LITERAL = re.compile(r"-?[1-9]\d{0,2}(?:_\d{3})+|\(-?[\d.]+[-+][\d.]+j\)")
_PUNCTUATION = re.compile(r"[()\[\]{},]")


def without_code(text: str) -> str:
    if _LITERAL.fullmatch(text):
        return text.replace("_", "").replace("j", "i")
    if "(" not in text and "." not in text:
        return text
    text = _CONSTANT.sub(lambda constant: _CONSTANTS[constant[1]], text)
    # From the last call to the first, so that an outer call finds its arguments rewritten.
    for call in list(_CALL.finditer(text))[:_MAX_CALLS][::-1]:
        arguments, end = _arguments(text, call.end())
        pieces = (_LOG_TO_BASE if (call[1], len(arguments)) == ("log", 2) else _FORMS[call[1]]).split("#")
        if len(arguments) == len(pieces) - 1:
            filled = "".join(piece + argument for piece, argument in zip(pieces, [*arguments, ""], strict=True))
            text = text[: call.start()] + filled + text[end:]
    return text


def is_unread_code(text: str) -> bool:
    """Whether `text` computes its value with a library function that has no LaTeX here."""
    return _ANY_CALL.search(text) is not None and _ANY_CALL.search(without_code(text)) is not None


def _arguments(text: str, start: int) -> tuple[list[str], int]:
    """Those of the call that opened just before `start`, and where it ends. An unclosed call has none."""
    arguments, depth = [], 1
    for sign in _PUNCTUATION.finditer(text, start):
        depth += (sign[0] in "([{") - (sign[0] in ")]}")
        if depth == 0 or (depth, sign[0]) == (1, ","):
            arguments.append(text[start : sign.start()].strip())
            start = sign.end()
        if depth == 0:
            return arguments, start
    return [], start
