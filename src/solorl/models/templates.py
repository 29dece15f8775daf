"""The chat template that a recipe gives or sets options of."""

import re
from pathlib import Path
from typing import Any

from solorl.errors import InputError
from solorl.models.settings import ModelSettings

_MOST_BYTES = 1 << 20


def own_template(settings: ModelSettings, tokenizer: Any) -> str:
    """The options stand in its text, so that they are hashed with it, and hold for whoever loads the saved model."""
    template = settings.chat_template or (tokenizer.chat_template and tokenizer.get_chat_template())
    if not template:
        raise InputError("model.chat_template_kwargs: the tokenizer has no chat template. Set model.chat_template.")
    if not _is_jinja(template):
        template = _read(Path(template))
    defaults = ""
    for name, value in sorted(settings.chat_template_kwargs.items()):
        if not re.search(rf"\b{name}\b", template):
            raise InputError(f"model.chat_template_kwargs: the chat template has no '{name}'. Check it, or remove it.")
        defaults += f"{{% set {name} = {name} if {name} is defined else {value!r} +%}}"
    try:
        tokenizer.apply_chat_template(
            [{"role": "user", "content": "?"}], chat_template=defaults + template, tokenize=False
        )
    except Exception as error:
        if line := getattr(error, "lineno", None):  # a template may refuse this message and take the task's
            raise InputError(f"model.chat_template, line {line}: {error!s:.200}. Correct the template.") from None
    return defaults + template


def _is_jinja(text: str) -> bool:
    return "{%" in text or "{{" in text


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise InputError(f"model.chat_template: {path} is over {_MOST_BYTES >> 20} MiB. Give a Jinja file.")
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except (OSError, ValueError) as error:
        raise InputError(
            f"model.chat_template: cannot read {path!s:.300} ({error!s:.200}). Give a Jinja file in UTF-8."
        ) from None
    if not _is_jinja(text) or path.suffix == ".json":
        raise InputError(f"model.chat_template: {path} is no Jinja template. Give a file like chat_template.jinja.")
    return re.sub("\r\n?", "\n", text)
