"""Notices when a server turns calls away. The SDK sends such calls again in silence, for minutes or for ever."""

from typing import Any


class Refusals:
    """It reads the SDK's insides, which have no public counterpart. The `tinker` extra admits one minor release."""

    def __init__(self) -> None:
        self._holder: Any = None
        self._status: int | None = None
        self._backoff: float | None = None

    def watch(self, service: Any) -> None:
        """From the moment that the service has a session."""
        if self._holder or not (holder := service._session_holder):
            return
        self._holder, pauses = holder, holder._should_pause_on_billing

        def note(status: int, detail: str) -> bool:
            if status in (402, 408, 429) or status >= 500:
                self._status = status
            return pauses(status, detail)

        holder._should_pause_on_billing = note  # it is asked about every error but a sample's 429

    def take(self) -> int | None:
        """The status of the last refusal since this was last asked."""
        status, self._status = self._status, None
        earlier, self._backoff = self._backoff, self._holder and self._holder._sample_backoff_until
        return status or (429 if self._backoff != earlier else None)
