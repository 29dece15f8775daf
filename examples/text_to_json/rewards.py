"""A reply is right if it is the row's booking as JSON, and nothing else."""

import json


def booking(
    completions: list[str], name: list[str], guests: list[str], day: list[str], hour: list[str], **columns: object
) -> list[float]:
    rows = zip(name, guests, day, hour, strict=True)
    wanted = [{"name": who, "guests": int(count), "day": when, "hour": int(time)} for who, count, when, time in rows]
    return [float(_parsed(text) == each) for text, each in zip(completions, wanted, strict=True)]


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        return None
