"""Fused CPU forms of the dual updates in `solvers.pdhg.terms`. A 2D image is passed as a volume of one slice."""

from typing import Any

import numpy as np
from numba import float32, prange, uintp
from torch import Tensor

from dynrecon.kernels.compilation import compile_inline, compile_parallel, compile_serial
from dynrecon.kernels.interpolation import interpolate_bilinear, scatter_bilinear

type Array = Any


def _view_as_volumes(tensor: Tensor, ndim: int) -> Array:
    array = tensor.numpy()
    return array if ndim == 3 else array[..., None, :, :]


def update_variation_dual(
    primal: Tensor, dual: Tensor, term_weight: Tensor, dual_step_factor: float, is_mirrored: bool, adjoint_sum: Tensor
) -> None:
    """Update the total variation's `dual` in place, and add its weighted adjoint to `adjoint_sum`."""
    ndim = len(dual)
    term_weight = term_weight.expand(len(primal), 1, *term_weight.shape[2:-1], primal.shape[-1]).contiguous()
    volumes = [_view_as_volumes(tensor, ndim) for tensor in (primal, dual, term_weight, adjoint_sum)]
    _update_variation_frames(*volumes, float32(dual_step_factor), is_mirrored)


@compile_serial
def _update_variation_frame(
    primal: Array, duals: Any, term_weight: Array, adjoint_sum: Array, step_factor: float, is_mirrored: bool
) -> None:
    slice_count, row_count, column_count = primal.shape
    x_difference = np.zeros(column_count, np.float32)
    flux = np.zeros((3, column_count + 1), np.float32)
    placeholder_z_dual = np.zeros(column_count, np.float32)  # 2D has no dual along z
    for z in range(slice_count):
        for row in range(row_count):
            y = row_count - 1 - row if is_mirrored else row
            next_y = max(row_count - 2 - row, 0) if is_mirrored else min(row + 1, row_count - 1)
            next_z = min(z + 1, slice_count - 1)
            values = primal[z, y]
            next_z_values = primal[next_z, y]
            next_y_values = primal[z, next_y]
            z_dual = duals[0][z, row] if slice_count > 1 else placeholder_z_dual
            y_dual = duals[1][z, row]
            x_dual = duals[2][z, row]
            weights = term_weight[min(z, len(term_weight) - 1), min(y, term_weight.shape[1] - 1)]

            for x in range(column_count - 1):
                x_difference[x] = values[x + 1] - values[x]
            for x in range(column_count):
                new_z = z_dual[x] + step_factor * (next_z_values[x] - values[x])
                new_y = y_dual[x] + step_factor * (next_y_values[x] - values[x])
                new_x = x_dual[x] + step_factor * x_difference[x]
                squared_norm = new_z * new_z + new_y * new_y + new_x * new_x
                shrink_factor = float32(1) / np.sqrt(max(squared_norm, float32(1)))
                z_dual[x] = new_z * shrink_factor
                y_dual[x] = new_y * shrink_factor
                x_dual[x] = new_x * shrink_factor

            sums = adjoint_sum[z, y]
            next_z_sums = adjoint_sum[next_z, y]
            next_y_sums = adjoint_sum[z, next_y]
            for x in range(column_count):
                weight = weights[x]
                flux[0, x] = weight * z_dual[x]
                flux[1, x] = weight * y_dual[x]
                flux[2, x + 1] = weight * x_dual[x]
            for x in range(column_count):
                sums[x] += flux[2, x] - flux[2, x + 1] - flux[1, x] - flux[0, x]
            for x in range(column_count):
                next_y_sums[x] += flux[1, x]
            if slice_count > 1:
                for x in range(column_count):
                    next_z_sums[x] += flux[0, x]


@compile_parallel
def _update_variation_frames(
    primal: Array, dual: Array, term_weight: Array, adjoint_sum: Array, step_factor: float, is_mirrored: bool
) -> None:
    for task in prange(primal.shape[0] * primal.shape[1]):
        frame, component = divmod(np.intp(task), primal.shape[1])
        duals = dual[0, frame, component], dual[-2, frame, component], dual[-1, frame, component]
        frame_sum = adjoint_sum[frame, component]
        _update_variation_frame(
            primal[frame, component], duals, term_weight[frame, 0], frame_sum, step_factor, is_mirrored
        )


def update_warped_dual(
    primal: Tensor, dual: Tensor, shifts: Tensor, factors: tuple[float, float, float], adjoint_sum: Tensor
) -> None:
    """Update the warped flow term's `dual` in place, and add its weighted adjoint to `adjoint_sum`.

    `factors` holds the dual step factor, the Huber shrink factor and the term's weight.
    """
    flat_arrays = [tensor.flatten(2).numpy() for tensor in (primal, dual, shifts, adjoint_sum)]
    _update_warped_intervals(*flat_arrays, tuple(primal.shape[2:]), tuple(map(float32, factors)))


