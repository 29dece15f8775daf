"""Sends an episode's turns to the worker that has its keys."""

from collections.abc import Sequence
from dataclasses import replace

from solorl.backends.ray.sharding import Shards, scatter, shard_prompts
from solorl.records import Decoding, Request


def shard_turn(requests: Sequence[Request], decoding: Decoding, workers: int) -> tuple[Shards, list[Decoding]]:
    """With each worker's own part of the earlier calls. These alone decide it, so a resumed run splits alike."""
    shards: Shards = []
    before: Sequence[Request] = ()
    parts = []
    for call in (*decoding.earlier, requests):
        shards = _following(before, shards, call) or shard_prompts([each.prompt_ids for each in call], workers)
        parts.append(scatter(before := call, shards))
    return shards, [replace(decoding, earlier=tuple(tuple(each[n]) for each in parts[:-1])) for n in range(workers)]


def _following(before: Sequence[Request], shards: Shards, requests: Sequence[Request]) -> Shards | None:
    """None unless each request continues one of `before`, in their order."""
    owners = {index: worker for worker, indices in enumerate(shards) for index in indices}
    following: Shards = [[] for _ in shards]
    remaining = enumerate(each.prompt_ids for each in before)
    for index, request in enumerate(requests):
        start = request.prompt_ids[:-1]
        if (found := next((place for place, ids in remaining if start[: len(ids)] == ids), None)) is None:
            return None
        following[owners[found]].append(index)
    return following
