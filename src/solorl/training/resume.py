"""Takes back the results that a longer run or a mended reward has made stale. The journal is never touched.

Files go first and the manifest last, so that after a kill the same changes are found, and made again.
"""

import logging

from solorl import durable
from solorl.store import layout
from solorl.store.layout import evaluation_path, sampled_path
from solorl.store.manifest import new_manifest
from solorl.training.state import RunState

logger = logging.getLogger(__name__)


def reopen(state: RunState) -> None:
    """Leave a run that has further to go as it would be had it never finished."""
    if not state.spent():
        _drop_results(state, keep_evaluation=state.on_curve(state.journal.committed))


def accept_mending(state: RunState) -> None:
    """Take on the changes that `RunState` has allowed."""
    journal, manifest = state.journal, state.manifest
    if not state.allowed_changes:
        return
    _drop_results(state, keep_evaluation=journal.begun(journal.committed + 1))
    if journal.empty:
        for name in (layout.CHECKPOINTS, layout.BEST):
            durable.remove_folder(state.folder / name)
        durable.remove_file(layout.validation_path(state.folder, 0))
        if state.validation:
            state.validation.scores.clear()
        manifest.data = new_manifest("run", state.setup.definition, {})
        manifest.write()
    else:
        step = journal.committed + 1 + bool(journal.prepared(journal.committed + 1))
        logger.warning("%s: the reward that failed has changed. It grades from step %d on.", state.folder, step)
        manifest.accept_mended_reward(state.setup.identity, step)
    state.allowed_changes = {}


def _drop_results(state: RunState, keep_evaluation: bool) -> None:
    folder, step = state.folder, state.journal.committed
    for path in (
        folder / layout.SUMMARY,
        folder / layout.EVALUATION,
        folder / layout.REPORT,
        sampled_path(folder, step),
    ):
        durable.remove_file(path)
    if not keep_evaluation:
        sets = (layout.set_path(folder, name, step) for name in state.sets.evaluators)
        for path in (evaluation_path(folder, step), *sets):
            durable.remove_file(path)
            durable.remove_file(layout.terms_path(path))
    durable.remove_folder(folder / layout.FINAL)
