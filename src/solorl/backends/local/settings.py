"""The [backend] table for a model in this process."""

from typing import Any

from solorl import process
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
