"""Weights & Biases. Its own `WANDB_` variables choose the account, the project and the mode."""

import os
import shutil
import threading
from collections.abc import Mapping

import wandb

from solorl.reporting.recipe_text import dotted
from solorl.reporting.trackers.protocol import TrackedRun

_PATIENCE_SECONDS = 60
_STARTING = threading.Lock()


class Tracker:
    def __init__(self, run: TrackedRun) -> None:
        settings = wandb.Settings(
            console="off",
            symlink=False,
            login_timeout=_PATIENCE_SECONDS,
            finish_timeout=_PATIENCE_SECONDS,
            # Left on, these record the command line and the machine, and ask a cloud's metadata address about it.
            x_disable_meta=True,
            x_disable_machine_info=True,
            x_disable_stats=True,
        )
        # An offline record cannot be continued, and a kill loses its end, so each start writes a whole one.
        for earlier in (run.folder / "wandb").glob(f"offline-run-*-{run.id}*"):
            shutil.rmtree(earlier)
        with _STARTING:
            shared = wandb.setup().settings
            self._run = wandb.init(
                project=shared.project or "solorl",
                dir=os.fspath(run.folder),
                id=run.id,
                name=run.name,
                group=run.group,
                config=dotted({key: value for key, value in run.recipe.items() if key != "arms"}),
                allow_val_change=True,
                resume=None if shared.mode in ("offline", "dryrun") else "allow",
                reinit="create_new",
                settings=settings,
            )
        self._next_step = self._run.step if self._run.resumed else 0
        self._evaluated: dict[str, int] = {}

    def step(self, step: int, values: Mapping[str, float], when: float) -> None:
        if step >= self._next_step:
            self._run.log(dict(values), step=step)

    def evaluation(self, step: int, accuracy: float, when: float, curve: str) -> None:
        value, axis = f"{curve}/accuracy", f"{curve}/step"
        if curve not in self._evaluated:
            self._run.define_metric(value, step_metric=axis)
            self._evaluated[curve] = self._run.summary.get(axis, -1) if self._run.resumed else -1
        if step > self._evaluated[curve]:
            # W&B closes a step's row when a run stops. An evaluation that ends after the resume rides on the next.
            self._run.log({value: accuracy, axis: step}, step=max(step, self._next_step))

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
