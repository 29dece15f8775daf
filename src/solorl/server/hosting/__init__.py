"""Many LoRA adapters on one base model, for `solorl serve`. One thread at a time may use any of it."""

from solorl.server.hosting.adapters import WEIGHTS_FILE, Adapter, Snapshot
from solorl.server.hosting.host import Host

__all__ = ["WEIGHTS_FILE", "Adapter", "Host", "Snapshot"]
