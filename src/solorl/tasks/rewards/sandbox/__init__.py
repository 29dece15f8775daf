"""Runs a model's Python under sandlock, which confines it by Landlock and seccomp."""

from solorl.tasks.rewards.sandbox.client import Limits, Ran, SandboxError, identity, run

__all__ = ["Limits", "Ran", "SandboxError", "identity", "run"]
