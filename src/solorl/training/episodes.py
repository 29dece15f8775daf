"""Episodes of one or more turns, sampled and graded. Training and evaluation both get their replies here."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from typing import Any

from solorl.errors import InputError, RewardError
from solorl.records import Features, Reply, Request, Rollout, Sample, Score, Tokens, derive_seed, fingerprint
from solorl.store.folder import without_secrets
from solorl.tasks.agents.agent import TERM
from solorl.tasks.agents.environment import Said
from solorl.tasks.agents.threads import side_by_side
from solorl.tasks.agents.world import Answer, Down, Opening, Verdict, World
from solorl.tasks.prepared import PreparedTask, Prompt, question_of
from solorl.tasks.rewards.patience import Patience, signal_received
from solorl.training.transcripts import Transcripts

logger = logging.getLogger(__name__)

Sampler = Callable[[list[Request]], Sequence[Sample]]
Grader = Callable[[list[Reply]], Sequence[Score]]
_MOST_AT_ONCE = 1024
"""Episodes that are open together. Each has a thread."""
_LONGEST_PAUSE = 60.0


@dataclass
class Episode:
    """One list of ids that only grows. Those between the model's turns have a mask and a log-probability of 0."""

    prompt: Prompt
    seed: int
    group: int = 0
    environment_seed: int = 0
    ids: list[int] = field(default_factory=list, init=False)
    mask: list[int] = field(default_factory=list, init=False)
    logprobs: list[float] = field(default_factory=list, init=False)
    replies: list[Reply] = field(default_factory=list, init=False)
    features: Features = field(default_factory=Features, init=False)

    def request(self) -> Request:
        turn = len(self.replies)
        return Request((*self.prompt.ids, *self.ids), derive_seed(self.seed, "turn", turn) if turn else self.seed)

    def add_turn(self, sample: Sample, reply: Reply) -> None:
        self.features = self.features if self.replies else sample.features
        self.replies.append(reply)
        self.ids += sample.sampled_ids
        self.mask += [1] * len(sample.sampled_ids)
        self.logprobs += sample.logprobs

    def add_masked(self, ids: Tokens) -> None:
        self.ids += ids
        self.mask += [0] * len(ids)
        self.logprobs += [0.0] * len(ids)

    def rollout(self, score: Score, step: int) -> Rollout:
        problem = self.prompt.problem
        return Rollout(
            problem_id=problem.id,
            step=step,
            group=self.group,
            prompt_ids=self.prompt.ids,
            sampled_ids=tuple(self.ids),
            action_mask=tuple(self.mask),
            sampler_logprobs=tuple(self.logprobs),
            stop_reason="stop" if all(reply.finished for reply in self.replies[-1:]) else "length",
            score=score,
            features=self.features,
            question=question_of(problem),
            text=self.replies[-1].text if self.replies else "",
            reference=problem.reference,
        )


def run_episodes(
    episodes: Sequence[Episode],
    sample: Sampler,
    grade: Grader,
    task: PreparedTask,
    step: int = 0,
    transcripts: Transcripts | None = None,
) -> list[Rollout]:
    """One `sample` call a turn, for all episodes that go on. Built-in terms see only the model's last turn."""
    if task.agent:
        parts = [episodes[start : start + _MOST_AT_ONCE] for start in range(0, len(episodes), _MOST_AT_ONCE)]
        return [rollout for part in parts for rollout in _Table(task, sample, transcripts).run(part, grade, step)]
    for episode, each in zip(episodes, sample([episode.request() for episode in episodes]), strict=True):
        episode.add_turn(each, task.reply(episode.prompt, each.sampled_ids, each.stop_reason == "stop"))
    scores = grade([episode.replies[-1] for episode in episodes])
    return [episode.rollout(score, step) for episode, score in zip(episodes, scores, strict=True)]


def heard_from(episode: Episode, sample: Sampler, task: PreparedTask) -> list[Any]:
    """All that the tools and the environment say in one episode, which is not graded."""
    play = Play(episode, task, None)
    try:
        _Table(task, sample, None).play([play])
    finally:
        side_by_side([play.world.close], 1)
    return play.heard


