"""Samples from a vLLM server, which holds one of a run's adapters at a time."""

import re
import secrets
import shutil
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from solorl import progress
from solorl.backends.stop_strings import StopStrings
from solorl.backends.vllm import completions
from solorl.backends.vllm.connection import Call, Connection, ServerLost
from solorl.errors import InputError
from solorl.records import Decoding, Request, Sample, fingerprint

_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""What `--max-lora-rank` may be."""


class VllmSampler:
    """Every request names an adapter, also before training: on a CPU, the base model can get a neighbour's."""

    def __init__(self, connection: Connection, folder: Path, run: Path, model: str, tokenizer: Any) -> None:
        """Adapters are put in `folder`. `run` tells them from those of other runs, and `model` is for messages."""
        self.connection, self.folder, self.model, self.tokenizer = connection, folder.absolute(), model, tokenizer
        self._prefix = f"solorl-{fingerprint([socket.gethostname(), run.resolve()])}-"
        self._adapter: str | None = None
        self._version: int | None = None
        self.base: dict[str, Any] = {}
        """The server's card of its model."""

    def connect(self, longest: int) -> None:
        """Start afresh, with a server that has room for sequences of `longest` tokens."""
        self._adapter = self._version = None
        self._names()
        self._require_context(longest)

    def _names(self) -> list[str]:
        call = self.connection.ask("/v1/models")
        assert call.answer is not None
        if call.answer.is_server_error:
            raise ServerLost(call.complaint)
        try:
            cards = call.answer.json()["data"]
            self.base = [card for card in cards if card.get("max_model_len")][0]  # noqa: RUF015
            return [str(card["id"]) for card in cards]
        except (AttributeError, LookupError, TypeError, ValueError):
            raise InputError(
                f"sampler.base_url: {self.connection.url} does not list its models as vLLM does ({call.complaint}). "
                "Give the address that `vllm serve` prints."
            ) from None

    def _require_context(self, tokens: int) -> None:
        """vLLM would shorten the reply and say nothing."""
        if tokens > self.base["max_model_len"]:
            raise self.refusal(
                f"has a context of {self.base['max_model_len']:,} tokens, and a prompt with its reply may take "
                f"{tokens:,}",
                f"--max-model-len {tokens}, or lower sampling.max_tokens",
            )

    def refusal(self, fault: str, flags: str) -> InputError:
        return InputError(f"The vLLM server at {self.connection.url} {fault}. Start it with {flags}.")

    def other_model(self, evidence: str, otherwise: str = "") -> InputError:
        served = f"{self.base.get('root') or self.base['id']!s:.200}"
        fault = f"does not compute the model of model.name: {evidence}. It serves {served!r}"
        return self.refusal(fault, f"`vllm serve {self.model}` (--model){otherwise}")

    def load(self, version: int, write: Callable[[Path], None]) -> None:
        """Sample from this version from now on. Unless the server has it, `write` fills an empty folder with it."""
        names = self._names()
        if self._adapter and self._adapter not in names:
            raise ServerLost("it has been started again")
        if version == self._version:
            return
        self._unload(names)
        # The server's prefix cache goes by name and folder, and outlives an adapter, so neither is ever used again.
        name = f"{self._prefix}{version}-{secrets.token_hex(4)}"
        try:
            (self.folder / name).mkdir(parents=True)
        except OSError as error:
            raise InputError(f"Cannot write to {self.folder}: {error.strerror}. Set another sampler.folder.") from None
        write(self.folder / name)
        call = self.connection.ask("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(self.folder / name)})
        assert call.answer is not None
        if not call.answer.is_success:
            self.connection.ask("/health")
            raise self._not_loaded(call, name)
        self._adapter, self._version = name, version

    def _not_loaded(self, call: Call, name: str) -> InputError:
        assert call.answer is not None
        if rank := re.search(r"rank (\d+) is greater", call.complaint):
            enough = next((allowed for allowed in _RANKS if allowed >= int(rank[1])), None)
            fault = f"takes no adapter of rank {rank[1]} ({call.complaint})"
            return self.refusal(fault, f"--max-lora-rank {enough or _RANKS[-1]}, or lower model.lora_rank")
        if call.answer.status_code == 404 and name in call.answer.text:
            return InputError(
                f"The vLLM server at {self.connection.url} cannot see {self.folder}. "
                "Set sampler.folder to a folder that it has under the same path."
            )
        if call.answer.status_code in (404, 405) or re.search(
            "(?i)not enabled|enable.lora|lora_manager", call.complaint
        ):
            flags = "--enable-lora, and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 in its environment"
            return self.refusal(f"takes no adapters ({call.complaint})", flags)
        return self.other_model(f"it cannot load that model's adapter ({call.complaint})")

    def sample(self, requests: Sequence[Request], decoding: Decoding) -> list[Sample]:
        assert self._adapter
        bodies = [completions.body_of(self._adapter, request, decoding) for request in requests]
        self._require_context(max((len(body["prompt"]) + body["max_tokens"] for body in bodies), default=0))
        calls = [Call("/v1/completions", body) for body in bodies]
        progress.follow(calls, "rollouts", lambda call: call.answer)
        self.connection.send(calls)
        if failed := next((call for call in calls if call.answer is not None and not call.answer.is_success), None):
            raise self._not_sampled(failed)
        should_stop = StopStrings(self.tokenizer, decoding.stop_texts) if decoding.stop_texts else None
        try:
            choices = [call.answer.json()["choices"][0] for call in calls if call.answer is not None]
            samples = [completions.sample_of(choice, decoding.stop_ids, should_stop) for choice in choices]
        except (LookupError, TypeError, ValueError):
            raise InputError(
                f"The server at {self.connection.url} does not give token ids with their log-probabilities. "
                "Upgrade vLLM: solorl is tested with 0.32."
            ) from None
        for body, sample in zip(bodies, samples, strict=True):
            if sample.stop_reason == "length" and len(sample.sampled_ids) != body["max_tokens"]:
                fault = f"ended a reply after {len(sample.sampled_ids)} of {body['max_tokens']} tokens"
                raise self.refusal(fault, "--generation-config vllm, and no max_new_tokens of its own")
        return samples

    def _not_sampled(self, call: Call) -> Exception:
        assert call.answer is not None
        if call.answer.is_server_error or call.answer.status_code == 404:
            return ServerLost(call.complaint)
        if "vocab" in call.complaint:
            return self.other_model(f"it lacks that model's tokens ({call.complaint})")
        return self.refusal(f"refused a request ({call.complaint})", "the flags in solorl's docs/vllm.md")

    def _unload(self, names: Sequence[str]) -> None:
        """Also what a killed attempt left. Folders go last: a request for an adapter without one ends the server."""
        self._adapter = self._version = None
        for name in names:
            if name.startswith(self._prefix):
                self.connection.ask("/v1/unload_lora_adapter", {"lora_name": name})
        self._remove_folders()

    def _remove_folders(self) -> None:
        for path in self.folder.glob(f"{self._prefix}*"):
            shutil.rmtree(path, ignore_errors=True)

    def close(self, seconds: float) -> None:
        """After abandoned requests, the adapter stays where it is until the run goes on."""
        if self.connection.drained:
            self.connection.cancelled.clear()
            self.connection.deadline_seconds = min(seconds, self.connection.deadline_seconds)
            with suppress(InputError, ServerLost):
                self._unload(self._names() if self._adapter else ())
            self._remove_folders()
