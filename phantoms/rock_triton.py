"""Ray marching through the rock on CUDA, with one thread per ray."""

import typing

import torch
import triton  # type: ignore[import-untyped, unused-ignore]
import triton.language as tl  # type: ignore[import-untyped, unused-ignore]
from torch import Tensor

from phantoms.rock_deformation import Boundary, Deformation, is_inside_boundary, map_to_reference

_BLOCK_SIZE = 128

# Triton's interpreter, which the tests use without a GPU, calls these as plain Python functions.
_compile_function = (lambda function: function) if triton.knobs.runtime.interpret else triton.jit
_map_to_reference = _compile_function(map_to_reference)
_is_inside_boundary = _compile_function(is_inside_boundary)


def march_rays(texture: Tensor, boundary: Boundary, deformations: list[Deformation], rays: Tensor) -> Tensor:
    """Return the (view, ray) sums of the attenuation. The arguments are those of `rock_numba.march_rays`."""
    view_count, _, ray_count = rays.shape
    sums = rays.new_empty(view_count, ray_count)
    middle_stride = texture.stride(1) if texture.ndim == 3 else 0
    with torch.cuda.device_of(rays):
        for view, deformation in enumerate(deformations):
            _march_block[(triton.cdiv(ray_count, _BLOCK_SIZE),)](
                texture,
                len(texture),
                texture.stride(0),
                middle_stride,
                tuple(boundary),
                tuple(deformation),
                rays[view],
                ray_count,
                sums[view],
                _BLOCK_SIZE,
                enable_fp_fusion=True,
            )
    return sums


@triton.jit
def _interpolate_row(pointers: typing.Any, weight: typing.Any, mask: typing.Any) -> typing.Any:
    left = tl.load(pointers, mask, other=0.0)
    return left + weight * (tl.load(pointers + 1, mask, other=0.0) - left)


@triton.jit
def _march_block(
    values: typing.Any,
    size: typing.Any,
    axial_stride: typing.Any,
    middle_stride: typing.Any,
    boundary: Boundary,
    deformation: Deformation,
    rays: typing.Any,
    ray_count: typing.Any,
    sums: typing.Any,
    block_size: tl.constexpr,
) -> None:
    ray = tl.program_id(0) * block_size + tl.arange(0, block_size)
    is_valid = ray < ray_count
    first_axial = tl.load(rays + ray, is_valid, other=0.0)
    first_middle = tl.load(rays + ray_count + ray, is_valid, other=0.0)
    first_lateral = tl.load(rays + 2 * ray_count + ray, is_valid, other=0.0)
    axial_step = tl.load(rays + 3 * ray_count + ray, is_valid, other=0.0)
    middle_step = tl.load(rays + 4 * ray_count + ray, is_valid, other=0.0)
    lateral_step = tl.load(rays + 5 * ray_count + ray, is_valid, other=0.0)
    sample_count = tl.load(rays + 6 * ray_count + ray, is_valid, other=0.0).to(tl.int32)
    index_scale = (size - 2) * 0.5
    index_offset = (size - 1) * 0.5

    total = tl.zeros((block_size,), tl.float32)
    for sample in range(tl.max(sample_count, 0)):
        axial, middle, lateral = _map_to_reference(
            first_axial + sample * axial_step,
            first_middle + sample * middle_step,
            first_lateral + sample * lateral_step,
            deformation,
        )
        mask = _is_inside_boundary(axial, middle, lateral, boundary) & (sample_count > sample)
        axial = axial * index_scale + index_offset
        middle = middle * index_scale + index_offset
        lateral = lateral * index_scale + index_offset
        # Inside the rock the indices are positive, so truncation is the floor.
        axial_index = axial.to(tl.int32)
        middle_index = middle.to(tl.int32)
        lateral_index = lateral.to(tl.int32)
        pointers = values + axial_index.to(tl.int64) * axial_stride + (middle_index * middle_stride + lateral_index)
        weight = lateral - lateral_index
        lower = _interpolate_row(pointers, weight, mask)
        lower += (middle - middle_index) * (_interpolate_row(pointers + middle_stride, weight, mask) - lower)
        pointers += axial_stride
        upper = _interpolate_row(pointers, weight, mask)
        upper += (middle - middle_index) * (_interpolate_row(pointers + middle_stride, weight, mask) - upper)
        total += tl.where(mask, lower + (axial - axial_index) * (upper - lower), 0.0)
    tl.store(sums + ray, total, is_valid)
