"""A run's weights at any kept step, as a folder that PEFT or transformers loads."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from solorl import durable, progress
from solorl.backends.local.settings import LocalSettings
from solorl.backends.settings import BackendSettings, Blueprint, OptimizerSettings
from solorl.backends.tinker import saved as tinker
from solorl.backends.tinker.settings import TinkerSettings
from solorl.errors import InputError
from solorl.models import checksums, pretrained
from solorl.models.settings import ModelSettings
from solorl.store import layout
from solorl.store.checkpoints import Checkpoints
from solorl.store.folder import read_manifest
from solorl.store.journal import Journal
from solorl.tasks.adaptations import IDENTITY_KEY
from solorl.training.session import RunSession, Session, closing
from solorl.training.stopping import Stop

logger = logging.getLogger(__name__)


class Saved(NamedTuple):
    run: Path
    manifest: dict[str, Any]
    step: int
    folder: Path | None
    """Where the weights lie ready. Without it they are rebuilt from a checkpoint and the journal."""

    @property
    def on_tinker(self) -> bool:
        return self.manifest["identity_parts"]["backend.type"] == TinkerSettings.checkpoints

    def model(self) -> ModelSettings:
        """The run's own, rounded as in training whatever this machine would choose."""
        stored = self.manifest["recipe"]["model"]
        return ModelSettings(**stored | {"dtype": self.manifest["backend"].get("dtype", "float32")})

    def backend(self) -> BackendSettings:
        """One that reads the run's checkpoints: its Tinker server, or else this machine."""
        stored = self.manifest["recipe"]["backend"]
        if self.on_tinker:
            return TinkerSettings(**{key: stored[key] for key in TinkerSettings.model_fields.keys() & stored.keys()})
        return LocalSettings(**{key: stored[key] for key in ("path", "native_kernels") if key in stored})


def manifest_of(weights: Path) -> dict[str, Any] | None:
    """That of the run in which these weights lie."""
    run = layout.run_around(weights)
    manifest = run and read_manifest(run)
    return manifest if manifest and manifest["kind"] == "run" else None


def find(given: Path) -> Saved | None:
    """What a run, its `final/`, its `best/` or one of its checkpoints stands for. None for any other path."""
    path = given.resolve()
    if manifest := manifest_of(path):
        return _part(path, manifest)
    if not path.is_dir() or (path / "config.json").exists() or not (manifest := read_manifest(path)):
        return None
    if manifest["kind"] == "evaluation":
        return None
    if manifest["kind"] != "run":
        example = next((file.parent for file in sorted(given.rglob(layout.MANIFEST))), None)
        which = f"one of its runs, such as {example}" if example else "one of its runs, once one has begun"
        raise InputError(f"{given} is {'a sweep' if manifest['kind'] == 'sweep' else 'an experiment'}. Give {which}.")
    if _is_finished(path):
        return _part(path / layout.FINAL, manifest)
    if not (step := Journal(path).committed) and not layout.warm_weights(path).is_dir():
        raise InputError(f"{given} has not trained a step yet. Run the command that started it again.")
    return Saved(path, manifest, step, None)


def _is_finished(run: Path) -> bool:
    return all((run / name).exists() for name in (layout.SUMMARY, layout.EVALUATION, layout.FINAL))


def _part(path: Path, manifest: dict[str, Any]) -> Saved:
    run = layout.run_around(path)
    assert run
    if path.name.isdecimal():
        step = int(path.name)
        path = layout.weights_path(run, step)
        if not path.is_dir():
            if step not in (kept := Checkpoints(run).steps()):
                names = ", ".join(f"{each:06d}" for each in sorted(kept)[-20:]) or "none"
                raise InputError(
                    f"{run} has no checkpoint of step {step}. It keeps: {names}. keep_checkpoints says how many stay."
                )
            return Saved(run, manifest, step, None)
    elif path.name == layout.BEST:
        if not (step := durable.read_derived(path / layout.BEST_STEP).get("step", 0)) and not path.is_dir():
            raise InputError(f"{run} has no {layout.BEST}/. Train with evaluation.keep_best = true.")
    elif _is_finished(run):
        step = durable.read_derived(run / layout.SUMMARY).get("steps") or Journal(run).committed
    else:
        raise InputError(f"{run} is not finished, so it has no {layout.FINAL}/. For its latest weights, give {run}.")
    if not any(path.glob("*.safetensors")) and not (path / tinker.FILE).is_file():
        raise InputError(f"{path} holds no weights. Remove it, and resume the run to write it again.")
    if damaged := checksums.first_damaged(path):
        again = "Remove its folder" if path.name.isdecimal() else "Run the command that trained it again"
        raise InputError(f"{damaged} is damaged: it is not as the run wrote it. {again}, which writes it anew.")
    return Saved(run, manifest, step, path)


