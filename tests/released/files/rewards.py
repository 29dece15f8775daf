from dataclasses import dataclass, field

LIMIT = 130


def low_ids(completion_ids, **_):
    return [sum(token < LIMIT for token in ids) / len(ids) for ids in completion_ids]


def starts_low(completion_ids, **_):
    return [float(ids[0] < LIMIT) for ids in completion_ids]


@dataclass
class StartsBelow:
    limit: int = LIMIT
    values: list = field(default_factory=lambda: [0.0, 1.0])

    def __call__(self, completion_ids, **_):
        return [self.values[ids[0] < self.limit] for ids in completion_ids]


starts_below = StartsBelow()
