"""Exporting a finished run: which weights, on which base, and where they may be written."""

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
from solorl.store.folder import read_manifest

_STAGE = ".solorl-export" + durable.PARTIAL


def finished_run(given: Path) -> Path:
    """The run that `given` is, or whose `final/` it is. Any folder without weights to export is refused."""
    folder = given.resolve().parent if given.resolve().name == layout.FINAL and not read_manifest(given) else given
    manifest = read_manifest(folder)
    if manifest and manifest["kind"] == "experiment":
        terms = manifest["terms"]
        example = layout.run_folder(folder, next(iter(terms["arms"])), terms["seeds"][0])
        raise InputError(f"{given} is an experiment. Give one of its runs, such as {example}.")
    if not manifest or manifest["kind"] != "run":
        found = "holds no run" if given.is_dir() else "is no folder"
        raise InputError(f"{given} {found}. Give the --out of a `solorl train`, or the final/ folder in it.")
    if not all((folder / name).exists() for name in (layout.SUMMARY, layout.EVALUATION, layout.FINAL)):
        raise InputError(f"{folder} is not finished. Run the command that started it again, and then export it.")
    if not any((folder / layout.FINAL).glob("*.safetensors")):
        if manifest["recipe"]["backend"]["type"] == "tinker":
            raise InputError(
                f"The weights of {folder} are on the Tinker server, at the tinker:// path in its final/ folder. "
                "Download the adapter with `tinker checkpoint download`, and merge it with PEFT."
            )
        raise InputError(f"{folder / layout.FINAL} holds no weights. Remove it, and resume the run to write it again.")
    if damaged := checksums.first_damaged(folder / layout.FINAL):
        raise InputError(
            f"{damaged} is damaged: it is not as the run wrote it. "
            "Run the command that trained it again, which writes it anew, and then export."
        )
    return folder


def export_run(run: Path, out: Path, card: Callable[[Any, bool], str]) -> None:
    """Fill `out` with the model, its tokenizer, and the README that `card` writes.

    `card` is given the tokenizer, and whether the model was saved with its own code.
    """
    manifest, final = durable.read_json(run / layout.MANIFEST), run / layout.FINAL
    with _filling(out) as stage:
        name = _base_model(run, manifest) if (final / "adapter_config.json").is_file() else str(final)
        tokenizer = pretrained.load_tokenizer(ModelSettings(name=name, tokenizer=str(final)))
        # Rounded as the adapter saw it in training, whatever this machine would choose.
        settings = ModelSettings(name=name, dtype=manifest["backend"].get("dtype", "float32"))
        from solorl.backends.local.merging import save_merged

        blueprint = Blueprint(settings, OptimizerSettings(), 0, str(final))
        save_merged(blueprint, manifest["identity_parts"]["model.stop_ids"], stage)
        tokenizer.save_pretrained(stage)
        checksums.write(stage, stage.glob("*.safetensors"))  # only of the weights: the rest is the user's to edit
        (stage / "README.md").write_bytes(card(tokenizer, any(stage.glob("*.py"))).encode(errors="backslashreplace"))


def _base_model(run: Path, manifest: dict[str, Any]) -> str:
    """The very weights that the adapter was trained on: on any others it would load, and be wrong."""
    name, digest = manifest["recipe"]["model"]["name"], manifest["origin"]["digest"]
    if Path(name).is_absolute():
        if not Path(name).exists():
            raise InputError(f"The base model of {run} is no longer at {name}. Put it back, or a link to it, there.")
    elif snapshot := _cached_snapshot(name, digest):
        return snapshot
    if pretrained.weights_digest(name) != digest:
        way = "Restore its files" if Path(name).exists() else f"Fetch it with `hf download {name} --revision {digest}`"
        raise InputError(f"The base model {name} has changed since {run} was trained on it. {way}, and export again.")
    return name


def _cached_snapshot(name: str, commit: str) -> str | None:
    from huggingface_hub import snapshot_download

    with suppress(ValueError, OSError):
        folder = snapshot_download(name, revision=commit, local_files_only=True, allow_patterns="config.json")
        return folder if any(Path(folder).glob("*model*.safetensors")) else None
    return None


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
