"""`report.html`: one page about a run or an experiment, which depends on their files and on nothing else."""

import base64
import functools
import hashlib
import os
from pathlib import Path

import jinja2

from solorl import durable
from solorl.errors import RunError
from solorl.reporting import charts, recipe_text, tables
from solorl.reporting.excerpts import encode
from solorl.reporting.formats import amount, score
from solorl.reporting.items import items
from solorl.reporting.pairs import pair_table
from solorl.reporting.reading import Study, read_study
from solorl.reporting.rollouts import rollouts
from solorl.reporting.troubles import troubles
from solorl.store import layout

NAME = layout.REPORT
_PAGE = Path(__file__).with_name("page")
_PARTS = ("report.css", "view.js", "lists.js", "curves.js")


def report(folder: str | os.PathLike[str]) -> Path:
    """Write `report.html` in the folder of a run, an experiment or an evaluation, finished or not. Returns its path."""
    path = Path(folder).expanduser() / NAME
    try:
        page = _render(read_study(path.parent))
        durable.write_if_changed(path, page.encode(errors="backslashreplace"))
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error}. Mend that, or report on a copy of the folder.") from error
    return path


def _render(study: Study) -> str:
    style, *scripts = ((_PAGE / name).read_text(encoding="utf-8") for name in _PARTS)
    script, shown, (listed, disagreements) = "\n".join(scripts), rollouts(study), items(study)
    data = {"arms": list(study.arms) if study.plan else [], "items": listed}
    return _template().render(
        study=study,
        charts=charts,
        tables=tables,
        score=score,
        recipe_text=recipe_text,
        style=style,
        script=script,
        # Only this style and this script may apply, and nothing may load, whatever a model has written.
        policy=(
            f"default-src 'none'; style-src {_allowed(style)}; script-src {_allowed(script)}; "
            "img-src data:; base-uri 'none'; form-action 'none'"
        ),
        data=encode(data | {"rollouts": shown.rows, "prompts": shown.prompts}),
        troubles=troubles(study),
        pairs=pair_table(study),
        shown=shown,
        sides=[answer["side"] for item in listed[:1] for answer in item["answers"]],
        rollouts_trained=sum(run.spent("trained_rollouts")[-1] for run in study.runs),
        items_shown=len(listed),
        disagreements=disagreements,
        notes=[*dict.fromkeys(note for run in study.runs for note in run.manifest.get("notes", ())), *shown.notes],
    )


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_PAGE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"whole": "{:,.0f}".format, "amount": amount, "json": encode}
    return environment.get_template("report.jinja")


def _allowed(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
