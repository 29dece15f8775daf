"""The saved weights from which all arms of one seed start."""

import threading
from pathlib import Path

from solorl.records import fingerprint
from solorl.store.checkpoints import is_sound, write_checkpoint
from solorl.training.session import Session, closing
from solorl.training.setup import Setup
from solorl.training.stopping import Stop


def start_name(setup: Setup) -> str:
    """The same for runs that can share their starting weights."""
    model = setup.recipe.model
    return fingerprint([setup.start_id, model.lora_rank and [model.lora_rank, model.lora_alpha, setup.recipe.seed]])


class Starts:
    def __init__(self, folder: Path, stop: Stop) -> None:
        self.folder, self.stop, self._lock = folder, stop, threading.Lock()

    def of(self, setup: Setup) -> Path:
        """The checkpoint that this run starts from, which is saved when it is first asked for."""
        path = self.folder / start_name(setup)
        with self._lock:
            if not is_sound(path):
                with closing(Session(setup.recipe.backend, setup.blueprint, self.stop)) as session:
                    write_checkpoint(path, lambda partial: session.call(lambda learner: learner.save(partial)))
        return path
