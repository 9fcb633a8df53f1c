"""A template's change in place and its gradients, on the CPU. See `models/change.py`.

Arrays are (planes, values) and contiguous.
"""

from typing import Any

from numba import float32, prange

from dynrecon.kernels.compilation import compile_leaf, compile_parallel

Array = Any
MIN_DURATION = 1e-6


@compile_leaf
def _apply_to_plane(voxels: Array, amounts: Array, starts: Array, ends: Array, time: Any, output: Array) -> None:
    for index in range(len(output)):
        progress = (time - starts[index]) / max(ends[index] - starts[index], float32(MIN_DURATION))
        output[index] = voxels[index] + amounts[index] * (min(max(progress, float32(0)), float32(1)) - float32(0.5))


@compile_parallel
def apply_change(arrays: Any, time: float, output: Array) -> None:
    voxels, amounts, starts, ends = arrays
    for plane in prange(len(output)):
        _apply_to_plane(voxels[plane], amounts[plane], starts[plane], ends[plane], float32(time), output[plane])


@compile_leaf
def _differentiate_plane(change: Any, time: Any, incoming: Array, gradients: Any) -> None:
    amounts, starts, ends = change
    voxel_gradient, amount_gradient, start_gradient, end_gradient = gradients
    for index in range(len(incoming)):
        value = incoming[index]
        rate = float32(1) / max(ends[index] - starts[index], float32(MIN_DURATION))
        progress = (time - starts[index]) * rate
        clamped = min(max(progress, float32(0)), float32(1))
        slope = value * amounts[index] * rate * float32(progress == clamped)
        voxel_gradient[index] += value
        amount_gradient[index] += value * (clamped - float32(0.5))
        start_gradient[index] += slope * (clamped - float32(1))
        end_gradient[index] -= slope * clamped
        incoming[index] = 0


@compile_parallel
def add_change_gradients(change: Any, time: float, incoming: Array, gradients: Any) -> None:
    amounts, starts, ends = change
    first, second, third, fourth = gradients
    for plane in prange(len(incoming)):
        outputs = first[plane], second[plane], third[plane], fourth[plane]
        _differentiate_plane((amounts[plane], starts[plane], ends[plane]), float32(time), incoming[plane], outputs)
