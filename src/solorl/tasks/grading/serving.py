"""The worker process: answers one comparison per line of standard input, and ends when that input does."""

import contextlib
import json
import logging
import resource
import signal
import sys

from solorl.tasks.grading.algebra import equivalent
from solorl.tasks.grading.equality import Comparison


def serve(cpu_seconds: float, memory_bytes: int) -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    logging.disable()
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit, and a lower one may be in force.
        resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))
    # Left to its default, this signal ends the process even inside a long multiplication, where Python cannot act.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    for request in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        try:
            reply = "equal" if Comparison(equivalent).equal(*json.loads(request)) else "different"
        except MemoryError:
            reply = "memory"
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(reply, file=replies, flush=True)
