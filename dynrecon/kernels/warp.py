"""The warp of a template by a spline, and its two gradients, on the CPU. `projection/warp.py` defines them in torch.

The lanes of a vector are adjacent voxels of a frame's row. Their template coordinates are close to each other, so the
lanes share one window of taps and read it by contiguous loads, each with its own weights. No gather is needed.
"""

from typing import Any

import numpy as np
from numba import float32, prange, uintp

from dynrecon.kernels.compilation import compile_inline, compile_leaf, compile_parallel, compile_serial
from dynrecon.kernels.simd import (
    LANE_COUNT,
    broadcast_element,
    broadcast_scalar,
    compute_abs,
    compute_maximum,
    compute_minimum,
    get_lane_indices,
    load_vector,
    reduce_max,
    reduce_min,
    store_vector,
    sum_lanes,
)

Array = Any
GUARD_SIZE = 32  # values before and after each plane of a template, which a window may access with a weight of 0
SPLINE_SUPPORT = 4  # nodes of the cubic spline that affect one voxel
BOUNDARY_MARGIN = 0.501  # voxels: coordinates are clamped this far inside, so that all three taps exist


@compile_inline
def _evaluate_kernel(distance: Any) -> Any:
    """Return the quadratic B-spline."""
    outer = compute_maximum(1.5 - compute_abs(distance), 0.0)
    inner = compute_maximum(outer - 1.0, 0.0)
    return 0.5 * outer * outer - 1.5 * inner * inner


@compile_inline
def _evaluate_kernel_slope(distance: Any) -> Any:
    return compute_minimum(compute_abs(distance - 0.5), 1.0) - compute_minimum(compute_abs(distance + 0.5), 1.0)


@compile_inline
def _clamp_coordinate(coordinate: Any, size: int) -> Any:
    """Clamp to the template's interior. NaN becomes a bound, so that a diverged motion accesses valid memory."""
    return compute_minimum(compute_maximum(coordinate, BOUNDARY_MARGIN), size - 1 - BOUNDARY_MARGIN)


@compile_inline
def _find_window(coordinate: Any) -> tuple[int, int]:
    """Return the first tap of any lane, and the one after the last. `coordinate` is positive."""
    return int(reduce_min(coordinate) + float32(0.5)) - 1, int(reduce_max(coordinate) + float32(0.5)) + 2


@compile_inline
def _evaluate_tile_taps(function: Any, distances: Any) -> Any:
    """Return `function` at the 3, 3 and 4 taps of a tile, from the distances to its first tap along each axis."""
    first, second, third = distances
    return (
        (function(first), function(first - 1.0), function(first - 2.0)),
        (function(second), function(second - 1.0), function(second - 2.0)),
        (function(third), function(third - 1.0), function(third - 2.0), function(third - 3.0)),
    )


@compile_inline
def _get_lane_offsets() -> Any:
    """Return what makes a coordinate along axis 2 relative to its lane, and keeps it positive."""
    return LANE_COUNT - get_lane_indices()


@compile_inline
def _get_tap_offsets(first_tap: int, last_tap: int, stride: int) -> tuple[int, int, int]:
    """Return the offsets of three taps. Those beyond `last_tap` have no weight, and repeat it to stay in bounds."""
    return first_tap * stride, min(first_tap + 1, last_tap) * stride, min(first_tap + 2, last_tap) * stride


@compile_inline
def _add_scaled_row(output: Array, row: Array, weight: float) -> None:
    for index in range(len(output)):
        output[uintp(index)] += weight * row[uintp(index)]


@compile_inline
def _evaluate_row_spline(line: Array, plane: Array, basis: Array, first_node: int, row: int) -> None:
    """Evaluate the spline along axis 1, which leaves the (channels * nodes) coefficients of one row."""
    line[:] = 0
    for node in range(first_node, min(first_node + SPLINE_SUPPORT, len(plane))):
        _add_scaled_row(line, plane[node], basis[node, row])


@compile_inline
def _evaluate_lanes(line: Array, channel: int, basis: Array, column: int, nodes: tuple[int, int]) -> Any:
    """Evaluate one channel of a row's spline at the voxels from `column`."""
    value = broadcast_scalar(0.0)
    for node in range(nodes[0], nodes[1]):
        weights = load_vector(basis, node * basis.shape[1] + column)
        value = value + weights * broadcast_element(line, channel * len(basis) + node)
    return value