@contextmanager
def opened(saved: Saved, here: bool = True) -> Iterator[Path]:
    """The weights' folder, for the length of the block. Unless they are needed `here`, they may stay on a server."""
    if saved.folder and not (here and _only_named(saved.folder)):
        yield saved.folder
        return
    with tempfile.TemporaryDirectory(prefix="solorl-weights-") as scratch:
        _rebuild(saved, folder := Path(scratch) / "weights", here)
        yield folder


def to_start_from(name: str) -> str:
    """A lasting folder for a run or a checkpoint, since the run that starts there needs it again on each resume."""
    if not (saved := find(Path(name))):
        return name
    if saved.folder and not _only_named(saved.folder):
        return str(saved.folder)
    if not (folder := layout.weights_path(saved.run, saved.step)).is_dir():
        try:
            _rebuild(saved, folder, here=True)
        except OSError as error:
            raise InputError(f"Cannot write {folder}: {error}. Mend that, or start from a copy of the run.") from error
        logger.info("The weights of %s at step %d are kept in %s.", saved.run, saved.step, folder)
    return str(folder)


def _only_named(folder: Path) -> bool:
    return not any(folder.glob("*.safetensors"))


def _rebuild(saved: Saved, folder: Path, here: bool) -> None:
    recipe, model = saved.manifest["recipe"], saved.model() if saved.on_tinker else base_model(saved)
    tokenizer = pretrained.load_tokenizer(model)
    if "template_file" in saved.manifest["identity_parts"].get(IDENTITY_KEY, ()):
        tokenizer.chat_template = pretrained.processor_template(model)
    warm = str(layout.warm_weights(saved.run)) if layout.warm_weights(saved.run).is_dir() else None
    blueprint = Blueprint(model, OptimizerSettings(**recipe["optimizer"]), recipe["seed"], warm)
    journal = JournalUntil(saved.run, saved.step, recipe["loss"]["type"])
    session: Session = session_at(journal, saved.backend(), blueprint, Stop(), None)
    if saved.folder:  # it names weights on a server
        session = Session(saved.backend(), replace(blueprint, weights=str(saved.folder)), Stop())
    with progress.phase("rebuilding the weights"), closing(session), durable.write_folder(folder) as partial:
        if here and saved.on_tinker:
            session.call(lambda learner: learner.download(partial))  # type: ignore[attr-defined]
        fill(partial, session, tokenizer)


def fill(folder: Path, session: Session, tokenizer: Any) -> None:
    """Write the session's weights and the tokenizer, and the checksums of all that the folder then holds."""
    session.call(lambda learner: learner.export(folder))
    tokenizer.save_pretrained(folder)
    checksums.write(folder, filter(Path.is_file, folder.rglob("*")))


def keep_best(live: RunSession, step: int, loss_type: str, tokenizer: Any) -> None:
    """Write `best/`. Where the run has gone past its step, as after damage to the folder, the journal leads back."""
    run = live.journal.run
    with ExitStack() as stack:
        session = live
        if step != live.journal.committed:
            session = session_at(
                JournalUntil(run, step, loss_type), live.backend, live.blueprint, live.stop, live.start
            )
            stack.enter_context(closing(session))
        with progress.phase("saving the best weights"), durable.write_folder(run / layout.BEST) as best:
            durable.write_json(best / layout.BEST_STEP, {"step": step})
            fill(best, session, tokenizer)


class JournalUntil(Journal):
    """The journal as it stood after an earlier step."""

    def __init__(self, run: Path, step: int, loss_type: str | None = None) -> None:
        super().__init__(run, loss_type)
        self._steps = dict.fromkeys(self._steps, step)
        self.verify()


def session_at(
    journal: JournalUntil, backend: BackendSettings, blueprint: Blueprint, stop: Stop, start: Path | None
) -> RunSession:
    """It writes nothing to the run, so another process may be training there."""
    session = RunSession(backend, blueprint, stop, journal, start, lambda restore: None)
    session.checkpoints.until = journal.committed
    return session


def base_model(saved: Saved) -> ModelSettings:
    """The very weights that the run began with: on any others its adapter would load, and be wrong."""
    run, model, digest = saved.run, saved.model(), saved.manifest["origin"]["digest"]
    if not Path(name := model.name).is_absolute():
        return model.model_copy(update={"revision": digest})
    if not Path(name).exists():
        raise InputError(f"The base model of {run} is no longer at {name}. Put it back, or a link to it, there.")
    if pretrained.weights_digest(name) != digest:
        raise InputError(f"The base model {name} has changed since {run} was trained on it. Restore its files.")
    return model
