"""The mapping of a quantity's values to colours or grey levels."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import Colormap, ListedColormap
from numpy.typing import ArrayLike

from dynrecon.output.frames import compute_white_level
from dynrecon.utils.errors import InputError
from dynrecon.utils.validation import validate_vector

OVERLAY_OPACITY = 0.75
_RANGE_QUANTILE = 0.995
_MIN_TIME_RANGE = 0.05  # of the scan's duration, so that one event does not span the colour map


class ColourScale(NamedTuple):
    colour_map: Colormap
    low: float
    high: float

    def normalise(self, values: np.ndarray) -> np.ndarray:
        """Return the position of `values` in the map, from 0 to 1. NaN stays NaN."""
        return ((values - self.low) / (self.high - self.low)).clip(0, 1)


def validate_range(name: str, limits: ArrayLike | None) -> tuple[float, float] | None:
    """Return `limits` as (low, high), or None if it is None."""
    if limits is None:
        return None
    values = validate_vector(name, limits).tolist()
    if len(values) != 2 or values[0] >= values[1]:
        raise InputError(f"{name} must be (low, high) with low below high, not {values}.")
    return values[0], values[1]


def create_grey_scale(images: Iterable[np.ndarray], limits: tuple[float, float] | None = None) -> ColourScale:
    """Return the scale of `images`. Unless `limits` is given, it ranges from 0 to a high quantile of their values."""
    return ColourScale(colormaps["gray"], *(limits or (0.0, max(map(compute_white_level, images)))))


def create_colour_scale(low: float, high: float, is_signed: bool) -> ColourScale:
    if not is_signed:
        return ColourScale(colormaps["viridis"], low, high)
    diverging_map = colormaps["RdBu_r"]
    positions = np.linspace(low, high, diverging_map.N) / max(-low, high)  # 0 is white in any range
    return ColourScale(ListedColormap(diverging_map((1 + positions) / 2)), low, high)


def estimate_limits(values: np.ndarray, is_signed: bool) -> tuple[float, float]:
    """Return a range from 0, or centred on 0, that holds the finite `values` except their outliers."""
    magnitudes = np.append(abs(values[np.isfinite(values)]), 0)
    high = float(np.quantile(magnitudes, _RANGE_QUANTILE)) or 1.0
    return -high if is_signed else 0.0, high


def estimate_time_limits(times: np.ndarray, start_time: float, duration: float) -> tuple[float, float]:
    """Return a range that holds the finite `times` except their outliers, or else the scan's range."""
    times = times[np.isfinite(times)]
    if not times.size:
        return start_time, start_time + (duration or 1.0)
    low, high = np.quantile(times, [1 - _RANGE_QUANTILE, _RANGE_QUANTILE]).tolist()
    margin = max(0, _MIN_TIME_RANGE * (duration or 1.0) - (high - low)) / 2
    return low - margin, high + margin
