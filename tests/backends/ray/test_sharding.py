from itertools import combinations_with_replacement, pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from solorl.backends.ray.sharding import gather, scatter, shard
from solorl.engine.tree import count_nodes

batches = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6).map(tuple), max_size=8)
seeded = settings(derandomize=True, deadline=None, database=None)


@seeded
@given(batches, st.integers(1, 10), st.integers(0, 4))
def test_every_item_goes_to_one_worker_and_comes_back_in_order(sequences, workers, growth):
    shards = shard(sequences, workers, growth)
    assert len(shards) == workers
    assert sum(map(len, shards)) == len(sequences)
    assert list(gather(scatter(sequences, shards), shards).items()) == list(enumerate(sequences))


@seeded
@given(batches, st.integers(1, 3), st.integers(0, 4))
def test_no_other_cut_gives_the_busiest_worker_fewer_tokens(sequences, workers, growth):
    def busiest(parts):
        return max(count_nodes(part) + growth * len(part) for part in parts)

    ordered = sorted(sequences)
    cuts = combinations_with_replacement(range(len(ordered) + 1), workers - 1)
    best = min(busiest([ordered[start:stop] for start, stop in pairwise([0, *cut, None])]) for cut in cuts)
    assert busiest(scatter(sequences, shard(sequences, workers, growth))) == best


def test_a_groups_rollouts_stay_together():
    prompts = [(group,) * 50 for _ in range(8) for group in range(4)]
    parts = scatter(prompts, shard(prompts, 2, growth=5))
    assert [{prompt[0] for prompt in part} for part in parts] == [{0, 1}, {2, 3}]


def test_a_single_group_is_spread_over_all_workers():
    assert [len(part) for part in shard([(1,) * 50] * 8, 4, growth=512)] == [2, 2, 2, 2]
