"""A task made ready for one model: its problems, their prompts as ids, and the grading of sampled ids."""

from collections.abc import Collection, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

from solorl import plugins
from solorl.errors import InputError
from solorl.models import pretrained
from solorl.models.settings import ModelSettings
from solorl.records import Message, Problem, Reply, Tokens, fingerprint
from solorl.tasks import inspection
from solorl.tasks.adaptations import ADAPTATIONS, IDENTITY_KEY
from solorl.tasks.agents.agent import Agent, with_numbered_problems
from solorl.tasks.agents.dialogue import Dialogue
from solorl.tasks.agents.reasoning_gym import ReasoningGym
from solorl.tasks.agents.world import Down, first_opening
from solorl.tasks.chat import Chat
from solorl.tasks.fitting import Fitting
from solorl.tasks.prompting import Prompt, Prompter
from solorl.tasks.rewards import Rewards
from solorl.tasks.settings import TaskSettings
from solorl.tasks.splits import Split, load_splits
from solorl.tasks.task import Task, blaming
from solorl.tasks.testable import with_sound_tests

_FITTED_QUESTIONS = 50_000


class PreparedTask:
    def __init__(
        self,
        settings: TaskSettings,
        model: ModelSettings,
        max_tokens: int,
        columns: Collection[str],
        needs_validation: bool = False,
    ) -> None:
        """`columns` are those that the run needs beside the rewards' own."""
        self.settings = settings = settings.resolved()
        self.own = ReasoningGym(settings) if settings.from_gym and settings.type is None else _own_task(settings.type)
        self._task_grades = self.own is not None and type(self.own).grade is not Task.grade
        self.rewards = Rewards(self._with_task_grader(settings) if self._task_grades else settings)
        self.agent = (
            Agent(settings, self.rewards, self.own) if settings.tools or settings.environment is not None else None
        )
        plays = self.agent is not None and self.agent.has_environment
        self.rewards.judged |= plays
        needed = None if self.rewards.columns is None or self.own or plays else {*self.rewards.columns, *columns}
        # A task that writes its own prompts places the columns itself.
        own_prompts = self.own is not None and type(self.own).prompt is not Task.prompt
        reading = settings.model_copy(update={"adapt_prompts": False}) if own_prompts else settings
        reading = with_numbered_problems(reading) if self.agent and self.agent.numbered else reading
        splits = load_splits(reading, self.own, self.rewards.needs_reference, needed, needs_validation)
        splits, untestable = with_sound_tests(splits, settings.skip_invalid) if self.rewards.runs_code else (splits, 0)
        self.train, self.eval, self.validation, self.eval_sets, self.notes = splits
        sources = {id(split.source): split.source for split in self._splits()}.values()
        self.skipped = untestable + sum(source.skipped for source in sources)
        self._adaptations = {name for source in sources for name in source.adaptations}

        config = pretrained.load_config(model)
        self.chat = self._chat(model, config)
        self.stop_ids = self._stop_ids(model, config)
        self.dialogue = Dialogue(self.chat, self.stop_ids)
        self.tool_schemas = [tool.schema for tool in self.agent.tools.values()] if self.agent else []
        self.prompter = Prompter(
            settings, self.dialogue, self.own, self.wants_a_box, self._adaptations, self.tool_schemas
        )
        self.longest_prompt = self._keep_what_fits(config, max_tokens)
        self.adaptations = sorted(self._adaptations | self.chat.adaptations)
        """The names of the `ADAPTATIONS` that this task needs on this model."""
        self.notes += self._findings(columns)

    def _splits(self) -> list[Split]:
        return [
            split for split in (self.train, self.eval, self.validation, *self.eval_sets.values()) if split is not None
        ]

    def on_validation(self) -> "PreparedTask":
        """The same task, evaluated on its validation problems."""
        assert self.validation
        task = copy(self)
        task.eval, task.eval_sets = self.validation, {}
        return task

    def _chat(self, model: ModelSettings, config: Any) -> Chat:
        settings, tokenizer = self.settings, pretrained.load_tokenizer(model)
        _check_vocabulary(model, config, tokenizer)
        if (
            settings.adapt_prompts
            and not tokenizer.chat_template
            and (template := pretrained.processor_template(model))
        ):
            tokenizer.chat_template = template
            self._adaptations.add("template_file")
        return Chat(tokenizer, settings.thinking, settings.system is None, settings.adapt_prompts)

    def _stop_ids(self, model: ModelSettings, config: Any) -> Tokens:
        declared = pretrained.stop_ids(model, config, self.chat.tokenizer)
        closing = self.chat.end_of_turn() if self.settings.adapt_prompts else []
        if not closing or set(closing) & set(declared) or closing[0] >= (_embeddings(config) or closing[0] + 1):
            return declared
        self._adaptations.add("end_of_turn")
        return tuple(sorted([*declared, closing[0]]))

    def _keep_what_fits(self, config: Any, max_tokens: int) -> int:
        """Drop the problems that are too long, where that is allowed, and return the longest prompt's tokens."""
        fitting = Fitting(self.prompter, pretrained.context_length(config), max_tokens, _embeddings(config))
        self.longest_request = fitting.context - max_tokens
        """The most tokens that a turn may begin from."""
        before = sum(map(len, self._splits()))
        self.train, self.eval = (fitting.kept(split, self.settings.skip_invalid) for split in (self.train, self.eval))
        self.validation = self.validation and fitting.kept(self.validation, self.settings.skip_invalid)
        self.eval_sets = {name: fitting.kept(each, self.settings.skip_invalid) for name, each in self.eval_sets.items()}
        if dropped := before - sum(map(len, self._splits())):
            self.skipped += dropped
            self.notes.append(
                f"Skipped {dropped:,} problems that do not fit the context of {fitting.context:,} tokens."
            )
        self.notes += [f"{where}: {doubt}." for doubt, where in fitting.notes.items()]
        earlier_turns = max_tokens * (self.agent.max_turns - 1) if self.agent else 0
        return min(fitting.longest_prompt + earlier_turns, self.longest_request)

    def _findings(self, columns: Collection[str]) -> Iterator[str]:
        splits = self._splits()
        if self.settings.thinking is not None and self.chat.ignores("enable_thinking"):
            yield "task.thinking does nothing, since the model's chat template has no enable_thinking."
        if self.tool_schemas and self.dialogue.passes_over_own_format:
            yield "solorl cannot read this chat template's format for calls, so tools are offered in another."
        code = [self.own, *self.rewards.own_code, *(self.agent.code if self.agent else ())]
        yield from inspection.unseen_notes(splits, code, columns)
        yield from inspection.unpayable_notes(splits, self.rewards)

    def shown(self, problem: Problem) -> str:
        """The prompt as the model will see it, with the template's tokens."""
        try:
            opening = first_opening(self.agent, self.prompter.posed(problem)) if self.agent else None
        except Down as error:  # without its text, which may quote a key
            return f"[The environment gave no opening: {type(error.__cause__).__name__}]"
        return self.chat.spelled(self.prompter.prompt(problem, opening).ids)

    def introduction(self) -> str:
        """What is said before any training."""
        adapted = "".join(f"\n  Here {ADAPTATIONS[name]}." for name in self.adaptations if name != "columns")
        prompt = inspection.framed(self.shown(self.train[0]), inspection.SHOWN_ENDS)
        return f"The first prompt ({self.train.where(0)}), as the model will see it:\n{prompt}{adapted}"

    @property
    def needs_ending(self) -> bool:
        """False where only the start of a reply is graded, so that reaching `max_tokens` does no harm."""
        return self._task_grades or self._graders != ["first_integer"]

    @property
    def wants_a_box(self) -> bool:
        return not self._task_grades and any(term in ("math", "think") for term in self._graders)

    @property
    def _graders(self) -> list[Any]:
        return self.settings.rewards or [self.settings.eval_reward or ""]

    def _with_task_grader(self, settings: TaskSettings) -> TaskSettings:
        def grade(completions: list[Any], task_problem: list[Problem]) -> list[float | None]:
            assert self.own
            texts = [text if isinstance(text, str) else text[-1]["content"] for text in completions]
            return [self.own.grade(*pair) for pair in zip(task_problem, texts, strict=True)]

        others = settings.rewards if "rewards" in settings.model_fields_set else []
        return settings.model_copy(update={"rewards": [grade, *others], "eval_reward": settings.eval_reward or "grade"})

    @cached_property
    def _task_identity(self) -> str | None:
        if isinstance(self.own, ReasoningGym):
            return self.own.identity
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
            **(self.agent.identity if self.agent else {}),
            **({IDENTITY_KEY: self.adaptations} if self.adaptations else {}),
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
        environment = self.agent.environment_identity if self.agent else None
        return fingerprint([judges or terms, environment] if environment else judges or terms)

    def messages(self, problem: Problem) -> list[Message]:
        return self.prompter.messages(problem)

    def questions(self) -> Iterator[str]:
        """The training questions that a baseline is fitted on."""
        yield from map(question_of, self.train.sample(_FITTED_QUESTIONS))

    def prompt(self, problem: Problem) -> Prompt:
        return self.prompter.prompt(problem)

    def reply(self, prompt: Prompt, sampled_ids: Tokens, finished: bool, written: str | None = None) -> Reply:
        """A closing stop id is left out of the text. The token that completes a stop string is text like any other."""
        closed = finished and any(token in self.stop_ids for token in sampled_ids[-1:])
        text = self.prompter.opening(prompt.problem) if written is None else written
        text += self.chat.decode(prompt.ids, sampled_ids[:-1] if closed else sampled_ids)
        return Reply(self._for_grading(prompt.problem), text, finished, prompt.thinking, sampled_ids)

    def written_reply(self, problem: Problem, text: str) -> Reply:
        """A finished reply that no model sampled, with the ids that a reward function may count."""
        return Reply(self._for_grading(problem), text, sampled_ids=(*self.chat.tokenize(text), *self.stop_ids[:1]))

    def _for_grading(self, problem: Problem) -> Problem:
        """A task's `grade` is called as a reward function, and so gets the whole problem as a column."""
        return replace(problem, columns={**problem.columns, "task_problem": problem}) if self._task_grades else problem


def question_of(problem: Problem) -> str:
    asked: Sequence[str] = [message["content"] for message in problem.messages if message["role"] == "user"]
    return asked[-1] if asked else problem.messages[-1]["content"]


def _embeddings(config: Any) -> int | None:
    return getattr(config.get_text_config(), "vocab_size", None)


def _check_vocabulary(model: ModelSettings, config: Any, tokenizer: Any) -> None:
    """Added tokens are not counted, since some models ship one that they have no embedding for."""
    if (size := _embeddings(config)) and tokenizer.vocab_size > size:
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
