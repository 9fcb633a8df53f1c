"""Advection of points and its gradient on the CPU. `models.advection` has the definition.

A segment is the sequence of intervals on one side of a key time: even segments precede it, and odd ones follow it.

    rates  (intervals, nodes * channels): each interval's lattice, flattened
    path   (intervals per segment, points, d): positions before each step, indexed by the remaining step count
    state  (points, channels): the position, then the other integrated channels

`channels` is `tuple(range(channel_count))`: a tuple's length is a compile-time constant, so its loops are unrolled.
`d_name` is the gradient of the loss with respect to `name`.
"""

from typing import Any

import numpy as np
from numba import float32, prange, uintp

from dynrecon.kernels.compilation import compile_inline, compile_parallel, compile_serial
from dynrecon.kernels.interpolation import interpolate_bilinear, scatter_bilinear

type Array = Any


@compile_inline
def _locate_coordinate(coordinate: float, size: int, inverse_spacing: float) -> tuple[Any, Any, Any]:
    """Return the node below `coordinate`, the next node's interpolation weight, and that weight's derivative."""
    unclamped = coordinate * inverse_spacing + float32(0.5) * float32(size - 1)
    clamped = min(unclamped if unclamped > 0 else float32(0), float32(size - 1))  # NaN is mapped to 0
    lower_node = min(np.int32(clamped), size - 2)
    return lower_node, clamped - float32(lower_node), inverse_spacing if clamped == unclamped else float32(0)


@compile_inline
def _locate_point(positions: Array, point: int, shape: Any, inverse_spacing: float) -> Any:
    """Return the first node of a point's cell, the (z, y, x) weights, and their derivatives. z is unused in 2D."""
    ndim = len(shape)
    y, y_weight, y_derivative = _locate_coordinate(positions[point, ndim - 2], shape[-2], inverse_spacing)
    x, x_weight, x_derivative = _locate_coordinate(positions[point, ndim - 1], shape[-1], inverse_spacing)
    z, z_weight, z_derivative = _locate_coordinate(positions[point, 0], shape[0], inverse_spacing)
    node = ((z * shape[-2] if ndim == 3 else 0) + y) * shape[-1] + x
    return node, (z_weight, y_weight, x_weight), (z_derivative, y_derivative, x_derivative)


@compile_inline
def _get_corner_indices(node: int, channel: int, shape: Any, channels: Any) -> Any:
    index = node * len(channels) + channel
    x_stride = len(channels)
    y_stride = shape[-1] * len(channels)
    return uintp(index), uintp(index + x_stride), uintp(index + y_stride), uintp(index + y_stride + x_stride)