@compile_inline
def _locate_shifted_index(index: int, shift: float, size: int) -> tuple[Any, float]:
    """Return the index below `index + shift`, and the interpolation weight of the next one."""
    position = min(max(float32(index) + shift, float32(0)), float32(size - 1))
    lower_index = min(np.int32(position), max(size - 2, 0))
    return lower_index, position - float32(lower_index)


@compile_serial
def _locate_row(indices: Array, weights: Array, shifts: Array, factor: float, row: int, shape: Any) -> None:
    """Fill the first corner's flat index and the interpolation weights, for a row displaced by `factor * shifts`."""
    indices[:] = 0
    for axis in range(len(shape)):
        row_shifts = shifts[axis, row * shape[-1] :]
        size = shape[axis]
        axis_weights = weights[axis]
        row_coordinate = row % size if axis == len(shape) - 2 else row // shape[-2]
        for x in range(shape[-1]):
            coordinate = x if axis == len(shape) - 1 else row_coordinate
            lower_index, axis_weights[x] = _locate_shifted_index(coordinate, factor * row_shifts[x], size)
            indices[x] = indices[x] * size + lower_index


@compile_inline
def _access_slice(
    image: Array, index: int, strides: Any, y_weight: float, x_weight: float, value: float, is_adjoint: bool
) -> float:
    """Interpolate among four pixels of a slice. If `is_adjoint`, scatter `value` to them instead."""
    corners = uintp(index), uintp(index + strides[2]), uintp(index + strides[1]), uintp(index + strides[1] + strides[2])
    if is_adjoint:
        scatter_bilinear(image, corners, y_weight, x_weight, value)
        return value
    return interpolate_bilinear(image, corners, y_weight, x_weight)[0]


@compile_inline
def _access_cell(
    image: Array, indices: Array, weights: Array, x: int, shape: Any, strides: Any, value: float, is_adjoint: bool
) -> float:
    """Interpolate at element `x` of a located row. If `is_adjoint`, scatter `value` instead."""
    y_weight = weights[len(shape) - 2, x]
    x_weight = weights[len(shape) - 1, x]
    if len(shape) == 2:
        return _access_slice(image, indices[x], strides, y_weight, x_weight, value, is_adjoint)
    z_weight = weights[0, x]
    lower = _access_slice(image, indices[x], strides, y_weight, x_weight, value - z_weight * value, is_adjoint)
    upper = _access_slice(image, indices[x] + strides[0], strides, y_weight, x_weight, z_weight * value, is_adjoint)
    return lower + z_weight * (upper - lower)


@compile_serial
def _update_warped_interval(
    primal: Array, dual: Array, shifts: Array, adjoint_sum: Array, shape: Any, factors: Any
) -> None:
    step_factor, shrink_factor, term_weight = factors
    column_count = shape[-1]
    one = float32(1)
    # An axis of size 1 has stride 0, so that its second corner stays in bounds.
    strides = (shape[-2] * column_count * (shape[0] > 1), column_count * (shape[-2] > 1), 1 * (column_count > 1))
    end_indices = np.empty(column_count, np.int32)
    start_indices = np.empty(column_count, np.int32)
    end_weights = np.empty((3, column_count), np.float32)
    start_weights = np.empty((3, column_count), np.float32)
    start_frame = primal[0, 0]
    end_frame = primal[1, 0]
    start_sum = adjoint_sum[0, 0]
    end_sum = adjoint_sum[1, 0]
    for row in range(len(dual) // column_count):
        _locate_row(end_indices, end_weights, shifts, float32(0.5), row, shape)
        _locate_row(start_indices, start_weights, shifts, float32(-0.5), row, shape)
        row_dual = dual[row * column_count :]
        for x in range(column_count):
            difference = _access_cell(end_frame, end_indices, end_weights, x, shape, strides, one, False)
            difference -= _access_cell(start_frame, start_indices, start_weights, x, shape, strides, one, False)
            row_dual[x] = min(max((row_dual[x] + step_factor * difference) * shrink_factor, -one), one)
        for x in range(column_count):
            _access_cell(end_sum, end_indices, end_weights, x, shape, strides, term_weight * row_dual[x], True)
            _access_cell(start_sum, start_indices, start_weights, x, shape, strides, -term_weight * row_dual[x], True)


@compile_parallel
def _update_warped_intervals(
    primal: Array, dual: Array, shifts: Array, adjoint_sum: Array, shape: Any, factors: Any
) -> None:
    for parity in range(2):  # adjacent intervals write to the same frame
        for task in prange((len(dual) + 1 - parity) // 2):
            interval = 2 * np.intp(task) + parity
            frame_pair = primal[interval : interval + 2]
            sum_pair = adjoint_sum[interval : interval + 2]
            _update_warped_interval(frame_pair, dual[interval, 0], shifts[interval], sum_pair, shape, factors)
