"""The hashes of solorl 0.1.0. Users' folders hold them, so if one of these fails, mend the code and not the literal."""

from pathlib import Path

import pytest

from solorl import plugins
from solorl.experiments.plan import make_plan
from solorl.recipes.loading import load_recipe
from solorl.records import derive_seed, fingerprint
from solorl.tasks.generators import generate
from solorl.training.evaluation import Evaluator
from solorl.training.setup import Setup
from solorl.training.starts import start_name

RECIPE = Path(__file__).with_name("files") / "recipe.toml"
AS_BEGUN = {"defaults": 1}  # what a folder of that release gives its recipe
IDENTITIES = {
    "seed=0": "7fa79df852a17e36",
    "baseline.type=group group_size=2 baseline.std_scaling=true": "40969e5d81551e76",
    "baseline.type=batch_mean loss.type=ppo": "8a210e47c68ac61c",
    "baseline.type=tfidf optimizer.type=muon optimizer.decay=cosine": "b43f3f4bad05a1a7",
    "baseline.type=probe model.lora_rank=0 model.dtype=bfloat16": "21cd0a55fddb880b",
    "curriculum.drop_uniform_groups=true group_size=2": "1764474218f956f6",
    "curriculum.type=pass_rate": "37b52d8416b88d97",
    "task.system=Hello task.prefill=So task.instruction= task.thinking=false": "c91e41161ee87df0",
    "backend.type=tinker backend.base_url=http://127.0.0.1:9": "13795ae22abaa044",
}
CODE = {
    "LIMIT = 3\ndef g(x): return x < LIMIT\ndef f(x, scale=2.0): return scale * g(x)": "f@f3c7d6d5320b0995",
    "import functools, re\ndef g(x, p): return p\nf = functools.partial(g, p=re.compile('a+'))": "g@986d06c1c039bc6c",
    "import solorl\nclass f(solorl.Baseline):\n memory = 0\n def predict(self, rollouts): return [0.5]": (
        "f@45e13ae172b65f3f"
    ),
    "class A:\n def __init__(self, a): self.a = a\n def __call__(self): return self.a\nf = A({'b': [1]})": (
        "A@09c31054f8c589f3"
    ),
}


def test_fingerprints_and_seeds():
    assert fingerprint({"b": [1, 2.5, None], "a": "é"}) == "fc10ba9755cfc69c"
    assert derive_seed(0, 1, "problem", 2) == 2850107045760346680


@pytest.mark.parametrize("overrides", IDENTITIES)
def test_identities(overrides):
    assert fingerprint(Setup(load_recipe(RECIPE, AS_BEGUN, overrides.split())).identity) == IDENTITIES[overrides]


@pytest.mark.parametrize(
    ("edition", "identity"), [(2, "ad8ce1a8aba64281"), (3, "e8781799894d3d39"), (4, "8efebd84a366a7ef")]
)
def test_the_identity_of_each_earlier_edition_of_the_defaults(edition, identity):
    table = {"model.name": str(RECIPE.with_name("model")), "task.name": "largest", "sampling.max_tokens": 3}
    assert fingerprint(Setup(load_recipe(table, {"defaults": edition})).identity) == identity


def test_the_names_of_the_start_the_data_and_the_evaluator():
    setup = Setup(load_recipe(RECIPE))
    evaluator, identity = Evaluator(setup), setup.identity
    assert (setup.start_id, start_name(setup)) == ("cf731bdc4e552960", "a6857f17c795b42b")
    assert (evaluator.items_id, evaluator.id, evaluator.sampled_id) == (
        "aaea2e09a169ff63",
        "f5d08d1833d82070",
        "91201f8b0645b5ac",
    )
    assert [identity[f"model.{key}"] for key in ("name", "tokenizer", "chat_template")] == [
        "cd4dd89f759c7e42",
        "61a7d9c74c01e279",
        "a432d34c7639d96c",
    ]
    assert (identity["task.train"], identity["task.eval"]) == (
        "8 problems, 72b88c4cd75a4733",
        "4 problems, 9d44c4e2110cfb54",
    )
    assert setup.task.train[0].id == "f59b62a0ca189402"


def test_the_terms_of_a_plan():
    terms = make_plan(load_recipe(RECIPE, AS_BEGUN)).terms
    assert terms["arms"] == {"groups": "a759369dbff9dbe4", "kernel": "b3e2719d1b4d80bb", "clipped": "fe548456abfeb32e"}
    assert fingerprint(terms) == "e9802f95b4fbd264"


def test_the_generated_tasks():
    assert fingerprint(generate("largest", 40, 8)) == "98698560d69e4398"
    assert fingerprint(generate("arithmetic", 40, 8)) == "d911d3e64de2bede"


@pytest.mark.parametrize("source", CODE, ids=["function", "partial", "class", "instance"])
def test_users_code(source, tmp_path):
    (tmp_path / "own.py").write_text(source)
    assert plugins.identity(plugins.load(f"{tmp_path / 'own.py'}:f")) == CODE[source]
