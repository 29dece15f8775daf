"""What durability costs: over a long run of a tiny model, or as a share of the steps of a run that you have.

python -m benchmarks.long_run --steps 10000
python -m benchmarks.long_run --journal runs/demo/grpo/seed-0
"""

import argparse
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

import solorl
from solorl import durable
from solorl.store.journal import Journal, Sampling

ROLLOUTS, REPLAYED = 4, 9


class Watch:
    """A reward that never saturates. It prints the costs as the steps go by, and interrupts the last step once."""

    def __init__(self, steps: int, update_every: int) -> None:
        self.steps, self.update_every, self.interrupted = steps, update_every, False
        self.start_clocks()

    def start_clocks(self) -> None:
        self.wall, self.cpu = time.monotonic(), time.process_time()

    def __call__(self, completion_ids: list[list[int]], trainer_state: Any, **_: Any) -> list[int]:
        if len(completion_ids) == ROLLOUTS:  # evaluation grades more at a time
            self._observe(trainer_state.global_step)
        varies = trainer_state.global_step % self.update_every == 0
        return [place % 2 * varies for place in range(len(completion_ids))]

    def _observe(self, step: int) -> None:
        wall, cpu, tenth = time.monotonic() - self.wall, time.process_time() - self.cpu, self.steps // 10
        if step == self.steps + REPLAYED and not self.interrupted:
            self.interrupted = True
            raise KeyboardInterrupt
        if step == self.steps + REPLAYED:
            print(f"Resuming, with {REPLAYED} steps to replay: {wall:.1f} s, {cpu:.1f} s of CPU", flush=True)
        elif step % tenth == 0:
            if step:
                memory = psutil.Process().memory_info().rss
                print(f"To step {step}: {cpu / tenth * 1e3:.1f} ms of CPU a step, {memory / 1e6:.1f} MB", flush=True)
            self.start_clocks()


def long_run(scratch: Path, steps: int, update_every: int) -> None:
    from tests import runs, tiny  # these load torch

    watch, out = Watch(steps, update_every), scratch / "run"
    recipe = runs.recipe(
        tiny.save(scratch / "model", num_hidden_layers=1),
        steps=steps + REPLAYED + 1,
        rollouts=ROLLOUTS,
        checkpoint_every=REPLAYED + 1,
        model__lora_rank=0,
        task__train=[{"question": str(number), "answer": "1"} for number in range(100)],
        sampling__max_tokens=1,
        # The kernel remembers earlier rewards, and so would find an advantage in equal ones.
        baseline__type="kernel" if update_every == 1 else "batch_mean",
        optimizer__lr=1e-5,
    )
    with suppress(KeyboardInterrupt):
        solorl.train(recipe, out, rewards=watch, quiet=True)
    watch.start_clocks()
    solorl.train(recipe, out, rewards=watch, quiet=True)
    print(f"With the last step, evaluation, export and report: {time.process_time() - watch.cpu:.1f} s of CPU")


def journal_share(scratch: Path, run: Path) -> None:
    """Make a run's durable writes again, in their order, and set their time against that of its steps."""
    source, copy = Journal(run), Journal(scratch)
    steps = [(source.batch(step), source.commitment(step)) for step in range(1, source.committed + 1)]
    wall, cpu = time.monotonic(), time.process_time()
    for batch, record in steps:
        copy.keep(Sampling(batch.step, in_flight=len(batch.rollouts)))
        copy.keep(Sampling(batch.step, [{"samples": batch.to_json()["rollouts"]}]))  # more than a call really keeps
        copy.prepare(batch)
        copy.commit(batch.step, record)
        durable.append_rows(scratch / "metrics.jsonl", [record["metrics"]])
    wall, cpu = (time.monotonic() - wall) / len(steps), (time.process_time() - cpu) / len(steps)
    fastest = min(record["metrics"]["seconds"] for _, record in steps)
    size = sum(path.stat().st_size for path in copy.folder.iterdir()) / len(steps)
    print(f"The journal of a step: {size / 1e3:.0f} kB, {wall * 1e3:.1f} ms, {cpu * 1e3:.1f} ms of CPU")
    print(f"That is {wall / fastest:.2%} of the fastest step, which took {fastest:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000, help="a multiple of 100")
    parser.add_argument("--update-every", type=int, default=1, help="other steps get equal rewards, and so no update")
    parser.add_argument("--journal", type=Path, metavar="RUN", help="time the journal of this run instead")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.journal:
            journal_share(Path(scratch), arguments.journal)
        else:
            long_run(Path(scratch), arguments.steps, arguments.update_every)


if __name__ == "__main__":
    main()
