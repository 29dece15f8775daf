"""Exporting a run's weights as a plain model, and where it may be written."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from solorl import durable
from solorl.backends.settings import Blueprint, OptimizerSettings
from solorl.errors import InputError, RunError
from solorl.models import checksums, pretrained
from solorl.models.settings import ModelSettings
from solorl.store import layout
from solorl.store.scores import graded, mean_value
from solorl.training.metrics import Totals
from solorl.training.weights import JournalUntil, Saved, base_model, find, opened

_STAGE = ".solorl-export" + durable.PARTIAL


def to_export(given: Path) -> Saved:
    if not (saved := find(given)):
        found = "holds no run" if given.is_dir() else "is no folder"
        raise InputError(f"{given} {found}. Give the --out of a `solorl train`, or its best/ or a checkpoint.")
    return saved


def finished_run(given: Path) -> Path:
    if (saved := to_export(given)).folder is None:
        raise InputError(f"{given} is not finished. Run the command that started it again.")
    return saved.run


def summary_at(saved: Saved) -> dict[str, Any]:
    """What a summary would say of these weights. It has an accuracy only if they were evaluated."""
    summary = durable.read_derived(saved.run / layout.SUMMARY)
    if summary.get("steps") == saved.step:
        return summary
    journal, totals = JournalUntil(saved.run, saved.step), Totals()
    for step in range(1, saved.step + 1):
        totals.add(journal.commitment(step))
    summary = {"steps": saved.step, **totals.to_json()}
    before, rows = (durable.read_rows(layout.evaluation_path(saved.run, step)) for step in (0, saved.step))
    if rows and len(rows) == len(before):
        summary |= {"accuracy_before": mean_value(before), "accuracy": mean_value(rows), "eval_items": len(rows)}
        summary["ungraded_items"] = len(rows) - len(graded(rows))
    return summary


def export_run(saved: Saved, out: Path, card: Callable[[Any, bool], str]) -> None:
    """Fill `out` with the model, its tokenizer, and the README that `card` writes.

    `card` is given the tokenizer, and whether the model was saved with its own code.
    """
    with _filling(out) as stage, opened(saved) as weights:
        adapted = (weights / "adapter_config.json").is_file()
        model = base_model(saved) if adapted else saved.model().model_copy(update={"name": str(weights)})
        own = model.model_dump(include={"name", "dtype", "revision", "trust_remote_code"})
        settings = ModelSettings(tokenizer=str(weights), **own)
        tokenizer = pretrained.load_tokenizer(settings)
        from solorl.backends.local.merging import save_merged

        blueprint = Blueprint(settings, OptimizerSettings(), 0, str(weights))
        save_merged(blueprint, saved.manifest["identity_parts"]["model.stop_ids"], stage)
        tokenizer.save_pretrained(stage)
        checksums.write(stage, stage.glob("*.safetensors"))  # only of the weights: the rest is the user's to edit
        (stage / "README.md").write_bytes(card(tokenizer, any(stage.glob("*.py"))).encode(errors="backslashreplace"))


@contextmanager
def _filling(out: Path) -> Iterator[Path]:
    """Yield a folder whose files move to `out` once all are written. A failure leaves nothing behind."""
    if blocker := next((path for path in (out, *out.parents) if path.is_file()), None):
        raise InputError(f"{blocker} is a file, so {out} cannot be a folder. Choose another --out.")
    _require_empty(out)
    new, stage = not out.exists(), out / _STAGE
    try:
        shutil.rmtree(stage, ignore_errors=True)
        durable.make_folder(stage)
        yield stage
        _require_empty(out)
        # Without config.json, a folder cannot be taken for a whole model.
        for path in sorted(stage.iterdir(), key=lambda path: path.name == "config.json"):
            durable.sync(path)
            path.rename(out / path.name)
    except OSError as error:
        raise RunError(f"Cannot export to {out}: {error}. Mend that, or choose another --out.") from error
    finally:
        shutil.rmtree(stage, ignore_errors=True)
        if new:
            with suppress(OSError):
                out.rmdir()  # only if it is empty


def _require_empty(out: Path) -> None:
    if others := sorted({path.name for path in out.glob("*")} - {_STAGE, ".DS_Store", "lost+found"}):
        raise InputError(f"{out} holds files already, such as {others[0]}. Choose a new or empty --out.")
