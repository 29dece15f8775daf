"""The futures that clients poll, and the one thread that does their work."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from solorl.errors import InputError, SolorlError
from solorl.server.limits import Limits, lost, saturated

logger = logging.getLogger(__name__)

Reply = dict[str, Any] | bytes


class Worker:
    """Runs calls one at a time, in the order in which they were given."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "solorl-engine")

    def run(self, work: Callable[[], Any]) -> asyncio.Future:
        """The future holds what `work` returns, or the reply that tells of its failure."""
        return asyncio.get_running_loop().run_in_executor(self._thread, _attempt, work)

    def stop(self) -> None:
        self._thread.shutdown(cancel_futures=True)


def _attempt(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except SolorlError as error:
        return {"error": str(error), "category": "user" if isinstance(error, InputError) else "server"}
    # One client's failure, such as running out of memory or disk, must not end the others' work.
    except Exception as error:
        logger.exception("An operation failed.")
        return {"error": f"{type(error).__name__}: {error}", "category": "server"}


class Results:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._futures: dict[str, asyncio.Future[Reply | None]] = {}
        self._pending: dict[str, int] = {}
        self._finished: dict[str, float] = {}

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._futures

    def require_room(self, tokens: int) -> None:
        if len(self._pending) >= self.limits.queued_requests:
            raise saturated("queued requests", self.limits.queued_requests)
        if self._pending and sum(self._pending.values()) + tokens > self.limits.queued_tokens:
            raise saturated("queued tokens", self.limits.queued_tokens)

    def promise(self, request_id: str, tokens: int) -> None:
        self._futures[request_id] = asyncio.get_running_loop().create_future()
        self._pending[request_id] = tokens

    def settle(self, request_id: str, reply: Reply | None) -> None:
        """None says that the work was given up."""
        if self._pending.pop(request_id, None) is not None:
            self._futures[request_id].set_result(reply)
            self._finished[request_id] = time.monotonic()

    async def retrieve(self, request_id: str, seconds: float) -> Reply | None:
        """None while it is pending. A result can be read again, since a reply may be dropped."""
        future = self._futures.get(request_id)
        if future and not future.done() and not (await asyncio.wait([future], timeout=seconds))[0]:
            return None
        if future is None or future.result() is None:
            raise lost(f"result {request_id}")
        return future.result()

    def expire(self, now: float) -> None:
        for request_id in [key for key, when in self._finished.items() if now - when > self.limits.result_seconds]:
            del self._finished[request_id], self._futures[request_id]
