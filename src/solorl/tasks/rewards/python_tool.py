"""A tool that runs a model's Python in the code reward's sandbox."""

from solorl.tasks.rewards import sandbox

_KEPT_ENDS = 2000


def python(code: str) -> str:
    """Run a Python program, and return what it prints. Nothing is kept between calls.

    Args:
        code: The program. Print the values that you want to see.
    """
    if not isinstance(code, str):
        raise TypeError("code must be a string")
    ran = sandbox.run(code, sandbox.Limits())
    ending = f"The program {ran.failure}." if ran.failure and not ran.raised else ""
    parts = [_shortened(part.rstrip()) for part in (ran.output, ran.errors, ending)]
    return "\n".join(filter(None, parts)) or "The program printed nothing."


def _shortened(text: str) -> str:
    if len(text) <= 3 * _KEPT_ENDS:
        return text
    return f"{text[:_KEPT_ENDS]}\n[... {len(text) - 2 * _KEPT_ENDS:,} more characters ...]\n{text[-_KEPT_ENDS:]}"
