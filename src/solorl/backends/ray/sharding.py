"""Splits a batch among workers. The split depends on the batch alone, so a replay splits as the live step did."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import TypeVar

from solorl.engine.tree import common_length
from solorl.records import Datum, Tokens

T = TypeVar("T")
Shards = list[list[int]]
"""For each worker, the ascending indices of its items. A worker may have none."""
_USUAL_REPLY = 32
"""Tokens. It only weighs a worker's number of rollouts against the length of its prompts."""


def shard(sequences: Sequence[Tokens], workers: int, growth: int = 0) -> Shards:
    """Cut the sorted sequences so that the busiest worker has the fewest tokens to compute.

    A worker computes a prefix once however many of its sequences share it, so a cut costs the prefix that it parts.
    Each sequence will get `growth` more tokens.
    """
    order = sorted(range(len(sequences)), key=sequences.__getitem__)
    shared = [common_length(*pair) for pair in pairwise([(), *(sequences[index] for index in order)])]

    def fill(limit: int) -> Shards:
        shards: Shards = []
        load = 0
        for index, prefix in zip(order, shared, strict=True):
            alone = len(sequences[index]) + growth
            load += alone - prefix
            if not shards or load > limit:
                shards.append([])
                load = alone
            shards[-1].append(index)
        return shards

    limits = range(sum(len(sequence) + growth for sequence in sequences) + 1)
    shards = fill(bisect_left(limits, True, key=lambda limit: len(fill(limit)) <= workers))
    return [sorted(indices) for indices in shards] + [[] for _ in range(workers - len(shards))]


def shard_prompts(prompts: Sequence[Tokens], workers: int) -> Shards:
    """For sampling and for the update alike, so that a rollout returns to the worker that has its activations."""
    return shard(prompts, workers, _USUAL_REPLY)


def shard_datums(datums: Sequence[Datum], workers: int) -> Shards:
    return shard([datum.prompt_ids + datum.sampled_ids for datum in datums], workers)


def scatter(items: Sequence[T], shards: Shards) -> list[list[T]]:
    return [[items[index] for index in indices] for indices in shards]


def gather(answers: Sequence[Sequence[T]], shards: Shards) -> dict[int, T]:
    """The workers' answers by item, in the items' order."""
    pairs = (pair for parts in zip(shards, answers, strict=True) for pair in zip(*parts, strict=True))
    return dict(sorted(pairs, key=lambda pair: pair[0]))
