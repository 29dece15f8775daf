"""The [backend] table for a model in this process."""

from contextlib import AbstractContextManager
from typing import Any

from solorl import process
from solorl.backends.local import spare
from solorl.backends.local.options import LocalOptions
from solorl.backends.protocol import Learner
from solorl.backends.settings import BackendSettings, Blueprint


class LocalSettings(LocalOptions, BackendSettings):
    type: Any = "local"
    """`local`, `ray` or `tinker`."""

    def open(self, blueprint: Blueprint) -> Learner:
        process.tune()
        from solorl.backends.local.learner import LocalLearner

        return LocalLearner(blueprint, self)

    def held(self) -> AbstractContextManager[None]:
        """Keep a frozen model loaded from one learner to the next, for the length of the block."""
        return spare.kept()
