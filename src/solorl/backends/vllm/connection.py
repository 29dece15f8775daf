"""HTTP calls to a vLLM server: many at once, none of which can hang."""

import asyncio
import os
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import httpx2

from solorl.errors import BackendError, InputError, Stopped

KEY_VARIABLE = "VLLM_API_KEY"
_CONNECTING_SECONDS, _GLANCE_SECONDS = 10.0, 0.05
_AWAY = (408, 429, 502, 503, 504)


class ServerLost(BackendError):
    """The server is down, silent, or has been started again. All that it held must be sent anew."""


@dataclass
class Call:
    """A POST of `body`, or a GET without one."""

    path: str
    body: dict[str, Any] | None = None
    answer: httpx2.Response | None = None

    @property
    def complaint(self) -> str:
        assert self.answer is not None
        try:
            text = self.answer.json()["error"]["message"]
        except (ValueError, LookupError, TypeError):
            text = self.answer.reason_phrase
        return f"status {self.answer.status_code}: {text!r:.400}"


class Connection:
    def __init__(self, url: str, concurrency: int, deadline_seconds: float) -> None:
        self.url, self.concurrency, self.deadline_seconds = url, concurrency, deadline_seconds
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} holds a character that no key has. Set it again.")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._tls = httpx2.create_ssl_context()
        self.cancelled = threading.Event()
        """Any thread may set it, to end the calls that are under way and refuse later ones."""
        self.drained = True
        """False if the last calls were abandoned, so that the server may still be working on them."""

    def ask(self, path: str, body: dict[str, Any] | None = None) -> Call:
        self.send([call := Call(path, body)])
        return call

    def send(self, calls: Sequence[Call]) -> None:
        """Give each call its answer. After one that is refused, no more are sent."""
        self.drained = False
        # In a thread of its own, since a notebook's thread already has an event loop.
        with ThreadPoolExecutor(1) as thread:
            try:
                thread.submit(asyncio.run, self._send(calls)).result()
            except KeyboardInterrupt:
                self.cancelled.set()
                raise
        self.drained = True
        for call in calls:
            if call.answer is not None and call.answer.status_code in _AWAY:
                raise ServerLost(call.complaint)
            if call.answer is not None and call.answer.status_code in (401, 403):
                raise InputError(f"The server at {self.url} wants another key. Set {KEY_VARIABLE} to its --api-key.")

    async def _send(self, calls: Sequence[Call]) -> None:
        waiting, heard = list(reversed(calls)), time.monotonic()

        async def work() -> None:
            nonlocal heard
            # A client each: one pool takes time in the square of its connections. No proxy is to see the prompts.
            timeout = httpx2.Timeout(None, connect=_CONNECTING_SECONDS)
            async with httpx2.AsyncClient(
                base_url=self.url, headers=self._headers, timeout=timeout, verify=self._tls, trust_env=False
            ) as client:
                while waiting:
                    call = waiting.pop()
                    call.answer = await client.request("POST" if call.body else "GET", call.path, json=call.body)
                    heard = time.monotonic()
                    if not call.answer.is_success:
                        waiting.clear()

        workers = {asyncio.create_task(work()) for _ in range(min(self.concurrency, len(calls)))}
        try:
            while workers:
                if self.cancelled.is_set():
                    raise Stopped("Sampling was cancelled.")
                if time.monotonic() - heard > self.deadline_seconds:
                    raise ServerLost(f"no answer within backend.deadline_seconds = {self.deadline_seconds:g}")
                done, _ = await asyncio.wait(workers, timeout=_GLANCE_SECONDS)
                for worker in done:
                    worker.result()
                workers -= done
        except httpx2.RequestError as error:
            raise ServerLost(str(error).rstrip(".") or "the connection broke") from error
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.gather(*workers, return_exceptions=True)
