import pytest

from solorl.tasks.files import FileOptions, load_problems


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Write text or bytes to a file in the working folder, and load it with these options."""
    monkeypatch.chdir(tmp_path)

    def read(name, content=None, need_reference=True, columns=None, split="train", **options):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_problems(name, FileOptions(**options), need_reference=need_reference, columns=columns, split=split)

    return read