@compile_inline
def _locate_lanes(template: Array, line: Array, basis: Array, column: int, nodes: tuple[int, int]) -> Any:
    """Return the lanes' clamped coordinates. The last is relative to the lane, and kept positive."""
    first = second = third = broadcast_scalar(0.0)
    node = nodes[0]
    while node < nodes[1]:
        weights = load_vector(basis, node * basis.shape[1] + column)
        first = first + weights * broadcast_element(line, node)
        second = second + weights * broadcast_element(line, len(basis) + node)
        third = third + weights * broadcast_element(line, 2 * len(basis) + node)
        node += 1
    first = _clamp_coordinate(first, template.shape[0])
    second = _clamp_coordinate(second, template.shape[1])
    third = _clamp_coordinate(third, template.shape[2])
    return first, second, third + _get_lane_offsets()


@compile_inline
def _get_row_taps(coordinate: Any, size: int) -> Any:
    """Return the coordinate along axis 1 and its window. In 2D that axis has one voxel, which all three taps read."""
    if size == 1:
        return broadcast_scalar(1.0), (0, 1)
    return coordinate, _find_window(coordinate)


@compile_inline
def _sample_tile(template: Array, planes: Any, rows: Any, column: int, weights: Any) -> Any:
    """Return the weighted sum of 3 x 3 x 4 taps. The fixed size lets LLVM unroll the loops into registers."""
    plane_weights, row_weights, column_weights = weights
    value = broadcast_scalar(0.0)
    for plane in range(3):
        plane_value = broadcast_scalar(0.0)
        for row in range(3):
            offset = planes[plane] + rows[row] + column
            row_value = column_weights[0] * load_vector(template, offset)
            for tap in range(1, 4):
                row_value = row_value + column_weights[tap] * load_vector(template, offset + tap)
            plane_value = plane_value + row_value * row_weights[row]
        value = value + plane_value * plane_weights[plane]
    return value


@compile_serial
def _allocate_buffers(planes: Array, axes: Any) -> Any:
    """Return a row's coefficients, its values, and the lanes' sums for the gradient of each coefficient."""
    line = np.empty(planes.shape[3], np.float32)
    return line, np.zeros(axes[2].shape[1], np.float32), np.zeros((len(line), LANE_COUNT), np.float32)


@compile_leaf
def _warp_plane(template: Array, plane: Array, axes: Any, buffers: Any, output: Array) -> None:
    row_basis, row_nodes, column_basis, column_nodes = axes
    line, values, _ = buffers
    plane_stride = template.strides[0] // 4
    for row in range(len(output)):
        _evaluate_row_spline(line, plane, row_basis, row_nodes[row], row)
        for column in range(0, len(values), LANE_COUNT):
            nodes = column_nodes[uintp(column)], column_nodes[uintp(column + LANE_COUNT - 1)] + SPLINE_SUPPORT
            first, second, third = _locate_lanes(template, line, column_basis, column, nodes)
            plane_tap, plane_end = _find_window(first)
            second, (first_row, row_end) = _get_row_taps(second, template.shape[1])
            first_column, column_end = _find_window(third)
            value = broadcast_scalar(0.0)
            while plane_tap < plane_end:
                planes = _get_tap_offsets(plane_tap, plane_end - 1, plane_stride)
                row_tap = first_row
                while row_tap < row_end:
                    rows = _get_tap_offsets(row_tap, row_end - 1, template.shape[2])
                    column_tap = first_column
                    while column_tap < column_end:
                        distances = first - plane_tap, second - row_tap, third - column_tap
                        weights = _evaluate_tile_taps(_evaluate_kernel, distances)
                        value = value + _sample_tile(template, planes, rows, column_tap - LANE_COUNT, weights)
                        column_tap += 4
                    row_tap += 3
                plane_tap += 3
            if len(line) > 3 * len(column_basis):
                value = value * _evaluate_lanes(line, 3, column_basis, column, nodes)
            store_vector(values, column, value)
        for column in range(output.shape[1]):
            output[row, uintp(column)] = values[uintp(column)]


