"""The built-in backends, by `backend.type`. Their settings import nothing heavy until a learner is opened."""

from solorl.backends.local.settings import LocalSettings
from solorl.backends.ray.settings import RaySettings
from solorl.backends.settings import BackendSettings
from solorl.backends.tinker.settings import TinkerSettings

BACKENDS: dict[str, type[BackendSettings]] = {
    "local": LocalSettings,
    "ray": RaySettings,
    "tinker": TinkerSettings,
}
