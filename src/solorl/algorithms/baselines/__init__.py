"""What is subtracted from a reward. One file a baseline: its settings and its formula."""

import importlib
import pkgutil

from solorl.algorithms.baselines.base import Baseline, BaselineSettings, OwnBaselineSettings, Prediction

_DEFAULT = "kernel"


def _settings_in(name: str) -> type[BaselineSettings]:
    module = importlib.import_module(f"{__name__}.{name}").__name__
    return next(settings for settings in BaselineSettings.__subclasses__() if settings.__module__ == module)


_NAMES = [_DEFAULT, *(module.name for module in pkgutil.iter_modules(__path__) if module.name != "base")]
BASELINES = {name: _settings_in(name) for name in _NAMES}
"""By `baseline.type`, which is the file's name. The first is the default."""

__all__ = ["BASELINES", "Baseline", "BaselineSettings", "OwnBaselineSettings", "Prediction"]
