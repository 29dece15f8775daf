"""A real vLLM server on 127.0.0.1. SOLORL_VLLM is the command that stands for `vllm`."""

import os
import shlex
import signal
import socket
import subprocess
import time
from contextlib import suppress

import httpx2

COMMAND = shlex.split(os.environ.get("SOLORL_VLLM", ""))
# Without these, vLLM reports its use, and finds its own address through a socket aimed at a public one.
_NO_OUTSIDE_CALLS = dict(
    VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_OFFLINE="1"
)
_SMALL = "--dtype float32 --enforce-eager --max-num-seqs 64 --kv-cache-memory-bytes 300000000"


class Real:
    """It keeps its port from one start to the next."""

    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url, self.child = f"http://127.0.0.1:{self.port}", None

    def start(self, model, *flags):
        command = [*COMMAND, "serve", model, "--host", "127.0.0.1", "--port", str(self.port), *_SMALL.split(), *flags]
        environment = os.environ | _NO_OUTSIDE_CALLS | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
        self.child = child = subprocess.Popen(command, env=environment, stdout=2, start_new_session=True)
        while child.poll() is None:
            with suppress(httpx2.TransportError):
                httpx2.get(f"{self.url}/health", trust_env=False)
                return self
            time.sleep(1)
        raise RuntimeError(f"vLLM ended with status {child.returncode}")

    def kill(self):
        if child := self.child:
            self.child = None
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
