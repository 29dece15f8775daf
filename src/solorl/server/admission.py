"""Checks a request against the served model and the limits, before it can share a batch with others."""

import secrets
from pathlib import Path

from solorl.algorithms.losses import BOUNDS
from solorl.backends.protocol import Decoding
from solorl.errors import InputError
from solorl.records import Tokens, derive_seed
from solorl.server import schemas, wire
from solorl.server.batching import SampleCall
from solorl.server.hosting import Host
from solorl.server.jobs import ForwardRequest, SamplingParams
from solorl.server.limits import Limits, too_large

_MOST_SAMPLES, _LONGEST_STOP = 1024, 1024


def seed_from(given: int | None) -> int:
    return secrets.randbits(63) if given is None else given % (1 << 64)


class Admission:
    def __init__(self, name: str, host: Host, limits: Limits) -> None:
        self.host, self.limits = host, limits
        # A folder goes by its full path, from which clients load the tokenizer.
        self.name = str(Path(name).resolve()) if Path(name).exists() else name
        self._names = {Path(name), Path(self.name), Path(name).absolute()}
        self.longest = min(host.context or limits.sequence_tokens, limits.sequence_tokens)

    def base_model(self, name: str | None) -> None:
        if name is not None and Path(name) not in self._names:
            raise InputError(f"This server has only the model {self.name}, not {name!r:.200}.")

    def _sequence(self, tokens: Tokens, more: int = 0) -> None:
        if len(tokens) + more > self.longest:
            raise too_large("Tokens in one sequence, max_tokens included", len(tokens) + more, self.longest)
        if not tokens or min(tokens) < 0 or max(tokens) >= self.host.vocabulary:
            raise InputError(f"A sequence needs at least one token, and ids from 0 to {self.host.vocabulary - 1}.")

    def _total(self, tokens: int) -> None:
        if tokens > self.limits.request_tokens:
            raise too_large("Tokens in one request", tokens, self.limits.request_tokens)

    def scoring(self, body: bytes) -> ForwardRequest:
        scoring = wire.read_scoring(body, BOUNDS)
        self._total(sum(len(example.inputs) for example in scoring.examples))
        for example in scoring.examples:
            self._sequence(example.inputs)
            self._sequence(example.targets)
        return scoring

    def sample(self, request_id: str, body: schemas.Sample, for_update: bool) -> tuple[SamplingParams, SampleCall]:
        params, prompt = body.sampling_params, tuple(token for chunk in body.prompt.chunks for token in chunk.tokens)
        max_tokens = params.max_tokens or max(1, self.longest - len(prompt))
        self._sequence(prompt, max_tokens)
        if body.num_samples > _MOST_SAMPLES:
            raise too_large("num_samples", body.num_samples, _MOST_SAMPLES)
        self._total(body.num_samples * (len(prompt) + max_tokens))

        stops = [params.stop] if isinstance(params.stop, str) else params.stop or []
        texts = tuple(stop for stop in stops if isinstance(stop, str))
        if not all(0 < len(text) <= _LONGEST_STOP for text in texts):
            raise InputError(f"sampling_params.stop: a stop string has 1 to {_LONGEST_STOP} characters.")
        ids = self.host.stop_ids if params.stop is None or texts else tuple(s for s in stops if isinstance(s, int))
        decoding = Decoding(max_tokens, params.temperature, ids, for_update=for_update, stop_texts=texts)

        seed = seed_from(params.seed)
        seeds = [seed, *(derive_seed(seed, number) for number in range(1, body.num_samples))]
        scored = min(len(prompt) - 1, body.prompt_logprobs_last_n or len(prompt)) if body.prompt_logprobs else None
        drawing = SamplingParams(decoding, params.top_k, params.top_p)
        return drawing, SampleCall(request_id, body.seq_id, prompt, seeds, scored)