@compile_parallel
def warp_frames(template: Array, planes: Array, axes: Any, frames: Array) -> None:
    """Fill `frames`. `planes` is (frames, axis 0, nodes of axis 1, channels * nodes of axis 2).

    `axes` has, for axes 1 and 2, the basis and each voxel's first node. Axis 2 is padded to whole vectors.
    """
    for task in prange(frames.shape[0] * frames.shape[1]):
        frame, index = divmod(np.intp(task), frames.shape[1])
        buffers = _allocate_buffers(planes, axes)
        _warp_plane(template, planes[frame, index], axes, buffers, frames[frame, index])


@compile_inline
def _add_lane_gradients(sums: Array, channel: int, gradients: Any, basis: Array, column: int, nodes: Any) -> None:
    """Add the transpose of `_evaluate_lanes` to (channels * nodes, lanes) `sums`, for channels from `channel` on."""
    node = nodes[0]
    while node < nodes[1]:
        weights = load_vector(basis, node * basis.shape[1] + column)
        for index in range(len(gradients)):
            offset = ((channel + index) * len(basis) + node) * LANE_COUNT
            store_vector(sums, offset, load_vector(sums, offset) + weights * gradients[index])
        node += 1


@compile_inline
def _is_unclamped(coordinate: Any, size: int) -> Any:
    """Return 0 in the lanes that `_clamp_coordinate` has put at a bound, and 1 elsewhere."""
    distance = compute_minimum(coordinate - BOUNDARY_MARGIN, (size - 1 - BOUNDARY_MARGIN) - coordinate)
    return compute_minimum(compute_maximum(1e6 * distance - 100.0, 0.0), 1.0)


@compile_inline
def _differentiate_tile(template: Array, planes: Any, rows: Any, column: int, weights: Any, slopes: Any) -> Any:
    """Return `_sample_tile`, and its derivatives with respect to the three coordinates."""
    plane_weights, row_weights, column_weights = weights
    plane_slopes, row_slopes, column_slopes = slopes
    sample = first = second = third = broadcast_scalar(0.0)
    for plane in range(3):
        plane_sample = plane_second = plane_third = broadcast_scalar(0.0)
        for row in range(3):
            offset = planes[plane] + rows[row] + column
            voxels = load_vector(template, offset)
            row_sample = column_weights[0] * voxels
            row_third = column_slopes[0] * voxels
            for tap in range(1, 4):
                voxels = load_vector(template, offset + tap)
                row_sample = row_sample + column_weights[tap] * voxels
                row_third = row_third + column_slopes[tap] * voxels
            plane_sample = plane_sample + row_sample * row_weights[row]
            plane_second = plane_second + row_sample * row_slopes[row]
            plane_third = plane_third + row_third * row_weights[row]
        sample = sample + plane_sample * plane_weights[plane]
        first = first + plane_sample * plane_slopes[plane]
        second = second + plane_second * plane_weights[plane]
        third = third + plane_third * plane_weights[plane]
    return sample, first, second, third


@compile_inline
def _scatter_tile(gradient: Array, planes: Any, rows: Any, column: int, value: Any, weights: Any, owned: Any) -> None:
    """Add the transpose of `_sample_tile`, in the planes whose offsets are in the `owned` range."""
    plane_weights, row_weights, column_weights = weights
    # Columns are outermost, since a load that partly overlaps a recent store stalls.
    for tap in range(4):
        column_value = value * column_weights[tap]
        for plane in range(3):
            if owned[0] <= planes[plane] < owned[1]:
                plane_value = column_value * plane_weights[plane]
                for row in range(3):
                    offset = planes[plane] + rows[row] + column + tap
                    store_vector(gradient, offset, load_vector(gradient, offset) + plane_value * row_weights[row])


