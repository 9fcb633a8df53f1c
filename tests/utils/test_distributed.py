import torch

from dynrecon.utils import distributed
from dynrecon.utils.distributed import Ranks


def test_all_average_reduces_strided_tensors_in_bounded_chunks(monkeypatch):
    chunk_sizes = []

    def add_other_rank(buffer):
        chunk_sizes.append(len(buffer))
        buffer += 3 * buffer + 2

    monkeypatch.setattr(distributed, "_REDUCTION_CHUNK_SIZE", 20)
    monkeypatch.setattr(torch.distributed, "all_reduce", add_other_rank)
    storage = torch.arange(210.0).view(5, 6, 7)
    expected_storage = storage.clone()
    expected_storage[:, 1:-1] = 2 * storage[:, 1:-1] + 1
    scalar = torch.tensor(3.0)
    parameter = torch.ones(4, requires_grad=True)
    Ranks(0, 2).all_average([scalar, torch.empty(0), parameter, storage[:, 1:-1].movedim(-1, 0)])
    assert torch.equal(storage, expected_storage)
    assert scalar == 7
    assert parameter.tolist() == [3] * 4
    assert max(chunk_sizes) <= 20
    assert sum(chunk_sizes) == 1 + 4 + 140
    assert chunk_sizes[0] >= 5  # small tensors use one collective
