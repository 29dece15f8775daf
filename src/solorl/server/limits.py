"""How much the server takes on, and how it says no."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    request_bytes: int = 16 << 20
    sequence_tokens: int = 32_768
    """Or the model's context, if that is shorter."""
    request_tokens: int = 1 << 21
    queued_requests: int = 4096
    queued_tokens: int = 1 << 24
    sessions: int = 256
    models: int = 32
    samplers: int = 4096
    session_seconds: float = 600
    """Without a heartbeat."""
    sampler_seconds: float = 6 * 3600
    """Without a sample."""
    result_seconds: float = 600
    gap_seconds: float = 360
    """That operations wait for an earlier one. The SDK gives up sending one after 300."""


class Refusal(Exception):
    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code


def too_large(what: str, size: int, limit: int) -> Refusal:
    return Refusal(413, "too_large", f"{what}: {size:,}, above this server's limit of {limit:,}. Ask for less at once.")


def saturated(what: str, limit: int) -> Refusal:
    return Refusal(429, "saturated", f"This server holds its limit of {limit:,} {what}. Try again later.")


def lost(what: str) -> Refusal:
    advice = "It has ended or expired, or the server was restarted. Continue from a saved state."
    return Refusal(410, "model_lost", f"There is no {what:.200}. {advice}")
