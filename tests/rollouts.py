"""Made-up rollouts for testing algorithms without a model."""

from dataclasses import replace

import numpy as np

from solorl.algorithms.baselines import BASELINES
from solorl.records import Features, Rollout, Score

WORDS = ["apples", "trains", "coins", "hours", "sum", "ratio", "how", "many"]
QUESTIONS = [" ".join(WORDS[start:]) for start in range(len(WORDS))]


def rollout(reward, group=0, step=1, prompt=3, sampled=2, logprob=-1.0, states=(), question="", stop="stop"):
    features = Features(logprob, tuple(Features.pack(np.asarray(state)) for state in states))
    ids = tuple(range(sampled))
    score = Score(reward, reward)
    return Rollout(
        f"p{group}", step, group, (7,) * prompt, ids, (1,) * sampled, (-1.0,) * sampled, stop, score, features, question
    )


def random_step(random, step=1, count=16, group_size=1, width=6):
    """Rewards follow the first coordinate of the state, with noise. Each rollout has three tokens and their states."""
    rollouts = []
    for group in range(count // group_size):
        state, prompt, logprob = random.normal(size=width), int(random.integers(3, 40)), random.normal()
        question = " ".join(random.choice(WORDS, 4))
        for _ in range(group_size):
            states = [state, *(state + random.normal(size=(2, width)))]
            reward = float(state[0] + random.normal(0, 0.5) > 0)
            rollouts.append(rollout(reward, group, step, prompt, 3, logprob, states, question))
    return rollouts


def with_reward(one, reward):
    return replace(one, score=Score(reward, reward))


BASELINE_TABLES = {
    "group": {"type": "group"},
    "group-std": {"type": "group", "std_scaling": True},
    "group-leave-one-out": {"type": "group", "leave_one_out": True},
    "batch_mean": {"type": "batch_mean"},
    "kernel": {"type": "kernel"},
    "kernel-drift-shrinkage": {"type": "kernel", "correct_drift": True, "shrinkage": 2.0},
    "tfidf": {"type": "tfidf"},
    "probe": {"type": "probe", "per_token": False},
    "probe-per-token": {"type": "probe", "per_token": True},
}
UNBIASED = [name for name in BASELINE_TABLES if name not in ("group", "group-std")]


def baseline(name, past=()):
    """A built-in baseline that has observed the steps in `past`."""
    table = BASELINE_TABLES[name]
    built = BASELINES[table["type"]](**table).build(QUESTIONS)
    for step in past:
        built.observe(step)
    return built
