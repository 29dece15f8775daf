"""The saved weights from which all arms of one seed start."""

import threading
from pathlib import Path

from solorl.backends.settings import Blueprint
from solorl.records import fingerprint
from solorl.store.checkpoints import is_sound, write_checkpoint
from solorl.training.session import Session, closing
from solorl.training.setup import Setup
from solorl.training.stopping import Stop
from solorl.training.warming import Warming


def start_name(setup: Setup) -> str:
    """The same for runs that can share their starting weights."""
    model = setup.recipe.model
    adapter = [model.lora_rank, model.lora_alpha, setup.recipe.seed, *(model.lora_targets or ())]
    return fingerprint([setup.start_id, model.lora_rank and adapter])


class Starts:
    def __init__(self, folder: Path, stop: Stop) -> None:
        self.folder, self.stop, self._lock = folder, stop, threading.Lock()

    def of(self, setup: Setup) -> Path:
        """The checkpoint that this run starts from, or its warm start's folder. Each is made when first asked for."""
        return self._warmed(setup).folder if setup.warm_start else self.checkpoint(setup)[1]

    def checkpoint(self, setup: Setup) -> tuple[Blueprint, Path]:
        """The learner that takes the run's first step, and its state before that."""
        blueprint = self._warmed(setup).blueprint if setup.warm_start else setup.blueprint
        path = self.folder / start_name(setup)
        with self._lock:
            if not is_sound(path):
                with closing(Session(setup.recipe.backend, blueprint, self.stop)) as session:
                    write_checkpoint(path, lambda partial: session.call(lambda learner: learner.save(partial)))
        return blueprint, path

    def _warmed(self, setup: Setup) -> Warming:
        warming = Warming(setup, self.folder / f"warm-{setup.start_id}", self.stop)
        with self._lock:
            warming.complete()
        return warming
