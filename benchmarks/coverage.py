"""How often does each 95% interval hold the true difference, on simulated 0/1 scores?

    python benchmarks/coverage.py [--repetitions 10000] [--seed 0]

A run solves an item when ability + item ease + item-by-arm effect + seed effect + luck > 0. Every term but the ability
is normal and is drawn afresh in each repetition, so the true accuracy of a method, and of a checkpoint, is known.
"""

import argparse
import math
from collections import Counter
from dataclasses import dataclass
from itertools import product
from statistics import NormalDist

import numpy as np

from solorl.experiments import intervals

ALPHA = 0.05
ITEMS = (200, 1319)
SEEDS = (2, 3, 5, 10)
SEED_NOISE = (0, 1, 2, 3)
"""The standard deviation of a run's true accuracy, in points."""
BATCH = 100
NORMAL = NormalDist()


@dataclass(frozen=True)
class Scenario:
    """`by_arm` and `luck` are the shares of the latent variance that those terms have. The rest is the item's ease."""

    control: float
    treatment: float
    by_arm: float
    luck: float

    def outcomes(self, ease: np.ndarray, effects: np.ndarray, runs: np.ndarray, luck: np.ndarray, noise: float):
        """Right or wrong, as [arms, repetitions, seeds, items], from standard normal draws."""
        accuracy = np.array([self.control, self.treatment])
        abilities = np.array([NORMAL.inv_cdf(value) for value in accuracy])
        spreads = noise / 100 / np.array([NORMAL.pdf(value) for value in abilities])
        # Seed effects flatten the mean accuracy towards a half; this scale undoes that exactly.
        levels = (abilities * np.sqrt(1 + spreads**2))[:, None, None, None] + spreads[:, None, None, None] * runs
        item = math.sqrt(1 - self.by_arm - self.luck) * ease + math.sqrt(self.by_arm) * effects
        return math.sqrt(self.luck) * luck + item > -levels.astype(np.float32)


SCENARIOS = {
    "gain": Scenario(control=0.60, treatment=0.63, by_arm=0.05, luck=0.08),
    "null": Scenario(control=0.60, treatment=0.60, by_arm=0.0, luck=0.05),
    "rare": Scenario(control=0.85, treatment=0.86, by_arm=0.0005, luck=0.0005),
}


def unwidened(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The several-seed formula without its two repairs, to show what they are for."""
    runs, items = table.shape[-2:]
    squares = intervals.mean_squares(table)
    z, t = intervals.normal_quantile(ALPHA), intervals.student_quantile(ALPHA, runs - 1)
    half = np.sqrt((t**2 * squares.seed + z**2 * np.maximum(squares.item - squares.residual, 0)) / (runs * items))
    mean = table.mean((-2, -1))
    return mean - half, mean + half


def simulate(repetitions: int, seed: int = 0, items: tuple[int, ...] = ITEMS, plain: bool = False) -> dict:
    """Coverage by (method, scenario, seeds, items, seed noise). All cells share their random draws."""
    random = np.random.default_rng(seed)
    covered, tried = Counter(), Counter()

    def count(key: tuple, interval: tuple[np.ndarray, np.ndarray]) -> None:
        truth = SCENARIOS[key[1]].treatment - SCENARIOS[key[1]].control
        covered[key] += int(((interval[0] <= truth) & (truth <= interval[1])).sum())
        tried[key] += len(interval[0])

    for batch in range(math.ceil(repetitions / BATCH)):
        shapes = [(1, 1, max(items)), (2, 1, max(items)), (2, max(SEEDS), 1), (2, max(SEEDS), max(items))]
        draws = [random.standard_normal((arms, BATCH, *rest), np.float32) for arms, *rest in shapes]
        for (name, scenario), noise in product(SCENARIOS.items(), SEED_NOISE):
            control, treatment = scenario.outcomes(*draws, noise).view(np.int8)
            differences = treatment - control
            for size, seeds in product(items, SEEDS):
                table = differences[:, :seeds, :size]
                count(("seeds", name, seeds, size, noise), unwidened(table) if plain else intervals.seeds(table, ALPHA))
            for size in items if not plain else ():
                one = differences[:, 0, :size]
                # With seed noise, this row shows how often one seed misleads about the methods.
                count(("tango", name, 1, size, noise), intervals.tango(one, ALPHA))
                if noise == 0:
                    count(("hoeffding", name, 1, size, 0), intervals.hoeffding(one, ALPHA))
                if noise == 0 and batch % 5 == 0:  # The slowest, and far from the limit.
                    count(("betting", name, 1, size, 0), intervals.betting(one, ALPHA))
    return {key: covered[key] / tried[key] for key in tried}


def markdown(coverage: dict) -> str:
    """A row for each method, number of seeds and seed noise; a column for each scenario and number of items."""
    columns = list(product(SCENARIOS, ITEMS))
    lines = [["interval", "seeds", "seed noise", *(f"{name}, {size:,}" for name, size in columns)]]
    lines.append(["---"] * len(lines[0]))
    for seeds, method, noise in sorted({(key[2], key[0], key[4]) for key in coverage}):
        cells = [f"{100 * coverage[method, name, seeds, size, noise]:.1f}" for name, size in columns]
        lines.append([method, str(seeds), str(noise), *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repetitions", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plain", action="store_true", help="the several-seed formula without its repairs")
    arguments = parser.parse_args()
    print(markdown(simulate(arguments.repetitions, arguments.seed, plain=arguments.plain)))
