"""A reward function takes a batch, as in TRL, and gives a number for each completion."""


def uses_the_word(completions: list[str], word: list[str], **columns: object) -> list[float]:
    """`word` is a column of the data."""
    return [float(wanted in text.lower()) for text, wanted in zip(completions, word, strict=True)]


def is_short(completions: list[str], **columns: object) -> list[float]:
    return [max(0.0, 1 - len(text) / 100) for text in completions]
