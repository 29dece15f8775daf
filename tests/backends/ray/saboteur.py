"""An optimizer whose file, once a worker has loaded it, lets a test strike in the middle of that worker's calls.

A file named `PLACE-STEP-VICTIM-SIGNAL` in the folder of faults is an order, which the second worker carries out once.
"""

import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode


class AdamW(torch.optim.AdamW):
    def __init__(self, weights, lr):
        super().__init__(weights, lr)
        Tripwire.optimizer = self


class Tripwire(TorchFunctionMode):
    """Goes off some way into a computation."""

    optimizer = None

    def __init__(self, order, operations):
        super().__init__()
        self.order, self.left = order, operations

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.left -= 1
        if self.left == 0:
            victim, name = self.order.name.split("-")[2:]
            self.order.unlink()
            os.kill(os.getpid() if victim == "self" else int(victim), signal.Signals[name])
        return function(*args, **(kwargs or {}))


def rig(owner, place, operations):
    original = getattr(owner, place)

    def rigged(*args, **kwargs):
        states = Tripwire.optimizer.state.values() if Tripwire.optimizer else ()
        step = 1 + max((int(state["step"]) for state in states), default=0)
        orders = list(Path(os.environ["SOLORL_TEST_FAULTS"]).glob(f"{place}-{step}-*"))
        if not orders or dist.get_rank() != 1:
            return original(*args, **kwargs)
        with Tripwire(orders[0], operations):
            return original(*args, **kwargs)

    setattr(owner, place, rigged)


if "SOLORL_TEST_FAULTS" in os.environ:
    from solorl.backends.local.learner import LocalLearner
    from solorl.backends.ray.fsdp.learner import ShardedLearner

    rig(LocalLearner, "sample", 100)
    rig(LocalLearner, "backward", 100)
    rig(ShardedLearner, "backward", 300)
    rig(dist, "all_reduce", 1)
