"""Puts a table's facts and options into its prompts."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from solorl.records import Message
from solorl.tasks.adaptations import TEMPLATE_OPENING
from solorl.tasks.files.choices import LABEL, TEXT, Options, answer_key, answer_styles, read_options
from solorl.tasks.files.layout import Layout, value_at
from solorl.tasks.files.names import fold
from solorl.tasks.files.reading import BadRow, Reading, listed
from solorl.tasks.files.values import clean_text

Values = Mapping[str, Any]


class Joiner:
    """The table's first rows together decide how an answer names its option: 2 may be the second or the third."""

    def __init__(self, head: Iterable[tuple[Values, Layout]], reading: Reading, origin: str) -> None:
        self._reading, self._origin = reading, origin
        sample = []
        for row, layout in head:
            with suppress(BadRow):
                if layout.answer and (columns := layout.companions and layout.companions.options):
                    options = read_options(row, columns)
                    sample += [(options, value_at(row, layout.answer))] if options else []
        self._styles: list[str] = []
        with suppress(BadRow):
            self._styles = answer_styles(sample)

    def joined(self, row: Values, layout: Layout) -> tuple[str, ...]:
        """The columns that go into this row's prompt."""
        if not (companions := layout.companions):
            return ()
        facts = (*companions.before, *companions.after) if isinstance(row[layout.prompt[0]], str) else ()
        with suppress(BadRow):
            return *facts, *(companions.options if self._options(row, layout) else ())
        return facts

    def prompt(self, prompt: str | tuple[Message, ...], row: Values, layout: Layout) -> str | tuple[Message, ...]:
        """Whoever wrote chat messages has placed the facts, and a prompt in a chat template is complete."""
        assert layout.companions
        options, whole = self._options(row, layout), prompt
        if isinstance(prompt, str) and not TEMPLATE_OPENING.match(prompt):
            text = layout.companions.around(prompt, row, is_whole=fold(layout.prompt[0]) == "prompt")
            whole = clean_text(options.after(text) if options else text)
        elif options and not isinstance(prompt, str) and prompt[-1]["role"] == "user":
            whole = (*prompt[:-1], {"role": "user", "content": clean_text(options.after(prompt[-1]["content"]))})
        if whole != prompt:
            self._reading.adaptations.add("columns")
            added = listed(name for name in layout.companions.names if options or name not in layout.companions.options)
            self._reading.note(self._origin, f"the prompt also holds {added}; task.prompt_column leaves that out")
        return whole

    def reference(self, row: Values, layout: Layout) -> str | None:
        """The option that the answer means, as the prompt letters it."""
        if not layout.answer or not (options := self._options(row, layout)):
            return None
        answer, (style, *rivals) = answer_key(value_at(row, layout.answer)), self._styles or [LABEL]
        reference = options.reference(answer, style)
        if reference in (None, answer) or (style == TEXT and not self._reading.need_reference):
            return None
        self._reading.adaptations.add("columns")
        if rivals:
            doubt = (
                f"the answer is read as {style}, and could be {' or '.join(rivals)}; if so, write the option's letter"
            )
            self._reading.note(self._origin, doubt)
        return reference

    def _options(self, row: Values, layout: Layout) -> Options | None:
        if not (companions := layout.companions) or not companions.options:
            return None
        if companions.bare_letters:
            capitals = len(companions.options) > 2 and companions.options[0].isupper()
            if not (self._styles == [LABEL] or (self._styles and capitals)):
                return None
        return read_options(row, companions.options)
