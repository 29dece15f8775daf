"""Real servers on 127.0.0.1: in a thread, where a test can look inside, or as `solorl serve` in a process."""

import asyncio
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from solorl.server import launch
from solorl.server.limits import Limits
from solorl.server.service import Service


@dataclass
class Server:
    url: str
    state: Path
    service: Service
    loop: asyncio.AbstractEventLoop

    def call(self, function, *arguments):
        """Run it on the server's event loop, as a route would."""

        async def run():
            return function(*arguments)

        return asyncio.run_coroutine_threadsafe(run(), self.loop).result()


@contextmanager
def in_thread(model, state, key=None, **limits):
    service, loop = launch.load_service(model, state, Limits(**limits)), asyncio.new_event_loop()
    server = launch.build_server(service, key)
    with launch.listen("127.0.0.1", 0) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=loop.run_until_complete, args=[server.serve([listener])], daemon=True)
        thread.start()
        try:
            httpx.get(f"{url}/api/v1/healthz", timeout=60)
            yield Server(url, state, service, loop)
        finally:
            server.should_exit = True
            thread.join()


class Process:
    """It keeps its port and its state folder from one start to the next."""

    def __init__(self, model, state):
        self.model, self.state, self.port = model, state, 0

    def start(self):
        options = ["--model", self.model, "--port", str(self.port), "--state", str(self.state)]
        self.child = subprocess.Popen([sys.executable, "-m", "solorl", "serve", *options], stdout=subprocess.PIPE)
        self.url, self.port = re.search(r"http://127\.0\.0\.1:(\d+)", self.child.stdout.readline().decode()).group(0, 1)

    def kill(self):
        self.child.kill()
        self.child.communicate()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
