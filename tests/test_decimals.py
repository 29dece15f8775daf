from decimal import Decimal

import pytest

from solorl.decimals import parse_number


@pytest.mark.parametrize(
    ("text", "comma", "value"),
    [("1.234,5", True, "1234.5"), ("1,234.5", False, "1234.5"), ("12,5\xa0%", True, "0.125"), ("1e-3", False, "0.001")],
)
def test_a_number_is_read_with_its_decimal_mark(text, comma, value):
    assert parse_number(text, comma) == Decimal(value)


@pytest.mark.parametrize("text", ["", "None", "nan", "2.5", "1,2,3", "1e99999999%"])
def test_what_is_no_number_with_that_mark_has_no_value(text):
    assert parse_number(text, decimal_comma=True) is None
