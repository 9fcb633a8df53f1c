"""The statistics of all views that the corrections need, from one pass over the scan."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dynrecon.io.preprocessing.view_reader import ViewReader
from dynrecon.scans.geometry import Floats
from dynrecon.utils.binning import compute_overlaps
from dynrecon.utils.lazy_array import Indices

_PROFILE_BIN_COUNT = 64
_MIN_EDGE_WIDTH = 2  # in cells
_COLUMNS_PER_EDGE_CELL = 40
_MAX_EDGE_BIN_COUNT = 8


class ViewStatistics:
    """Means of the line integrals over rows or views. With `has_cache`, the pass also keeps the views in `cache`."""

    def __init__(self, reader: ViewReader, has_cache: bool) -> None:
        view_count, _, column_count = shape = reader.shape
        self._reader = reader
        self._value_sum = np.zeros(shape[1:])
        self._valid_view_counts = np.zeros((shape[1], 1))
        self.cache: tuple[NDArray[Any], NDArray[Any]] | None = None  # line integrals and weights
        if has_cache:
            self.cache = (np.empty(shape, reader.dtype), np.empty(shape, reader.dtype))
        self.invalid_ray_count = 0
        self.has_constant_weights = True  # whether all views have the same weights

        self._edge_width = min(column_count, max(_MIN_EDGE_WIDTH, column_count // _COLUMNS_PER_EDGE_CELL))
        self._profile_binning = _create_binning_matrix(column_count, _PROFILE_BIN_COUNT)
        self._edge_binning = _create_binning_matrix(self._edge_width, _MAX_EDGE_BIN_COUNT)
        # Each view's means over its rows, in bins of columns. They are NaN where there are too few valid rays.
        self.profiles = np.empty((view_count, self._profile_binning.shape[1]))
        self.edges = np.empty((view_count, 2, self._edge_binning.shape[1]))  # left and right

        for chunk_indices in self._split_views(np.arange(view_count)):
            values, weights = reader.read_chunk(chunk_indices)
            if chunk_indices[0] == 0:
                self.first_view_weights = weights[0].copy()
            self.has_constant_weights = self.has_constant_weights and bool((weights == self.first_view_weights).all())
            self.invalid_ray_count += weights.size - int(np.count_nonzero(weights))
            if self.cache is not None:
                self.cache[0][chunk_indices] = values
                self.cache[1][chunk_indices] = weights
            row_counts = self._accumulate_views(values, weights, sign=1).sum(1)
            self._store_profiles(chunk_indices, values, weights, row_counts)

    @property
    def is_empty(self) -> bool:
        return self.invalid_ray_count == math.prod(self._reader.shape)

    @property
    def mean_projection(self) -> Floats:
        return self._value_sum / self._valid_view_counts.clip(1)

    @property
    def mean_profile(self) -> Floats:
        """The mean over views and rows, for each column."""
        return self._value_sum.sum(0) / self._valid_view_counts.sum(0)

    def exclude_views(self, view_indices: Indices) -> None:
        """Remove the views at `view_indices` from the statistics."""
        self.profiles[view_indices] = np.nan
        self.edges[view_indices] = np.nan
        for chunk_indices in self._split_views(view_indices) if len(view_indices) else ():
            self._accumulate_views(*self._reader.read_chunk(chunk_indices), sign=-1)

    def _split_views(self, view_indices: Indices) -> list[Indices]:
        frames = self._reader.raw.frames.select_views(self._reader.view_indices[view_indices])
        return [view_indices[positions] for positions in frames.get_chunk_indices(self._reader.window.rows)]

    def _accumulate_views(self, values: NDArray[Any], weights: NDArray[Any], sign: int) -> NDArray[np.bool_]:
        """Set the rows without weight to 0, add `values` to the sums, and return the mask of the other rows."""
        is_valid_row = weights.any(2)
        values[~is_valid_row] = 0
        accumulate = np.add if sign > 0 else np.subtract
        accumulate(self._value_sum, values[0] if len(values) == 1 else values.sum(0), out=self._value_sum)
        self._valid_view_counts += sign * is_valid_row.sum(0)[:, None]
        return is_valid_row

    def _store_profiles(
        self, chunk_indices: Indices, values: NDArray[Any], weights: NDArray[Any], row_counts: NDArray[Any]
    ) -> None:
        profiles = values.sum(1) / np.where(row_counts, row_counts, np.nan)[:, None]
        self.profiles[chunk_indices] = profiles @ self._profile_binning
        for side, columns in enumerate([slice(self._edge_width), slice(-self._edge_width, None)]):
            valid_counts = np.count_nonzero(weights[..., columns], axis=(1, 2))
            is_usable = 2 * valid_counts >= self._edge_width * row_counts
            edges = profiles[:, columns] @ self._edge_binning
            self.edges[chunk_indices, side] = np.where(is_usable[:, None], edges, np.nan)


def _create_binning_matrix(cell_count: int, max_bin_count: int) -> Floats:
    """Return the (cells, bins) matrix that averages cells over bins of equal width."""
    overlaps = compute_overlaps(cell_count, np.linspace(0, cell_count, min(cell_count, max_bin_count) + 1))
    return overlaps / overlaps.sum(0)
