"""Collective operations over the processes of one reconstruction, through torch.distributed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed

from dynrecon.utils.errors import InputError

_REDUCTION_CHUNK_SIZE = 1 << 22  # elements


@dataclass(frozen=True)
class Ranks:
    """This process's rank (`index`) and the world size (`size`). The default is a single process."""

    index: int = 0
    size: int = 1

    @classmethod
    def from_process_group(cls) -> Ranks:
        """Return the rank and the world size of the default process group."""
        if not distributed.is_available() or not distributed.is_initialized():
            raise InputError("distributed=True needs a process group. Call torch.distributed.init_process_group first.")
        return cls(distributed.get_rank(), distributed.get_world_size())

    def all_gather[T](self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def wait_for_all(self) -> None:
        """Return once every rank has made this call."""
        self.all_gather(None)

    def all_sum(self, value: Any) -> Any:
        """Return the sum of every rank's `value`."""
        return sum(self.all_gather(value))

    def run_on_each[T](self, function: Callable[[], T]) -> list[T]:
        """Return the result of `function` on every rank. An `InputError` on any rank is raised on all ranks."""
        local_result: Any
        try:
            local_result = function()
        except InputError as error:
            local_result = error
        results = self.all_gather(local_result)
        for result in results:
            if isinstance(result, InputError):
                raise result
        return results

    def run_on_first[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 only, and return its result on all ranks."""
        results: list[Any] = self.run_on_each(lambda: function() if self.index == 0 else None)
        return results[0]

    def all_average(self, tensors: Sequence[Tensor]) -> None:
        """Replace each of `tensors`, in place, with its mean over the ranks. The extra memory is bounded."""
        if self.size == 1:
            return
        for blocks in _group_blocks(tensors):
            buffer = torch.cat([block.flatten() for block in blocks])
            distributed.all_reduce(buffer)
            means = (buffer / self.size).split([block.numel() for block in blocks])
            for block, mean in zip(blocks, means, strict=True):
                block.copy_(mean.view(block.shape))


def _split_into_blocks(tensor: Tensor) -> Iterator[Tensor]:
    """Yield views of at most `_REDUCTION_CHUNK_SIZE` elements. They depend on the shape only, so all ranks agree."""
    if tensor.numel() <= _REDUCTION_CHUNK_SIZE:
        yield tensor
        return
    # Halving the longest axis leaves long contiguous runs, whichever axis has stride 1.
    for half in tensor.chunk(2, dim=tensor.shape.index(max(tensor.shape))):
        yield from _split_into_blocks(half)


def _group_blocks(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """Return views that cover `tensors`, in groups of at most `_REDUCTION_CHUNK_SIZE` elements."""
    groups: list[list[Tensor]] = []
    free_count = 0
    for tensor in tensors:
        for block in _split_into_blocks(tensor.detach()):
            if not groups or block.numel() > free_count:
                groups.append([])
                free_count = _REDUCTION_CHUNK_SIZE
            groups[-1].append(block)
            free_count -= block.numel()
    return groups
