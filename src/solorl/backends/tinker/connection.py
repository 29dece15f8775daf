"""A session of the Tinker SDK whose failures are solorl's, and which can be closed at any moment."""

import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, Future, wait
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import tinker
from tinker.lib.retryable_exception import RetryableException

from solorl.backends.protocol import Status
from solorl.backends.tinker.options import TinkerOptions
from solorl.backends.tinker.refusals import Refusals
from solorl.errors import BackendBusy, BackendError, ModelLost, SolorlError

_CONNECT_SECONDS = _CLOSE_SECONDS = 15.0
_reached: set[str] = set()


class Rejected(BackendError):
    """The server found fault with the request itself."""


class Connection:
    def __init__(self, settings: TinkerOptions) -> None:
        os.environ.setdefault("TINKER_TELEMETRY", "0")
        url, key, headers = settings.url, settings.api_key(), settings.headers()
        self._secrets = sorted(filter(None, [key, *headers.values()]), key=len, reverse=True)
        self._url, self._credentials = url, headers | ({"X-API-Key": key} if key else {})
        self._grace = min(_CLOSE_SECONDS, settings.deadline_seconds / 2)
        self._in_flight: list[Future] = []
        self._closed = False
        self.refusals = Refusals()
        if url:
            _reach(url, min(_CONNECT_SECONDS, settings.deadline_seconds / 2))
        self.service = tinker.ServiceClient(base_url=url, api_key=key, default_headers_overrides=headers)

    @contextmanager
    def translating(self, numbered: bool) -> Iterator[None]:
        """Raise the SDK's failures as busy, lost or fatal. `numbered` calls are those in a model's sequence."""
        try:
            yield
        except SolorlError:
            raise
        except (tinker.TinkerError, RetryableException, httpx.HTTPError, ValueError, CancelledError) as error:
            # A failure while polling has the server's reply only as its cause.
            polled = isinstance(error.__cause__, tinker.APIStatusError)
            cause = error.__cause__ if polled and error.__cause__ else error
            kind, text = _kind(cause, numbered, polled), str(cause) or type(cause).__name__
            for secret in self._secrets:
                text = text.replace(secret, "[secret]")
            if getattr(cause, "status_code", None) in (401, 403):
                text += " Check the variables that backend.api_key_env and backend.headers_env name."
            # Without the cause, since a server may echo a header, and tracebacks are kept in the run folder.
            raise kind(f"Tinker: {text[:1000]}") from None

    def results(self, calls: Sequence[Any]) -> list[Any]:
        """Wait for the SDK's futures. At the first failure, the rest are given up."""
        self.refusals.watch(self.service)
        futures = self._in_flight = [call.future() for call in calls]
        try:
            if self._closed:
                raise ModelLost("the session is closed.")
            for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                future.result()
            return [future.result() for future in futures]
        finally:
            for future in futures:
                future.cancel()

    def result(self, call: Any) -> Any:
        return self.results([call])[0]

    def download(self, url: str, file: Path) -> None:
        """The key goes to the server itself only, and no message repeats an address, which may be signed."""
        try:
            asked, own = httpx.URL(url), httpx.URL(self._url or "")
            at_home = (asked.scheme, asked.netloc) == (own.scheme, own.netloc)
            headers = self._credentials if at_home else {}
            with httpx.stream("GET", url, headers=headers, follow_redirects=not at_home, timeout=60) as response:
                if not response.is_success:
                    raise BackendError(f"Tinker answers {response.status_code} when asked for {file.name}. Try again.")
                with file.open("wb") as opened:
                    opened.writelines(response.iter_bytes())
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise BackendError(f"Tinker: fetching {file.name} failed with {type(error).__name__}. Try again.") from None

    def close(self, status: Status) -> None:
        """Stop polling too: the SDK would go on for ever."""
        self._closed = True
        for future in self._in_flight:
            future.cancel()
        closing = self.service.close(status).future()
        if not wait([closing], self._grace).done:
            closing.cancel()
            raise BackendError(f"Tinker: no answer within {self._grace:g} s.")
        try:
            with self.translating(numbered=False):
                closing.result()
        except ModelLost:
            return  # the server has ended the session itself


def _kind(error: BaseException, numbered: bool, polled: bool) -> type[BackendError]:
    if isinstance(error, tinker.RequestFailedError):
        # These two come with no status or code of their own. After any other failure, the model's state is unknown.
        if "capacity exhausted" in error.message.lower():
            return BackendBusy
        recoverable = "checkpoint recovery required" in error.message.lower()
        return Rejected if error.category.value == "user" and not recoverable else ModelLost
    status = error.status_code if isinstance(error, tinker.APIStatusError) else 0
    if status in (409, 410) or (polled and status == 404) or isinstance(error, RetryableException | CancelledError):
        return ModelLost
    if status in (408, 429) or status >= 500 or isinstance(error, tinker.APIConnectionError | httpx.HTTPError):
        # The SDK has retried for minutes. One of those tries may have been applied, or its number is now a gap.
        return ModelLost if numbered else BackendBusy
    return Rejected if status in (400, 422) else BackendError


def _reach(url: str, seconds: float) -> None:
    """The SDK would retry a mistyped address in silence for five minutes."""
    end = time.monotonic() + seconds
    while True:
        try:
            httpx.get(f"{url.rstrip('/')}/api/v1/healthz", timeout=5)
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            if time.monotonic() < end:
                time.sleep(0.25)
                continue
            kind = BackendBusy if url in _reached else BackendError
            raise kind(f"Nothing answers at {url} ({error}). Start the server, or correct backend.base_url.") from None
        except httpx.HTTPError:
            pass  # something listens, and the SDK has more patience
        _reached.add(url)
        return
