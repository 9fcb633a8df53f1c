"""Tests of a fan's rotation direction and source distance, which determine the conjugate of each ray."""

import copy

import numpy as np

from dynrecon.scans.calibration.conjugate_rays import ConjugateRays

_BLURS = 1, 2.5  # cells; the first suits a narrow fan, and the second a noisy scan
_MIN_COLUMNS_PER_BLUR = 18  # a coarser view shows too little to tell the direction from a motion
_MAX_MISMATCH = 0.6
_MIN_MISMATCH_RATIO = 1.03
_MIN_SIGMAS = 4.0
_MIN_DECISIVE_RATIO = 2.5  # enough without a statistical test
_MISMATCH_FLOOR = 0.002  # from interpolation
_FOCAL_LENGTH_FACTORS = 1 / 8, 1 / 4, 1 / 2, 2 / 3  # a changing sample can favour factors above 1
_MIN_FOCAL_LENGTH_MISMATCH_RATIO = 2
_MAX_STATIC_MISMATCH = 0.03  # above this, a change in the sample may favour a wrong distance


def is_rotation_reversed(rays: ConjugateRays, offset: float, reversed_offset: float) -> bool:
    """Return whether conjugate rays match significantly better if the angles of `rays` are negated."""
    sinogram = rays.sinogram
    for blur in _BLURS:
        if sinogram.column_count < _MIN_COLUMNS_PER_BLUR * blur:
            continue
        forward_rays = ConjugateRays(sinogram, 1, blur)
        reversed_rays = ConjugateRays(sinogram, -1, blur)
        forward_mismatch = forward_rays.compute_mismatch(offset)
        mismatch = reversed_rays.compute_mismatch(reversed_offset)
        if mismatch > _MAX_MISMATCH or forward_mismatch < _MIN_MISMATCH_RATIO * mismatch:
            continue
        if forward_mismatch > _MIN_DECISIVE_RATIO * mismatch + _MISMATCH_FLOOR:
            return True
        if _is_consistently_better(reversed_rays, reversed_offset, forward_rays, offset):
            return True
    return False


def _is_consistently_better(
    rays: ConjugateRays, offset: float, baseline_rays: ConjugateRays, baseline_offset: float
) -> bool:
    """Compare ranges of angles in pairs. Motion and noise increase both mismatches, but not always the same one."""
    gains = baseline_rays.compute_sector_mismatches(baseline_offset) - rays.compute_sector_mismatches(offset)
    return bool(gains.mean() > _MIN_SIGMAS * gains.std(ddof=1) / np.sqrt(len(gains)))


def estimate_focal_length_factor(rays: ConjugateRays, offset: float) -> float:
    """Return the approximate ratio of the true to the given source-detector distance, or 1 without clear evidence."""
    sinogram = rays.sinogram
    candidates = {
        factor: ConjugateRays(copy.replace(sinogram, focal_length=factor * sinogram.focal_length), rays.direction)
        for factor in _FOCAL_LENGTH_FACTORS
    }
    factor = min(candidates, key=lambda factor: candidates[factor].compute_mismatch(offset))
    mismatch = candidates[factor].compute_mismatch(offset)
    is_lower = rays.compute_mismatch(offset) > _MIN_FOCAL_LENGTH_MISMATCH_RATIO * mismatch + _MISMATCH_FLOOR
    is_significant = is_lower and _is_consistently_better(candidates[factor], offset, rays, offset)
    return factor if is_significant and mismatch < _MAX_STATIC_MISMATCH else 1.0
