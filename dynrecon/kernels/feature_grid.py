"""Multilinear lookup in a multi-resolution feature grid, and the gradient of its table, on the CPU.

    points     (n, axes) float32, with 2 or 3 axes
    table      (rows, FEATURE_COUNT) float32: the nodes of each level in turn
    levels     (levels, 2 + axes) int64: each level's first row, its row count, and its node count along each axis
    densities  (levels,) float32: each level's cells per unit length
    features   (n, FEATURE_COUNT * levels or more) float32

A level with fewer rows than nodes is hashed, and its row count is a power of two.
"""

from typing import Any

import numpy as np
from numba import prange

from dynrecon.kernels.compilation import compile_inline, compile_leaf, compile_parallel

type Array = Any

FEATURE_COUNT = 2  # for each level
HASH_FACTORS = (805459861, 2654435761, 1)  # of the last axes. Adjacent nodes along the last share a cache line
_TILE_SIZE = 2048  # points
_ONE = np.float32(1)


@compile_inline
def _get_index_rule(level: Array) -> Any:
    """Return whether the level is hashed, and the factors on a node's indices along the last three axes."""
    plane_size = level[-1] * level[-2]
    is_hashed = level[1] < plane_size * (level[2] if len(level) == 5 else 1)
    return is_hashed, HASH_FACTORS if is_hashed else (plane_size, level[-1], 1)


@compile_inline
def _locate_coordinate(coordinate: Any, density: Any, node_count: int) -> Any:
    """Return the cell and the fraction within it. NaN is mapped to the first node."""
    last_node = np.float32(node_count - 1)
    position = coordinate * density + np.float32(0.5) * last_node
    clamped = min(position, last_node) if position > 0 else np.float32(0)
    cell = min(int(clamped), node_count - 2)
    return cell, clamped - np.float32(cell)


@compile_inline
def _get_plane_rows(level: Array, rule: Any, plane: int, row: int, column: int) -> Any:
    """Return the table's rows for the four corners of a cell in one plane, with the column varying fastest."""
    is_hashed, factors = rule
    first_row = level[0]
    if not is_hashed:
        lower = first_row + plane * factors[0] + row * factors[1] + column
        return lower, lower + 1, lower + factors[1], lower + factors[1] + 1
    mask = level[1] - 1
    lower = (plane * factors[0]) ^ (row * factors[1])
    upper = (plane * factors[0]) ^ ((row + 1) * factors[1])
    return (
        first_row + ((lower ^ column) & mask),
        first_row + ((lower ^ (column + 1)) & mask),
        first_row + ((upper ^ column) & mask),
        first_row + ((upper ^ (column + 1)) & mask),
    )


@compile_inline
def _locate_point(points: Array, index: int, level: Array, density: Any) -> Any:
    """Return `_locate_coordinate` along three axes. A 2D point lies on plane 0."""
    plane = 0, np.float32(0)
    axis_count = points.shape[1]
    if axis_count == 3:
        plane = _locate_coordinate(points[index, 0], density, level[2])
    row = _locate_coordinate(points[index, axis_count - 2], density, level[axis_count])
    return plane, row, _locate_coordinate(points[index, axis_count - 1], density, level[axis_count + 1])


@compile_inline
def _get_corner_weights(plane_weight: Any, row_fraction: Any, column_fraction: Any) -> Any:
    lower = plane_weight * (_ONE - row_fraction)
    upper = plane_weight * row_fraction
    complement = _ONE - column_fraction
    return lower * complement, lower * column_fraction, upper * complement, upper * column_fraction


@compile_leaf
def _look_up_level(points: Array, table: Array, level: Array, density: Any, features: Array, first_column: int) -> None:
    rule = _get_index_rule(level)
    for index in range(len(points)):
        plane, row, column = _locate_point(points, index, level, density)
        first = second = np.float32(0)
        for side in range(points.shape[1] - 1):
            rows = _get_plane_rows(level, rule, plane[0] + side, row[0], column[0])
            weights = _get_corner_weights(plane[1] if side else _ONE - plane[1], row[1], column[1])
            for corner in range(4):
                first += weights[corner] * table[np.uintp(rows[corner]), 0]
                second += weights[corner] * table[np.uintp(rows[corner]), 1]
        features[index, first_column] = first
        features[index, first_column + 1] = second


@compile_leaf
def _add_level_gradient(
    points: Array, d_table: Array, level: Array, density: Any, d_features: Array, first_column: int
) -> None:
    rule = _get_index_rule(level)
    for index in range(len(points)):
        plane, row, column = _locate_point(points, index, level, density)
        d_first = d_features[index, first_column]
        d_second = d_features[index, first_column + 1]
        for side in range(points.shape[1] - 1):
            rows = _get_plane_rows(level, rule, plane[0] + side, row[0], column[0])
            weights = _get_corner_weights(plane[1] if side else _ONE - plane[1], row[1], column[1])
            for corner in range(4):
                d_table[np.uintp(rows[corner]), 0] += weights[corner] * d_first
                d_table[np.uintp(rows[corner]), 1] += weights[corner] * d_second


@compile_parallel
def look_up_features(points: Array, table: Array, levels: Array, densities: Array, features: Array) -> None:
    """Fill the columns of `features` that belong to `levels`."""
    for tile in prange(-(-len(points) // _TILE_SIZE)):
        start = tile * _TILE_SIZE
        stop = start + _TILE_SIZE
        for level in range(len(levels)):
            column = FEATURE_COUNT * level
            _look_up_level(points[start:stop], table, levels[level], densities[level], features[start:stop], column)


@compile_parallel
def add_table_gradient(points: Array, d_table: Array, levels: Array, densities: Array, d_features: Array) -> None:
    """Add to `d_table`. Each level is one task, so the sums do not depend on the thread count."""
    for level in prange(len(levels)):
        _add_level_gradient(points, d_table, levels[level], densities[level], d_features, FEATURE_COUNT * level)
