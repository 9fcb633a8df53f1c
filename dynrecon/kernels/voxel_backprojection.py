"""Voxel-driven backprojection on the CPU. `projection.voxel_backprojection` has the definition."""

from typing import Any

import numpy as np
from numba import prange

from dynrecon.kernels.compilation import compile_inline, compile_parallel

type Array = Any

MIN_DEPTH = 1e-3


@compile_inline
def _interpolate_row(values: Array, index: Any, weight: float) -> Any:
    return values[index] + weight * (values[index + np.uint32(1)] - values[index])


@compile_parallel
def backproject_lines(views: Array, matrices: Array, line_starts: Array, pixel_size: float, output: Array) -> None:
    """Add the backprojection of `views` to `output`, whose rows are lines of pixels along the volume's last axis.

    `views` is padded with one column and, if it has several rows, one row. `matrices` map the homogeneous positions
    `line_starts` to (column, row, 1) times the depth, in cells.
    """
    pixel_count = output.shape[1]
    row_stride = np.uint32(views.shape[2])
    zero = np.float32(0)
    max_column = np.float32(views.shape[2] - 2)
    max_row = np.float32(max(views.shape[1] - 2, 0))
    distances = (np.arange(pixel_count) * pixel_size).astype(np.float32)
    for line in prange(len(line_starts)):
        sums = output[line]
        scratch = np.empty((3, pixel_count), np.float32)
        columns = scratch[0]
        rows = scratch[1]
        weights = scratch[2]
        for view in range(len(views)):
            matrix = matrices[view]
            values = views[view].ravel()
            column = zero
            row = zero
            depth = zero
            for axis in range(line_starts.shape[1]):
                coordinate = line_starts[line, axis]
                column = column + matrix[0, axis] * coordinate
                row = row + matrix[1, axis] * coordinate
                depth = depth + matrix[2, axis] * coordinate
            column_step = matrix[0, -2]
            row_step = matrix[1, -2]
            depth_step = matrix[2, -2]
            for x in range(pixel_count):  # separate from the gathers below, so that it is vectorised
                inverse_depth = np.float32(1) / max(depth + distances[x] * depth_step, np.float32(MIN_DEPTH))
                columns[x] = min(max((column + distances[x] * column_step) * inverse_depth, zero), max_column)
                rows[x] = min(max((row + distances[x] * row_step) * inverse_depth, zero), max_row)
                weights[x] = inverse_depth * inverse_depth
            if max_row == 0:
                for x in range(pixel_count):
                    index = np.uint32(columns[x])
                    sums[x] += weights[x] * _interpolate_row(values, index, columns[x] - np.float32(index))
                continue
            for x in range(pixel_count):
                left_column = np.uint32(columns[x])
                top_row = np.uint32(rows[x])
                index = top_row * row_stride + left_column
                column_weight = columns[x] - np.float32(left_column)
                top_value = _interpolate_row(values, index, column_weight)
                bottom_value = _interpolate_row(values, index + row_stride, column_weight)
                sums[x] += weights[x] * (top_value + (rows[x] - np.float32(top_row)) * (bottom_value - top_value))
