"""Detection of a full rotation, in a scan whose angles were assumed to cover a half rotation."""

import copy

import numpy as np
from scipy.ndimage import gaussian_filter1d

from dynrecon.scans.calibration.conjugate_rays import ConjugateRays
from dynrecon.scans.calibration.sinogram import Sinogram

_MAX_MISMATCH = 0.5  # it is about 1 for views that are a quarter rotation apart
_MAX_DECISIVE_MISMATCH = 0.03
_BLUR = 3  # cells; enough to tolerate noise and moderate motion
_MAX_CLOSED_GAP_FRACTION = 1 / 6  # midway between 0, for a repeated first view, and 1/3


def is_full_rotation(sinogram: Sinogram) -> bool:
    """Return whether the second half of the views mirrors the first, apart from what all the views have in common."""
    if not sinogram.has_sufficient_data:
        return False
    variation = copy.replace(sinogram, values=sinogram.values - sinogram.values.mean(0), angles=2 * sinogram.angles)
    directions = (1,) if sinogram.is_parallel else (1, -1)
    candidates = [ConjugateRays(variation, direction, _BLUR) for direction in directions]
    rays = min(candidates, key=ConjugateRays.compute_min_mismatch)
    offset = rays.find_best_offset()
    mismatch = rays.compute_mismatch(offset)
    has_wide_overlap = abs(offset) < sinogram.column_count / 8
    if has_wide_overlap and mismatch < _MAX_DECISIVE_MISMATCH:
        return True
    if mismatch > _MAX_MISMATCH:
        return False

    # The last view resembles the first in a full rotation, and its mirror image in a half rotation.
    first, last = gaussian_filter1d(sinogram.values[[0, -1]], _BLUR, order=1, mode="nearest")
    end_mismatch = np.square(first - last).sum() / (first @ first + last @ last)
    mirrored_end_mismatch = ConjugateRays(sinogram, blur=_BLUR).compute_min_mismatch()
    return bool(end_mismatch < mirrored_end_mismatch / 2)


def does_last_view_repeat_first(sinogram: Sinogram) -> bool:
    """For a full rotation, compare the gap between the end views with that between their neighbours."""
    first, second, *_, second_last, last = sinogram.values[np.argsort(sinogram.angles, kind="stable")]
    outer_difference = second - second_last
    return bool((first - last) @ outer_difference < _MAX_CLOSED_GAP_FRACTION * outer_difference @ outer_difference)
