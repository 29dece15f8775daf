"""The base of every table in a recipe."""

from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator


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
