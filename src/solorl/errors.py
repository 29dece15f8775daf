"""The failures that solorl explains. Each carries the exit status of the command line."""


class SolorlError(Exception):
    """A failure whose message says what happened, where, and what to do."""

    exit_status = 1


class InputError(SolorlError, ValueError):
    """A file, row, key or argument is wrong."""

    exit_status = 2


class RunError(SolorlError):
    """A run or a check failed."""


class RewardError(RunError):
    """A reward function raised or returned something unusable."""


class Stopped(SolorlError):
    """A signal or the time budget ended a run at a safe point. The same call resumes it."""

    exit_status = 75


class RewardStopped(Stopped, RewardError):
    """A signal ended the wait for a reward function, which may be mended as one that failed may."""


class BackendError(RunError):
    """The backend failed, and trying again would not help."""


class Diverged(BackendError):
    """The model gives numbers that are not finite."""


class BackendBusy(BackendError):
    """The backend turned a call away without acting on it, so the call can be sent again."""


class ModelLost(BackendError):
    """The backend's weights are gone or unknown, and must be restored from a checkpoint."""


def missing_extra(purpose: str, extra: str) -> InputError:
    """The error for a feature whose optional dependencies are not installed."""
    return InputError(f"{purpose} needs the '{extra}' extra. In solorl's source folder: pip install '.[{extra}]'")
