"""Experiment trackers. They copy a run's metrics, and nothing that goes wrong with them touches the run."""

from solorl.reporting.trackers.watcher import Trackers, require_installed

__all__ = ["Trackers", "require_installed"]
