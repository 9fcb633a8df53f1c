"""The Triton form of `kernels/template_step.py`, with the same arguments as tensors."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dynrecon.kernels import template_step

_BLOCK_SIZE = 256
_EPSILON = tl.constexpr(template_step.EPSILON)
_TV_WEIGHT = tl.constexpr(template_step.TV_WEIGHT)
_EDGE_SCALE = tl.constexpr(template_step.EDGE_SCALE)
_HESSIAN_WEIGHT = tl.constexpr(template_step.HESSIAN_WEIGHT)
_SMOOTHING = tl.constexpr(template_step.SMOOTHING)
_STEP_SIZE = tl.constexpr(template_step.STEP_SIZE)
_MEAN_DECAY = tl.constexpr(template_step.MEAN_DECAY)
_SQUARE_DECAY = tl.constexpr(template_step.SQUARE_DECAY)
_MIN_VALUE = tl.constexpr(template_step.MIN_VALUE)
_INTEGER_ARGUMENTS = ["first_plane", "start", "stop", "plane_stride", "row_stride"]


@triton.jit
def _compute_second_difference(voxel: tl.tensor, stride: tl.tensor) -> tl.tensor:
    return tl.load(voxel + stride) + tl.load(voxel - stride) - 2 * tl.load(voxel)


@triton.jit
def _compute_mixed_difference(voxel: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    same = tl.load(voxel + first + second) + tl.load(voxel - first - second)
    return same - tl.load(voxel + first - second) - tl.load(voxel - first + second)


@triton.jit
def _locate_block(start: tl.tensor, stop: tl.tensor, block_size: tl.constexpr) -> tl.tensor:
    """Return valid indices within a plane, a mask of those to write, and the plane within the chunk."""
    index = start + tl.program_id(0) * block_size + tl.arange(0, block_size)
    return tl.minimum(index, stop - 1), index < stop, tl.program_id(1).to(tl.int64)


@triton.jit(do_not_specialize=_INTEGER_ARGUMENTS)
def diffusivity_kernel(
    template: tl.tensor,
    slopes: tl.tensor,
    curvatures: tl.tensor,
    settings: tl.tensor,
    first_plane: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    plane_stride: tl.tensor,
    row_stride: tl.tensor,
    ndim: tl.constexpr,
    block_size: tl.constexpr,
) -> None:
    index, mask, plane = _locate_block(start, stop, block_size)
    voxel = template + (first_plane + plane) * plane_stride + index
    strides = plane_stride, 1, row_stride
    smoothing = tl.load(settings + _SMOOTHING)
    slope = tl.zeros((block_size,), tl.float32) + smoothing * smoothing
    curvature = slope
    for axis in tl.static_range(ndim):
        difference = tl.load(voxel + strides[axis]) - tl.load(voxel)
        slope += difference * difference
        difference = _compute_second_difference(voxel, strides[axis])
        curvature += difference * difference
        for other in tl.static_range(axis):
            difference = _compute_mixed_difference(voxel, strides[axis], strides[other])
            curvature += 0.125 * difference * difference
    offset = plane * plane_stride + index
    denominator = tl.sqrt(slope) + slope / tl.load(settings + _EDGE_SCALE)
    tl.store(slopes + offset, tl.load(settings + _TV_WEIGHT) / denominator, mask)
    tl.store(curvatures + offset, tl.load(settings + _HESSIAN_WEIGHT) / tl.sqrt(curvature), mask)


@triton.jit(do_not_specialize=_INTEGER_ARGUMENTS)
def update_kernel(
    template: tl.tensor,
    gradients: tl.tensor,
    means: tl.tensor,
    squares: tl.tensor,
    slopes: tl.tensor,
    curvatures: tl.tensor,
    settings: tl.tensor,
    first_plane: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    plane_stride: tl.tensor,
    row_stride: tl.tensor,
    ndim: tl.constexpr,
    block_size: tl.constexpr,
) -> None:
    index, mask, plane = _locate_block(start, stop, block_size)
    offset = (first_plane + plane) * plane_stride + index
    voxel = template + offset
    slope = slopes + (plane + 1) * plane_stride + index
    curvature = curvatures + (plane + 1) * plane_stride + index
    strides = plane_stride, 1, row_stride
    value = tl.load(voxel)
    gradient = tl.load(gradients + offset)
    for axis in tl.static_range(ndim):
        stride = strides[axis]
        gradient += tl.load(slope) * (value - tl.load(voxel + stride))
        gradient += tl.load(slope - stride) * (value - tl.load(voxel - stride))
        gradient -= 2 * tl.load(curvature) * _compute_second_difference(voxel, stride)
        for sign in tl.static_range(-1, 2, 2):
            shift = sign * stride
            gradient += tl.load(curvature + shift) * _compute_second_difference(voxel + shift, stride)
            for other in tl.static_range(axis):
                for other_sign in tl.static_range(-1, 2, 2):
                    side = other_sign * strides[other]
                    difference = _compute_mixed_difference(voxel + shift + side, shift, side)
                    gradient += 0.125 * tl.load(curvature + shift + side) * difference
    mean = gradient + tl.load(settings + _MEAN_DECAY) * (tl.load(means + offset) - gradient)
    square = gradient * gradient + _EPSILON * _EPSILON
    square += tl.load(settings + _SQUARE_DECAY) * (tl.load(squares + offset) - square)
    tl.store(means + offset, mean, mask)
    tl.store(squares + offset, square, mask)
    value -= tl.load(settings + _STEP_SIZE) * tl.maximum(value, 1.0) * mean / tl.sqrt(square)
    min_value = tl.load(settings + _MIN_VALUE)
    tl.store(gradients + offset, tl.where(value < min_value, min_value, value), mask)


def _launch_kernel(kernel: Any, tensors: Any, planes: Any, strides: Any, span: Any) -> None:
    grid = triton.cdiv(span[1] - span[0], _BLOCK_SIZE), planes[1] - planes[0]
    with torch.cuda.device_of(tensors[0]):
        kernel[grid](*tensors, planes[0], *span, strides[0], strides[1], ndim=len(strides), block_size=_BLOCK_SIZE)


def compute_diffusivities(
    template: Tensor, planes: Any, strides: Any, span: Any, settings: Tensor, diffusivities: Any
) -> None:
    _launch_kernel(diffusivity_kernel, (template, *diffusivities, settings), planes, strides, span)


def update_planes(state: Any, planes: Any, strides: Any, span: Any, settings: Tensor, diffusivities: Any) -> None:
    _launch_kernel(update_kernel, (*state, *diffusivities, settings), planes, strides, span)
