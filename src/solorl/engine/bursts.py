"""Decoding several tokens with no word between the host and the device, which is what keeps a GPU busy."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from solorl.engine.base import BurstDecoder, Engine
from solorl.engine.head import require_finite

_FEWEST_REPLAYS = 4
"""Recording a graph costs about as much as a few steps."""


class Burst(NamedTuple):
    """By step and then by row: the tokens drawn, their log-probabilities, and the states that they were drawn from."""

    tokens: list[list[int]]
    logprobs: list[list[float]]
    hidden: Tensor


def run_burst(
    engine: Engine, decoder: BurstDecoder, tokens: list[int], uniforms: np.ndarray, temperature: float
) -> Burst:
    """Go on from each row's last token, past any stop. uniforms: [steps, rows, 2], for which room has been reserved."""
    steps, rows, _ = uniforms.shape
    current, numbers, number = engine.tensor(tokens), engine.tensor(uniforms), engine.tensor([0])
    drawn, logprobs = current.new_empty(steps, rows), current.new_empty(steps, rows, dtype=torch.float32)
    states = logprobs.new_empty(steps, rows, engine.head.layer.weight.shape[1])

    # A graph replays the device's work and none of Python's, so all that changes between steps is in these tensors.
    def step() -> None:
        hidden = decoder.step(current)
        chosen, values = engine.head.draw_each(hidden, numbers.index_select(0, number)[0], temperature)
        for record, latest in (drawn, chosen), (logprobs, values), (states, hidden.float()):
            record.index_copy_(0, number, latest[None])
        current.copy_(chosen)
        number.add_(1)

    if engine.graphs and steps > _FEWEST_REPLAYS:
        repeat_as_graph(step, steps, engine.device)
    else:
        for _ in range(steps):
            step()
    require_finite(logprobs)
    return Burst(drawn.tolist(), logprobs.tolist(), states)


def repeat_as_graph(step: Callable[[], None], count: int, device: torch.device) -> None:
    """The first step runs as it is, on the stream that records, so that libraries set themselves up beforehand."""
    with torch.cuda.device(device):
        graph, aside = torch.cuda.CUDAGraph(), _recording_stream(torch.cuda.current_device())
        aside.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(aside):
            step()
        with torch.cuda.graph(graph, stream=aside, capture_error_mode="thread_local"):
            step()  # recorded, and not run
        torch.cuda.current_stream().wait_stream(aside)
        for _ in range(count - 1):
            graph.replay()
        torch.cuda.current_stream().synchronize()  # the graph's memory goes with it


@functools.cache
def _recording_stream(device: int) -> torch.cuda.Stream:
    """cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)
