"""The keys of a recipe's [task] table that say how files are read."""

from typing import Literal

from pydantic import ValidationInfo, field_validator

from solorl.settings import Settings, intact_text
from solorl.tasks.files.template import MAX_TEMPLATE, parse_template


class FileOptions(Settings):
    """How to read problems. Most files need none of these."""

    prompt_column: str | None = None
    """The column of questions or chat messages, if it has no usual name; dots reach into nested objects."""
    template: str | None = None
    """A prompt from several columns, each named in braces: `{Body} {Question}`."""
    adapt_prompts: bool = True
    """Fit prompts to the data's layout and the model's chat template. Runs from solorl 0.1.0 may need `false`."""
    answer_column: str | None = None
    """The column of answers or worked solutions, if it has no usual name; dots reach into nested objects."""
    id_column: str | None = None
    """The column that names each problem; without it, ids are derived from the prompts."""
    skip_invalid: bool = False
    """Skip and count bad rows, which otherwise stop the run."""
    encoding: str | None = None
    """The encoding of text files, if it is not UTF-8, UTF-16, UTF-32 or Windows-1252."""
    delimiter: str | None = None
    """The character between the cells of a CSV file, if it is not a comma, semicolon, tab or bar."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark of numeric answers in a table, where the file leaves it open, as 1,200 can."""
    sheet: str | None = None
    """The worksheet to read, where several in a workbook hold problems."""

    @field_validator("template")
    @classmethod
    def _names_columns(cls, template: str | None, info: ValidationInfo) -> str | None:
        if template is None:
            return None
        if info.data.get("prompt_column"):
            raise ValueError("task.prompt_column is set too, and each gives the prompt. Remove one")
        if len(template) > MAX_TEMPLATE:
            raise ValueError(f"it has {len(template):,} characters. Shorten it to at most {MAX_TEMPLATE:,}")
        intact_text(template)
        parse_template(template)
        return template

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "".encode(name or "utf-8")
        except (LookupError, UnicodeError):
            raise ValueError(f"'{name}' is not a text encoding; try one such as utf-8, cp1251 or gb18030") from None
        return name

    @field_validator("delimiter")
    @classmethod
    def _one_character(cls, mark: str | None) -> str | None:
        mark = "\t" if mark in ("tab", "\\t") else mark
        if mark is not None and (len(mark) != 1 or mark in '"\r\n'):
            raise ValueError("give one character other than a quote or a line break, or 'tab'")
        return mark
