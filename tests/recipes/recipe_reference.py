"""The tables of docs/recipes.md, from the settings classes. Update them: python -m tests.recipes.recipe_reference"""

import json
from pathlib import Path

from pydantic import BaseModel

from solorl.recipes.recipe import TYPED, Recipe

PAGE = Path(__file__).parents[2] / "docs/recipes.md"
HEADING = "## Keys\n"


def _default(field):
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    return "unset" if value is None else f"`{json.dumps(value)}`"


def _row(*cells):
    return "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells) + " |\n"


def _plain_table(fields):
    rows = [_row(f"`{key}`", _default(field), field.description) for key, field in fields.items()]
    return "| key | default | meaning |\n|---|---|---|\n" + "".join(rows)


def _typed_table(types):
    """A key that several types share has one row."""
    users = {}
    for kind, settings in types.items():
        for key, field in settings.model_fields.items():
            if key != "type":
                users.setdefault((f"`{key}`", _default(field), field.description), []).append(f"`{kind}`")
    choice = f"One of {', '.join(f'`{kind}`' for kind in types)}, or your own class as `file.py:Name`."
    rows = [_row("`type`", "all", f'`"{next(iter(types))}"`', choice)]
    rows += [_row(key, "all" if len(by) == len(types) else ", ".join(by), *rest) for (key, *rest), by in users.items()]
    return "| key | for | default | meaning |\n|---|---|---|---|\n" + "".join(rows)


def _is_table(field):
    return isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel)


def reference():
    fields = Recipe.model_fields
    parts = ["### Top level\n", _plain_table({key: field for key, field in fields.items() if not _is_table(field)})]
    for name in filter(lambda name: _is_table(fields[name]), fields):
        settings = fields[name].annotation
        own_first = {
            key: settings.model_fields[key]
            for key in (*settings.__annotations__, *settings.model_fields)
            if key in settings.model_fields
        }
        parts += [f"### `[{name}]`\n", _typed_table(TYPED[name]) if name in TYPED else _plain_table(own_first)]
    return "\n" + "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text("utf-8").partition(HEADING)[0] + HEADING + reference(), "utf-8")
