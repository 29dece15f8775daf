from solorl.backends.ray.sharding import shard_prompts
from solorl.backends.ray.turns import shard_turn
from solorl.records import Decoding, Request


def call(*prompts):
    return tuple(Request(prompt, 0) for prompt in prompts)


def test_later_turns_stay_with_their_worker_and_new_episodes_are_split_afresh():
    first, second, third = call((4,), (1,), (3,), (2,)), call((4, 9), (1, 9), (3, 9)), call((4, 9, 9), (3, 9, 9))
    assert shard_turn(first, Decoding(1, 1.0, ()), 2) == ([[1, 3], [0, 2]], [Decoding(1, 1.0, ())] * 2)
    shards, decodings = shard_turn(third, Decoding(1, 1.0, (), earlier=(first, second)), 2)
    assert shards == [[], [0, 1]]
    assert decodings[1].earlier == (call((4,), (3,)), call((4, 9), (3, 9)))
    again, _ = shard_turn(third, Decoding(1, 1.0, (), earlier=(first, second, third)), 2)
    assert again == shard_prompts([each.prompt_ids for each in third], 2) == [[1], [0]]
