"""A task made ready for one model: its problems, their prompts as ids, and the grading of sampled ids."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from solorl import plugins
from solorl.errors import InputError
from solorl.models import pretrained
from solorl.models.settings import ModelSettings
from solorl.records import Message, Problem, Reply, Tokens, fingerprint
from solorl.tasks.chat import Chat
from solorl.tasks.rewards import Rewards
from solorl.tasks.settings import TaskSettings
from solorl.tasks.splits import Split, load_splits
from solorl.tasks.task import Task, blaming, checked_prompt

BOX_INSTRUCTION = "Put your final answer in \\boxed{}."
_TOKENS_AROUND_A_MESSAGE = 32
_FITTED_QUESTIONS = 50_000


class Prompt(NamedTuple):
    problem: Problem
    ids: Tokens
    thinking: bool


class PreparedTask:
    def __init__(self, settings: TaskSettings, model: ModelSettings, max_tokens: int, columns: Collection[str]) -> None:
        """`columns` are those that the run needs beside the rewards' own."""
        self.settings = settings = settings.resolved()
        self.own = _own_task(settings.type)
        self._task_grades = self.own is not None and type(self.own).grade is not Task.grade
        self.rewards = Rewards(self._with_task_grader(settings) if self._task_grades else settings)
        needed = None if self.rewards.columns is None or self.own else {*self.rewards.columns, *columns}
        self.train, self.eval, self.notes = load_splits(settings, self.own, self.rewards.needs_reference, needed)

        config = pretrained.load_config(model)
        tokenizer = pretrained.load_tokenizer(model)
        _check_vocabulary(model, config, tokenizer)
        self.chat = Chat(tokenizer, settings.thinking, default_system=settings.system is None)
        self.stop_ids = pretrained.stop_ids(model, config, tokenizer)
        self.skipped = self.train.source.skipped + self.eval.source.skipped * (
            self.eval.source is not self.train.source
        )
        context = pretrained.context_length(config) or math.inf
        self.longest_prompt = 0
        """In tokens. A prompt that surely fits is encoded only if it is a tenth larger than all before it."""
        self.train, self.eval = (self._fitting(split, context, max_tokens) for split in (self.train, self.eval))

    @property
    def needs_ending(self) -> bool:
        """False where only the start of a reply is graded, so that reaching `max_tokens` does no harm."""
        return self._task_grades or self.settings.rewards != ["first_integer"]

    @property
    def wants_a_box(self) -> bool:
        return not self._task_grades and any(term in ("math", "think") for term in self.settings.rewards)

    def _with_task_grader(self, settings: TaskSettings) -> TaskSettings:
        def grade(completions: list[Any], task_problem: list[Problem]) -> list[float | None]:
            assert self.own
            texts = [text if isinstance(text, str) else text[-1]["content"] for text in completions]
            return [self.own.grade(*pair) for pair in zip(task_problem, texts, strict=True)]

        others = settings.rewards if "rewards" in settings.model_fields_set else []
        return settings.model_copy(update={"rewards": [grade, *others], "eval_reward": settings.eval_reward or "grade"})

    @cached_property
    def _task_identity(self) -> str | None:
        return plugins.identity(self.own) if self.own else None

    def identity(self) -> dict[str, Any]:
        prompting = self.settings.model_dump(include={"system", "examples", "instruction", "prefill", "thinking"})
        return {
            **self.chat.identity(),
            **{f"task.{key}": value for key, value in prompting.items()},
            "model.stop_ids": list(self.stop_ids),
            "task.type": self._task_identity,
            "task.train": self.train.digest,
            "task.eval": self.eval.digest,
            "task.rewards": self._reward_identity(),
        }

    def _reward_identity(self) -> dict[str, str]:
        terms = self.rewards.identity()
        if self._task_grades:
            terms["grade"] = f"{self._task_identity}, weight {self.settings.reward_weights.get('grade', 1.0)}"
        return terms

    def grader_identity(self) -> str:
        """Covers what decides correctness, and not the terms that only shape the reward."""
        terms = self._reward_identity()
        # Built-in terms differ only by name, and `think` judges as `math` does.
        judges = [
            [name.replace("think_accuracy", "math"), text.partition(", weight")[0]]
            for name, text in terms.items()
            if text.endswith(", judges")
        ]
        return fingerprint(judges or terms)

    def messages(self, problem: Problem) -> list[Message]:
        settings = self.settings
        asked = _own_prompt(self.own, problem) if self.own else problem.prompt
        turns = [{"role": "user", "content": asked}] if isinstance(asked, str) else [dict(turn) for turn in asked]
        instruction = settings.instruction
        if instruction is None:
            instruction = (
                BOX_INSTRUCTION if self.wants_a_box and isinstance(asked, str) and "\\boxed" not in asked else ""
            )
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

    def questions(self) -> Iterator[str]:
        """The training questions that a baseline is fitted on."""
        yield from map(question_of, self.train.sample(_FITTED_QUESTIONS))

    def prompt(self, problem: Problem) -> Prompt:
        return Prompt(problem, *self.chat.encode(self.messages(problem), self.settings.prefill))

    def reply(self, prompt: Prompt, sampled_ids: Tokens, finished: bool) -> Reply:
        """A closing stop id is left out of the text. The token that completes a stop string is text like any other."""
        closed = finished and any(token in self.stop_ids for token in sampled_ids[-1:])
        text = self.settings.prefill + self.chat.decode(prompt.ids, sampled_ids[:-1] if closed else sampled_ids)
        return Reply(self._for_grading(prompt.problem), text, finished, prompt.thinking, sampled_ids)

    def written_reply(self, problem: Problem, text: str) -> Reply:
        """A finished reply that no model sampled, with the ids that a reward function may count."""
        return Reply(self._for_grading(problem), text, sampled_ids=(*self.chat.tokenize(text), *self.stop_ids[:1]))

    def _for_grading(self, problem: Problem) -> Problem:
        """A task's `grade` is called as a reward function, and so gets the whole problem as a column."""
        return replace(problem, columns={**problem.columns, "task_problem": problem}) if self._task_grades else problem

    def _fitting(self, split: Split, context: float, max_tokens: int) -> Split:
        """Refuse, or count and drop, the problems whose prompt and longest reply do not fit the context."""
        # A token is at least a byte, so most prompts are cleared by their size without being encoded.
        fixed = math.inf if self.own else len(self.prompt(Problem("", "?")).ids)
        fits, accepted_roles = np.ones(len(split), bool), set[tuple[str, ...]]()
        largest = 0
        for index, problem in enumerate(split):
            messages = problem.messages
            size = sum(len(message["content"].encode()) + _TOKENS_AROUND_A_MESSAGE for message in messages)
            roles = tuple(message["role"] for message in messages)
            if fixed + size + max_tokens < context and roles in accepted_roles and size <= 1.1 * largest:
                continue
            try:
                length = len(self.prompt(problem).ids)
            except InputError as error:
                raise InputError(f"{split.where(index)}: {error}") from error
            accepted_roles.add(roles)
            fits[index] = length + max_tokens <= context
            if fits[index]:
                largest, self.longest_prompt = max(largest, size), max(self.longest_prompt, length)
            if not (fits[index] or (self.settings.skip_invalid and (index < len(split) - 1 or fits.any()))):
                skipping = ", or set task.skip_invalid = true to leave such problems out" * (
                    not self.settings.skip_invalid
                )
                raise InputError(
                    f"{split.where(index)}: the prompt's {length:,} tokens and sampling.max_tokens = {max_tokens:,} "
                    f"do not fit the model's context of {context:,}. Lower sampling.max_tokens or shorten the prompt"
                    f"{skipping}."
                )
        if dropped := int((~fits).sum()):
            self.skipped += dropped
            self.notes.append(f"Skipped {dropped:,} problems that do not fit the context of {context:,} tokens.")
        return split.keep(fits)


