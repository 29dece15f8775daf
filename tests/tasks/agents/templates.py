"""Small chat templates in the formats of well-known families, and a model that says what it is told to."""

import math

import transformers
from tokenizers import AddedToken

from solorl.recipes.loading import load_recipe
from solorl.records import Sample
from solorl.training.episodes import Episode, run_episodes
from solorl.training.setup import prepare_task
from tests import runs, tiny

_LISTED = "{% if tools %}<|im_start|>system\n<tools>{{ tools | tojson }}</tools><|im_end|>\n{% endif %}"
_JSON_CALL = '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</tool_call>'
_XML_CALL = (
    "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}<parameter={{ k }}>\n{{ v }}\n"
    "</parameter>\n{% endfor %}</function>\n</tool_call>"
)


def _each_call(form):
    return "{% for c in m.tool_calls or [] %}{% set f = c.function %}" + form + "{% endfor %}"


def _qwen(call, content="{{ m.content }}", opening=""):
    return (
        _LISTED + "{% for m in messages %}{% if m.role == 'tool' %}"
        "{% if loop.previtem.role != 'tool' %}<|im_start|>user{% endif %}"
        "{{ '\n' }}<tool_response>\n{{ m.content }}\n</tool_response>"
        "{% if loop.last or loop.nextitem.role != 'tool' %}<|im_end|>\n{% endif %}"
        "{% else %}<|im_start|>{{ m.role }}\n" + content + _each_call(call) + "<|im_end|>\n{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n" + opening + "{% endif %}"
    )


_THOUGHTS_DROPPED = "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
_EMPTY_THOUGHT = "{% if m.role == 'assistant' %}<think>\n\n</think>\n\n{% endif %}{{ m.content }}"
TEMPLATES = {
    "smollm": "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind.<|im_end|>\n{% endif %}"
    + tiny.TEMPLATE,
    "qwen2.5": _qwen(_JSON_CALL),
    "qwen3": _qwen(_JSON_CALL, _THOUGHTS_DROPPED),
    "qwen3.5": _qwen(_XML_CALL, _EMPTY_THOUGHT, "<think>\n"),
    "llama": (
        "<s>{% if tools is not none %}<|start|>system<|head|>\n\nTools: {{ tools | tojson }}<|eot_id|>{% endif %}"
        "{% for m in messages %}<|start|>{{ 'ipython' if m.role == 'tool' else m.role }}<|head|>\n\n"
        "{{ m.content | tojson if m.role == 'tool' else m.content }}"
        + _each_call('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}')
        + "<|eot_id|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant<|head|>\n\n{% endif %}"
    ),
    "gemma": (
        "<s>{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
        "{{ raise_exception('Roles must alternate') }}{% endif %}<|start|>{{ m.role }}\n{{ m.content }}<|eot_id|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    ),
    "mistral": (
        "<s>{% if tools %}[TOOLS]{{ tools | tojson }}[/TOOLS]{% endif %}{% for m in messages %}"
        "{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]{% elif m.role == 'tool' %}[RESULT]{{ m.content }}"
        "[/RESULT]{% else %}{{ m.content }}"
        + _each_call("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}")
        + "<|eot_id|>{% endif %}{% endfor %}"
    ),
    "glm": (
        "{% if tools %}<|start|>{{ tools | tojson }}{% endif %}{% for m in messages %}"
        "{{ {'user': '<|user|>', 'tool': '<|observation|>'}.get(m.role, '<|assistant|>') }}{{ m.content }}"
        + _each_call(
            "<tool_call>{{ f.name }}{% for k, v in f.arguments.items() %}<arg_key>{{ k }}</arg_key>"
            "<arg_value>{{ v }}</arg_value>{% endfor %}</tool_call>"
        )
        + "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
    ),
}
_SPECIAL = "<|start|> <|head|> <|eot_id|> <|eom_id|> <|python_tag|> <|user|> <|observation|> <|assistant|> "
_SPECIAL += "[INST] [/INST] [RESULT] [/RESULT] [TOOL_CALLS] [ARGS]"
_STOPS = ["<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|user|>", "<|observation|>"]


def save(folder, family):
    """Only the tokenizer and the configuration, which are all that a scripted model needs."""
    tokenizer = tiny.tokenizer(TEMPLATES[family])
    tokenizer.add_tokens([AddedToken(text, special=True) for text in _SPECIAL.split()], special_tokens=True)
    if family.startswith("qwen"):
        tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
    tokenizer.save_pretrained(folder)
    stops = tokenizer.convert_tokens_to_ids(_STOPS)
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), eos_token_id=stops, max_position_embeddings=8192)
    config.save_pretrained(folder)
    return str(folder)


class Scripted:
    """Plays episodes of a real task, in which the model's turns are given as text or as ids."""

    def __init__(self, model, **task):
        table = {"train": runs.problems(4), "eval_size": 1, "instruction": "", "reward_retries": 0} | task
        recipe = {"model": {"name": model}, "task": table, "sampling": {"max_tokens": 200}}
        self.task = prepare_task(load_recipe(recipe))
        self.tokenizer, self.requests = self.task.chat.tokenizer, []

    def ids(self, text):
        return tuple(self.task.chat.tokenize(text)) if isinstance(text, str) else tuple(text)

    def play(self, *scripts, seeds=None):
        """One episode for each list of turns. The last turn of a list is repeated."""
        prompt = self.task.prompt(self.task.train[0])
        episodes = [Episode(prompt, n, 0, seed) for n, seed in enumerate(seeds or [7] * len(scripts))]
        seeded = {}
        for episode, script in zip(episodes, scripts, strict=True):
            probe = Episode(prompt, episode.seed)
            for turn in range(30):
                seeded[probe.request().seed] = self.ids(script[min(turn, len(script) - 1)])
                probe.replies.append(None)

        def sample(requests):
            self.requests.append(requests)
            said = [seeded[request.seed] for request in requests]
            reasons = ["stop" if ids[-1] in self.task.stop_ids else "length" for ids in said]
            return [Sample(ids, (math.log(0.01),) * len(ids), why) for ids, why in zip(said, reasons, strict=True)]

        return run_episodes(episodes, sample, self.task.rewards.score, self.task)

    def pieces(self, rollout):
        """The text of the turns and of what stands between them, in order."""
        mask, starts = rollout.action_mask, [0]
        starts += [place for place in range(1, len(mask)) if mask[place] != mask[place - 1]]
        ends = [*starts[1:], len(mask)]
        return [self.tokenizer.decode(rollout.sampled_ids[a:b]) for a, b in zip(starts, ends, strict=True)]
