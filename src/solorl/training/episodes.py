"""Episodes of one or more turns, sampled and graded. Training and evaluation both get their replies here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from solorl.records import Features, Message, Reply, Request, Rollout, Sample, Score, Tokens, derive_seed
from solorl.tasks.prepared import PreparedTask, Prompt, question_of


class Turn(NamedTuple):
    """An environment's answer to a reply."""

    messages: Sequence[Message] = ()
    ids: Tokens = ()
    """Those messages as the model reads them, up to where its next reply begins. Without any, the episode is over."""
    reward: float = 0.0


class Environment(Protocol):
    """Serves one episode."""

    def step(self, reply: Reply) -> Turn: ...


class Limits(NamedTuple):
    turns: int = 1
    prompt_tokens: int = 0
    """The most that a later turn may begin from."""


@dataclass
class Episode:
    """One list of ids that only grows. The environment's have a mask and a log-probability of 0."""

    prompt: Prompt
    seed: int
    environment: Environment | None = None
    group: int = 0
    ids: list[int] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    replies: list[Reply] = field(default_factory=list)
    features: Features = field(default_factory=Features)
    reward: float = 0.0
    cut_off: bool = False

    def request(self) -> Request:
        turn = len(self.replies)
        return Request((*self.prompt.ids, *self.ids), derive_seed(self.seed, "turn", turn) if turn else self.seed)

    def take(self, sample: Sample, task: PreparedTask, limits: Limits) -> bool:
        """Add a sampled turn and the environment's answer. Returns whether the model has another turn."""
        self.cut_off = sample.stop_reason == "length"
        asked = self.prompt._replace(ids=(*self.prompt.ids, *self.ids))
        self.features = self.features if self.replies else sample.features
        self.replies.append(task.reply(asked, sample.sampled_ids, not self.cut_off))
        self._append(sample.sampled_ids, 1, sample.logprobs)
        if self.environment is None:
            return False
        self.messages.append({"role": "assistant", "content": self.replies[-1].text})
        turn = self.environment.step(self.replies[-1])
        self.reward += turn.reward
        if not turn.ids:
            return False
        # An episode never ends on the environment's tokens, which nothing would be learned from.
        length = len(self.prompt.ids) + len(self.ids) + len(turn.ids)
        if len(self.replies) >= limits.turns or length > limits.prompt_tokens:
            self.cut_off = True
            return False
        self.messages += turn.messages
        self._append(turn.ids, 0, (0.0,) * len(turn.ids))
        return True

    def _append(self, ids: Tokens, mask: int, logprobs: Sequence[float]) -> None:
        self.ids += ids
        self.mask += [mask] * len(ids)
        self.logprobs += logprobs

    def rollout(self, score: Score, step: int) -> Rollout:
        if self.environment is not None:
            terms = {**score.terms, "environment": self.reward}
            score = replace(score, reward=(score.reward or 0.0) + self.reward, terms=terms)
        problem = self.prompt.problem
        return Rollout(
            problem_id=problem.id,
            step=step,
            group=self.group,
            prompt_ids=self.prompt.ids,
            sampled_ids=tuple(self.ids),
            action_mask=tuple(self.mask),
            sampler_logprobs=tuple(self.logprobs),
            stop_reason="length" if self.cut_off else "stop",
            score=score,
            features=self.features,
            question=question_of(problem),
            text=self.replies[-1].text,
            reference=problem.reference,
            messages=tuple(self.messages),
        )


def run_episodes(
    episodes: Sequence[Episode],
    sample: Callable[[list[Request]], Sequence[Sample]],
    grade: Callable[[list[Reply]], Sequence[Score]],
    task: PreparedTask,
    limits: Limits,
    step: int = 0,
) -> list[Rollout]:
    """One `sample` call a turn, for all episodes that go on. `grade` sees only the model's last reply in each."""
    live = list(episodes)
    while live:
        samples = sample([episode.request() for episode in live])
        live = [episode for episode, each in zip(live, samples, strict=True) if episode.take(each, task, limits)]
    scores = grade([episode.replies[-1] for episode in episodes])
    return [episode.rollout(score, step) for episode, score in zip(episodes, scores, strict=True)]
