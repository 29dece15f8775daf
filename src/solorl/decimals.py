"""Numbers as spreadsheets of different countries save them."""

from decimal import Decimal


def parse_number(text: str, decimal_comma: bool) -> Decimal | None:
    """The value of `1.234,5`, `1,234.5` or `12,5 %`, or None if `text` is no number with that decimal mark."""
    from babel.numbers import parse_decimal

    digits = "".join(text.split())
    try:
        number = parse_decimal(digits.removesuffix("%"), "de" if decimal_comma else "en", strict=True)
        return (number / 100 if digits.endswith("%") else number) if number.is_finite() else None
    except (ValueError, ArithmeticError):
        return None
