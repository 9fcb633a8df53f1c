"""The gradient of a template's prior, fused with its Adam step, on the CPU. See `objective/voxel_prior.py`.

Arrays are (planes, values) and have guard values around each plane. `strides` holds the offset to the next voxel along
each axis, and `span` the range of each plane to process. Rows are not treated separately, so the results in the
two-voxel border are meaningless.
"""

from typing import Any

from numba import prange

from dynrecon.kernels.compilation import compile_inline, compile_leaf, compile_parallel
from dynrecon.kernels.simd import (
    LANE_COUNT,
    broadcast_scalar,
    compute_maximum,
    compute_sqrt,
    load_vector,
    store_vector,
)

Array = Any
# The indices in `settings`.
TV_WEIGHT, EDGE_SCALE, HESSIAN_WEIGHT, SMOOTHING, STEP_SIZE, MEAN_DECAY, SQUARE_DECAY, MIN_VALUE = range(8)
EPSILON = 1e-12  # keeps Adam's denominator, and its square, clear of denormal numbers


@compile_inline
def _compute_second_difference(values: Array, offset: int, stride: int) -> Any:
    return load_vector(values, offset + stride) + load_vector(values, offset - stride) - 2 * load_vector(values, offset)


@compile_inline
def _compute_mixed_difference(values: Array, offset: int, first: int, second: int) -> Any:
    """Return four times the mixed derivative along two strides."""
    same = load_vector(values, offset + first + second) + load_vector(values, offset - first - second)
    return same - load_vector(values, offset + first - second) - load_vector(values, offset - first + second)


@compile_leaf
def _weigh_plane(template: Array, start: int, strides: Any, span: Any, settings: Array, outputs: Any) -> None:
    squared_smoothing = settings[SMOOTHING] * settings[SMOOTHING]
    for index in range(span[0], span[1], LANE_COUNT):
        offset = start + index
        slope = curvature = broadcast_scalar(squared_smoothing)
        for axis in range(len(strides)):
            difference = load_vector(template, offset + strides[axis]) - load_vector(template, offset)
            slope = slope + difference * difference
            difference = _compute_second_difference(template, offset, strides[axis])
            curvature = curvature + difference * difference
            for other in range(axis):
                difference = _compute_mixed_difference(template, offset, strides[axis], strides[other])
                curvature = curvature + 0.125 * difference * difference
        store_vector(
            outputs[0], index, settings[TV_WEIGHT] / (compute_sqrt(slope) + slope * (1 / settings[EDGE_SCALE]))
        )
        store_vector(outputs[1], index, settings[HESSIAN_WEIGHT] / compute_sqrt(curvature))


@compile_parallel
def compute_diffusivities(
    template: Array, planes: Any, strides: Any, span: Any, settings: Array, diffusivities: Any
) -> None:
    """Fill the two `diffusivities`, which are each penalty's derivative over its norm, for a range of `planes`."""
    for index in prange(planes[1] - planes[0]):
        outputs = diffusivities[0][index], diffusivities[1][index]
        _weigh_plane(template, (planes[0] + index) * strides[0], strides, span, settings, outputs)


@compile_inline
def _compute_prior_gradient(template: Array, offset: int, diffusivities: Any, index: int, strides: Any) -> Any:
    slopes, curvatures = diffusivities
    value = load_vector(template, offset)
    gradient = broadcast_scalar(0.0)
    for axis in range(len(strides)):
        stride = strides[axis]
        gradient = gradient + load_vector(slopes, index) * (value - load_vector(template, offset + stride))
        gradient = gradient + load_vector(slopes, index - stride) * (value - load_vector(template, offset - stride))
        gradient = gradient - 2 * load_vector(curvatures, index) * _compute_second_difference(template, offset, stride)
        for shift in (stride, -stride):
            difference = _compute_second_difference(template, offset + shift, stride)
            gradient = gradient + load_vector(curvatures, index + shift) * difference
            for other in range(axis):
                for side in (strides[other], -strides[other]):
                    difference = _compute_mixed_difference(template, offset + shift + side, shift, side)
                    gradient = gradient + 0.125 * load_vector(curvatures, index + shift + side) * difference
    return gradient


@compile_leaf
def _update_plane(state: Any, starts: Any, strides: Any, span: Any, settings: Array, diffusivities: Any) -> None:
    template, gradients, means, squares = state
    for index in range(span[0], span[1], LANE_COUNT):
        offset = starts[0] + index
        gradient = load_vector(gradients, offset)
        gradient = gradient + _compute_prior_gradient(template, offset, diffusivities, starts[1] + index, strides)
        mean = gradient + settings[MEAN_DECAY] * (load_vector(means, offset) - gradient)
        square = gradient * gradient + EPSILON * EPSILON
        square = square + settings[SQUARE_DECAY] * (load_vector(squares, offset) - square)
        store_vector(means, offset, (mean + EPSILON * EPSILON) - EPSILON * EPSILON)
        store_vector(squares, offset, square)
        value = load_vector(template, offset)
        step = settings[STEP_SIZE] * compute_maximum(value, 1.0) * mean / compute_sqrt(square)
        store_vector(gradients, offset, compute_maximum(settings[MIN_VALUE], value - step))


@compile_parallel
def update_planes(state: Any, planes: Any, strides: Any, span: Any, settings: Array, diffusivities: Any) -> None:
    """Take an Adam step. `state` is the template, its data gradient, and Adam's two moments.

    The new values replace the gradient, since adjacent planes still need the old ones. `diffusivities` start one plane
    before `planes`.
    """
    for index in prange(planes[1] - planes[0]):
        starts = (planes[0] + index) * strides[0], (index + 1) * strides[0]
        _update_plane(state, starts, strides, span, settings, diffusivities)