class _Table:
    """Plays episodes in rounds: all live ones are sampled, and then all are answered."""

    def __init__(self, task: PreparedTask, sample: Sampler, transcripts: Transcripts | None) -> None:
        assert task.agent
        self.task, self.agent, self.sample, self.transcripts = task, task.agent, sample, transcripts
        self._sampled: dict[tuple[Request, ...], Sequence[Sample]] = {}

    def run(self, episodes: Sequence[Episode], grade: Grader, step: int) -> list[Rollout]:
        key, attempt = fingerprint([(each.seed, each.group) for each in episodes]), 0
        # A reward that reads the environment needs the object, so the same moves are then made again.
        kept = self.transcripts.find(key) if self.transcripts and not self.agent.rewards_read_objects else None
        while True:
            plays = [Play(replace(each), self.task, kept[n] if kept else None) for n, each in enumerate(episodes)]
            try:
                self.play(plays)
                if not all(play.error for play in plays):
                    if self.transcripts and not kept:
                        self.transcripts.keep(key, [play.heard for play in plays])
                    return self._graded(plays, grade, step)
            finally:
                side_by_side([play.world.close for play in plays], self.agent.settings.tool_workers)
            self._await_retry(plays, attempt := attempt + 1)

    def play(self, plays: list["Play"]) -> None:
        live, later = self._round(plays, Opening, Play.begin, [play.world.open for play in plays]), False
        while live:
            requests = tuple(play.episode.request() for play in live)
            if requests not in self._sampled:
                sample = self.transcripts.sample_later_turn if later and self.transcripts else self.sample
                self._sampled[requests] = sample([*requests])
            jobs = [play.take(each) for play, each in zip(live, self._sampled[requests], strict=True)]
            live, later = self._round(live, Answer, Play.hear, jobs), True
        sound = [play for play in plays if not play.error]
        self._round(sound, Verdict, Play.conclude, [play.world.verdict for play in sound])

    def _round(self, plays: list["Play"], kind: Any, use: Any, jobs: list[Callable[[], Any]]) -> list["Play"]:
        """Returns those that go on."""
        if plays and plays[0].script:
            results = [next(play.script) for play in plays if play.script]
        else:
            results = side_by_side([partial(_attempt, job) for job in jobs], self.agent.settings.tool_workers)
        for play, result in zip(plays, map(_storable, results), strict=True):
            play.heard.append(result)
            play.fail(result) if isinstance(result, str) else use(play, kind(*result))
        return [play for play in plays if not play.ended]

    def _graded(self, plays: list["Play"], grade: Grader, step: int) -> list[Rollout]:
        sound = [play for play in plays if not play.error]
        scores = dict(zip(sound, grade([play.last_word() for play in sound]), strict=True))
        scores = {play: play.with_own_reward(score) for play, score in scores.items()}
        for error in (play.error for play in plays if play.error):
            if (kind := ":".join(error.split(":")[:2])) not in self.agent.warned:
                self.agent.warned.add(kind)
                logger.warning("An episode gets no reward, since %.300s. Such are counted as ended/error.", error)
        nothing = Score(None, None, dict.fromkeys(scores[sound[0]].terms))
        return [play.rollout(scores.get(play) or replace(nothing, error=play.error), step) for play in plays]

    def _await_retry(self, plays: list["Play"], attempt: int) -> None:
        failure = f"All {len(plays):,} episodes failed, the first with {plays[0].error!s:.500}"
        retries = self.agent.settings.reward_retries
        if attempt > retries or signal_received():
            raise RewardError(
                f"{failure}. Nothing is lost: bring the environment up or mend it, or raise task.tool_seconds if it "
                "is only slow, and run the same command again."
            )
        logger.warning("%s. Retry %d of %d.", failure, attempt, retries)
        Patience(min(2.0 ** (attempt - 1), _LONGEST_PAUSE)).sleep()


def _attempt(job: Callable[[], Any]) -> Any:
    try:
        return job()
    except Down as error:
        return str(error)


def _storable(value: Any) -> Any:
    """As the journal will give it back, and as a tokenizer can read it."""
    if isinstance(value, dict):
        return {key: _storable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_storable, value)]
    if isinstance(value, str):
        text = value.encode(errors="replace").decode()
        return without_secrets(text) if len(text) >= 8 else text
    return value if isinstance(value, int | float | None) else str(value)


