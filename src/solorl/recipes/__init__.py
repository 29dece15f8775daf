"""The built-in recipes. The first line of each says what it is for."""

from importlib import resources


def built_in_recipes() -> dict[str, str]:
    """The text of each built-in recipe, by name."""
    files = sorted(resources.files("solorl.recipes").iterdir(), key=lambda file: file.name)
    return {file.name.removesuffix(".toml"): file.read_text("utf-8") for file in files if file.name.endswith(".toml")}
