"""The base of every table in a recipe."""

import json
import re
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator, model_validator

# What "\boxed", "\frac", "\times" and "\text" become between double quotes, in TOML as in Python.
_LOST_BACKSLASH = re.compile(r"[\b\f]\w*|\times\b|\text\w*\{")
UNREAD_LINE_BREAK = re.compile(r"(?<!\\)\\n(?![a-z])")
"""A backslash and an n, as single quotes and shells leave them, that begin no LaTeX command."""


def intact_text(text: str | None) -> str | None:
    """Refuse text that was damaged on its way into a recipe."""
    if lost := _LOST_BACKSLASH.search(text or ""):
        found = json.dumps(lost[0])
        raise ValueError(f"the backslash of {found} was read as an escape. Double it, or in TOML use 'single quotes'")
    if re.search("[\ud800-\udfff]", text or ""):
        raise ValueError("the text is not valid UTF-8. Put it in a recipe file that is saved as UTF-8")
    return text


class Settings(BaseModel):
    """Frozen, typed settings that refuse unknown keys. A field's docstring is its line in the recipe reference."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        arbitrary_types_allowed=True,
        coerce_numbers_to_str=True,
        defer_build=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_no_number(cls, value: Any, info: ValidationInfo) -> Any:
        field = cls.model_fields.get(info.field_name or "")
        if isinstance(value, bool) and field and field.annotation in (int, float, int | None, float | None):
            raise ValueError(f"give a number, not {str(value).lower()}")
        return value


class OwnSettings(Settings):
    """The table of a user's own class, whose constructor gets the keys that solorl does not know."""

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="after")
    def _can_be_stored(self) -> Self:
        for key, value in (self.model_extra or {}).items():
            try:
                json.dumps(value, allow_nan=False, sort_keys=True, default=lambda code: None)
            except (TypeError, ValueError):
                raise ValueError(f"{key!r} is stored as JSON, so give finite numbers, and keys that are text") from None
        return self
