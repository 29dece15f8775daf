"""Starts the server: what can fail quickly comes before the model is loaded."""

import importlib.util
import ipaddress
import os
import socket
from pathlib import Path
from typing import TYPE_CHECKING

from solorl import process
from solorl.backends.local.settings import LocalSettings
from solorl.errors import InputError, missing_extra
from solorl.models import pretrained
from solorl.models.settings import ModelSettings
from solorl.server.limits import Limits

if TYPE_CHECKING:
    import uvicorn

    from solorl.server.service import Service

KEY_VARIABLE = "SOLORL_API_KEY"
_BACKLOG = 2048


def serve(model: str, address: str, port: int, state: Path) -> None:
    """Answer until a signal comes."""
    if not all(importlib.util.find_spec(name) for name in ("fastapi", "uvicorn", "tinker")):
        raise missing_extra("solorl serve", "serve")
    if not model:
        raise InputError("--model: give a hub name or a folder.")
    key = required_key(address)
    with listen(address, port) as listener:
        try:
            server = build_server(load_service(model, state, Limits()), key)
        except InputError as error:  # the loader speaks of recipes
            raise InputError(str(error).replace("model.name", "--model")) from None
        _allow_many_sockets()
        shown = f"[{address}]" if ":" in address else address
        url = f"http://{shown}:{listener.getsockname()[1]}"
        print(f"Serving {model} at {url}, with saved states in {state}", flush=True)
        server.run([listener])


def required_key(address: str) -> str | None:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if key and not (key.startswith("tml-") and len(key) > len("tml-")):
        raise InputError(f"{KEY_VARIABLE} must be tml- and then a secret, or the SDK will not send it.")
    try:
        loopback = address == "localhost" or ipaddress.ip_address(address).is_loopback
    except ValueError:
        loopback = False
    if not key and not loopback:
        raise InputError(f"--host {address} can be reached from other machines. Set {KEY_VARIABLE}=tml-YOUR-SECRET.")
    return key or None


def listen(address: str, port: int) -> socket.socket:
    """Clients that connect while the model loads wait their turn."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        listener = socket.create_server((address, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise InputError(f"Cannot listen on {address}:{port} ({error.strerror}). Change --port or --host.") from None
    # asyncio sets this only on sockets that it made. Without it, each reply waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def load_service(model: str, state: Path, limits: Limits) -> "Service":
    settings = ModelSettings(name=model)
    process.tune()
    pretrained.load_config(settings)
    from solorl.server.hosting import Host
    from solorl.server.service import Service
    from solorl.server.store import Store

    digest = pretrained.weights_digest(model)
    try:
        store = Store(state.expanduser().resolve(), digest)
    except OSError as error:
        raise InputError(f"--state: cannot write in {state} ({error.strerror}). Choose another folder.") from None
    return Service(model, Host(settings, LocalSettings()), store, limits)


def build_server(service: "Service", key: str | None) -> "uvicorn.Server":
    import uvicorn

    from solorl.server.app import create_app

    config = uvicorn.Config(
        create_app(service, key),
        log_config=None,
        access_log=False,
        ws="none",
        backlog=_BACKLOG,
        timeout_keep_alive=120,  # longer than the SDK's, so that it never writes to a connection that is closing
        timeout_graceful_shutdown=1,
    )
    return uvicorn.Server(config)


def _allow_many_sockets() -> None:
    """Every sample in flight holds one."""
    if os.name == "posix":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 10_240 if hard == resource.RLIM_INFINITY else min(hard, 10_240)
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
