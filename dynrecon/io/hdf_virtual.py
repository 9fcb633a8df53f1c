"""Checks of a virtual dataset's mappings, as `h5py.Dataset.virtual_sources` returns them."""

import math
from typing import Any

import h5py
import numpy as np

_MIN_MAPPED_FRACTION = 0.8  # of a frame; the gaps between a detector's modules have no source


def find_unmapped_index(mappings: list[Any], shape: tuple[int, ...]) -> int | None:
    """Return the first index along the first axis of `shape` that `mappings` do not fill, or None if there is none."""
    if not shape or not math.prod(shape):
        return None
    mapped_counts = np.zeros(shape[0])
    for mapping in mappings:
        selection = mapping.vspace
        if _is_unlimited(selection):
            return None  # HDF5 derives the extent from the sources
        if _is_regular_hyperslab(selection):
            start, stride, count, block = (values[0] for values in selection.get_regular_hyperslab())
            indices = (start + stride * np.arange(count)[:, None] + np.arange(block)).ravel()
        else:
            lower_bounds, upper_bounds = selection.get_select_bounds()
            indices = np.arange(lower_bounds[0], upper_bounds[0] + 1)
        mapped_counts[indices] += selection.get_select_npoints() / len(indices)
    min_count = max(_MIN_MAPPED_FRACTION * math.prod(shape[1:]), min(mapped_counts.max(), math.prod(shape[1:])) - 0.5)
    unmapped_indices = np.flatnonzero(mapped_counts < min_count)
    return int(unmapped_indices[0]) if len(unmapped_indices) else None


def fits_source(mapping: Any, source_shape: tuple[int, ...]) -> bool:
    """Return whether a dataset of `source_shape` contains all the values that `mapping` takes from it."""
    if _is_unlimited(mapping.vspace):
        return True
    if mapping.src_space.get_select_type() == h5py.h5s.SEL_ALL:
        return mapping.vspace.get_select_npoints() <= math.prod(source_shape)
    _, upper_bounds = mapping.src_space.get_select_bounds()
    return len(upper_bounds) == len(source_shape) and bool(np.less(upper_bounds, source_shape).all())


def _is_regular_hyperslab(selection: Any) -> bool:
    return selection.get_select_type() == h5py.h5s.SEL_HYPERSLABS and selection.is_regular_hyperslab()


def _is_unlimited(selection: Any) -> bool:
    if not _is_regular_hyperslab(selection):
        return False
    _, _, counts, blocks = selection.get_regular_hyperslab()
    return h5py.h5s.UNLIMITED in (*counts, *blocks)
