"""What is subtracted from a reward. One file a baseline: its settings and its formula."""

from solorl.algorithms.baselines.base import Baseline, BaselineSettings, OwnBaselineSettings, Prediction
from solorl.algorithms.baselines.batch_mean import BatchMeanSettings
from solorl.algorithms.baselines.group import GroupSettings
from solorl.algorithms.baselines.kernel import KernelSettings
from solorl.algorithms.baselines.probe import ProbeSettings
from solorl.algorithms.baselines.tfidf import TfidfSettings

BASELINES: dict[str, type[BaselineSettings]] = {
    "kernel": KernelSettings,
    "group": GroupSettings,
    "batch_mean": BatchMeanSettings,
    "tfidf": TfidfSettings,
    "probe": ProbeSettings,
}

__all__ = ["BASELINES", "Baseline", "BaselineSettings", "OwnBaselineSettings", "Prediction"]
