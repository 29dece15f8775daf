"""Replies of saved weights to new prompts, which are shaped as those of their run were."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from solorl.errors import InputError
from solorl.models import pretrained
from solorl.recipes.loading import load_recipe
from solorl.records import Problem, Score, derive_seed
from solorl.store.folder import read_manifest
from solorl.tasks.files import FileOptions, load_problems
from solorl.tasks.fitting import MAX_PROMPT_TOKENS
from solorl.tasks.prepared import Prompt
from solorl.tasks.task import Task, checked_prompt
from solorl.training.episodes import Episode, run_episodes
from solorl.training.origin import resolved
from solorl.training.sampling import turn_by_turn
from solorl.training.session import Session, closing
from solorl.training.setup import Setup
from solorl.training.stopping import Stop
from solorl.training.stored_recipes import from_python, stored_model, stored_task
from solorl.training.weights import find, opened

_PROMPTING = (
    *("type", "system", "examples", "instruction", "prefill", "thinking", "adapt_prompts"),
    *("tools", "max_turns"),
)
_STAND_IN = [{"question": "What is 1 + 1?", "answer": "2"}]
_USUAL_TOKENS, _BATCH = 512, 128
_LONGEST_TOKEN = 256
"""In characters. Longer text than so many of these is refused before it is encoded."""


class TooLong(InputError):
    """A prompt leaves no room for a reply."""


class Speaker:
    def __init__(self, setup: Setup, session: Session, files: FileOptions) -> None:
        self.setup, self.session, self.files = setup, session, files
        self.context = pretrained.context_length(pretrained.load_config(setup.recipe.model)) or MAX_PROMPT_TOKENS

    def replies(self, prompts: Sequence[Any], seed: int = 0) -> list[str]:
        """Each prompt is a question, chat messages, or a row like those of the run's data."""
        asked = [self._prompt(prompt, number) for number, prompt in enumerate(prompts, 1)]
        parts = (list(enumerate(asked))[start : start + _BATCH] for start in range(0, len(asked), _BATCH))
        return [reply for part in parts for reply in self._answer(part, seed)]

    def _prompt(self, given: Any, number: int) -> Prompt:
        if isinstance(given, Mapping):
            problem = load_problems([given], self.files, need_reference=False)[0]
        else:
            problem = Problem(str(number), checked_prompt(given, f"Prompt {number}"))
        if sum(len(message["content"]) for message in problem.messages) <= _LONGEST_TOKEN * self.context:
            prompt = self.setup.task.prompt(problem)
            if len(prompt.ids) + self.setup.decoding.max_tokens <= self.context:
                return prompt
        raise TooLong(
            f"Prompt {number} and a reply of {self.setup.decoding.max_tokens:,} tokens do not fit the model's context "
            f"of {self.context:,}. Shorten the prompt, or lower --max-tokens (max_tokens in Python)."
        )

    def _answer(self, prompts: list[tuple[int, Prompt]], seed: int) -> list[str]:
        setup = self.setup
        decoding = replace(setup.decoding, prompt_logprob=False, state_positions=(), for_update=False)
        sample = turn_by_turn(self.session, decoding)
        episodes = [Episode(prompt, derive_seed(seed, "reply", number)) for number, prompt in prompts]
        played = run_episodes(episodes, sample, lambda replies: [Score(None)] * len(replies), setup.task)
        return [rollout.text for rollout in played]


@contextmanager
def speaking(
    source: str, max_tokens: int | None = None, temperature: float = 0.0, own: Task | None = None
) -> Iterator[Speaker]:
    """`source` is a run or any of its weights, an evaluation, an adapter or a model. `own` is the run's task."""
    with ExitStack() as stack:
        table, weights, task = _described(source, stack)
        table["task"] = _prompting(task, own)
        if max_tokens is None and "sampling" not in table:
            config = pretrained.load_config(load_recipe(table).model)
            max_tokens = min(_USUAL_TOKENS, (pretrained.context_length(config) or MAX_PROMPT_TOKENS) // 2)
        changes = {"sampling.temperature": temperature, "sampling.max_tokens": max_tokens}
        recipe = load_recipe(table, {key: value for key, value in changes.items() if value is not None})
        setup = Setup(recipe, weights=weights, trains=False)
        session = stack.enter_context(closing(Session(recipe.backend, setup.blueprint, Stop())))
        yield Speaker(setup, session, FileOptions(**{k: task[k] for k in FileOptions.model_fields if k in task}))


def _described(source: str, stack: ExitStack) -> tuple[dict[str, Any], str | None, dict[str, Any]]:
    """A recipe's tables, the weights to put in its model, and the keys of its task."""
    path = Path(source).expanduser()
    if saved := find(path):
        table = {"model": stored_model(saved), "sampling": saved.manifest["recipe"]["sampling"]}
        weights = stack.enter_context(opened(saved, here=False))
        return table | {"backend": saved.backend()}, str(weights), stored_task(saved.manifest)
    if path.is_dir() and not (path / "config.json").exists() and (manifest := read_manifest(path)):
        table, weights = {key: manifest["recipe"][key] for key in ("model", "sampling", "backend")}, manifest["weights"]
        if weights and (saved := find(Path(weights))):
            weights = stack.enter_context(opened(saved, here=table["backend"]["type"] != "tinker"))
        return table, str(weights) if weights else None, stored_task(manifest)
    model = resolved(load_recipe({"model": {"name": source, "lora_rank": 0}, "task": {"train": _STAND_IN}})).model
    return {"model": model.model_dump(exclude={"adapter", "lora_rank"})}, model.adapter, {}


def _prompting(task: dict[str, Any], own: Task | None) -> dict[str, Any]:
    """The keys that shape a prompt. No data is read and no reward is loaded."""
    kept = {key: task[key] for key in _PROMPTING if key in task} | ({"type": own} if own else {})
    if lost := next((key for key in ("type", "tools") if from_python(kept.get(key))), None):
        raise InputError(
            f"The run got task.{lost} from Python, so its prompts cannot be shaped again here. "
            "Name it in the recipe as file.py:Name, or talk to the model that `solorl export` writes."
        )
    asks_for_a_box = any(term in ("math", "think") for term in task.get("rewards", ()))
    return kept | {"train": _STAND_IN, "eval": _STAND_IN, "rewards": ["math" if asks_for_a_box else "exact"]}
