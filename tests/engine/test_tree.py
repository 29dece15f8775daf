from hypothesis import given, settings
from hypothesis import strategies as st

from solorl.engine.tree import TokenTree, count_nodes, partition

SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=7).map(tuple), min_size=1, max_size=12)
seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)


@seeded
@given(SEQUENCES)
def test_each_distinct_prefix_is_one_node_that_sees_exactly_its_ancestors(sequences):
    tree = TokenTree(sequences)
    assert len(tree) == len({sequence[: n + 1] for sequence in sequences for n in range(len(sequence))})
    for sequence, path in zip(sequences, tree.paths, strict=True):
        assert tuple(tree.tokens[path]) == sequence
        assert list(tree.parents[path]) == [-1, *path[:-1]]
        for position, node in enumerate(path):
            assert [key for key in range(len(tree)) if key <= node < tree.ends[key]] == list(path[: position + 1])
            assert list(tree.ancestors(node)) == list(path[:position])


@seeded
@given(SEQUENCES, st.integers(1, 20))
def test_a_partition_holds_every_sequence_once_within_the_budget(sequences, budget):
    parts = partition(sequences, budget)
    assert sorted(index for part in parts for index in part) == list(range(len(sequences)))
    assert all(count_nodes([sequences[index] for index in part]) <= 7 + max(budget, 7) for part in parts)
