"""Checks each row's tests before any training, for the code reward."""

import numpy as np

from solorl.errors import InputError
from solorl.tasks.files.names import Names
from solorl.tasks.files.reading import BadRow
from solorl.tasks.rewards.cases import COLUMN, read_tests
from solorl.tasks.splits import Split, Splits


def with_sound_tests(splits: Splits, skip_invalid: bool) -> tuple[Splits, int]:
    """Also returns how many rows were skipped."""
    faults: list[str] = []

    def kept(split: Split) -> Split:
        for spelling in Names(split.source.unseen).spelling(COLUMN):
            del split.source.unseen[spelling]
        sound = np.ones(len(split), bool)
        for index, problem in enumerate(split):
            try:
                read_tests(problem)
            except BadRow as fault:
                sound[index] = False
                faults.append(f"{split.where(index)}: {fault}. {fault.remedy}")
                if not skip_invalid:
                    raise InputError(f"{faults[0]}, or set task.skip_invalid = true.") from None
        if not sound.any():
            raise InputError(f"No row of a set of problems has tests that can be run. {faults[-1]}.")
        return split.keep(sound)

    splits = splits._replace(
        train=kept(splits.train),
        eval=kept(splits.eval),
        validation=splits.validation and kept(splits.validation),
        eval_sets={name: kept(split) for name, split in splits.eval_sets.items()},
    )
    notes = [f"Skipped {len(faults):,} problems for their tests, such as {first}." for first in faults[:1]]
    return splits._replace(notes=splits.notes + notes), len(faults)
