"""From a problem to what the model is sent: the system prompt, the examples, the question and the prefill."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

from solorl.errors import InputError
from solorl.records import Message, Problem, Tokens
from solorl.tasks.agents.dialogue import Dialogue, Schemas
from solorl.tasks.agents.world import Opening
from solorl.tasks.files.companions import template_options, with_system
from solorl.tasks.settings import TaskSettings
from solorl.tasks.task import Task, blaming, checked_prompt

BOX_INSTRUCTION = "Put your final answer in \\boxed{}."
Instead = str | list[Message] | None
"""An environment's opening, which takes the place of a problem's prompt."""


class Prompt(NamedTuple):
    problem: Problem
    ids: Tokens
    thinking: bool


class Prompter:
    def __init__(
        self,
        settings: TaskSettings,
        dialogue: Dialogue,
        own: Task | None,
        wants_a_box: bool,
        adaptations: Collection[str],
        schemas: Schemas,
    ) -> None:
        """`adaptations` are those that the data asks for."""
        self.settings, self.chat, self.own = settings, dialogue.chat, own
        self._dialogue, self._schemas = dialogue, schemas
        self._wants_a_box, self._adaptations = wants_a_box, adaptations

    def posed(self, problem: Problem) -> Problem:
        """With the prompt that the user's task gives it."""
        if not self.own:
            return problem
        with blaming(method := f"{type(self.own).__name__}.prompt"):
            given = self.own.prompt(problem)
        return replace(problem, prompt=checked_prompt(given, method))

    def asked(self, problem: Problem, instead: Instead = None) -> list[Message]:
        """The problem's own messages."""
        return self._asked(problem, instead)[0]

    def _asked(self, problem: Problem, instead: Instead) -> tuple[list[Message], bool]:
        """Also whether the question is plain text."""
        asked = self.posed(problem).prompt if instead is None else instead
        turns = [{"role": "user", "content": asked}] if isinstance(asked, str) else [dict(turn) for turn in asked]
        if "system_column" in self._adaptations and not self.chat.is_rendered(turns):
            turns = with_system(turns, problem.columns)
        return turns, isinstance(asked, str)

    def options(self, problem: Problem) -> dict[str, Any]:
        return template_options(problem.columns) if "options_column" in self._adaptations else {}

    def messages(self, problem: Problem, instead: Instead = None) -> list[Message]:
        settings = self.settings
        turns, plain = self._asked(problem, instead)
        if self.chat.is_rendered(turns):
            if key := next((key for key in ("system", "examples", "instruction") if getattr(settings, key)), None):
                raise InputError(
                    f"the prompt is in the model's chat template already, so task.{key} has no place in it. Remove "
                    "that key, or give the plain question."
                )
            return turns
        instruction = settings.instruction
        if instruction is None:
            instruction = BOX_INSTRUCTION * (self._wants_a_box and plain and "\\boxed" not in turns[-1]["content"])
        suffix = f"\n\n{instruction}" if instruction else ""
        for turn in [turn for turn in turns if turn["role"] == "user"][-1:]:
            turn["content"] += suffix
        opening = [turns.pop(0)] if turns[0]["role"] == "system" and len(turns) > 1 else []
        if settings.system:
            opening = [{"role": "system", "content": "\n\n".join([settings.system, *(m["content"] for m in opening)])}]
        for example in settings.examples:
            opening.append({"role": "user", "content": example.question + suffix})
            opening.append({"role": "assistant", "content": example.answer})
        return opening + turns

    def prompt(self, problem: Problem, opening: Opening | None = None) -> Prompt:
        instead, schemas = opening or (None, self._schemas)
        messages, options = self.messages(problem, instead), self.options(problem)
        return Prompt(problem, *self._dialogue.opening(messages, schemas, self.settings.prefill, options))

    def opening(self, problem: Problem) -> str:
        """The start of the reply, which is written for the model."""
        continued = "continued" in self.chat.adaptations and self.chat.opening(self.asked(problem))
        return (continued or "") + self.settings.prefill
