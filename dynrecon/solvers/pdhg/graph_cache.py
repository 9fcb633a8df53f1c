"""Reuse of one CUDA graph by many short solves, which differ only in the values of their tensors."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from dynrecon.solvers.cuda_graph import GraphedFunction, Tensors

_MAX_GRAPHED_ELEMENT_COUNT = 1 << 23  # above it, launch overhead is negligible, and a graph only costs memory


def benefits_from_graphs(x: Tensor) -> bool:
    """Return whether kernel launches limit the speed of an iteration that updates `x`."""
    return x.is_cuda and x.numel() <= _MAX_GRAPHED_ELEMENT_COUNT


def create_graphed_step(take_step: Callable[[], object], device: torch.device) -> Callable[[], object]:
    """Return a function that replays `take_step`, which must update its state in place."""

    def run_step(batch: Tensors) -> Tensors:
        take_step()
        return {}

    return functools.partial(GraphedFunction(run_step, device), {})


def _pair_distinct_leaves(first: Any, second: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the corresponding leaves of two trees of attributes and sequences, except those that are one object."""
    if first is second:
        return
    if type(first) is not type(second) or isinstance(first, Tensor) or inspect.isroutine(first):
        yield first, second
    elif isinstance(first, list | tuple):
        yield len(first), len(second)
        for first_child, second_child in zip(first, second, strict=False):
            yield from _pair_distinct_leaves(first_child, second_child)
    elif hasattr(first, "__dict__"):
        yield from _pair_distinct_leaves(sorted(vars(first).items()), sorted(vars(second).items()))
    else:
        yield first, second


def _is_interchangeable(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    return bool(first.shape == second.shape if isinstance(first, Tensor) else first == second)


class GraphCache:
    """Holds the latest state for which a step was captured."""

    def __init__(self) -> None:
        self._entry: tuple[Any, Callable[[], object]] | None = None

    def get_graphed_step[State](
        self, state: State, take_step: Callable[[State], object], device: torch.device
    ) -> tuple[State, Callable[[], object]]:
        """Return an object to use in place of `state`, and a function that replays `take_step` on it.

        If the cached state differs only in its tensors' values, those tensors are overwritten and it is returned.
        """
        if self._entry is not None:
            pairs = list(_pair_distinct_leaves(self._entry[0], state))
            if all(_is_interchangeable(*pair) for pair in pairs):
                for cached, current in pairs:
                    if isinstance(cached, Tensor):
                        cached.copy_(current)
                return self._entry
        self._entry = state, create_graphed_step(functools.partial(take_step, state), device)
        return self._entry
