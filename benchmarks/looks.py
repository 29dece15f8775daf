"""How often do planned looks name a false winner, and how many seeds do they take, on `coverage.py`'s scores?

python -m benchmarks.looks [--repetitions 10000] [--seed 0]
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from itertools import product

import numpy as np

from benchmarks.coverage import ALPHA, BATCH, SCENARIOS, Scenario
from solorl.experiments import intervals
from solorl.experiments.looks import alpha_shares, planned_looks

FIRST, MOST, ITEMS, MARGIN = 3, 12, 200, 0.01
CASES = {"none": SCENARIOS["null"], "15 points": replace(SCENARIOS["gain"], treatment=0.75)}
SEED_NOISE = (0, 3, 10)
_LOOKS = planned_looks(FIRST, MOST)
RULES = {
    "planned looks": dict(zip(_LOOKS, alpha_shares(_LOOKS), strict=True)),
    f"one look at {FIRST}": {FIRST: 1.0},
    f"one look at {MOST}": {MOST: 1.0},
    "a seed at a time, unplanned": dict.fromkeys(range(FIRST, MOST + 1), 1.0),
}
"""Each look's share of alpha, by its number of seeds."""


def stop(differences: np.ndarray, rule: dict[int, float]) -> tuple[np.ndarray, np.ndarray]:
    """For each experiment, whether it names a winner, and the seeds that it trains."""
    winner, seeds = np.zeros(len(differences), bool), np.zeros(len(differences), int)
    going = np.ones(len(differences), bool)
    for count, share in rule.items():
        low, high = intervals.seeds(differences[:, :count], ALPHA * share)
        winner[going], seeds[going] = ((low > 0) | (high < 0))[going], count
        going &= ~winner & ((low < -MARGIN) | (high > MARGIN))
    return winner, seeds


def simulate(repetitions: int, seed: int = 0, cases: dict[str, Scenario] = CASES) -> dict:
    """The share of winners and the mean seeds, by (rule, true difference, seed noise)."""
    random, found = np.random.default_rng(seed), defaultdict(list)
    for _ in range(repetitions // BATCH):
        shapes = [(1, 1, ITEMS), (2, 1, ITEMS), (2, MOST, 1), (2, MOST, ITEMS)]
        draws = [random.standard_normal((arms, BATCH, *rest), np.float32) for arms, *rest in shapes]
        for (case, scenario), noise in product(cases.items(), SEED_NOISE):
            control, treatment = scenario.outcomes(*draws, noise).view(np.int8)
            for name, rule in RULES.items():
                found[name, case, noise].append(np.mean(stop(treatment - control, rule), 1))
    return {key: tuple(np.mean(batches, 0)) for key, batches in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repetitions", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    results, columns = simulate(arguments.repetitions, arguments.seed), list(product(CASES, SEED_NOISE))
    print("| rule | " + " | ".join(f"{case}, {noise}" for case, noise in columns) + " |")
    print("|---" * (1 + len(columns)) + "|")
    for name in RULES:
        cells = ["{:.1%} ({:.1f})".format(*results[name, case, noise]) for case, noise in columns]
        print(f"| {name} | " + " | ".join(cells) + " |")


if __name__ == "__main__":
    main()
