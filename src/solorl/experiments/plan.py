"""An experiment's plan: its runs at equal budget, and how they will be judged, fixed before any training."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from solorl import codehash, durable
from solorl.errors import InputError
from solorl.experiments.evidence import compare_scores
from solorl.experiments.looks import planned_looks, planned_seeds
from solorl.experiments.scores import Scores
from solorl.recipes.defaults import with_defaults
from solorl.recipes.identity import changes
from solorl.recipes.loading import arm_recipe, as_given
from solorl.recipes.recipe import BudgetSettings, Recipe
from solorl.records import fingerprint
from solorl.store import layout
from solorl.store.folder import now
from solorl.store.formats import FORMATS
from solorl.store.journal import Journal
from solorl.tasks.prepared import PreparedTask
from solorl.training.evaluation import Evaluator
from solorl.training.lengths import epochs_in_steps
from solorl.training.setup import Setup, prepare_task


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    seeds: list[int]
    setups: dict[str, list[Setup]]
    """For each arm, one per seed."""
    terms: dict[str, Any]
    """All that decides the verdict, as JSON."""

    def runs(self, folder: Path, seeds: list[int] | None = None) -> dict[Path, Setup]:
        """Of all seeds, or of those given. Seed by seed, so that an early stop has tried every arm."""
        return {
            layout.run_folder(folder, arm, seed): setups[index]
            for index, seed in enumerate(self.seeds)
            if seeds is None or seed in seeds
            for arm, setups in self.setups.items()
        }


def make_plan(recipe: Recipe) -> Plan:
    settings, arms = recipe.experiment, list(recipe.arms)
    given, control = settings.seeds or [recipe.seed], settings.control or next(iter(arms), "")
    seeds = planned_seeds(given, settings.max_seeds)
    if len(arms) < 2:
        raise InputError(
            "compare needs two or more [arms.NAME] tables. See `solorl recipe demo`, or use `solorl train`."
        )
    if control not in arms:
        raise InputError(f"experiment.control is '{control}', which is no arm. The arms are: {', '.join(arms)}.")
    judging = settings.model_dump(mode="json", include={"metric", "method", "margin", "alpha", "bounds"})
    judging["contrasts"] = _contrasts(recipe, control)
    _try_judging(judging, arms, seeds)

    setups = _setups(recipe := _in_steps(recipe), seeds)
    if impatient := [arm for arm, runs in setups.items() if runs[0].recipe.evaluation.patience]:
        raise InputError(
            f"evaluation.patience could stop the arm {impatient[0]} short of the budget that every arm gets. "
            "Remove it, or use `solorl train`. evaluation.keep_best works here too."
        )
    evaluators = {arm: Evaluator(runs[0]) for arm, runs in setups.items()}
    for arm, evaluator in evaluators.items():
        if evaluator.items_id != evaluators[control].items_id:
            raise InputError(
                f"The arms {arm} and {control} are evaluated on other items or by another grader, so their scores "
                "cannot be paired. Give them the same task.eval and task.eval_reward."
            )
    terms = {
        "arms": {arm: fingerprint({**runs[0].identity, "seed": None}) for arm, runs in setups.items()},
        "seeds": seeds,
        "budget": _budget(recipe).model_dump(),
        "evaluators": {arm: evaluator.id for arm, evaluator in evaluators.items()},
        **judging,
    }
    if len(looks := planned_looks(len(given), len(seeds))) > 1:
        terms["looks"] = looks
    if warmed_only := [arm for arm, runs in setups.items() if not runs[0].recipe.steps]:
        terms["warmed_only"] = warmed_only
    if settings.metric == "area":
        terms["curves"] = {arm: runs[0].recipe.evaluation.every for arm, runs in setups.items()}
        if flat := [arm for arm in arms if not terms["curves"][arm]]:
            raise InputError(f'experiment.metric = "area" needs a learning curve of {flat[0]}. Set evaluation.every.')
    return Plan(recipe, seeds, setups, terms)


def arm_setups(recipe: Recipe, seeds: list[int]) -> dict[str, list[Setup]]:
    """The runs that `solorl check` tries. It refuses what `compare` would, but takes a recipe with one arm or none."""
    return make_plan(recipe).setups if len(recipe.arms) > 1 else _setups(_in_steps(recipe), seeds)


def _in_steps(recipe: Recipe) -> Recipe:
    """Epochs and rollouts are those of the recipe outside its arms, since all arms get one budget."""
    arms = [arm_recipe(recipe, arm, recipe.seed) for arm in recipe.arms]
    if arms and not recipe.budget.amount:  # then equal steps mean equal budgets, whichever arms leave the method open
        all_open = all(with_defaults(own).rollouts != own.rollouts for own in arms)
        recipe = recipe.model_copy(update={"rollouts": (with_defaults(arms[0]) if all_open else recipe).rollouts})
    if not (recipe.epochs and arms):
        return recipe
    steps = epochs_in_steps(with_defaults(recipe), len(prepare_task(recipe).train)).steps
    return recipe.model_copy(update={"steps": steps, "epochs": None})


def _contrasts(recipe: Recipe, control: str) -> list[dict[str, Any]]:
    others = [arm for arm in recipe.arms if arm != control]
    contrasts = [{"treatment": arm, "control": control, "weights": {arm: 1.0, control: -1.0}} for arm in others]
    for name, weights in recipe.experiment.contrasts.items():
        sides = [" and ".join(arm for arm in weights if weights[arm] * sign > 0) for sign in (1, -1)]
        contrasts.append({"treatment": sides[0], "control": sides[1], "weights": weights, "name": name})
    return contrasts


def _try_judging(judging: dict[str, Any], arms: list[str], seeds: list[int]) -> None:
    """A verdict on blank scores finds a bad margin, method or contrast now, and not after the training."""
    low, high = judging["bounds"]
    blank = {"low": low, "high": high} | ({"between": 0.3 * low + 0.7 * high} if judging["metric"] == "area" else {})
    try:
        compare_scores({arm: [Scores(f"{arm} {seed}", blank) for seed in seeds] for arm in arms}, judging)
    except InputError as error:
        raise InputError(f"[experiment]: {error}") from None


def _setups(recipe: Recipe, seeds: list[int]) -> dict[str, list[Setup]]:
    """Every run, made ready. Arms with the same task and model read their data once."""
    budget = _budget(recipe)
    recipes = {arm: [_on_budget(recipe, arm, seed, budget) for seed in seeds] for arm in recipe.arms}
    tasks: list[tuple[Any, PreparedTask]] = []

    def task(arm: str) -> PreparedTask:
        own = recipes[arm][0]
        key = [recipe.arms[arm].get(name) for name in ("task", "evaluation", "curriculum")]
        key += [own.model.name, own.model.adapter, own.model.tokenizer, own.sampling.max_tokens]
        key += [own.model.revision, own.model.chat_template, own.model.chat_template_kwargs]
        if not (known := [made for other, made in tasks if other == key]):
            tasks.append((key, prepare_task(own)))
        return known[0] if known else tasks[-1][1]

    return {arm: [Setup(each, task(arm)) for each in recipes[arm]] for arm in recipes}


def _budget(recipe: Recipe) -> BudgetSettings:
    """Unless it is given: the steps times rollouts that all arms have, or else the recipe's."""
    if recipe.budget.amount:
        return recipe.budget
    amounts = {own.steps * own.rollouts for own in (arm_recipe(recipe, arm, recipe.seed) for arm in recipe.arms)}
    amounts = amounts - {0} or amounts
    return BudgetSettings.model_construct(
        amount=float(amounts.pop() if len(amounts) == 1 else recipe.steps * recipe.rollouts)
    )


