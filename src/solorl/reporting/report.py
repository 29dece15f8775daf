"""`report.html`: one page about a run or an experiment, which depends on their files and on nothing else."""

import base64
import functools
import hashlib
import os
from pathlib import Path

import jinja2

from solorl import durable
from solorl.errors import RunError
from solorl.reporting import charts, recipe_text, tables, viewer
from solorl.reporting.formats import amount, score
from solorl.reporting.reading import Study, read_study
from solorl.store import layout

NAME = layout.REPORT
_PAGE = Path(__file__).with_name("page")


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
    style, script = ((_PAGE / name).read_text(encoding="utf-8") for name in ("report.css", "report.js"))
    (rollouts, journal_notes), (items, disagreements) = viewer.rollouts(study), viewer.items(study)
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
        data=viewer.encode({"arms": list(study.arms) if study.plan else [], "rollouts": rollouts, "items": items}),
        rollouts_shown=len(rollouts),
        rollouts_trained=sum(run.spent("trained_rollouts")[-1] for run in study.runs),
        items_shown=len(items),
        disagreements=disagreements,
        notes=[*dict.fromkeys(note for run in study.runs for note in run.manifest.get("notes", ())), *journal_notes],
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
    environment.filters |= {"whole": "{:,.0f}".format, "amount": amount}
    return environment.get_template("report.jinja")


def _allowed(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
