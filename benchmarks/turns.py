"""Episodes of eight turns, with their keys kept between turns and without: tokens computed, seconds and bits."""

import argparse
import time
from dataclasses import replace

import numpy as np

from solorl import process

process.tune()

from solorl.backends.local.learner import LocalLearner  # noqa: E402
from solorl.backends.local.options import LocalOptions  # noqa: E402
from solorl.backends.settings import Blueprint, OptimizerSettings  # noqa: E402
from solorl.engine.tree import count_nodes  # noqa: E402
from solorl.models.settings import ModelSettings  # noqa: E402
from solorl.records import Decoding, Request  # noqa: E402

TURNS, SYSTEM, QUESTION, ANSWER, GROUP = 8, 100, 20, 16, 4


def play(learner, episodes, decoding):
    """Returns the samples, and the distinct tokens that the episodes hold."""
    random = np.random.default_rng(0)

    def ids(count):
        return tuple(random.integers(100, 260, count).tolist())

    system, questions = ids(SYSTEM), [ids(QUESTION) for _ in range(episodes)]
    prompts, samples = [system + questions[number // GROUP] for number in range(episodes)], []
    for turn in range(TURNS):
        samples += learner.sample([Request(each, turn * episodes + n) for n, each in enumerate(prompts)], decoding)
        held = [prompt + sample.sampled_ids for prompt, sample in zip(prompts, samples[-episodes:], strict=True)]
        prompts = [each + ids(ANSWER) for each in held]
    return samples, count_nodes(held)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--episodes", type=int, default=8)
    parser.add_argument("--max-tokens", type=int, default=12)
    given = parser.parse_args()
    blueprint = Blueprint(ModelSettings(name=given.model), OptimizerSettings(), 0)
    decoding = Decoding(given.max_tokens, 1.0, ())
    print("| kernels | keys | tokens computed, for each held | seconds | same bits as afresh |\n|---|---|---|---|---|")
    for native in True, False:
        learner, counts, afresh = LocalLearner(blueprint, LocalOptions(native_kernels=native)), [], None
        embeddings = learner.policy.get_input_embeddings()
        embeddings.register_forward_hook(lambda _, ids, __, counts=counts: counts.append(ids[0].numel()))
        for kept in False, True:
            counts.clear()
            started = time.monotonic()
            samples, held = play(learner, given.episodes, replace(decoding, goes_on=kept))
            seconds, afresh = time.monotonic() - started, afresh or samples
            cells = learner.engine.kernels.name, "kept" if kept else "afresh", f"{sum(counts) / held:.2f}"
            print(f"| {' | '.join(cells)} | {seconds:.1f} | {'yes' if samples == afresh else 'no'} |", flush=True)
        learner.close("success")


if __name__ == "__main__":
    main()
