"""Axis estimation from the trajectory of the sample's centroid, which requires untruncated projections.

At angle a, the centroid projects to x(t) cos a + y(t) sin a - offset. The trajectory (x, y) has a smoothness prior
whose variance is fitted. So the estimated offset is the one that requires the least motion, and its error bound
increases with any motion that is indistinguishable from an offset.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dynrecon.scans.calibration.regression import (
    build_motion_design,
    build_rotation_basis,
    fit_trajectory,
    normalise_times,
)
from dynrecon.scans.calibration.sinogram import Sinogram
from dynrecon.scans.geometry import Floats

_MIN_VIEW_COUNT = 16
_MIN_RELATIVE_MASS = 0.05  # of any view, relative to the maximum
_COSINE_MODE_COUNT = 32  # in the trajectory's basis
_DRIFT_TEST_SIGMAS = 3.0


class CentroidEstimate(NamedTuple):
    """All values are in cells."""

    offset: float
    error_bound: float
    centroid_residual: float  # the RMS centroid motion that neither an offset nor the noise explains


class Centroids(NamedTuple):
    positions: Floats  # in cells from the axis
    gains: Floats  # the change in each position for a unit shift of the view


def measure_centroids(sinogram: Sinogram, offset: float) -> Centroids | None:
    """Return the centroid of each view for a detector `offset`, or None if the projections are truncated."""
    values = _subtract_background(sinogram)
    if values is None:
        return None
    positions = sinogram.get_column_positions(offset)
    weighted_values = values / (1 + (positions / sinogram.focal_length) ** 2) ** 1.5
    view_sums = weighted_values.sum(1)
    masses = _estimate_masses(view_sums, sinogram)
    if not (masses > _MIN_RELATIVE_MASS * masses.max()).all():
        return None
    return Centroids(weighted_values @ positions / masses, view_sums / masses)


def estimate_offset_from_centroids(sinogram: Sinogram) -> CentroidEstimate | None:
    """Return the detector offset, or None if there are too few views or the projections are truncated."""
    if len(sinogram.values) < _MIN_VIEW_COUNT:
        return None
    offset = 0.0
    iteration_count = 1 if sinogram.is_parallel else 2  # fan angles depend on the current estimate of the axis
    for _ in range(iteration_count):
        centroids = measure_centroids(sinogram, offset)
        if centroids is None:
            return None
        static_design = build_static_design(centroids.gains, sinogram)
        fit = fit_trajectory(centroids.positions, static_design, build_centroid_motion_design(sinogram))
        offset += float(fit.coefficients[0])
    return CentroidEstimate(offset, fit.error_bounds[0], fit.motion_rms)


def can_drift_explain_offset(sinogram: Sinogram, offset: float) -> bool:
    """Return whether a centred axis and a sample of constant velocity fit the centroids as well as `offset` does.

    In a half rotation, the two differ by about 2% of `offset`. Return False if the projections are truncated.
    """
    values = _subtract_background(sinogram)
    if values is None:
        return False
    positions = sinogram.get_column_positions(offset)
    fan_angles = np.arctan(positions / sinogram.focal_length)
    distances = positions * np.cos(fan_angles)  # of the rays from the axis
    is_complete, values = _rebin_to_parallel(values, sinogram.angles, fan_angles)
    weighted_values = values[is_complete] * np.cos(fan_angles) ** 3
    masses = weighted_values.sum(1)
    if len(masses) < _MIN_VIEW_COUNT or masses.min() <= 0:
        return False
    centroids = weighted_values @ distances / masses

    rotation_basis = build_rotation_basis(sinogram.angles[is_complete])
    drift_design = rotation_basis * normalise_times(sinogram.times)[is_complete, None]
    design = np.column_stack([-np.ones(len(masses)), rotation_basis, drift_design])
    inverse = np.linalg.pinv(design)
    coefficients = inverse @ centroids
    noise = np.std(centroids - design @ coefficients, ddof=design.shape[1])
    joint_offset = offset + coefficients[0]
    error_bound = _DRIFT_TEST_SIGMAS * noise * np.linalg.norm(inverse[0])
    return bool(joint_offset * np.sign(offset) < max(abs(offset) / 2, error_bound))


def _rebin_to_parallel(values: Floats, angles: Floats, fan_angles: Floats) -> tuple[NDArray[np.bool_], Floats]:
    """Interpolate the parallel rays at each of `angles`. Also return which of these views were measured entirely."""
    if not fan_angles.any():
        return np.ones(len(angles), bool), values
    mean_angle = np.angle(np.exp(1j * angles).sum())
    angles = np.angle(np.exp(1j * (angles - mean_angle)))
    order = np.argsort(angles)
    rebinned = np.zeros_like(values)
    for index in np.flatnonzero(values.any(0)):
        rebinned[:, index] = np.interp(angles + fan_angles[index], angles[order], values[order, index], np.nan, np.nan)
    return np.isfinite(rebinned).all(1), rebinned


def _estimate_masses(view_sums: Floats, sinogram: Sinogram) -> Floats:
    """Return `view_sums` without the first harmonic that a fan beam adds as the sample approaches the source."""
    if sinogram.is_parallel:
        return view_sums
    rotation_basis = build_rotation_basis(sinogram.angles)
    design = np.column_stack([rotation_basis, np.ones(len(view_sums))])
    coefficients = np.linalg.lstsq(design, view_sums, rcond=None)[0]
    return view_sums - rotation_basis @ coefficients[:2]


def _subtract_background(sinogram: Sinogram) -> Floats | None:
    """Subtract a line fitted to the air on both sides, and zero the columns outside the sample's support.

    Return None if there is no sample, or if the detector's edges are not in air.
    """
    values = sinogram.values
    edge_width = max(1, sinogram.column_count // 64)
    edge_means = np.stack([values[:, :edge_width].mean(1), values[:, -edge_width:].mean(1)])
    edge_levels = np.median(edge_means, axis=1)
    edge_variation = np.quantile(np.abs(edge_means - edge_levels[:, None]), 0.99)
    peak = np.quantile(values, 0.99)
    noise = np.median(np.abs(np.diff(values, 2))) / 1.65  # the standard deviation, for Gaussian white noise
    max_edge_variation = 0.02 * peak + 4 * noise / np.sqrt(edge_width)
    if peak <= 0 or np.abs(edge_levels).max() > 0.05 * peak or edge_variation > max_edge_variation:
        return None

    initial_background = np.linspace(edge_levels[0], edge_levels[1], sinogram.column_count)
    column_peaks = np.quantile(values - initial_background, 0.99, axis=0)
    sample_columns = np.flatnonzero(column_peaks > 0.02 * peak + 4 * noise)
    if not len(sample_columns):
        return None
    columns = np.arange(sinogram.column_count)
    margin = 2 * edge_width + 1
    first_column = max(sample_columns[0] - margin, edge_width)
    last_column = min(sample_columns[-1] + margin, columns[-1] - edge_width)
    is_in_support = (columns >= first_column) & (columns <= last_column)
    background_coefficients = np.polyfit(columns[~is_in_support], values[:, ~is_in_support].mean(0), 1)
    return (values - np.polyval(background_coefficients, columns)) * is_in_support


def build_static_design(gains: Floats, sinogram: Sinogram) -> Floats:
    """Return the design matrix of a static sample. Column 0 is that of the offset."""
    columns = [-gains, build_rotation_basis(sinogram.angles)]
    if not sinogram.is_parallel:
        for order in 2, 3:  # perspective adds higher harmonics of the angle
            columns.append(np.cos(order * sinogram.angles))
            columns.append(np.sin(order * sinogram.angles))
    return np.column_stack(columns)


def build_centroid_motion_design(sinogram: Sinogram) -> Floats:
    return build_motion_design(sinogram.times, build_rotation_basis(sinogram.angles), _COSINE_MODE_COUNT)