def _on_budget(recipe: Recipe, arm: str, seed: int, budget: BudgetSettings) -> Recipe:
    own, changed = arm_recipe(recipe, arm, seed), {}
    assert budget.amount is not None
    if not own.steps and ("steps" in recipe.arms[arm] or not budget.amount):  # a warm start alone
        return own.model_copy(update={"budget": BudgetSettings()})
    if "steps" in recipe.arms[arm] and recipe.budget.amount:  # it has to stay a whole number of those steps
        own = own.model_copy(update={"rollouts": own.rollouts})
    if budget.unit == "rollouts":
        steps, spare = divmod(int(budget.amount), rollouts := with_defaults(own).rollouts)
        if spare or ("steps" in recipe.arms[arm] and own.steps != steps):
            raise InputError(
                f"The arm {arm}, at {rollouts} rollouts a step"
                + f" for {own.steps} steps" * (not spare)
                + f", cannot spend the {budget.amount:,.0f} rollouts that every arm gets. "
                "Change its rollouts or steps, or set budget.amount."
            )
        changed = {"steps": steps}
    elif "steps" in recipe.arms[arm]:
        raise InputError(f"arms.{arm}.steps: under a budget in {budget.unit}, the budget decides the steps. Remove it.")
    return own.model_copy(update={**changed, "budget": budget})


def record_plan(folder: Path, plan: Plan, stored: dict[str, Any] | None) -> dict[str, Any]:
    """Write `plan.json`. Changes that come once training has begun are kept, for the verdict."""
    record: dict[str, Any] = {"format": FORMATS["experiment"], "kind": "experiment", "created": now(), "changes": []}
    if stored and any(not Journal(run).empty for run in layout.run_folders(folder)):
        record, changed = stored, _changes(stored["terms"], plan.terms)
        if stored["hash"] != fingerprint(stored["terms"]):
            changed.append("plan.json was edited")
        if changed:
            record["changes"].append({"time": now(), "from_hash": stored["hash"], "what": changed})
    record |= {"hash": fingerprint(plan.terms), "terms": plan.terms, "recipe": plan.recipe.to_json()}
    record |= {"given": as_given(plan.recipe), "code_hashes": codehash.version_in_use()}
    durable.write_json(folder / layout.PLAN, record)
    return record


def _changes(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    def readable(terms: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in terms.items() if key != "evaluators"} | {
            "arms": sorted(terms["arms"]),
            "looks": terms.get("looks", "one"),
            "budget": f"{terms['budget']['amount']:.15g} {terms['budget']['unit']}",
            "contrasts": sorted(_formula(contrast["weights"]) for contrast in terms["contrasts"]),
        }

    kept = [arm for arm in before["arms"] if arm in after["arms"]]
    altered = [arm for arm in kept if any(before[key][arm] != after[key][arm] for key in ("arms", "evaluators"))]
    return [*changes(readable(before), readable(after)).values(), *(f"the arm {arm} was altered" for arm in altered)]


def _formula(weights: dict[str, float]) -> str:
    return " ".join(f"{weight:+g} {arm}" for arm, weight in sorted(weights.items(), key=lambda pair: -pair[1]))
