"""What the shell offers for a half-typed argument. Where nothing fits, it falls back to file names."""

from pathlib import Path

from solorl.recipes import built_in_recipes


def built_in(incomplete: str) -> list[str]:
    return [name for name in built_in_recipes() if name.startswith(incomplete)]


def recipes(incomplete: str) -> list[str]:
    return built_in(incomplete) + sorted(
        path.name for path in Path().glob("*.toml") if path.name.startswith(incomplete)
    )


def keys(incomplete: str) -> list[str]:
    from solorl.recipes.loading import known_fields

    return [f"{key}=" for key in known_fields() if key.startswith(incomplete)]
