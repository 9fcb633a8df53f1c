"""Lazy translation and rotation of views. Fourier interpolation preserves the resolution and the noise's spectrum."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from dynrecon.scans.geometry import Floats
from dynrecon.utils.lazy_array import Indices, LazyArray

_BLEND_WIDTH = 16  # cells over which a padded line returns to its first value


class LineShifts(NamedTuple):
    """A translation of each line along `axis`: the new value at index i is the old value at i + shift."""

    axis: int
    shifts: Floats  # in cells; it broadcasts to (views, *detector), and has size 1 along `axis`

    def select_views(self, view_indices: Indices) -> LineShifts:
        return self if len(self.shifts) == 1 else LineShifts(self.axis, self.shifts[view_indices])


def shift_lines(values: NDArray[Any], shifts: Floats, axis: int = -1) -> NDArray[Any]:
    """Return `values` at index + `shifts` along `axis`. Each line is extended by its end values."""
    lines = np.moveaxis(values, axis, -1)
    size = lines.shape[-1]
    margin = math.ceil(np.abs(shifts).max())
    padded_size = fft.next_fast_len(size + 2 * margin + _BLEND_WIDTH, real=True)
    blend_positions = (np.arange(padded_size - size) - margin) / (padded_size - size - 2 * margin)
    blend = (np.sin(np.pi / 2 * blend_positions.clip(0, 1)) ** 2).astype(values.dtype)
    padding = lines[..., -1:] + (lines[..., :1] - lines[..., -1:]) * blend
    spectrum = fft.rfft(np.concatenate([lines, padding], -1))
    phases = 2 * np.pi * np.moveaxis(shifts, axis, -1) * fft.rfftfreq(padded_size)
    spectrum *= np.exp(1j * phases).astype(spectrum.dtype)
    return np.moveaxis(fft.irfft(spectrum, padded_size)[..., :size], -1, axis)


def _shift_weights(weights: NDArray[Any], shifts: Floats, axis: int) -> NDArray[Any]:
    """Return the nearest of `weights` to index + `shifts` along `axis`, or 0 outside the detector."""
    size = weights.shape[axis]
    indices = np.arange(size).reshape(-1, *[1] * (-1 - axis)) + shifts.round().astype(np.intp)
    return np.take_along_axis(weights, indices.clip(0, size - 1), axis) * ((indices >= 0) & (indices < size))


def decompose_rotation(tilt: float, detector_shape: tuple[int, ...], pitch: Floats) -> list[LineShifts]:
    """Return three shears that rotate a view about its centre, so that an axis at `tilt` radians becomes upright."""
    row_positions, column_positions = (np.arange(size) - (size - 1) / 2 for size in detector_shape)
    aspect_ratio = pitch[0] / pitch[1]
    horizontal_shear = LineShifts(-1, math.tan(tilt / 2) * aspect_ratio * row_positions[None, :, None])
    vertical_shear = LineShifts(-2, -math.sin(tilt) / aspect_ratio * column_positions[None, None, :])
    return [horizontal_shear, vertical_shear, horizontal_shear]


def map_views(
    array: Any, transform: Callable[[NDArray[Any], Indices], NDArray[Any]], view_shape: tuple[int, ...]
) -> Any:
    """Return `transform(views, view_indices)` for all views. It is lazy unless `array` holds its values in memory."""
    dtype = np.result_type(array.dtype, np.float32)

    def read_views(view_indices: Indices) -> NDArray[Any]:
        return transform(np.asarray(array[view_indices], dtype), view_indices)

    mapped_array = LazyArray((len(array), *view_shape), dtype, read_views)
    is_in_memory = isinstance(array, np.ndarray) and 0 not in array.strides[:1]
    return mapped_array[:] if is_in_memory else mapped_array


def resample_views(projections: Any, weights: Any, operations: Sequence[LineShifts]) -> tuple[Any, Any]:
    """Apply `operations` in order. Rays from outside the detector get a weight of 0."""

    def apply_operations(array: Any, shift_array: Callable[[NDArray[Any], Floats, int], NDArray[Any]]) -> Any:
        def transform(views: NDArray[Any], view_indices: Indices) -> NDArray[Any]:
            for operation in operations:
                views = shift_array(views, operation.select_views(view_indices).shifts, operation.axis)
            return views

        return map_views(array, transform, array.shape[1:])

    if weights is None:
        weights = np.broadcast_to(np.float32(1), projections.shape)
    has_constant_weights = isinstance(weights, np.ndarray) and weights.strides[0] == 0
    if has_constant_weights and all(len(operation.shifts) == 1 for operation in operations):
        resampled_weights = np.broadcast_to(apply_operations(weights[:1], _shift_weights)[:], weights.shape)
    else:
        resampled_weights = apply_operations(weights, _shift_weights)
    return apply_operations(projections, shift_lines), resampled_weights
