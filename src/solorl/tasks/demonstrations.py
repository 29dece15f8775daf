"""Demonstrations as ids, in the form that the same conversation would have as an episode of the task."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from solorl.errors import InputError
from solorl.records import Datum, Problem
from solorl.tasks import inspection
from solorl.tasks.agents.dialogue import Schemas
from solorl.tasks.files.conversations import Turn
from solorl.tasks.files.demonstrations import Demonstration, load_demonstrations
from solorl.tasks.files.reading import BadRow, quoted
from solorl.tasks.fitting import MAX_PROMPT_TOKENS
from solorl.tasks.prepared import PreparedTask
from solorl.tasks.prompting import BOX_INSTRUCTION, Prompter

_CHARACTERS_A_TOKEN = 32
"""Over a whole text, no tokenizer packs more. A longer one is refused without being encoded."""


class Example(NamedTuple):
    ids: np.ndarray
    mask: np.ndarray
    """True for the assistant's tokens."""

    @classmethod
    def of(cls, ids: Sequence[int], mask: Sequence[int]) -> Self:
        return cls(np.array(ids, "<i4"), np.array(mask, bool))

    def datum(self, weight: float) -> Datum:
        first = int(self.mask.argmax())
        ids, mask = tuple(self.ids.tolist()), tuple(self.mask[first:].astype(int).tolist())
        return Datum(ids[:first], ids[first:], mask, (0.0,) * len(mask), tuple(weight * each for each in mask))


@dataclass(frozen=True)
class Demonstrations:
    examples: list[Example]
    notes: list[str]
    first: str
    """Where the first is from."""

    @cached_property
    def digest(self) -> str:
        whole = hashlib.sha256()
        for example in self.examples:
            whole.update(b"%d:" % len(example.ids) + example.ids.tobytes() + example.mask.tobytes())
        return f"{len(self.examples)} demonstrations, {whole.hexdigest()[:16]}"

    @cached_property
    def longest(self) -> int:
        return max(len(example.ids) for example in self.examples)

    def introduction(self, tokenizer: Any) -> str:
        ids, mask = self.examples[0]
        parts = np.split(ids, np.flatnonzero(np.diff(mask)) + 1)
        texts = [tokenizer.decode(part.tolist(), clean_up_tokenization_spaces=False) for part in parts]
        marked = "".join(f"[[{text}]]" if place % 2 else text for place, text in enumerate(texts))
        return (
            f"The first of {len(self.examples):,} demonstrations ({self.first}), with what is trained on in [[ ]]:\n"
            + inspection.framed(marked, inspection.SHOWN_ENDS)
        )


def read_demonstrations(
    source: Any, completion_column: str | None, task: PreparedTask, context: int | None, embeddings: int
) -> Demonstrations:
    encoder = _Encoder(task, min(context or MAX_PROMPT_TOKENS, MAX_PROMPT_TOKENS), embeddings)
    examples, notes = load_demonstrations(source, task.settings, completion_column, encoder)
    return Demonstrations(examples, [*notes, *encoder.notes()], encoder.first)


