"""Joseph's projection and its adjoint on the CPU. `projection.joseph` has the definition, and describes the paths.

A frame is a flat array with `PADDING` zeros on each side of each axis, so that the kernels need no bounds checks.
"""

from typing import Any

import numpy as np
from numba import prange

from dynrecon.kernels.compilation import compile_inline, compile_parallel, compile_serial
from dynrecon.kernels.interpolation import access_linear

type Array = Any

PADDING = 2
_SLAB_BLOCK_SIZE = 32  # slabs traversed at a time, so that adjacent rays read cached pixels
_FRACTION_BIT_COUNT = 44  # of a fixed-point position; the integer part holds indices up to 2**19
_FIXED_POINT_ONE = 1 << _FRACTION_BIT_COUNT
_FRACTION_MASK = _FIXED_POINT_ONE - 1


@compile_inline
def _convert_to_fixed_point(intercept: float, slope: float, slab: int) -> tuple[int, int]:
    """Return a ray's position in a padded frame at `slab`, and its increment per slab, in fixed point."""
    return int((intercept + slab * slope + PADDING) * _FIXED_POINT_ONE), int(slope * _FIXED_POINT_ONE)


@compile_inline
def _traverse_block(
    frame: Array, strides: Any, axis: int, block: int, paths: Any, ray_values: Array, is_adjoint: bool
) -> None:
    """Project or backproject, within one block of slabs, the rays of a view whose dominant axis is `axis`."""
    slabs, lines = paths
    ndim = len(strides)
    real = frame.dtype.type
    slab_stride = strides[axis]
    inner_stride = strides[(axis + 1) % ndim]
    outer_stride = strides[(axis + 2) % ndim]
    for ray in range(len(ray_values)):
        start = max(slabs[ray, 1], block * _SLAB_BLOCK_SIZE)
        stop = min(slabs[ray, 2], (block + 1) * _SLAB_BLOCK_SIZE)
        if slabs[ray, 0] != axis or start >= stop:
            continue
        value = real(ray_values[ray] * lines[ray, 0])
        ray_sum = real(0)
        inner_position, inner_step = _convert_to_fixed_point(lines[ray, 1], lines[ray, 2], start)
        outer_position, outer_step = _convert_to_fixed_point(lines[ray, -2], lines[ray, -1], start)
        for slab in range(start + PADDING, stop + PADDING):
            index = slab * slab_stride + (inner_position >> _FRACTION_BIT_COUNT) * inner_stride
            inner_weight = real(inner_position & _FRACTION_MASK) * real(1 / _FIXED_POINT_ONE)
            if ndim == 2:
                ray_sum += access_linear(frame, index, inner_stride, inner_weight, value, is_adjoint)
            else:
                index += (outer_position >> _FRACTION_BIT_COUNT) * outer_stride
                outer_weight = real(outer_position & _FRACTION_MASK) * real(1 / _FIXED_POINT_ONE)
                lower_value = value - outer_weight * value
                lower = access_linear(frame, index, inner_stride, inner_weight, lower_value, is_adjoint)
                upper_value = outer_weight * value
                upper = access_linear(frame, index + outer_stride, inner_stride, inner_weight, upper_value, is_adjoint)
                ray_sum += lower + outer_weight * (upper - lower)
            inner_position += inner_step
            outer_position += outer_step
        if not is_adjoint:
            ray_values[ray] += ray_sum * lines[ray, 0]


@compile_serial
def _project_view(frame: Array, shape: Any, strides: Any, slabs: Array, lines: Array, output: Array) -> None:
    for axis in range(len(shape)):
        if (slabs[:, 0] == axis).any():
            for block in range(-(-shape[axis] // _SLAB_BLOCK_SIZE)):
                _traverse_block(frame, strides, axis, block, (slabs, lines), output, False)


@compile_serial
def _backproject_block(
    frame: Array, strides: Any, axis: int, block: int, slabs: Array, lines: Array, ray_values: Array
) -> None:
    _traverse_block(frame, strides, axis, block, (slabs, lines), ray_values, True)


@compile_parallel
def project_pairs(
    frames: Array,
    shape: Any,
    strides: Any,
    slabs: Array,
    lines: Array,
    frame_indices: Array,
    view_indices: Array,
    output: Array,
) -> None:
    """Add the line integrals of frame `frame_indices[i]` in view `view_indices[i]` to `output[i]`."""
    for pair in prange(len(output)):
        view = view_indices[pair]
        _project_view(frames[frame_indices[pair]], shape, strides, slabs[view], lines[view], output[pair])


@compile_parallel
def backproject_pairs(
    frames: Array,
    shape: Any,
    strides: Any,
    slabs: Array,
    lines: Array,
    pair_offsets: Array,
    view_indices: Array,
    ray_values: Array,
) -> None:
    """Add the adjoint of `project_pairs` to `frames`. Frame i has the pairs `pair_offsets[i]:pair_offsets[i + 1]`."""
    for axis in range(len(shape)):
        block_count = -(-shape[axis] // _SLAB_BLOCK_SIZE)
        for task in prange(len(frames) * block_count):  # tasks write to disjoint pixels, so sums are reproducible
            frame, block = divmod(np.intp(task), block_count)
            for pair in range(pair_offsets[frame], pair_offsets[frame + 1]):
                view = view_indices[pair]
                _backproject_block(frames[frame], strides, axis, block, slabs[view], lines[view], ray_values[pair])
