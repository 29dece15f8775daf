"""The keys of the [backend] table for a Tinker service, and the address and secrets that they name."""

import os
import re
from typing import Any
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from solorl.backends.settings import BackendSettings
from solorl.errors import InputError

_VARIABLE = re.compile(r"[A-Z_][A-Z0-9_]*", re.IGNORECASE)
_HEADER = re.compile(r"[A-Za-z0-9_-]+")
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_NAME_NOT_VALUE = "give the name of an environment variable, not the secret itself"


class TinkerOptions(BackendSettings):
    type: Any = "tinker"
    """`local`, `ray` or `tinker`."""
    base_url: str | None = None
    """The server, such as `http://127.0.0.1:8000`; by default `TINKER_BASE_URL`, and then the hosted service."""
    api_key_env: str = "TINKER_API_KEY"
    """The environment variable that holds the API key."""
    headers_env: dict[str, str] = Field(default_factory=dict)
    """Extra headers, each with the environment variable that holds its value."""
    concurrent_runs: int = Field(3, ge=1)
    """How many of an experiment's runs train side by side."""

    @field_validator("base_url")
    @classmethod
    def _plain_address(cls, url: str | None) -> str | None:
        # An empty one is refused too: the SDK would take it for the hosted service.
        if url is not None and not _is_plain(url):
            raise ValueError("give an address like http://127.0.0.1:8000, with any secret in backend.headers_env")
        return url

    @field_validator("api_key_env")
    @classmethod
    def _variable(cls, name: str) -> str:
        if not _VARIABLE.fullmatch(name):
            raise ValueError(_NAME_NOT_VALUE)
        return name

    @field_validator("headers_env")
    @classmethod
    def _variables(cls, headers: dict[str, str]) -> dict[str, str]:
        if not all(_HEADER.fullmatch(header) and _VARIABLE.fullmatch(name) for header, name in headers.items()):
            raise ValueError(f'for each header, {_NAME_NOT_VALUE}: {{ Modal-Key = "MODAL_KEY" }}')
        return headers

    @property
    def url(self) -> str | None:
        """None for the hosted service."""
        url = self.base_url or os.environ.get("TINKER_BASE_URL") or None
        if url and not _is_plain(url):
            raise InputError("TINKER_BASE_URL: give an address like http://127.0.0.1:8000, with no secret in it.")
        return url

    def api_key(self) -> str | None:
        """None leaves the SDK to find the key of `tinker auth login`, which only the hosted service may get."""
        if not os.environ.get(self.api_key_env) and self.api_key_env == "TINKER_API_KEY":
            if self.url is None:
                return None
            if urlsplit(self.url).hostname in _LOOPBACK:
                return "tml-no-key"
        key = _secret(self.api_key_env, "backend.api_key_env")
        if not key.startswith(("tml-", "eyJ")):
            raise InputError(f"backend.api_key_env: the key in {self.api_key_env} must start with tml-.")
        return key

    def headers(self) -> dict[str, str]:
        return {header: _secret(name, f"backend.headers_env.{header}") for header, name in self.headers_env.items()}


def _is_plain(url: str) -> bool:
    try:
        parts = urlsplit(url)
        addressed = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        return False
    return bool(addressed) and not re.search(r"[@?#\s]", url)


def _secret(variable: str, key: str) -> str:
    value = os.environ.get(variable, "").strip()
    # An HTTP library would quote a value that it cannot send.
    if not (value and value.isascii() and value.isprintable()):
        raise InputError(f"{key}: the environment variable {variable} is not set to one line of ASCII. Export it.")
    return value