class _Encoder:
    def __init__(self, task: PreparedTask, context: int, embeddings: int) -> None:
        self._task, self._chat, self._context, self._embeddings = task, task.chat, context, embeddings
        self._asks_for_a_box = task.wants_a_box and isinstance(task.train[0].prompt, str)
        closing = [token for token in self._chat.end_of_turn() if token in task.stop_ids]
        self._end = (closing or [token for token in task.stop_ids if token == task.chat.tokenizer.eos_token_id])[:1]
        self._held_out = {hash(task.prompt(problem).ids) for problem in task.eval}
        self._doubts: dict[str, list[str]] = {}
        self.first = ""

    def __call__(self, shown: Demonstration, where: str) -> Example:
        size = sum(len(str(turn)) for turn in (*shown.problem.messages, *shown.turns))
        if size > _CHARACTERS_A_TOKEN * self._context:
            raise self._too_long(f"{size:,} characters")
        try:
            ids, mask = self._encode(shown, where)
        except InputError as error:
            raise BadRow(str(error).rstrip("."), "Correct the row") from None
        if len(ids) > self._context:
            raise self._too_long(f"{len(ids):,} tokens")
        if (token := max(ids)) >= self._embeddings:
            text = quoted(self._chat.tokenizer.decode([token]))
            raise BadRow(f"the model has no embedding for the token {text}", "Remove it")
        if mask[0] or not any(mask):
            raise BadRow("the prompt or the reply has no tokens, so there is nothing to train on", "Fill it in")
        self.first = self.first or where
        return Example.of(ids, mask)

    def _too_long(self, size: str) -> BadRow:
        return BadRow(f"its {size} do not fit the model's context of {self._context:,}, and none is cut", "Shorten it")

    def _encode(self, shown: Demonstration, where: str) -> tuple[list[int], list[int]]:
        task, problem, schemas = self._task, shown.problem, shown.tools or self._task.tool_schemas
        prefill, prompter = task.settings.prefill, self._prompter(shown.problem, schemas)
        _, opening, thinking = prompter.prompt(problem)
        if hash(opening) in self._held_out:
            self._doubt("its prompt is also in the evaluation set, whose accuracy will then be too high", where)
        ids, mask, heard = [*opening], [0] * len(opening), list[Turn]()
        for number, turn in enumerate(shown.turns):
            if turn["role"] != "assistant":
                heard.append(turn)
                continue
            if number:
                prefill = "" if heard and heard[-1]["role"] == "tool" else task.settings.prefill
                bridge, thinking = task.dialogue.bridge(ids[-1], heard, schemas, prefill, prompter.options(problem))
                ids, mask, heard = [*ids, *bridge], mask + [0] * len(bridge), []
            reply = self._reply(turn, schemas, prefill, thinking, where)
            ids, mask = ids + reply, mask + [int("weight" not in turn)] * len(reply)
        return ids, mask

    def _reply(self, turn: Turn, schemas: Schemas, prefill: str, thinking: bool, where: str) -> list[int]:
        """`thinking` says that the template has opened a thought, which the reply must then close."""
        guarded: list[str] = []
        turn, dialogue = self._chat.guard(guarded, turn), self._task.dialogue
        text = dialogue.written(turn, schemas)
        if not (turn.get("tool_calls") and dialogue.own_format):
            if "reasoning_content" in turn or (thinking and "</think>" not in text):
                text = f"<think>\n{turn.get('reasoning_content', '')}\n</think>\n\n{text}"
            text = text.lstrip().removeprefix("<think>").removeprefix("\n") if thinking else text
        if not text.startswith(prefill):
            self._doubt("a reply does not begin with task.prefill, and is taught as what follows it", where)
        return self._chat.encode_guarded(text.removeprefix(prefill), guarded) + self._end

    def _prompter(self, problem: Problem, schemas: Schemas) -> Prompter:
        """As the task's, but adding nothing that the row has already."""
        settings, messages = self._task.settings, problem.messages
        question = next((turn["content"] for turn in reversed(messages) if turn["role"] == "user"), "")
        instruction = settings.instruction
        if instruction is None:
            instruction = BOX_INSTRUCTION * (self._asks_for_a_box and "\\boxed" not in question)
        systems = [turn["content"] for turn in messages if turn["role"] == "system"] + [*problem.columns.values()]
        changes: dict[str, Any] = {"instruction": "" if instruction in question else instruction}
        if settings.system and any(settings.system in str(text) for text in systems):
            changes["system"] = ""
        if self._chat.is_rendered(messages):
            changes |= {"system": "", "instruction": "", "examples": []}
        adaptations = ("system_column", "options_column") if settings.adapt_prompts else ()
        return Prompter(settings.model_copy(update=changes), self._task.dialogue, None, False, adaptations, schemas)

    def _doubt(self, doubt: str, where: str) -> None:
        self._doubts.setdefault(doubt, []).append(where)

    def notes(self) -> list[str]:
        return [
            f"{places[0]}{f' and {len(places) - 1:,} more' * (len(places) > 1)}: {doubt}."
            for doubt, places in self._doubts.items()
        ]
