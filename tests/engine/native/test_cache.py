"""The cache holds each live prefix once, and nothing else."""

import numpy as np
import pytest
import torch

from solorl.engine.kernels.cache import CacheShape
from solorl.engine.kernels.native.cache import NodeCache
from solorl.engine.tree import TokenTree

SHARED = (7, 8, 9)


def mean_token(attend, tokens):
    """With equal scores and the tokens as values, attention gives the mean of the tokens that a query sees."""
    values = torch.tensor(tokens).float()[None, None, :, None].repeat(1, 1, 1, 8)
    return attend(0, values * 0, values * 0, values, 1.0, None, None)[0, :, 0, 0].tolist()


@pytest.mark.parametrize("seed", range(5))
def test_rows_that_join_branch_and_end_see_their_own_tokens_and_never_outgrow_the_room(seed):
    random, room = np.random.default_rng(seed), CacheShape(6, len(SHARED), 4, 5, torch.device("cpu"))
    cache, rows, ages = NodeCache(room), [], []
    for step in range(200):
        if count := min(room.rows - len(rows), random.integers(not rows, 3)):
            prompts = [(*SHARED, *random.integers(0, 3, random.integers(1, 5)).tolist()) for _ in range(count)]
            tree = TokenTree(prompts)
            piece = slice(len(SHARED) if step else 0, len(tree))
            for attend in cache.prefill(tree, [piece]):
                mean_token(attend, tree.tokens[piece])
            rows, ages = rows + prompts, ages + [0] * count
        young = [row for row, age in enumerate(ages) if age < room.sampled]
        parents = random.choice(young, random.integers(room.rows + 1)) if young else np.zeros(0, np.int64)
        cache.branch(parents)
        rows, ages = [(*rows[p], int(random.integers(100))) for p in parents], [ages[p] + 1 for p in parents]
        if rows:
            assert cache.extend().tolist() == [len(row) - 1 for row in rows]
            assert mean_token(cache, [row[-1] for row in rows]) == pytest.approx([np.mean(row) for row in rows])
    cache.branch(np.zeros(0, np.int64))
    assert len(cache._users) - len(cache._free) == len(SHARED)
