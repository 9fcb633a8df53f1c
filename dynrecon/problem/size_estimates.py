"""Estimates of the memory that frames and solvers occupy, and the limit on a volume's size."""

import math
from collections.abc import Sequence

from dynrecon.scans.geometry import Volume
from dynrecon.utils.errors import InputError

_MAX_AXIS_SIZE = 1 << 15
_MAX_VOXEL_COUNT = 1 << 36  # 4096**3
_FLOAT32_BYTES = 4
_GRID_PROJECTION_ARRAY_COUNT = 9  # arrays of the size of the projections that `Grid` allocates


def validate_volume_shape(name: str, shape: Sequence[float]) -> None:
    """Raise `InputError` if `shape` is above the limits. `name` is the argument that sets it."""
    if max(shape) > _MAX_AXIS_SIZE or math.prod(shape) > _MAX_VOXEL_COUNT:
        raise InputError(
            f"{name} gives a volume of {' x '.join(f'{size:,.0f}' for size in shape)} pixels, above the limit of "
            f"{_MAX_AXIS_SIZE:,} along an axis and {_MAX_VOXEL_COUNT:,} in all. Use fewer, larger pixels."
        )


def get_frame_bytes(volume: Volume) -> int:
    """Return the bytes of one image and its velocity."""
    return _FLOAT32_BYTES * (1 + volume.ndim) * math.prod(volume.shape)


def estimate_grid_bytes(ray_count: int, frame_count: int, volume: Volume, has_motion: bool = True) -> int:
    """Return the bytes of the primal, dual and temporary arrays of `Grid`."""
    image_array_count = 4 * volume.ndim + 7 if has_motion else volume.ndim + 9
    image_value_count = image_array_count * frame_count * math.prod(volume.shape)
    return _FLOAT32_BYTES * (_GRID_PROJECTION_ARRAY_COUNT * ray_count + image_value_count)
