"""The noise of a scan's line integrals, as a function of their level."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dynrecon.io.preprocessing.robust_statistics import estimate_deviation

_LEVEL_COUNT = 8
_MAX_EXTRAPOLATION = 20  # in line integrals; prevents overflow


class NoiseModel:
    """The standard deviations `noise` at increasing `levels`, from second differences along the rows of `views`."""

    def __init__(self, views: NDArray[Any]) -> None:
        left, centre, right = views[..., :-2], views[..., 1:-1], views[..., 2:]
        with np.errstate(invalid="ignore"):
            levels = (left + centre + right) / 3
            differences = (left - 2 * centre + right) / np.sqrt(6)
        is_valid = np.isfinite(levels)
        levels = levels[is_valid]
        differences = differences[is_valid]
        groups = [group for group in np.array_split(np.argsort(levels), _LEVEL_COUNT) if len(group)]
        self.levels = np.array([levels[group[len(group) // 2]] for group in groups] or [0], np.float64)
        self.noise = np.array([estimate_deviation(differences[group]) for group in groups] or [0], np.float64)

    def interpolate_noise(self, levels: NDArray[Any]) -> NDArray[Any]:
        """Return the noise at `levels`. Beyond the highest level, it rises as a detector's read-out noise does."""
        extrapolation = np.exp((levels - self.levels[-1]).clip(0, _MAX_EXTRAPOLATION))
        return np.interp(levels, self.levels, self.noise) * extrapolation
