import json
import re

import numpy as np
import pytest

from solorl.errors import InputError
from solorl.experiments.scores import Scores
from solorl.experiments.verdict import Comparison, classify, decide, verdict_table


def arm(name, table):
    rows = np.atleast_2d(np.asarray(table, float))
    return [Scores(f"{name}/{seed}", {str(i): value for i, value in enumerate(row)}) for seed, row in enumerate(rows)]


def compare(control, treatment, **options):
    arms = {"grpo": arm("grpo", control), "kernel": arm("kernel", treatment)}
    return decide(arms, {"kernel": 1, "grpo": -1}, control="grpo", treatment="kernel", **options)


def paired(wins, losses, items):
    rest = [1] * (items - wins - losses)
    return np.array([0] * wins + [1] * losses + rest), np.array([1] * wins + [0] * losses + rest)


def test_one_seed_of_right_and_wrong_is_a_verdict_on_checkpoints():
    result = compare(*paired(119, 79, 1319))
    assert (result.method, result.verdict, result.about, result.non_inferior) == (
        "tango",
        "better",
        "checkpoints",
        True,
    )
    assert (result.seeds, result.items) == (1, 1319)
    assert (result.difference, result.low, result.high) == pytest.approx((40 / 1319, 0.0095, 0.0515), abs=5e-5)
    assert (result.control_mean, result.treatment_mean) == pytest.approx((1200 / 1319, 1240 / 1319))
    assert result.sentence.startswith("kernel is better than grpo: +3.03 points (95% interval +0.95 to +5.15).")
    assert "about these checkpoints" in result.sentence


def test_seeds_that_disagree_are_inconclusive_however_many_items_there_are():
    control, treatment = paired(400, 100, 2000)
    result = compare([control, control, treatment], [treatment, treatment, control])
    assert (result.method, result.verdict, result.about, result.seeds) == ("seeds", "inconclusive", "methods", 3)
    assert "about the methods" in result.sentence


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [
        (0.001, 0.005, "better"),
        (-0.005, -0.001, "worse"),
        (-0.009, 0.009, "equivalent"),
        (0.0, 0.02, "inconclusive"),
        (-0.02, 0.0, "inconclusive"),
    ],
)
def test_a_clear_sign_comes_before_equivalence(low, high, verdict):
    assert classify(low, high, 0.01) == verdict


def test_a_small_loss_is_worse_and_yet_non_inferior():
    result = compare(*paired(0, 10, 5000))
    assert (result.verdict, result.non_inferior) == ("worse", True)
    assert "Any loss is within the margin" in result.sentence


@pytest.mark.parametrize("seeds", [1, 3])
@pytest.mark.parametrize(("items", "verdict"), [(1, "inconclusive"), (20, "inconclusive"), (400, "equivalent")])
def test_identical_results_show_equivalence_only_on_enough_items(seeds, items, verdict):
    result = compare(np.ones((seeds, items)), np.ones((seeds, items)))
    assert result.verdict == verdict
    assert result.low < 0 < result.high
    assert "Every score is 1, so these items may be too hard or too easy" in result.sentence
    assert "separate runs" not in result.sentence
    if verdict == "inconclusive":
        assert "390 items would settle it" in result.sentence


def test_seeds_that_are_copies_of_one_run_are_doubted():
    scores = np.tile(np.arange(40) % 2, (3, 1)).astype(float)
    assert "check that they are separate runs" in compare(scores, np.ones((3, 40))).sentence


def test_row_order_does_not_move_the_betting_interval():
    control, treatment = np.random.default_rng(0).random((2, 100))
    arms = {"a": arm("a", control), "b": arm("b", treatment)}
    by_value = {
        name: [Scores(name, dict(sorted(run.values.items(), key=lambda p: p[1])))] for name, [run] in arms.items()
    }
    first, second = (decide(each, {"b": 1, "a": -1}, control="a", treatment="b") for each in (arms, by_value))
    assert first.method == "betting"
    assert first == second


@pytest.mark.parametrize("seeds", [1, 3])
@pytest.mark.parametrize("binary", [True, False])
def test_the_scores_unit_only_scales_the_interval(seeds, binary):
    scores = np.random.default_rng(1).random((2, seeds, 80))
    scores = scores.round() if binary else scores
    plain, scaled = compare(*scores), compare(*(scores * 100 - 20), bounds=(-20, 80), margin=1)
    assert (scaled.method, scaled.verdict) == (plain.method, plain.verdict)
    assert (scaled.low, scaled.high) == pytest.approx((100 * plain.low, 100 * plain.high))
    assert " points" not in scaled.sentence


