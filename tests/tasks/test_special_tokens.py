import pytest

from solorl.tasks.chat import Chat
from solorl.tasks.grading import judge
from tests import tiny

HI = [{"role": "user", "content": "hi"}]


def spoken(text, special, template=tiny.TEMPLATE):
    tokenizer = tiny.tokenizer(template)
    tokenizer.add_special_tokens({"additional_special_tokens": list(special)})
    return Chat(tokenizer).decode((), tuple(tokenizer.encode(text, add_special_tokens=False)))


@pytest.mark.parametrize("template", [tiny.TEMPLATE, None])
@pytest.mark.parametrize("tags", [("<result>", "</result>"), ("[ANSWER]", "[/ANSWER]"), ("<|final|>", "<|done|>")])
def test_a_reply_keeps_tags_that_are_special_tokens(tags, template):
    assert spoken("<|im_start|>So {}12{}<|im_end|>".format(*tags), tags, template) == "So {}12{}".format(*tags)


def test_tags_that_the_template_asks_for_are_kept_and_its_role_markers_are_not():
    template = "Answer in <result></result>." + tiny.TEMPLATE + "<|bot|>"
    assert spoken("<|bot|><result>3</result>", ["<result>", "</result>", "<|bot|>"], template) == "<result>3</result>"


def test_a_spare_token_is_not_taken_for_a_number():
    assert spoken("3<|reserved_token_41|>", ["<|reserved_token_41|>"]) == "3"


@pytest.mark.parametrize(
    ("reply", "marks"),
    [
        ("[THINK]8[/THINK]", ["[THINK]", "[/THINK]"]),
        ("<|channel|>analysis<|message|>8<|end|>", ["<|channel|>", "<|message|>", "<|end|>"]),
    ],
)
def test_a_thought_in_special_tokens_of_the_template_stays_a_thought(reply, marks):
    assert judge(spoken(reply, marks, "".join(marks) + tiny.TEMPLATE), "8").prediction is None


@pytest.mark.parametrize("opening", ["[THINK]", "<seed:think>\n", "<|channel|>analysis<|message|>"])
def test_a_template_may_open_a_thought_with_any_familys_mark(opening):
    assert Chat(tiny.tokenizer(tiny.TEMPLATE + opening)).encode(HI)[1]
