"""Keeps workers in step. Every pass gathers weights from all of them, so all must make equally many."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from solorl.backends.ray.fsdp.loading import layers_of
from solorl.engine.base import Forward, Scored, replaced_forwards
from solorl.engine.options import EngineOptions
from solorl.engine.scheduler import generate
from solorl.engine.selection import choose_engine
from solorl.engine.tape import Tape
from solorl.records import Decoding, Request, Sample, Tokens

_FILLER = Scored((0, 0), (0,))


class Lockstep:
    """An engine on a sharded model. All workers call the same methods in the same order, each with its own work.

    Before each pass they tell each other whether any has work left. One that has none runs a filler, with no weight
    in the loss, until all are done. Nobody can plan that ahead, since a reply's length is known only at its end.
    """

    def __init__(self, root: Any, settings: EngineOptions, device: torch.device) -> None:
        self.root, self.device = root, device
        self.model = root.policy.get_base_model() if hasattr(root.policy, "get_base_model") else root.policy
        self._filling = False
        self._first_layer().register_forward_pre_hook(self._announce, prepend=True)
        with self._together(), torch.no_grad():
            self.engine = root(lambda: choose_engine(self.model, settings))
            # An operation with no fixed order on a GPU would raise in mid-pass. The tuned path has none.
            self.engine.ordered = self.engine.path == "tuned"
            if transform := self.engine.head.transform:
                output = root(lambda: self.model.base_model(input_ids=self.engine.tensor([[0]]), use_cache=False))
                self.engine.head.transform = partial(self._without_layers, transform, output)
            vars(self.engine)["forwards"] = partial(self._forwards, self.engine.forwards)

    def sample(self, requests: Sequence[Request], decoding: Decoding, should_stop: Any) -> list[Sample]:
        with self._together(), torch.no_grad():
            return self.root(lambda: generate(self.engine, requests, decoding, should_stop=should_stop))

    def logprobs(
        self, items: Sequence[Scored], temperature: float, loss: Callable[[int, Tensor], Tensor] | None = None
    ) -> tuple[list[list[float]], float]:
        """As the engine's. Each worker ends with its own rows of the gradient of all workers' losses."""
        with self._together(backward=loss is not None):
            return self.engine.logprobs(items, temperature, loss)

    @torch.no_grad()
    def _first_layer(self) -> Any:
        """The first to run, which a vision tower's never do. FSDP makes its buffers now, outside inference mode."""
        called: list[Any] = []
        hooks = [layer.register_forward_hook(lambda layer, *_: called.append(layer)) for layer in layers_of(self.model)]
        self.root(lambda: self.model(input_ids=torch.tensor([_FILLER.inputs], device=self.device), use_cache=False))
        for hook in hooks:
            hook.remove()
        return called[0]

    def _forwards(self, forwards: Callable, sequences: Sequence[Tokens], tape: Tape | None) -> Iterator[Forward]:
        """The engine's passes, each as a call of the root, which a backward pass leaves sharded."""
        passes = forwards(sequences, tape)

        def advance() -> Forward | None:
            forward = next(passes, None)
            return forward and forward._replace(hidden=forward.hidden.clone())  # FSDP's hooks can be lost on a view

        while forward := self.root(advance):
            yield forward

    def _without_layers(self, transform: Callable[[Tensor], Tensor], output: Any, hidden: Tensor) -> Tensor:
        """A head may run the whole model, only to learn what it does to its logits. That must not count as a pass."""
        with replaced_forwards([(self.model.base_model, lambda *_, **__: output)]):
            return transform(hidden)

    @contextmanager
    def _together(self, backward: bool = False) -> Iterator[None]:
        yield
        self._filling = True
        while self._anyone_works():
            self.engine.logprobs([_FILLER], 1.0, (lambda _, values: 0 * values.sum()) if backward else None)
        self._filling = False
        self.root.reshard()

    def _announce(self, *_: Any) -> None:
        if not self._filling:
            self._anyone_works()

    def _anyone_works(self) -> bool:
        with torch.inference_mode(False):
            working = torch.tensor([int(not self._filling)], device=self.device)
            dist.all_reduce(working)
        return bool(working.item())
