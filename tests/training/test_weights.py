"""Any kept checkpoint and any stopped run can be evaluated, exported, talked to and started from."""

import shutil

import pytest
from typer.testing import CliRunner

import solorl
from solorl.cli.main import app
from solorl.errors import InputError
from solorl.store.formats import read_rollouts
from solorl.training import weights
from tests import runs
from tests.training import folders
from tests.training.test_origin import adapter_of, replies

SHAPED = {"task__system": "Be brief.", "task__instruction": "Say it.", "task__prefill": "It is"}


def cli(*arguments, status=0, **options):
    result = CliRunner().invoke(app, [*map(str, arguments)], **options)
    assert result.exit_code == status, result.output
    return result.stdout if status == 0 else result.stderr


@pytest.mark.parametrize("rank", [4, 0])
def test_checkpoints_and_killed_runs_give_the_weights_of_runs_that_ended_there(recipe, script, tmp_path, rank):
    own, run = recipe(steps=9, checkpoint_every=1, keep_checkpoints=3, model__lora_rank=rank), tmp_path / "run"
    folders.killed(script, ("save", 5), own, run)
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["000002", "000003", "000004"]
    before = folders.untouched(run)
    for step, source in ((2, run / "checkpoints/000002"), (5, run)):
        folders.train(own | {"steps": step}, ended := tmp_path / f"ended-{step}")
        models = [solorl.export(each, tmp_path / f"{step}-{n}") for n, each in enumerate((source, ended))]
        assert len({(model / "model.safetensors").read_bytes() for model in models}) == 1
        cards = [(model / "README.md").read_text() for model in models]
        assert f"{step} steps and {8 * step} rollouts" in cards[0] and "was not evaluated" in cards[0]
        solorl.evaluate(own, scores := tmp_path / f"scores-{step}", weights=source, quiet=True)
        assert replies(scores / "eval.jsonl") == replies(ended / "eval.jsonl")
    assert folders.untouched(run) == before
    with pytest.raises(InputError, match="It keeps: 000002, 000003, 000004"):
        solorl.export(run / "checkpoints/000001", tmp_path / "gone")


def test_weights_to_start_from_outlast_their_checkpoint(recipe, finished, script):
    start = weights.to_start_from(str(finished / "checkpoints/000002"))
    folders.train(recipe(steps=6), finished)
    assert not (finished / "checkpoints/000002").exists()
    assert weights.to_start_from(str(finished / "checkpoints/000002")) == start == str(finished / "weights/000002")


@pytest.fixture(scope="module")
def shaped(tiny_model, tmp_path_factory):
    """A run whose training file is gone."""
    folder = tmp_path_factory.mktemp("shaped")
    files = [runs.write_problems(folder / f"{n}.jsonl", runs.problems()[n::2]) for n in (0, 1)]
    recipe = runs.recipe(tiny_model, task__train=files[0], task__eval=files[1], evaluation__keep_best=True, **SHAPED)
    result = solorl.train(recipe, folder / "run", {"optimizer.lr": 2e-3, "sampling.max_tokens": 8}, quiet=True)
    (folder / "0.jsonl").unlink()
    return result


def test_a_run_is_its_own_recipe_and_needs_no_training_data(shaped, tiny_model, tmp_path):
    cli("eval", shaped.folder, "--out", tmp_path / "again")
    assert replies(tmp_path / "again/eval.jsonl") == replies(shaped.folder / "eval.jsonl")
    other = runs.write_problems(tmp_path / "other.jsonl", runs.problems(3))
    for source in ("best", "checkpoints/000002"):
        result = solorl.evaluate(shaped.folder / source, tmp_path / source, [f"task.eval={other}"], quiet=True)
        rows = runs.rows(result.folder / "eval.jsonl")
        assert len(rows) == 3 and result.generate([row["question"] for row in rows]) == [r["completion"] for r in rows]
    bare = {"model": {"name": tiny_model}, "task": {"eval": other}, "sampling": {"max_tokens": 2}}
    assert solorl.evaluate(bare, tmp_path / "bare", quiet=True).summary["eval_items"] == 3


