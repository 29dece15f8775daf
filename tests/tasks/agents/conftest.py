import functools

import pytest

from tests.tasks.agents import templates


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """Makes a `Scripted` for a family's template, from keys of [task]."""
    folder = functools.cache(lambda family: templates.save(tmp_path_factory.mktemp("template"), family))
    return lambda family="smollm", **task: templates.Scripted(folder(family), **task)
