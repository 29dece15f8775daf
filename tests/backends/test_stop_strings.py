import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers

from solorl.backends.stop_strings import StopStrings
from tests import tiny


def sentencepiece():
    """As Llama 2's: a mark for each space, which decoding drops from the start, and bytes for what is unknown."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁aQ:"]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True))
    core.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


def until_stop(tokenizer, reply, *texts):
    ids, completes = tokenizer.encode(reply, add_special_tokens=False), StopStrings(tokenizer, texts)
    return next((ids[:end] for end in range(1, len(ids) + 1) if completes(ids[:end])), None)


@pytest.mark.parametrize("make", [tiny.tokenizer, sentencepiece])
@pytest.mark.parametrize(
    ("kept", "rest", "texts"),
    [
        ("so <answer>4</answer>", " and on", ["</answer>"]),
        ("one\ntwo\n\n", "\nthree", ["\n\n", "three"]),
        ("数学。", "。", ["。"]),
        ("é😀😀", "!", ["😀😀"]),
        ("😀\n", "more", ["\n"]),
        ("数\nQ:", " 2", ["\nQ:"]),
        (" Q:", " Q:", [" Q:"]),
        ("Q: a Q:", "a", [" Q:"]),
        ("it is .", " .", [" ."]),
        ("ba", "a", ["a"]),
    ],
)
def test_the_first_token_that_completes_a_string_stops(make, kept, rest, texts):
    tokenizer = make()
    assert until_stop(tokenizer, kept + rest, *texts) == tokenizer.encode(kept, add_special_tokens=False)
    assert until_stop(tokenizer, kept[:-1], *texts) is None


@pytest.mark.parametrize("text", ["sun", "nse", "a s"])
def test_a_string_may_end_inside_a_token(text):
    tokenizer = tiny.tokenizer()
    assert tokenizer.decode(until_stop(tokenizer, "a sunset, then", text)) == "a sunset"


def test_a_special_token_counts_as_its_text_and_an_unknown_id_as_none():
    tokenizer = tiny.tokenizer()
    assert until_stop(tokenizer, "x<|im_start|>y", "<|im_start|>")[-1] == 1
    first, second = tokenizer.encode("xy")
    assert StopStrings(tokenizer, ["xy"])([first, 900, 901, second])
