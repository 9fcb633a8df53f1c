"""Detection of zingers in the views: isolated cells that a stray photon made too bright.

A zinger is a narrow minimum of the line integrals, so a wire is never one. A crack or a gap is a narrow minimum too,
but it continues into the adjacent rows, or into the views at adjacent angles.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import black_tophat, maximum_filter1d

from dynrecon.io.preprocessing.noise_model import NoiseModel
from dynrecon.scans.geometry import Floats
from dynrecon.utils.chunks import get_chunk_slices
from dynrecon.utils.lazy_array import Indices

# A zinger's depth, in line integrals, exceeds each of these.
_MIN_DEPTH = 0.1
_MIN_DEPTH_TO_NOISE_RATIO = 6
_MIN_DEPTH_TO_ATTENUATION_RATIO = 0.15  # a small pore is a small fraction of the material on its ray
_MIN_DEPTH_TO_FLANK_RATIO = 3  # it is about 2 for the cusp between two round outlines

_RADIUS = 2  # of a zinger's neighbourhood, in cells
_MIN_ROW_COUNT = 2 * _RADIUS + 1  # with fewer rows, adjacent views take the role of adjacent rows
_MAX_CLUSTER_SIZE = 4  # cells; a line through the neighbourhood has more
_BLOCK_SIZE = 1 << 17  # values, which fit in the CPU's cache
_MAX_AIR_ROW_COUNT = 16
_ADJACENT_VIEW_OFFSETS = np.array([-2, -1, 1, 2])
_MAX_FEATURE_WIDTH = 7  # in cells, and the range of its position in an adjacent view
_MIN_RELATIVE_FEATURE_DEPTH = 0.2  # in an adjacent view
_MIN_CONFIRMING_VIEW_COUNT = 2


class ZingerDetector:
    """`read_views` returns the line integrals of views by index, and `angles` are theirs in radians."""

    def __init__(self, read_views: Callable[[Indices], NDArray[Any]], noise_model: NoiseModel, angles: Floats) -> None:
        self._read_views = read_views
        self._views_by_angle = np.argsort((angles % (2 * np.pi)).round(4), kind="stable")
        self._angle_ranks = np.argsort(self._views_by_angle)
        self._noise_model = noise_model

    def find_zingers(self, values: NDArray[Any], view_indices: Indices) -> tuple[Indices, ...]:
        """Return the indices of the zingers in `values`, the line integrals of the views at `view_indices`."""
        if values.shape[2] <= 2 * _MIN_ROW_COUNT:
            return np.nonzero(np.zeros((0, 0, 0)))
        indices = self._find_candidates(values)
        has_rows = values.shape[1] >= _MIN_ROW_COUNT
        neighbours = _gather_neighbours(values, indices, _RADIUS if has_rows else 0)
        sorted_neighbours = np.sort(neighbours)  # NaN sorts last
        cluster_size = _MAX_CLUSTER_SIZE if has_rows else 2
        backgrounds = sorted_neighbours[:, cluster_size - 1]
        with np.errstate(invalid="ignore"):
            depths = backgrounds - values[indices]
            # A phase-contrast fringe has a dark side. With few rows, the adjacent views identify it.
            roughness = (sorted_neighbours[:, -2] - backgrounds) / (1 if has_rows else 2)
            attenuations = backgrounds - _estimate_air_levels(values)[indices[0]]
            min_depths = np.fmax(roughness, _MIN_DEPTH_TO_ATTENUATION_RATIO * attenuations)
            if not has_rows:
                min_depths = np.fmax(min_depths, _MIN_DEPTH_TO_FLANK_RATIO * _measure_flanks(neighbours))
            is_zinger = depths > np.fmax(min_depths, self._get_min_depths(backgrounds))
        if not has_rows and is_zinger.any():
            candidate_indices = tuple(axis_indices[is_zinger] for axis_indices in indices)
            feature_depths = self._measure_adjacent_views(view_indices[candidate_indices[0]], *candidate_indices[1:])
            is_zinger[is_zinger] = feature_depths < _MIN_RELATIVE_FEATURE_DEPTH * depths[is_zinger]
        return tuple(axis_indices[is_zinger] for axis_indices in indices)

    def _get_min_depths(self, levels: NDArray[Any]) -> NDArray[Any]:
        return np.maximum(_MIN_DEPTH, _MIN_DEPTH_TO_NOISE_RATIO * self._noise_model.interpolate_noise(levels))

    def _find_candidates(self, values: NDArray[Any]) -> tuple[Indices, ...]:
        """Return the cells whose depth alone does not rule out a zinger."""
        min_depth = max(_MIN_DEPTH, _MIN_DEPTH_TO_NOISE_RATIO / 2 * float(self._noise_model.noise.min()))
        rows = values.reshape(-1, values.shape[2])
        index_blocks = []
        for block in get_chunk_slices(rows.shape, _BLOCK_SIZE):
            depths = _compute_depths(rows[block]).ravel()
            indices = np.flatnonzero(depths > min_depth)
            indices = indices[depths[indices] > self._get_min_depths(rows[block].ravel()[indices]) / 2]
            index_blocks.append(indices + block.start * rows.shape[1])
        return np.unravel_index(np.concatenate(index_blocks), values.shape)

    def _measure_adjacent_views(self, view_indices: Indices, rows: Indices, columns: Indices) -> NDArray[Any]:
        """Return the depth of the narrow minima near each cell that recur in the views at adjacent angles."""
        view_count = len(self._views_by_angle)
        if view_count <= len(_ADJACENT_VIEW_OFFSETS):
            return np.full(len(view_indices), np.inf)
        ranks = self._angle_ranks[view_indices, None]
        adjacent_ranks = ranks + _ADJACENT_VIEW_OFFSETS
        is_outside = (adjacent_ranks < 0) | (adjacent_ranks >= view_count)
        adjacent_ranks -= is_outside * np.sign(_ADJACENT_VIEW_OFFSETS) * (len(_ADJACENT_VIEW_OFFSETS) + 1)
        unique_ranks, positions = np.unique(adjacent_ranks, return_inverse=True)
        views = self._read_views(self._views_by_angle[unique_ranks])
        is_valid = np.isfinite(views)
        # A closing ignores very low cells, so an invalid cell is no evidence of a feature.
        depths = black_tophat(np.where(is_valid, views, -1e3), (1, 1, _MAX_FEATURE_WIDTH)) * is_valid
        nearby_depths = maximum_filter1d(depths, _MAX_FEATURE_WIDTH)
        return np.sort(nearby_depths[positions, rows[:, None], columns[:, None]])[:, -_MIN_CONFIRMING_VIEW_COUNT]


def _compute_depths(rows: NDArray[Any]) -> NDArray[Any]:
    """Return how far each cell is below the lower of the cells `_RADIUS` columns away."""
    backgrounds = np.empty_like(rows)
    np.minimum(rows[:, : -2 * _RADIUS], rows[:, 2 * _RADIUS :], out=backgrounds[:, _RADIUS:-_RADIUS])
    backgrounds[:, :_RADIUS] = rows[:, _RADIUS : 2 * _RADIUS]
    backgrounds[:, -_RADIUS:] = rows[:, -2 * _RADIUS : -_RADIUS]
    with np.errstate(invalid="ignore"):
        return np.subtract(backgrounds, rows, out=backgrounds)


def _gather_neighbours(values: NDArray[Any], indices: tuple[Indices, ...], row_radius: int) -> NDArray[Any]:
    """Return (cells, neighbours) values around `indices`, with the frames mirrored at their boundaries."""
    views, rows, columns = (axis_indices[:, None] for axis_indices in indices)
    column_radius = _RADIUS if row_radius else _RADIUS + 1
    row_offsets, column_offsets = np.mgrid[-row_radius : row_radius + 1, -column_radius : column_radius + 1]
    is_neighbour = (row_offsets != 0) | (column_offsets != 0)
    _, row_count, column_count = values.shape
    neighbour_rows = _mirror_indices(rows + row_offsets[is_neighbour], row_count)
    return values[views, neighbour_rows, _mirror_indices(columns + column_offsets[is_neighbour], column_count)]


def _measure_flanks(neighbours: NDArray[Any]) -> NDArray[Any]:
    """Return how far a row's `neighbours` are below the line between the outermost two. One may be a zinger."""
    chords = np.linspace(neighbours[:, 0], neighbours[:, -1], neighbours.shape[1] + 1, axis=1)
    return np.sort(np.delete(chords, neighbours.shape[1] // 2, axis=1) - neighbours)[:, -2]


def _mirror_indices(indices: Indices, size: int) -> Indices:
    return size - 1 - np.abs(size - 1 - np.abs(indices))


def _estimate_air_levels(values: NDArray[Any]) -> NDArray[Any]:
    """Return a low quantile of each view, from some of its rows."""
    rows = values[:, :: -(-values.shape[1] // _MAX_AIR_ROW_COUNT)].reshape(len(values), -1)
    rank = rows.shape[1] // 20
    return np.partition(rows, rank)[:, rank]