def question_of(problem: Problem) -> str:
    asked: Sequence[str] = [message["content"] for message in problem.messages if message["role"] == "user"]
    return asked[-1] if asked else problem.messages[-1]["content"]


def _check_vocabulary(model: ModelSettings, config: Any, tokenizer: Any) -> None:
    """Added tokens are not counted, since some models ship one that they have no embedding for."""
    size = getattr(config.get_text_config(), "vocab_size", None)
    if size and tokenizer.vocab_size > size:
        raise InputError(
            f"model.tokenizer: {model.tokenizer or model.name} has {tokenizer.vocab_size:,} tokens, and the model only "
            f"{size:,}. Give the tokenizer that the model was trained with."
        )


def _own_task(given: Any) -> Task | None:
    task = plugins.load(given) if plugins.is_reference(given) else given
    if isinstance(task, type) and issubclass(task, Task):
        with blaming(f"{task.__name__}()"):
            task = task()
    if task is not None and not isinstance(task, Task):
        raise InputError(f"task.type: {given} is not a solorl.Task. For a built-in task, set task.name.")
    return task


def _own_prompt(task: Task, problem: Problem) -> str | tuple[Message, ...]:
    method = f"{type(task).__name__}.prompt"
    with blaming(method):
        asked = task.prompt(problem)
    return checked_prompt(asked, method)
