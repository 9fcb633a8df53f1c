"""Detection of the level at which a detector clips its counts."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import binary_erosion

from dynrecon.utils.errors import InputError, format_option_name

# The largest readouts of 8 to 32 bits, and those of 10 to 14 bits that are shifted to the top of 16 bits.
_FULL_SCALE_LEVELS = {2**bit_count - 1 for bit_count in range(8, 33)} | {2**16 - 2**shift for shift in (2, 4, 6)}
_MIN_PILE_UP_RATIO = 5  # of the cells at the largest value to those at the next lower value
_MAX_CLIPPED_FLAT_FRACTION = 0.1
_MAX_CLIPPED_REGION_FRACTION = 0.01
_MIN_REGION_SHAPE = (3, 5)  # smaller groups of clipped cells are defects


def find_saturation_level(frames: NDArray[Any], is_open_beam: bool = False) -> float:
    """Return the value at which `frames` are clipped, or the largest value of their type.

    Any level is found if `is_open_beam`: such frames differ only by noise, so only clipping repeats their maximum.
    """
    type_limit = math.inf if frames.dtype.kind in "bf" else np.iinfo(frames.dtype).max
    max_value = np.fmax.reduce(frames, axis=None).item()
    is_noisy = is_open_beam and bool((np.ptp(frames, axis=0) > 0).any())
    if not (max_value in _FULL_SCALE_LEVELS or is_noisy):
        return type_limit
    next_value = np.max(frames, where=frames < max_value, initial=0)
    pile_up_ratio = np.count_nonzero(frames == max_value) / (np.count_nonzero(frames == next_value) or 1)
    return max_value if pile_up_ratio >= _MIN_PILE_UP_RATIO else type_limit


def find_clipped_flat_cells(flats: NDArray[Any], saturation_level: float) -> NDArray[np.bool_]:
    """Return the cells that are saturated in most `flats`. Raise `InputError` if they are not isolated defects."""
    is_clipped = 2 * (flats >= saturation_level).sum(0, dtype=np.uint8) > len(flats)
    if not is_clipped.any():
        return is_clipped
    is_in_region = binary_erosion(is_clipped, np.ones(np.minimum(_MIN_REGION_SHAPE, is_clipped.shape)))
    if is_clipped.mean() > _MAX_CLIPPED_FLAT_FRACTION or is_in_region.mean() > _MAX_CLIPPED_REGION_FRACTION:
        raise InputError(
            f"The flats are saturated: {is_clipped.mean():.0%} of the cells are clipped at {saturation_level:g}, so "
            f"the open beam is unknown. Set {format_option_name('flats')} to flats of a shorter exposure."
        )
    return is_clipped