@compile_leaf
def _transpose_plane(
    template: Array,
    plane: Array,
    axes: Any,
    buffers: Any,
    incoming: Array,
    gradients: Any,
    owned: Any,
    has_slopes: bool,
) -> None:
    """Add to the template's gradient in the `owned` range of planes and, if `has_slopes`, to the spline's."""
    row_basis, row_nodes, column_basis, column_nodes = axes
    line, values, line_sums = buffers
    template_gradient, plane_gradient = gradients
    plane_stride = template.strides[0] // 4
    owned_offsets = owned[0] * plane_stride, owned[1] * plane_stride
    has_gain = len(line) > 3 * len(column_basis)
    for row in range(len(incoming)):
        _evaluate_row_spline(line, plane, row_basis, row_nodes[row], row)
        for column in range(incoming.shape[1]):
            values[uintp(column)] = incoming[row, uintp(column)]
        for column in range(0, len(values), LANE_COUNT):
            nodes = column_nodes[uintp(column)], column_nodes[uintp(column + LANE_COUNT - 1)] + SPLINE_SUPPORT
            first, second, third = _locate_lanes(template, line, column_basis, column, nodes)
            plane_tap, plane_end = _find_window(first)
            second, (first_row, row_end) = _get_row_taps(second, template.shape[1])
            first_column, column_end = _find_window(third)
            value = load_vector(values, column)
            if has_gain:
                value = value * _evaluate_lanes(line, 3, column_basis, column, nodes)
            sample = first_slope = second_slope = third_slope = broadcast_scalar(0.0)
            while plane_tap < plane_end:
                planes = _get_tap_offsets(plane_tap, plane_end - 1, plane_stride)
                row_tap = first_row
                while row_tap < row_end:
                    rows = _get_tap_offsets(row_tap, row_end - 1, template.shape[2])
                    column_tap = first_column
                    while column_tap < column_end:
                        distances = first - plane_tap, second - row_tap, third - column_tap
                        weights = _evaluate_tile_taps(_evaluate_kernel, distances)
                        start = column_tap - LANE_COUNT
                        _scatter_tile(template_gradient, planes, rows, start, value, weights, owned_offsets)
                        if has_slopes:
                            slopes = _evaluate_tile_taps(_evaluate_kernel_slope, distances)
                            sums = _differentiate_tile(template, planes, rows, start, weights, slopes)
                            sample = sample + sums[0]
                            first_slope = first_slope + sums[1]
                            second_slope = second_slope + sums[2]
                            third_slope = third_slope + sums[3]
                        column_tap += 4
                    row_tap += 3
                plane_tap += 3
            if has_slopes:
                first_slope = value * first_slope * _is_unclamped(first, template.shape[0])
                second_slope = value * second_slope * _is_unclamped(second, template.shape[1])
                third_slope = value * third_slope * _is_unclamped(third - _get_lane_offsets(), template.shape[2])
                _add_lane_gradients(line_sums, 0, (first_slope, second_slope, third_slope), column_basis, column, nodes)
                if has_gain:
                    gain_slope = load_vector(values, column) * sample
                    _add_lane_gradients(line_sums, 3, (gain_slope,), column_basis, column, nodes)
        if has_slopes:
            for index in range(len(line)):
                line[uintp(index)] = sum_lanes(load_vector(line_sums, index * LANE_COUNT))
                store_vector(line_sums, index * LANE_COUNT, broadcast_scalar(0.0))
            for node in range(row_nodes[row], min(row_nodes[row] + SPLINE_SUPPORT, len(plane))):
                _add_scaled_row(plane_gradient[node], line, row_basis[node, row])


@compile_parallel
def add_warp_gradients(
    template: Array, planes: Array, axes: Any, frames: Array, gradients: Any, plane_ranges: Array, task_bounds: Array
) -> None:
    """Add the gradients of sum(frames * warp) with respect to `template` and `planes`.

    Each task owns the template's planes between two `task_bounds`, so the sums do not depend on the thread count.
    `plane_ranges` is (frames, axis 0, 2): the first and last template plane that each plane of a frame can access.
    """
    template_gradient, plane_gradients = gradients
    for task in prange(len(task_bounds) - 1):
        owned = task_bounds[task], task_bounds[task + 1]
        buffers = _allocate_buffers(planes, axes)
        for frame in range(frames.shape[0]):
            for index in range(frames.shape[1]):
                first, last = plane_ranges[frame, index]
                if last >= owned[0] and first < owned[1]:
                    has_spline_gradient = owned[0] <= (first + last) // 2 < owned[1]
                    outputs = template_gradient, plane_gradients[frame, index]
                    incoming = frames[frame, index]
                    _transpose_plane(
                        template, planes[frame, index], axes, buffers, incoming, outputs, owned, has_spline_gradient
                    )
