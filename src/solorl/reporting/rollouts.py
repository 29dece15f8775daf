"""The rollouts that the page lets you search: whole steps, and as many of them as fit."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, compress
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from solorl import durable
from solorl.reporting.excerpts import LONGEST_TEXT, clip, rounded, said, size
from solorl.reporting.reading import Rows, RunFiles, Study, mean, spread
from solorl.store import layout
from solorl.store.formats import read_rollouts

_BYTES = 5_000_000
_STEPS_IN_ALL, _STEPS_A_RUN = 240, 65
_SHORTEST_TEXT = 80
_TOKENIZER = "tokenizer.json"


@dataclass
class Shown:
    rows: Rows = field(default_factory=list)
    prompts: list[dict[str, Any]] = field(default_factory=list)
    """A row's `asked` is an index into these, which its group shares."""
    steps: int = 0
    notes: list[str] = field(default_factory=list)

    def add(self, pairs: list[tuple[dict[str, Any], dict[str, Any]]]) -> None:
        for asked, row in pairs:
            if self.prompts[-1:] != [asked]:
                self.prompts.append(asked)
            self.rows.append(row | {"asked": len(self.prompts) - 1})


def rollouts(study: Study) -> Shown:
    """Each run has an equal share of the room. Its texts are cut only as far as two of its steps need to fit."""
    shown, begun, load = Shown(), [run for run in study.runs if run.steps], cache(_load_tokenizer)
    for run in begun:
        room = _BYTES // len(begun)
        chosen: dict[int, Any] = {}
        most = max(2, min(_STEPS_A_RUN, _STEPS_IN_ALL // len(begun)))
        reader = _Reader(study, run, load(_tokenizer_text(run)))
        for step in _coarse_to_fine(spread(range(1, run.steps + 1), most)):
            try:
                found = read_rollouts(run.folder, step)
            except durable.Damaged:
                shown.notes.append(f"The journal of {run.name} is damaged at step {step:,}.")
                continue
            pairs = reader.within(found, room // (2 - len(chosen)) if len(chosen) < 2 else None)
            if _size(pairs) > room:
                break
            if len(pairs) < len(found):
                shown.notes.append(f"Of step {step:,} of {run.name}, {len(pairs):,} of {len(found):,} rollouts fit.")
            room, chosen[step] = room - _size(pairs), pairs
        shown.steps += sum(map(bool, chosen.values()))
        shown.add([pair for step in sorted(chosen) for pair in chosen[step]])
    return shown


def _coarse_to_fine(steps: list[int]) -> Iterator[int]:
    """The last, the first, the middle, the quarters and so on, so that any number of them spans the run."""
    levels = (spread(steps, 2**level + 1)[::-1] for level in range(len(steps).bit_length() + 1))
    return iter(dict.fromkeys(chain.from_iterable(levels)))


def _size(pairs: list[tuple[dict[str, Any], dict[str, Any]]]) -> int:
    step = Shown()
    step.add(pairs)
    return size([step.rows, step.prompts]) + 4 * len(pairs)


class _Reader:
    def __init__(self, study: Study, run: RunFiles, tokenizer: Tokenizer | None) -> None:
        self.where = {"arm": study.index(run.arm), "seed": str(run.seed)}  # JavaScript would round a long one
        self.tokenizer, self.prefill = tokenizer, run.manifest.get("recipe", {}).get("task", {}).get("prefill") or ""
        self.limit = LONGEST_TEXT

    def within(self, found: Rows, room: int | None) -> list[tuple[dict[str, Any], dict[str, Any]]]:
        spell = cache(lambda ids: self.tokenizer and self.tokenizer.decode(ids, skip_special_tokens=False))
        while True:
            pairs = [self._described(rollout, spell(tuple(rollout["prompt_ids"]))) for rollout in found]
            if room is None or _size(pairs) <= room:
                return pairs
            if self.limit > _SHORTEST_TEXT:
                self.limit //= 2
            else:
                found = found[: len(found) // 2]
            if not found:
                return []

    def _described(self, rollout: dict[str, Any], prompt: str | None) -> tuple[dict[str, Any], dict[str, Any]]:
        score, limit = rollout["score"], self.limit
        asked = {
            "question": clip(rollout["question"], limit),
            "prompt": clip(prompt, limit),
            "prefill": clip(self._prefill(rollout, prompt), limit),
            "reference": clip(rollout["reference"], limit // 8),
        }
        return asked, self.where | {
            "step": rollout["step"],
            **said(rollout, rollout["text"], limit),
            "prediction": clip(score["prediction"], limit // 8),
            "reward": rounded(score["reward"]),
            "terms": [[name, rounded(value)] for name, value in score["terms"].items()],
            "error": clip(score["error"], max(limit // 8, 200)),
            "correct": rounded(score["correct"]),
            "advantage": rounded(mean([*compress(rollout["advantages"] or (), rollout["action_mask"])] or [0])),
            "truncated": rollout["stop_reason"] == "length",
        }

    def _prefill(self, rollout: dict[str, Any], prompt: str | None) -> str:
        """The recipe's, or else the start of the reply that a row of the data gave."""
        text = rollout["text"]
        if self.prefill and text.startswith(self.prefill):
            return self.prefill
        if not (self.tokenizer and prompt):
            return ""
        given = text.removesuffix(self.tokenizer.decode(rollout["sampled_ids"]))
        return given if given != text and given.strip() and prompt.endswith(given) else ""


def _tokenizer_text(run: RunFiles) -> str:
    """The journal holds a prompt as ids. Until a run has saved its tokenizer, the model's own can spell them."""
    with suppress(OSError, ValueError, KeyError):
        if not (path := run.folder / layout.FINAL / _TOKENIZER).is_file():
            model = run.manifest["recipe"]["model"]
            if not (path := Path(name := model["tokenizer"] or model["name"], _TOKENIZER)).is_file():
                from huggingface_hub import try_to_load_from_cache

                path = Path(str(try_to_load_from_cache(name, _TOKENIZER, revision=model.get("revision"))))
        return path.read_text(encoding="utf-8")
    return ""


def _load_tokenizer(text: str) -> Tokenizer | None:
    with suppress(Exception):  # the library raises nothing narrower
        return Tokenizer.from_str(text)
    return None
