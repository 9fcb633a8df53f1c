"""Estimation of a slow drift of the rotation axis along the detector.

Opposite views see a translation of the sample with opposite signs, and a drift of the axis with the same sign.
"""

import copy

import numpy as np

from dynrecon.scans.calibration.centroid import build_centroid_motion_design, build_static_design, measure_centroids
from dynrecon.scans.calibration.conjugate_rays import ConjugateRays
from dynrecon.scans.calibration.regression import fit_trajectory
from dynrecon.scans.calibration.resampling import shift_lines
from dynrecon.scans.calibration.sinogram import compute_total_rotation
from dynrecon.scans.calibration.view_sample import ViewSample
from dynrecon.scans.geometry import Floats

_MIN_VIEW_COUNT = 32
_MIN_TOTAL_ROTATION = 1.9 * np.pi
_MAX_DEGREE = 4
_MIN_DRIFT_RANGE = 0.5  # cells
_MAX_MISMATCH_RATIO = 0.9  # of conjugate rays, after and before the alignment


def estimate_axis_drift(sample: ViewSample, angles: Floats) -> Floats | None:
    """Return the axis's shift in cells at each of the scan's `angles`, or None if the sample's motion explains it."""
    sinogram = sample.sinogram
    if len(sinogram.angles) < _MIN_VIEW_COUNT or compute_total_rotation(angles) < _MIN_TOTAL_ROTATION:
        return None
    if not (sinogram.has_sufficient_data and sinogram.has_conjugate_rays):
        return None
    centroids = measure_centroids(sinogram, offset=0.0)
    if centroids is None:
        return None
    polynomials: Floats = np.polynomial.legendre.legvander(np.linspace(-1, 1, len(angles)), _MAX_DEGREE)[:, 1:].astype(
        float
    )
    static_design = build_static_design(centroids.gains, sinogram)
    motion_design = build_centroid_motion_design(sinogram)
    shifts = None
    for degree in range(1, _MAX_DEGREE + 1):
        design = np.column_stack([polynomials[sample.view_indices, :degree], static_design])
        fit = fit_trajectory(centroids.positions, design, motion_design)
        if abs(fit.coefficients[degree - 1]) > 2 * fit.error_bounds[degree - 1]:
            shifts = polynomials[:, :degree] @ fit.coefficients[:degree]
    if shifts is None or np.ptp(shifts) < _MIN_DRIFT_RANGE:
        return None
    aligned_sinogram = copy.replace(sinogram, values=shift_lines(sinogram.values, shifts[sample.view_indices, None]))
    before, after = (ConjugateRays(values).compute_min_mismatch() for values in (sinogram, aligned_sinogram))
    return shifts if after < _MAX_MISMATCH_RATIO * before else None
