"""Takes back the results that a longer run or a mended reward has made stale. The journal is never touched.

Files go first and the manifest last, so that after a kill the same changes are found, and made again.
"""

import logging

from solorl import durable
from solorl.training.manifest import new_manifest
from solorl.training.standing import Standing, evaluation_path, sampled_path

logger = logging.getLogger(__name__)


def reopen(standing: Standing) -> None:
    """Leave a run that has further to go as it would be had it never finished."""
    if not standing.spent():
        _drop_results(standing, keep_evaluation=standing.on_curve(standing.journal.committed))


def accept_mending(standing: Standing) -> None:
    """Take on the changes that `Manifest.check_identity` has allowed."""
    journal, manifest = standing.journal, standing.manifest
    if not standing.mended:
        return
    _drop_results(standing, keep_evaluation=journal.begun(journal.committed + 1))
    if journal.empty:
        durable.remove_folder(standing.folder / "checkpoints")
        manifest.data = new_manifest("run", standing.setup, {})
        manifest.write()
    else:
        step = journal.committed + 1 + bool(journal.prepared(journal.committed + 1))
        logger.warning("%s: the reward that failed has changed. It grades from step %d on.", standing.folder, step)
        manifest.accept_mended_reward(standing.setup, step)
    standing.mended = {}


def _drop_results(standing: Standing, keep_evaluation: bool) -> None:
    folder, step = standing.folder, standing.journal.committed
    for path in (folder / "summary.json", folder / "eval.jsonl", folder / "report.html", sampled_path(folder, step)):
        durable.remove_file(path)
    if not keep_evaluation:
        durable.remove_file(evaluation_path(folder, step))
    durable.remove_folder(folder / "final")