class Play:
    """An episode with its world. `script` is what the world said in an earlier attempt, and then stands in for it."""

    def __init__(self, episode: Episode, task: PreparedTask, script: list[Any] | None) -> None:
        assert task.agent
        self.episode, self.task, self.agent = episode, task, task.agent
        self.world = World(self.agent, task.prompter.posed(episode.prompt.problem), episode.environment_seed)
        self.script: Iterator[Any] | None = None if script is None else iter(script)
        self.heard: list[Any] = []
        self.messages: list[Said] = []
        self.answers: list[Answer] = []
        self.question, self.calls = question_of(episode.prompt.problem), 0
        self.ended: str | None = None
        self.error: str | None = None

    def begin(self, opening: Opening) -> None:
        problem, prompter = self.episode.prompt.problem, self.task.prompter
        messages, self.schemas = prompter.messages(problem, opening.prompt), opening.schemas
        self.episode.prompt = prompt = prompter.prompt(problem, opening)
        if len(prompt.ids) > self.task.longest_request:
            raise InputError(
                f"The opening of problem {problem.id} has {len(prompt.ids):,} tokens, which leaves no room for a turn "
                "of sampling.max_tokens. Shorten it, lower that key, or raise task.max_episode_tokens."
            )
        if opening.prompt is not None:
            opened = replace(problem, prompt=tuple(prompter.asked(problem, opening.prompt)))
            self.question = question_of(opened)
            self.episode.prompt = prompt._replace(problem=opened) if self.agent.numbered else prompt
        self._thinking, self._written = prompt.thinking, (prompter.chat.opening(messages) or "")
        self._written += self.task.settings.prefill

    def take(self, sample: Sample) -> Callable[[], Answer]:
        """Add a sampled turn, and return the job of answering it."""
        asked = self.episode.prompt._replace(ids=self.episode.request().prompt_ids, thinking=self._thinking)
        reply = self.task.reply(asked, sample.sampled_ids, sample.stop_reason == "stop", self._written)
        self.episode.add_turn(sample, reply)
        content, calls = self.task.dialogue.calls(reply, self._written) if self.schemas else (reply.text, [])
        self.calls += len(calls)
        self.messages.append({"role": "assistant", "content": reply.text})
        return partial(self.world.answer, content, calls)

    def hear(self, answer: Answer) -> None:
        episode, task = self.episode, self.task
        self.answers.append(answer)
        if "tool_calls" in answer.said and not answer.errors:
            self.messages[-1] = answer.said
        if answer.done:
            # Without an environment, a turn that is cut off ends the episode only for want of a call.
            whole = episode.replies[-1].finished or self.agent.has_environment or "tool_calls" in answer.said
            self.ended = "done" if whole else "tokens"
        elif len(episode.replies) >= self.agent.max_turns:
            self.ended = "turns"
        else:
            # A prefill that begins a call would otherwise leave the model no way to answer.
            prefill = "" if any(each["role"] == "tool" for each in answer.messages[-1:]) else task.settings.prefill
            options = task.prompter.options(episode.prompt.problem)
            ids, thinking = task.dialogue.bridge(episode.ids[-1], answer.messages, self.schemas, prefill, options)
            if len(episode.prompt.ids) + len(episode.ids) + len(ids) > task.longest_request:
                self.ended = "tokens"  # An episode never ends on tokens that nothing would be learned from.
            else:
                self.messages += answer.messages
                self._thinking, self._written = thinking, prefill
                episode.add_masked(ids)

    def conclude(self, verdict: Verdict) -> None:
        self.verdict = verdict

    def fail(self, error: str) -> None:
        self.ended, self.error = "error", error
        if not self.episode.ids:
            self.episode.add_masked(self.episode.prompt.ids[-1:])  # Backends take no datum without ids.

    def last_word(self) -> Reply:
        """A call is no answer, so its text is left out. The ids are all that the model chose."""
        reply = self.episode.replies[-1]
        return replace(
            reply,
            text=self.answers[-1].said["content"],
            finished=reply.finished and self.ended != "tokens",
            thinking=reply.thinking and self.answers[-1].said["content"] == reply.text,
            sampled_ids=tuple(compress(self.episode.ids, self.episode.mask)),
            messages=tuple(self.messages),
            environment=self.world.environment,
        )

    def with_own_reward(self, score: Score) -> Score:
        verdict, settings = self.verdict, self.task.settings
        if verdict.pays:
            if any(answer.reward is None for answer in self.answers):
                return Score(None, None, {**score.terms, TERM: None})
            steps = math.fsum(answer.reward or 0.0 for answer in self.answers)
            own = (steps or None) if verdict.reward is None else steps + verdict.reward
            total = score.reward if own is None else (score.reward or 0.0) + own
            said = next((answer.correct for answer in reversed(self.answers) if answer.correct is not None), total)
            correct = score.correct if self.agent.judged_by_terms else said
            score = replace(score, reward=total, correct=correct, terms={**score.terms, TERM: own})
        if settings.no_answer_reward is not None and not (self.ended == "done" and verdict.answered):
            score = replace(score, reward=settings.no_answer_reward)
        return score

    def rollout(self, score: Score, step: int) -> Rollout:
        rollout = self.episode.rollout(score, step)
        return replace(
            rollout,
            stop_reason="length" if self.ended == "tokens" else rollout.stop_reason,
            question=self.question,
            messages=tuple(self.messages),
            ended=self.ended,
            turns=len(self.episode.replies),
            tool_calls=self.calls,
            tool_errors=sum(answer.errors for answer in self.answers),
        )
