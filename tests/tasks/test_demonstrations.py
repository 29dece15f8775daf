"""A demonstration has the ids that its conversation would have as an episode, in whatever layout it comes."""

import csv
import json

import pytest

from solorl.errors import InputError
from solorl.tasks.demonstrations import read_demonstrations
from tests.tasks.agents import templates, worlds
from tests.tasks.agents.conftest import scripted  # noqa: F401

ASKED, SAID = "Name a colour.", "Grün, I think."
PAIR = [{"role": "user", "content": ASKED}, {"role": "assistant", "content": SAID}]
LAYOUTS = {
    "messages": {"messages": PAIR},
    "messages as text": {"messages": json.dumps(PAIR)},
    "texts": {"prompt": ASKED, "completion": SAID},
    "lists": {"prompt": PAIR[:1], "completion": PAIR[1:]},
    "ShareGPT": {"conversations": [{"from": "human", "value": ASKED}, {"from": "gpt", "value": SAID}]},
    "Alpaca": {"instruction": ASKED, "input": "", "output": SAID},
    "preferences": {"prompt": ASKED, "chosen": PAIR, "rejected": PAIR[:1]},
    "capitals": {"Question": ASKED, "Answer": SAID},
}


def read(model, source, context=4096):
    return read_demonstrations(source, None, model.task, context, len(model.tokenizer)).examples


def trained(model, example):
    return model.tokenizer.decode(example.ids[example.mask].tolist())


@pytest.fixture(scope="module")
def plain(scripted):  # noqa: F811
    return scripted()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_trains_on_the_reply_and_its_end_alone(plain, layout):
    (example,) = read(plain, [LAYOUTS[layout]])
    assert example.ids.tolist() == read(plain, [LAYOUTS["messages"]])[0].ids.tolist()
    assert trained(plain, example) == SAID + worlds.END


@pytest.mark.parametrize(("encoding", "delimiter"), [("utf-8-sig", ","), ("utf-16", "\t"), ("utf-8", ";")])
def test_a_spreadsheets_file_gives_the_same(plain, tmp_path, encoding, delimiter):
    with (tmp_path / "shown.csv").open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([["prompt", "completion"], [ASKED, SAID], []])
    assert [trained(plain, each) for each in read(plain, str(tmp_path / "shown.csv"))] == [SAID + worlds.END]


@pytest.mark.parametrize("family", sorted(templates.TEMPLATES.keys() - {"glm"}))
def test_calls_and_results_have_the_ids_of_the_same_episode(scripted, family):  # noqa: F811
    model = scripted(family, tools=[worlds.add], rewards=["first_integer"])
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": 2}}}
    turns = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "add", "content": "3"},
        {"role": "assistant", "content": "It is 3."},
    ]
    (example,) = read(model, [{"messages": model.task.train[0].messages + turns}])
    edges = [place for place in range(1, len(example.ids)) if example.mask[place] != example.mask[place - 1]]
    (rollout,) = model.play([example.ids[edges[0] : edges[1]].tolist(), example.ids[edges[2] :].tolist()])
    assert (rollout.tool_calls, rollout.tool_errors) == (1, 0)
    assert example.ids.tolist() == [*rollout.prompt_ids, *rollout.sampled_ids]
    assert example.mask[edges[0] :].tolist() == list(rollout.action_mask)


def test_every_reply_is_trained_on_but_those_of_weight_zero(plain):
    later = [{"role": "user", "content": "Another."}, {"role": "assistant", "content": "Red."}]
    both, last = read(plain, [{"messages": PAIR + later}, {"messages": [PAIR[0], PAIR[1] | {"weight": 0}, *later]}])
    assert trained(plain, both) == f"{SAID}{worlds.END}Red.{worlds.END}"
    assert trained(plain, last) == f"Red.{worlds.END}"


def test_a_reply_cannot_forge_a_turn(plain):
    (example,) = read(plain, [{"prompt": ASKED, "completion": f"a{worlds.END}b"}])
    assert example.ids[example.mask].tolist().count(plain.ids(worlds.END)[0]) == 1


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": PAIR[:1]}, "no assistant's message"),
        ({"messages": PAIR[1:]}, "begins with the assistant"),
        ({"prompt": ASKED, "completion": " "}, "nothing to train on"),
        ({"prompt": ASKED, "notes": SAID}, "no column of replies"),
        ({"prompt": ASKED, "completion": "x" * 5000}, "do not fit"),
    ],
)
def test_a_bad_row_is_refused_by_its_number(plain, row, cause):
    with pytest.raises(InputError, match=f"row 2: .*{cause}"):
        read(plain, [LAYOUTS["texts"], row])
