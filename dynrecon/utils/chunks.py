"""Splitting an array's first axis into chunks of bounded size, and indices into ranges that one slice reads."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def get_chunk_slices(shape: Sequence[int], chunk_size: int) -> list[slice]:
    """Split the first axis of `shape` into chunks of at most `chunk_size` values, or of one row if that is larger."""
    row_count, *row_shape = shape
    rows_per_chunk = max(1, chunk_size // max(1, math.prod(row_shape)))
    return [slice(start, start + rows_per_chunk) for start in range(0, row_count, rows_per_chunk)]


def split_into_chunks(indices: NDArray[Any], row_shape: Sequence[int], chunk_size: int) -> list[NDArray[Any]]:
    """Split `indices` of rows of `row_shape` into chunks, as `get_chunk_slices` does."""
    return [indices[chunk] for chunk in get_chunk_slices((len(indices), *row_shape), chunk_size)]


def find_contiguous_ranges(indices: NDArray[Any], period: int | None = None) -> list[range]:
    """Return the longest ranges whose concatenation is `indices`. A multiple of `period` always starts a new range."""
    is_start = np.diff(indices, prepend=indices[:1]) != 1
    if period is not None:
        is_start |= indices % period == 0
    bounds = [*np.flatnonzero(is_start), len(indices)]
    return [range(indices[start], indices[stop - 1] + 1) for start, stop in itertools.pairwise(bounds)]
