import random
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from solorl.backends.ray.files import header
from solorl.backends.ray.fsdp.transfer import Transfer, read_header
from solorl.errors import BackendError

TYPES = [torch.float64, torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool]


def worker(rank, workers, limit):
    transfer = Transfer(SimpleNamespace(size=lambda: workers, get_rank=lambda: rank))
    transfer.limit = limit
    return transfer


@pytest.mark.parametrize("seed", range(20))
def test_any_number_of_workers_write_one_safetensors_file_in_equally_many_batches(seed, tmp_path):
    roll, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shapes = [[roll.randrange(8) for _ in range(roll.randrange(4))] for _ in range(6)]
    tensors = {f"é/{n}": torch.randint(9, s, generator=generator).to(roll.choice(TYPES)) for n, s in enumerate(shapes)}
    workers, limit = roll.randint(1, 9), roll.randint(1, 300)
    transfers = [worker(rank, workers, limit) for rank in range(workers)]
    batches = [list(each.batches(each.outgoing("file", tensors, tensors.items()))) for each in transfers]
    assert len({tuple(map(len, own)) for own in batches}) == 1
    parts = [part for own in batches for batch in own for part in batch]
    for part in roll.sample(parts, len(parts)):
        part.span.write(tmp_path, part.read())
    torch.testing.assert_close(load_file(tmp_path / "file"), tensors, atol=0, rtol=0)
    assert sum(part.span.size for part in parts) == (tmp_path / "file").stat().st_size

    save_file(tensors, tmp_path / "theirs")
    for name, stored in read_header("theirs", header(tmp_path / "theirs")).items():
        for part in transfers[-1].incoming(stored, target := torch.empty_like(tensors[name])):
            part.fill(part.span.read(tmp_path))
        assert torch.equal(target, tensors[name])


@pytest.mark.parametrize("content", [b"", b"\x10\0\0\0\0\0\0\0{}", b"version https://git-lfs"])
def test_a_file_that_ends_early_is_named(content, tmp_path):
    (tmp_path / "weights.safetensors").write_bytes(content)
    with pytest.raises(BackendError, match=r"weights\.safetensors is cut short"):
        header(tmp_path / "weights.safetensors")