def test_a_contrast_is_the_comparison_of_its_weighted_means():
    a, b, c = np.random.default_rng(2).random((3, 4, 120)).round()
    arms = {"a": arm("a", a), "b": arm("b", b), "c": arm("c", c), "failed": []}
    result = decide(arms, {"a": -1, "b": 0.5, "c": 0.5, "failed": 0}, control="grpo", treatment="kernel")
    merged = compare(a, (b + c) / 2)
    assert result.sentence == merged.sentence
    assert (result.control_mean, result.treatment_mean) == pytest.approx((a.mean(), (b + c).mean() / 2))


def test_comparisons_share_alpha():
    shared = compare(*paired(30, 15, 300), comparisons=4)
    assert shared == compare(*paired(30, 15, 300), alpha=0.0125)
    assert (shared.verdict, compare(*paired(30, 15, 300)).verdict) == ("inconclusive", "better")
    assert "98.75% interval" in shared.sentence


@pytest.mark.parametrize("method", ["tango", "betting", "hoeffding"])
def test_the_items_asked_for_are_about_those_that_settle_it(method):
    sentence = compare(*paired(12, 8, 100), method=method).sentence
    hundreds = int(re.search(r"about ([\d,]+) items", sentence)[1].replace(",", "")) / 100
    more, fewer = (round(hundreds * factor) for factor in (1.5, 0.3))
    assert compare(*paired(12 * more, 8 * more, 100 * more), method=method).verdict == "better"
    assert compare(*paired(12 * fewer, 8 * fewer, 100 * fewer), method=method).verdict == "inconclusive"


def test_the_seeds_asked_for_are_about_those_that_settle_it():
    def runs(seeds):
        spread = np.linspace(-1, 1, seeds)
        gains = 0.02 + 0.03 * spread / spread.std(ddof=1)
        noise = np.random.default_rng(seeds).uniform(-0.01, 0.01, (seeds, 200))
        return compare(np.full((seeds, 200), 0.5), 0.5 + gains[:, None] + noise)

    seeds = int(re.search(r"about (\d+) seeds on these items", runs(3).sentence)[1])
    assert (runs(seeds + 1).verdict, runs(seeds - 2).verdict) == ("better", "inconclusive")


def test_items_are_asked_for_where_seeds_cannot_help():
    control, treatment = paired(25, 20, 200)
    sentence = compare([control] * 3, [treatment] * 3).sentence
    assert re.search(r"about 3 seeds on 1,\d00 items", sentence)


def test_no_difference_and_no_margin_cannot_be_settled():
    assert "without a margin" in compare(*paired(5, 5, 100), margin=0).sentence


@pytest.mark.parametrize(
    ("scores", "options", "message"),
    [
        ([[0, 1]] * 2, {"method": "tango"}, "Use the method 'seeds'"),
        ([[0, 1]] * 2, {"method": "betting"}, "Use the method 'seeds'"),
        ([[0, 1]] * 2, {"method": "hoeffding"}, "Use the method 'seeds'"),
        ([0, 1], {"method": "seeds"}, "two or more seeds"),
        ([0, 0.5], {"method": "tango"}, "Use the method 'betting'"),
        ([0, 1], {"method": "wald"}, "auto, tango, betting, hoeffding, seeds"),
        ([0, 1], {"alpha": 0.95}, "alpha is 0.95"),
        ([0, 1], {"alpha": float("nan")}, "alpha is nan"),
        ([0, 1], {"margin": -0.1}, "margin is -0.1"),
        ([0, 1], {"margin": 1}, "one point is 0.01"),
        ([0, 1], {"comparisons": 0}, "comparisons is 0"),
        ([0, 1], {"bounds": (1, 0)}, "the lower first"),
    ],
)
def test_a_setting_that_does_not_fit_is_refused_with_the_way_out(scores, options, message):
    with pytest.raises(InputError, match=message):
        compare(scores, scores, **options)


@pytest.mark.parametrize(
    ("weights", "message"),
    [({"a": 1, "b": 1}, "sum to 0"), ({"a": 0, "b": 0}, "sum to 0"), ({"a": 1, "c": -1}, "'c', which is not an arm")],
)
def test_weights_must_be_a_contrast_of_known_arms(weights, message):
    with pytest.raises(InputError, match=message):
        decide({"a": arm("a", [1]), "b": arm("b", [0])}, weights, control="a", treatment="b")


def test_a_comparison_survives_json():
    result = compare(*np.random.default_rng(3).random((2, 3, 40)))
    assert Comparison.from_json(json.loads(json.dumps(result.to_json(), allow_nan=False))) == result


def test_the_table_has_a_row_and_then_a_sentence_for_each_comparison():
    results = [compare(*paired(119, 79, 1319)), compare(*paired(1, 30, 100))]
    table, *sentences = verdict_table(results).split("\n\n")
    header, better, worse = table.splitlines()
    assert header.index("verdict") == better.index("better") == worse.index("worse")
    assert "[+0.95, +5.15]" in better
    assert sentences == [result.sentence for result in results]
