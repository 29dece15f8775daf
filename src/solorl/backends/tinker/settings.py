"""The [backend] table for a Tinker service."""

import importlib.util
from pathlib import Path
from typing import ClassVar

from solorl.backends.protocol import Decoding, Learner
from solorl.backends.settings import Blueprint
from solorl.backends.tinker import saved
from solorl.backends.tinker.dialect import LORA_ALPHA
from solorl.backends.tinker.options import TinkerOptions
from solorl.errors import InputError, missing_extra


class TinkerSettings(TinkerOptions):
    checkpoints: ClassVar[str] = "tinker"
    remote: ClassVar[bool] = True
    seeded: ClassVar[bool] = False

    def check(self, blueprint: Blueprint, decoding: Decoding) -> None:
        if importlib.util.find_spec("tinker") is None:
            raise missing_extra('backend.type = "tinker"', "tinker")
        if blueprint.weights:
            saved.path_of(blueprint.weights, blueprint.trains)
        else:
            self._check_training(blueprint, decoding)
        self.api_key()
        self.headers()

    def _check_training(self, blueprint: Blueprint, decoding: Decoding) -> None:
        model, optimizer = blueprint.model, blueprint.optimizer.type
        unscored = self.url is None and decoding.temperature not in (0, 1)
        local_adapter = model.adapter and not (Path(model.adapter) / saved.FILE).is_file()
        refusals = [
            (decoding.state_positions, "gives no hidden states for this baseline", 'baseline.type = "kernel"'),
            (optimizer != "adamw", f"cannot run the optimizer {optimizer}", 'optimizer.type = "adamw"'),
            (local_adapter, "cannot start from an adapter of this machine", "model.adapter = none"),
            (model.lora_targets, "adapts all linear layers", "model.lora_targets = none"),
            (model.revision, "chooses the model's revision itself", "model.revision = none"),
            (not model.lora_rank, "trains LoRA adapters, not all weights", "model.lora_rank = 64"),
            (model.lora_alpha != LORA_ALPHA, "has a fixed LoRA scale", f"model.lora_alpha = {LORA_ALPHA:g}"),
            (unscored, "scores tokens at temperature 1 only", "sampling.temperature = 1, with no target_entropy"),
        ]
        for refused, reason, nearest in refusals:
            if refused:
                raise InputError(f'Tinker {reason}. Set {nearest}, or backend.type = "local".')

    def side_by_side(self, runs: int) -> int:
        return max(1, min(runs, self.concurrent_runs))

    def open(self, blueprint: Blueprint) -> Learner:
        from solorl.backends.tinker.learner import TinkerLearner

        return TinkerLearner(blueprint, self)