def test_rows_that_came_from_python_are_asked_for(finished, tmp_path):
    assert "task.eval=FILE" in cli("eval", finished, "--out", tmp_path / "scores", status=2)
    cli("eval", finished, "--out", tmp_path / "scores", f"task.eval={runs.write_problems(tmp_path / 'own.jsonl')}")


def test_chat_and_generate_give_the_evaluations_replies(shaped):
    rows = runs.rows(shaped.folder / "eval.jsonl")
    questions, wanted = [row["question"] for row in rows], [row["completion"] for row in rows]
    forms = [questions[0], {"question": questions[1]}, [{"role": "user", "content": questions[2]}], *questions[3:]]
    assert shaped.generate(forms) == wanted and len(set(wanted)) > 1
    assert cli("chat", shaped.folder, questions[0]) == wanted[0] + "\n"
    sampled = [shaped.generate(questions[:1] * 2, temperature=1, max_tokens=9, seed=seed) for seed in (0, 0, 1)]
    assert sampled[0] == sampled[1] != sampled[2] and len(set(sampled[0])) == 2


def test_a_conversation_remembers_its_turns_until_it_starts_afresh(shaped):
    (first,) = shaped.generate("Hello")
    turns = [("user", "Hello"), ("assistant", first), ("user", "Again")]
    (second,) = shaped.generate([{"role": role, "content": text} for role, text in turns])
    assert cli("chat", shaped.folder, input="Hello\n\nAgain\n/new\nHello\n") == f"{first}\n{second}\n{first}\n"


def test_a_full_context_drops_old_turns_and_a_huge_prompt_is_refused(shaped):
    assert cli("chat", shaped.folder, input=("x" * 900 + "\n") * 3).count("It is") == 3
    assert "do not fit" in cli("chat", shaped.folder, "x" * 3000, status=2)


def test_a_model_and_an_adapter_answer_as_plain_transformers_does(tiny_model, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from tests.training.test_origin import with_peft

    adapter, tokenizer = adapter_of(tiny_model, tmp_path / "sft"), AutoTokenizer.from_pretrained(tiny_model)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": "a=b"}], add_generation_prompt=True, return_tensors="pt"
    )
    models = {tiny_model: AutoModelForCausalLM.from_pretrained(tiny_model), adapter: with_peft(tiny_model, adapter)}
    for source, model in models.items():
        ids = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert cli("chat", source, "a=b", "--max-tokens", 6) == tokenizer.decode(ids, skip_special_tokens=True) + "\n"


def test_a_task_from_python_shapes_the_prompts_of_generate(tiny_model, tmp_path):
    class Shouting(solorl.Task):
        def prompt(self, problem):
            return problem.prompt.upper() + "!"

    result = solorl.train(runs.recipe(tiny_model, steps=1), tmp_path, task=Shouting(), quiet=True)
    rows = runs.rows(tmp_path / "eval.jsonl")
    assert result.generate(row["question"] for row in rows) == [row["completion"] for row in rows]


def test_rollouts_are_those_of_the_journal(shaped, tmp_path):
    assert [each.text for each in shaped.rollouts(2)] == [row["text"] for row in read_rollouts(shaped.folder, 2)]
    assert shaped.rollouts(-1) == shaped.rollouts(3) and isinstance(shaped.rollouts(1)[0], solorl.Rollout)
    for step in (0, 4, -4):
        with pytest.raises(InputError, match="from 1 to 3"):
            shaped.rollouts(step)


def test_a_damaged_checkpoint_is_rebuilt_from_the_journal(finished, tmp_path):
    sound = solorl.export(finished / "checkpoints/000002", tmp_path / "sound")
    folders.flip_a_bit(finished / "checkpoints/000002/weights.safetensors")
    shutil.rmtree(finished / "final")
    again = solorl.export(finished / "checkpoints/000002", tmp_path / "again")
    assert (again / "model.safetensors").read_bytes() == (sound / "model.safetensors").read_bytes()
