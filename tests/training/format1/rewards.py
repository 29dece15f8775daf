LIMIT = 130


def low_ids(completion_ids, **_):
    return [sum(token < LIMIT for token in ids) / len(ids) for ids in completion_ids]
