"""The [backend] table for workers on Ray."""

import importlib.util
from contextlib import AbstractContextManager
from typing import ClassVar

from solorl.backends.protocol import Decoding, Learner
from solorl.backends.ray.options import RayOptions
from solorl.backends.settings import Blueprint
from solorl.errors import missing_extra


class RaySettings(RayOptions):
    remote: ClassVar[bool] = True

    def check(self, blueprint: Blueprint, decoding: Decoding) -> None:
        _require_ray()
        super().check(blueprint, decoding)

    def open(self, blueprint: Blueprint) -> Learner:
        _require_ray()
        from solorl.backends.ray.learner import RayLearner

        return RayLearner(blueprint, self)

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
