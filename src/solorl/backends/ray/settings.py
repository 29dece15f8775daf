"""The [backend] table for workers on Ray."""

import importlib.util
from contextlib import AbstractContextManager
from pathlib import Path
from typing import ClassVar

from solorl.backends.protocol import Decoding, Learner
from solorl.backends.ray.options import RayOptions
from solorl.backends.settings import Blueprint
from solorl.errors import InputError, missing_extra


class RaySettings(RayOptions):
    remote: ClassVar[bool] = True

    def check(self, blueprint: Blueprint, decoding: Decoding) -> None:
        _require_ray()
        super().check(blueprint, decoding)
        self._require_shardable(blueprint)

    def _require_shardable(self, blueprint: Blueprint) -> None:
        model = blueprint.model
        if self.sharded and Path(model.name).is_file():
            raise InputError(f"backend.shard: {model.name} can only be read whole. Set backend.shard = false.")
        if self.sharded and model.adapter and not model.lora_rank:
            raise InputError(
                "backend.shard: an adapter cannot be merged into a sharded model. Merge it first, with `solorl export` "
                "or PEFT's merge_and_unload(), and give that folder as model.name."
            )

    def open(self, blueprint: Blueprint) -> Learner:
        _require_ray()
        self._require_shardable(blueprint)
        from solorl.backends.ray.learner import RayLearner, ShardedRayLearner

        return (ShardedRayLearner if self.sharded else RayLearner)(blueprint, self)

    def held(self) -> AbstractContextManager[None]:
        """Keep Ray and its workers up from one learner to the next, for the length of the block."""
        _require_ray()
        from solorl.backends.ray.cluster import CLUSTER

        return CLUSTER.held()

    def side_by_side(self, runs: int) -> int:
        with self.held():
            from solorl.backends.ray.group import groups_that_fit

            return groups_that_fit(self, runs)


def _require_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise missing_extra('backend.type = "ray"', "ray")
