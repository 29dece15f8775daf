"""Tells the special tokens that frame a conversation from those that are part of a reply, such as `<answer>`."""

import re
from collections.abc import Mapping
from typing import Any

from solorl.tasks.grading.thoughts import thought_tokens

_ROLES = ("bos", "eos", "pad", "unk", "sep", "cls", "mask")
# A base model's tokenizer has such tokens and no template. Those with digits are spare, and would pass for a number.
_FRAME = re.compile(r"(?i)\d|of.?(?:text|turn|sentence)|\bim_(?:start|end)|\beo[mst]|header_id|pad\b|\b(?:s|inst)\b")


def unspoken_ids(tokenizer: Any, special: Mapping[int, str], template: str) -> frozenset[int]:
    """Those of the `special` tokens that the text of a reply leaves out."""
    texts = set(special.values())
    named = {getattr(tokenizer, f"{role}_token") for role in _ROLES}
    # A template may name a pair of tags in its instructions, so that alone does not make them a frame.
    pairs = [(text.replace("/", ""), text) for text in texts if "/" in text]
    paired = {tag for pair in pairs if pair[0] in texts for tag in pair}
    frame = {
        text for text in texts if text in named or _FRAME.search(text) or (text in template and text not in paired)
    }
    frame -= thought_tokens(texts)
    return frozenset(index for index, text in special.items() if text in frame)