@compile_serial
def _select_segment_points(segment: int, segment_length: int, interval_count: int, points: Array) -> Any:
    """Return the indices of the points in `segment`, and their distances from its key time, in intervals."""
    point_indices = np.empty(len(points), np.uintp)
    distances = np.empty(len(points), np.float32)
    selected_count = 0
    segment_count = interval_count // segment_length
    key_position = float32((segment // 2 * 2 + 1) * segment_length)
    for point in range(len(points)):
        time = min(max(points[point, -1], float32(0)), float32(1))
        point_indices[selected_count] = point
        distances[selected_count] = abs(time * float32(interval_count) - key_position)
        selected_count += min(int(time * float32(segment_count)), segment_count - 1) == segment
    return point_indices[:selected_count], distances[:selected_count]


@compile_inline
def _get_interval_index(segment: int, segment_length: int, remaining_count: int) -> int:
    return segment * segment_length + (remaining_count if segment % 2 else segment_length - 1 - remaining_count)


@compile_serial
def _advect_segment(segment: int, rates: Array, lattice: Any, points: Array, path: Array, state: Array) -> None:
    shape, channels, inverse_spacing = lattice
    segment_length = len(path)
    point_indices, distances = _select_segment_points(segment, segment_length, len(rates), points)
    time_step = float32((1 - 2 * (segment % 2)) / len(rates))
    slice_size = shape[-2] * shape[-1]
    for point in point_indices:
        for axis in range(len(shape)):
            state[point, axis] = points[point, axis]
    for remaining_count in range(segment_length - 1, -1, -1):
        interval_rates = rates[_get_interval_index(segment, segment_length, remaining_count)]
        positions = path[remaining_count]
        for index in range(len(point_indices)):
            if distances[index] <= remaining_count:
                continue
            point = point_indices[index]
            duration = time_step * min(distances[index] - float32(remaining_count), float32(1))
            node, (z_weight, y_weight, x_weight), _ = _locate_point(state, point, shape, inverse_spacing)
            for axis in range(len(shape)):
                positions[point, axis] = state[point, axis]
            for channel in range(len(channels)):
                corners = _get_corner_indices(node, channel, shape, channels)
                rate = interpolate_bilinear(interval_rates, corners, y_weight, x_weight)[0]
                if len(shape) == 3:
                    upper_corners = _get_corner_indices(node + slice_size, channel, shape, channels)
                    upper_rate = interpolate_bilinear(interval_rates, upper_corners, y_weight, x_weight)[0]
                    rate += z_weight * (upper_rate - rate)
                state[point, channel] += duration * rate


@compile_serial
def _backpropagate_segment(
    segment: int, rates: Array, lattice: Any, points: Array, path: Array, d_state: Array, d_rates: Array
) -> None:
    shape, channels, inverse_spacing = lattice
    segment_length = len(path)
    point_indices, distances = _select_segment_points(segment, segment_length, len(rates), points)
    time_step = float32((1 - 2 * (segment % 2)) / len(rates))
    slice_size = shape[-2] * shape[-1]
    ndim = len(shape)
    for remaining_count in range(segment_length):
        interval = _get_interval_index(segment, segment_length, remaining_count)
        interval_rates = rates[interval]
        d_interval_rates = d_rates[interval]
        positions = path[remaining_count]
        for index in range(len(point_indices)):
            if distances[index] <= remaining_count:
                continue
            point = point_indices[index]
            duration = time_step * min(distances[index] - float32(remaining_count), float32(1))
            node, weights, weight_derivatives = _locate_point(positions, point, shape, inverse_spacing)
            z_weight, y_weight, x_weight = weights
            d_z_weight = d_y_weight = d_x_weight = float32(0)
            for channel in range(len(channels)):
                d_rate = duration * d_state[point, channel]
                corners = _get_corner_indices(node, channel, shape, channels)
                rate, y_slope, x_slope = interpolate_bilinear(interval_rates, corners, y_weight, x_weight)
                if ndim == 3:
                    upper_corners = _get_corner_indices(node + slice_size, channel, shape, channels)
                    upper_rate, upper_y_slope, upper_x_slope = interpolate_bilinear(
                        interval_rates, upper_corners, y_weight, x_weight
                    )
                    y_slope = y_slope + z_weight * (upper_y_slope - y_slope)
                    x_slope = x_slope + z_weight * (upper_x_slope - x_slope)
                    d_z_weight += d_rate * (upper_rate - rate)
                    scatter_bilinear(d_interval_rates, upper_corners, y_weight, x_weight, z_weight * d_rate)
                d_lower_rate = d_rate - z_weight * d_rate if ndim == 3 else d_rate
                scatter_bilinear(d_interval_rates, corners, y_weight, x_weight, d_lower_rate)
                d_y_weight += d_rate * y_slope
                d_x_weight += d_rate * x_slope
            if ndim == 3:
                d_state[point, 0] += d_z_weight * weight_derivatives[0]
            d_state[point, ndim - 2] += d_y_weight * weight_derivatives[1]
            d_state[point, ndim - 1] += d_x_weight * weight_derivatives[2]


@compile_parallel
def advect_points(
    rates: Array, shape: Any, channels: Any, inverse_spacing: float, points: Array, path: Array, state: Array
) -> None:
    """Fill `path`, and the zero-initialised `state`, for (n, d + 1) `points` on a lattice of this `shape`."""
    for segment in prange(len(rates) // len(path)):
        _advect_segment(np.intp(segment), rates, (shape, channels, inverse_spacing), points, path, state)


@compile_parallel
def compute_gradients(
    rates: Array,
    shape: Any,
    channels: Any,
    inverse_spacing: float,
    points: Array,
    path: Array,
    d_state: Array,
    d_rates: Array,
) -> None:
    """Accumulate `d_rates`. `d_state` is overwritten."""
    for segment in prange(len(rates) // len(path)):  # segments write to disjoint intervals, so sums are reproducible
        lattice = shape, channels, inverse_spacing
        _backpropagate_segment(np.intp(segment), rates, lattice, points, path, d_state, d_rates)
