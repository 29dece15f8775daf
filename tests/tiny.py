"""Tiny random models and a tokenizer, built on the spot: real transformers classes, and no download."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<s>", "<|im_start|>", "<|im_end|>"]
MERGES = [("s", "u"), ("su", "n"), ("s", "e"), ("se", "t"), ("sun", "set")]
VOCABULARY = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *("".join(pair) for pair in MERGES)]

_ATTENTION = dict(
    hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2, head_dim=8
)
_WINDOWED = dict(_ATTENTION, sliding_window=4, layer_types=["sliding_attention", "full_attention"])
TUNED = {
    "llama": _ATTENTION,
    "mistral": dict(_ATTENTION, sliding_window=4),
    "qwen2": dict(_WINDOWED, use_sliding_window=True),
    "qwen3": dict(_WINDOWED, use_sliding_window=True),
    "gemma": _ATTENTION,
    "gemma2": dict(_WINDOWED, attn_logit_softcapping=0.5, final_logit_softcapping=2.0, query_pre_attn_scalar=8),
    "gemma3_text": dict(_WINDOWED, query_pre_attn_scalar=8),
    "olmo2": _ATTENTION,
    "smollm3": dict(_WINDOWED, use_sliding_window=True, no_rope_layers=[1, 0]),
    "phi": _ATTENTION,
    "phi3": dict(_ATTENTION, sliding_window=4),
    "gpt2": dict(n_embd=32, n_layer=2, n_head=4, scale_attn_by_inverse_layer_idx=True, resid_pdrop=0.5, attn_pdrop=0.5),
}
BATCHED = {
    "qwen3_5_text": dict(
        _ATTENTION,
        layer_types=["linear_attention", "full_attention"],
        linear_key_head_dim=8,
        linear_value_head_dim=8,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
    ),
    "mamba2": dict(
        hidden_size=32, num_hidden_layers=2, num_heads=4, head_dim=16, state_size=8, n_groups=1, chunk_size=8
    ),
    "cohere": dict(_ATTENTION, logit_scale=0.5),
    "opt": dict(hidden_size=32, ffn_dim=48, num_hidden_layers=2, num_attention_heads=4, word_embed_proj_dim=16),
    "bloom": dict(hidden_size=32, n_layer=2, n_head=4),
    "rwkv": dict(hidden_size=32, num_hidden_layers=2, rescale_every=0),
}


def tokenizer(template=TEMPLATE, add_bos=False):
    """Bytes, and a few merges by which `sun`, `set` and `sunset` are one token each. It has no pad token."""
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(VOCABULARY)}, MERGES))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    if add_bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="<|im_end|>", chat_template=template
    )


def model(architecture="llama", seed=0, **settings):
    defaults = dict(vocab_size=len(VOCABULARY), bos_token_id=0, eos_token_id=2, pad_token_id=2, initializer_range=0.15)
    config = transformers.AutoConfig.for_model(architecture, **defaults | (TUNED | BATCHED)[architecture] | settings)
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def save(folder, architecture="llama", template=TEMPLATE, add_bos=False, **settings):
    """Write a model and its tokenizer, and return the folder as a `model.name`."""
    transformers.logging.disable_progress_bar()
    model(architecture, **settings).save_pretrained(folder)
    tokenizer(template, add_bos).save_pretrained(folder)
    return str(folder)


def plain_logprobs(model, prompt, sampled, temperature=1.0):
    """The slow twin of every path: one unbatched forward pass of transformers' own model."""
    ids = torch.tensor([[*prompt, *sampled[:-1]]], device=model.device)
    logits = model(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 :].cpu()
    return (logits.double() / temperature).log_softmax(-1)[range(len(sampled)), list(sampled)]
