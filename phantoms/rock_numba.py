"""Ray marching through the rock on a CPU. `rock_triton.march_rays` is the CUDA equivalent."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import torch
from torch import Tensor

from phantoms.rock_deformation import Boundary, Deformation, is_inside_boundary, map_to_reference

_RAY_CHUNK_SIZE = 4096  # rays per task

# There is no disk cache: numba would not invalidate it after a change to rock_deformation.py.
_compile_kernel = numba.njit(nogil=True, fastmath={"contract", "nsz"}, error_model="numpy")
_map_to_reference = _compile_kernel(map_to_reference)
_is_inside_boundary = _compile_kernel(is_inside_boundary)


def march_rays(texture: Tensor, boundary: Boundary, deformations: list[Deformation], rays: Tensor) -> Tensor:
    """Return the (view, ray) sums of the attenuation at each ray's samples, on `torch.get_num_threads()` threads.

    `texture` is `Rock.texture`, and `deformations` has one entry per view. `rays` is shaped (view, 7, ray), and holds
    the first sample's three coordinates, the three of the step between samples, and the sample count.
    """
    view_count, _, ray_count = rays.shape
    sums = torch.empty(view_count, ray_count, dtype=torch.float32)
    size = len(texture)
    strides = texture.stride(0), texture.stride(1) if texture.ndim == 3 else 0
    values = texture.numpy().ravel()
    ray_array = rays.numpy()
    sum_array = sums.numpy()

    def run_task(task: tuple[int, int]) -> None:
        start, view = task
        stop = min(start + _RAY_CHUNK_SIZE, ray_count)
        _march_chunk(values, size, strides, boundary, deformations[view], ray_array[view], start, stop, sum_array[view])

    # Consecutive tasks have the same detector rows in different views, so they read the same slices of the texture.
    tasks = itertools.product(range(0, ray_count, _RAY_CHUNK_SIZE), range(view_count))
    with ThreadPoolExecutor(torch.get_num_threads()) as executor:
        list(executor.map(run_task, tasks))
    return sums


@_compile_kernel
def _interpolate_row(values: np.ndarray, offset: int, weight: float) -> float:
    left = values[np.uint64(offset)]  # an unsigned index needs no check for wraparound
    return left + weight * (values[np.uint64(offset + 1)] - left)


@_compile_kernel
def _march_chunk(
    values: np.ndarray,
    size: int,
    strides: tuple[int, int],
    boundary: Boundary,
    deformation: Deformation,
    rays: np.ndarray,
    start: int,
    stop: int,
    sums: np.ndarray,
) -> None:
    """Fill `sums[start:stop]`. Each ray takes two passes, so that the first, which reads no texture, vectorises."""
    axial_stride, middle_stride = strides
    index_scale = (size - 2) / 2
    index_offset = (size - 1) / 2
    offsets = np.empty(size, np.int64)  # -1 outside the rock
    axial_weights = np.empty(size, np.float32)
    middle_weights = np.empty(size, np.float32)
    lateral_weights = np.empty(size, np.float32)
    for ray in range(start, stop):
        first_axial, first_middle, first_lateral, axial_step, middle_step, lateral_step, count = rays[:, ray]
        sample_count = min(int(count), size)
        for sample in range(sample_count):
            axial, middle, lateral = _map_to_reference(
                first_axial + sample * axial_step,
                first_middle + sample * middle_step,
                first_lateral + sample * lateral_step,
                deformation,
            )
            is_inside = _is_inside_boundary(axial, middle, lateral, boundary)
            axial = axial * index_scale + index_offset
            middle = middle * index_scale + index_offset
            lateral = lateral * index_scale + index_offset
            offset = np.floor(axial) * axial_stride + np.floor(middle) * middle_stride + np.floor(lateral)
            offsets[sample] = offset if is_inside else -1.0
            axial_weights[sample] = axial - np.floor(axial)
            middle_weights[sample] = middle - np.floor(middle)
            lateral_weights[sample] = lateral - np.floor(lateral)

        total = 0.0
        for sample in range(sample_count):
            offset = offsets[sample]
            if offset < 0:
                continue
            weight = lateral_weights[sample]
            lower = _interpolate_row(values, offset, weight)
            lower += middle_weights[sample] * (_interpolate_row(values, offset + middle_stride, weight) - lower)
            offset += axial_stride
            upper = _interpolate_row(values, offset, weight)
            upper += middle_weights[sample] * (_interpolate_row(values, offset + middle_stride, weight) - upper)
            total += lower + axial_weights[sample] * (upper - lower)
        sums[ray] = total
