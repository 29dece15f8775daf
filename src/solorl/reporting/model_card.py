"""The README of an exported model: where it comes from, how to prompt it, and how well it did."""

import json
import re
from contextlib import suppress
from typing import Any

from solorl import durable
from solorl.reporting.formats import are_fractions, score, scored_items
from solorl.reporting.reading import RunFiles
from solorl.reporting.recipe_text import as_toml, short_name, task_name
from solorl.store.formats import read_rollouts
from solorl.store.scores import has_passes, is_accuracy

_USE = """\
from transformers import AutoModelForCausalLM, AutoTokenizer

folder = "."
tokenizer = AutoTokenizer.from_pretrained(folder{trust})
model = AutoModelForCausalLM.from_pretrained(folder{trust})


def ask(question):
{inputs}
    output = model.generate(**inputs, max_new_tokens={max_tokens}, do_sample=False)
    return {prefill}tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)"""
_AS_TRAINED = """\
    prompt = {before!r} + question + {after!r}
    inputs = tokenizer(prompt, add_special_tokens=False, return_tensors="pt")"""
_BY_TEMPLATE = """\
    messages = [{"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")"""
_PLAIN = '    inputs = tokenizer(question + "\\n", return_tensors="pt")'


def model_card(run: RunFiles, tokenizer: Any, has_code: bool) -> str:
    """`has_code` says that the model's folder holds its architecture, which transformers lacks."""
    recipe = run.manifest["recipe"]
    base, rank = short_name(recipe["model"]["name"]), recipe["model"]["lora_rank"]
    on_hub = base == recipe["model"]["name"]
    front = ["library_name: transformers", "pipeline_tag: text-generation", "tags: [solorl, reinforcement-learning]"]
    how = f"A LoRA adapter of rank {rank} is merged into the weights, in float32" if rank else "All weights trained"
    versions = ", ".join(f"{name} {run.manifest['versions'].get(name)}" for name in ("solorl", "torch", "transformers"))
    # The rest of the note names a file of this machine.
    overlap = [note.partition(", such as")[0] + "." for note in run.manifest["notes"] if "also training" in note]
    parts = [
        "\n".join(["---", *front, *[f"base_model: {json.dumps(base)}"] * on_hub, "---"]),
        f"# {_code(base)}, trained on {_code(task_name(recipe))}",
        f"{_training(run)}. {how}. The base model's licence applies.",
        "## How to prompt it",
        *_usage(run, tokenizer, has_code),
        "## Evaluation",
        *_evaluation(run),
        *overlap,
        "## Recipe",
        f"Trained with {versions}. Files are named without their folders.",
        _fenced(as_toml({key: value for key, value in recipe.items() if key != "trackers"}), "toml"),
    ]
    return "\n\n".join(parts) + "\n"


def _training(run: RunFiles) -> str:
    summary, parts = run.summary, run.manifest["identity_parts"]
    method = "Reinforcement learning"
    if "teacher.name" in parts:
        method = f"On-policy distillation from {_code(short_name(run.manifest['recipe']['teacher']['name']))}"
    spent = (
        f"{summary['steps']:,} steps and {summary['rollouts']:,} rollouts on {summary['distinct_problems']:,} problems"
    )
    stages = (
        [f"Supervised training on {warm['demonstrations']:,} demonstrations"]
        if (warm := summary.get("warm_start"))
        else []
    )
    return ". ".join(stages + [f"{method} with solorl: {spent}"] * bool(summary["steps"]))


def _evaluation(run: RunFiles) -> list[str]:
    summary = run.summary
    if "accuracy" not in summary:
        return ["These weights are from a step that was not evaluated on the held-out problems."]
    before, after = summary["accuracy_before"], summary["accuracy"]
    accuracy = is_accuracy(summary, run.manifest) and are_fractions([before, after])
    name = "accuracy" if accuracy else "mean score"
    rows = [(f"{name} before training", score(before, accuracy)), (name, score(after, accuracy))]
    for term, each in summary.get("terms", {}).items():
        rows.append((f"mean of {_code(term)}".replace("|", "\\|"), score(each["mean"], fraction=False)))
    if has_passes(summary, run.manifest):
        rows += [(f"pass@{k}, sampled", score(value)) for k, value in summary["pass_at"].items()]
    items = scored_items(summary["eval_items"], summary.get("ungraded_items", 0), "held-out problems")
    table = ["| measure | value |", "|---|---|", *(f"| {label} | {value} |" for label, value in rows)]
    return [f"One seed, on {items}. The {name} is of greedy replies.", "\n".join(table)]


def _usage(run: RunFiles, tokenizer: Any, has_code: bool) -> list[str]:
    recipe, prefill = run.manifest["recipe"], ""
    if frame := _frame(run, tokenizer):
        words = "`ask` puts a question in the prompt that the model was trained and evaluated with."
        inputs = _AS_TRAINED.format(before=frame[0], after=frame[1])
        prefill = f"{recipe['task']['prefill']!r} + " if recipe["task"]["prefill"] else ""
    else:
        words = (
            "`ask` sends a question as it is. To get the evaluation's replies, shape it as in training: "
            "see `task.system`, `task.instruction`, `task.examples` and `task.prefill` in the recipe below."
        )
        inputs = _BY_TEMPLATE if tokenizer.chat_template else _PLAIN
    trust = ", trust_remote_code=True" if has_code else ""
    code = _USE.format(trust=trust, inputs=inputs, max_tokens=recipe["sampling"]["max_tokens"], prefill=prefill)
    return [words, _fenced(code, "python")]


def _frame(run: RunFiles, tokenizer: Any) -> tuple[str, str] | None:
    """The text before and after the question in the first step's prompts, if they all have the same."""
    frames = set()
    with suppress(durable.Damaged):
        for rollout in read_rollouts(run.folder, 1):
            text = tokenizer.decode(rollout["prompt_ids"], clean_up_tokenization_spaces=False)
            exact = tokenizer.encode(text, add_special_tokens=False) == rollout["prompt_ids"]
            if exact and rollout["question"] and text.count(rollout["question"]) == 1:
                frames.add(text.partition(rollout["question"])[::2])
    return frames.pop() if len(frames) == 1 else None


def _ticks(text: str, least: int) -> str:
    """More backticks than `text` has in a row, so that nothing in it ends the code."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    ticks, line = _ticks(text, 1), " ".join(text.split())
    return f"{ticks} {line} {ticks}" if "`" in text else f"`{line}`"


def _fenced(text: str, language: str) -> str:
    return f"{_ticks(text, 3)}{language}\n{text}\n{_ticks(text, 3)}"
