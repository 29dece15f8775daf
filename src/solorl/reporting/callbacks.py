"""Passes the events of a command's runs to the user's own functions."""

import copy
from collections.abc import Sequence
from typing import Any

from solorl import plugins
from solorl.errors import InputError, RunError, SolorlError
from solorl.training.events import Event


class Callbacks:
    """A watcher. Each function gets its own copy of an event, so none can change what the run records."""

    def __init__(self, given: Sequence[Any]) -> None:
        self.functions = [plugins.load(each) if plugins.is_reference(each) else each for each in given]
        for entry, function in zip(given, self.functions, strict=True):
            if isinstance(function, type) or not callable(function):
                raise InputError(f"callbacks: {entry!s:.200} is no function. Give one like f(event), as file.py:f.")

    def __call__(self, event: Event) -> None:
        for function in self.functions:
            try:
                function(copy.deepcopy(event))
            except SolorlError:
                raise
            except Exception as error:
                raise RunError(
                    f"The callback {plugins.name_of(function)} raised {type(error).__name__} at the event "
                    f"'{event.kind}': {error!s:.2000}. Mend it, and run the same command again to resume."
                ) from error
