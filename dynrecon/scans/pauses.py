"""Detection of the pauses that separate a scan's time steps."""

import numpy as np
from numpy.typing import NDArray

from dynrecon.scans.geometry import Floats

_MIN_PAUSE_RATIO = 10  # to the median interval


def find_pauses(times: Floats) -> NDArray[np.bool_]:
    """Return whether a pause precedes each of `times`, of which there are at least two."""
    intervals = np.abs(np.diff(times))
    return np.append(False, intervals > _MIN_PAUSE_RATIO * np.median(intervals))
