"""Estimation of a stage's jitter: translations of whole views that are not smooth in time.

A shift is attributed to the stage only on two kinds of evidence. The sample's position must be rough in most short
runs of views, which excludes smooth motion and occasional jumps. And removing the shifts must make neighbouring views
more alike, which excludes a change inside the sample.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft
from scipy.ndimage import gaussian_filter1d
from scipy.special import ndtri

from dynrecon.scans.calibration.centroid import build_static_design, measure_centroids
from dynrecon.scans.calibration.regression import (
    add_periodic_motion,
    build_motion_design,
    build_rotation_basis,
    fit_trajectory,
)
from dynrecon.scans.calibration.resampling import shift_lines
from dynrecon.scans.calibration.view_sample import ViewSample
from dynrecon.scans.geometry import Floats
from dynrecon.scans.pauses import find_pauses

_MIN_VIEW_COUNT = 24
_MIN_PROFILE_LENGTH = 16  # cells
_MIN_JITTER = 0.1  # cells, RMS
_MAX_TRAJECTORY_DEGREE = 2  # of the local polynomials that count as smooth motion
_ROUGHNESS_QUANTILE = 0.4  # low enough to ignore the runs of views that contain a jump
_MAX_MISMATCH_RATIO = 0.9  # of neighbouring views, after and before the alignment
_MIN_F_STATISTIC = 12  # of a view's shift; the best of all shifts reaches about 8 on noise
_MIN_POWER = 1e-100  # prevents division by zero
_MAX_REGISTRATION_ANGLE = np.radians(10)  # between consecutive views
_REGISTRATION_BLURS = 6, 3, 1.5, 1.5  # cells, in each iteration
_REGISTRATION_CHUNK_SIZE = 32  # pairs of views
_MIN_JUMP_SIGMAS = 6
_MIN_SEGMENT_SIZE = 16  # views
_MAX_SEGMENT_SIZE = 512
_VIEWS_PER_MODE = 6
_RANDOM_WALK_STRIDE = 6  # views; at this stride, a random walk is 2.4 times as rough, and white jitter is not
_MIN_RANDOM_WALK_GROWTH = 1.5
_MIN_RANDOM_WALK_BAND_RATIO = 0.65  # of the steps' spectrum; it is 1 for a random walk, and 0.48 for white jitter
_MIN_RANDOM_WALK_VIEW_COUNT = 150  # a shorter spectrum cannot tell a random walk from a fast cycle


class _Trace(NamedTuple):
    """The position of the sample along one axis of the detector, in cells."""

    positions: Floats
    basis: Floats  # (views, functions): the positions of a sample that is translated but static
    static_design: Floats  # `basis` with the effects of the offset and the perspective
    is_absolute: bool  # False if the positions are sums of relative shifts, whose errors are a random walk


def estimate_jitter(sample: ViewSample) -> dict[int, Floats]:
    """Return the shift of each of the consecutive views in `sample`, in cells, for each axis that jitters."""
    sinogram = sample.sinogram
    if len(sinogram.angles) < _MIN_VIEW_COUNT:
        return {}
    shifts_by_axis = {}
    for axis, profiles in (-1, sinogram.values), (-2, sample.row_profiles):
        if profiles.shape[1] < _MIN_PROFILE_LENGTH or not np.ptp(profiles):
            continue
        trace = _trace_columns(sample) if axis == -1 else _trace_rows(sample)
        if trace is None or _estimate_roughness(trace) < _MIN_JITTER:
            continue
        shifts = _separate_stage_shifts(trace, sinogram.times)
        if shifts.std() > _MIN_JITTER and _does_alignment_reduce_mismatch(profiles, shifts, sinogram.angles):
            shifts_by_axis[axis] = shifts
    return shifts_by_axis


def _trace_columns(sample: ViewSample) -> _Trace | None:
    """Use the centroids or, if the sample is wider than the detector, the shifts between consecutive views."""
    sinogram = sample.sinogram
    basis = build_rotation_basis(sinogram.angles)
    static_design = build_static_design(np.ones(len(basis)), sinogram)
    if (centroids := measure_centroids(sinogram, offset=0.0)) is not None:
        return _Trace(centroids.positions, basis, static_design, is_absolute=True)
    if np.median(np.abs(np.diff(sinogram.angles))) > _MAX_REGISTRATION_ANGLE:
        return None
    return _Trace(_register_consecutive_profiles(sinogram.values), basis, static_design, is_absolute=False)


def _trace_rows(sample: ViewSample) -> _Trace:
    """In a cone beam, and about a tilted axis, the height of a static sample also depends on the angle."""
    basis = np.column_stack([np.ones(len(sample.view_indices)), build_rotation_basis(sample.sinogram.angles)])
    return _Trace(_register_consecutive_profiles(sample.row_profiles), basis, basis, is_absolute=False)


def _register_consecutive_profiles(profiles: Floats) -> Floats:
    """Return the cumulative shift from each profile to the next."""
    starts = range(0, len(profiles) - 1, _REGISTRATION_CHUNK_SIZE)
    shifts = [_compute_relative_shifts(profiles[start : start + _REGISTRATION_CHUNK_SIZE + 1]) for start in starts]
    return np.concatenate([[0], *shifts]).cumsum()


def _compute_relative_shifts(profiles: Floats) -> Floats:
    """Return the shift from each profile to the next, by Gauss-Newton iterations from coarse to fine."""
    shifts = np.zeros((len(profiles) - 1, 1))
    size = profiles.shape[1]
    end_distances = np.minimum(np.arange(size), np.arange(size)[::-1])
    for blur in _REGISTRATION_BLURS:
        gradients = gaussian_filter1d(profiles, blur, order=1, mode="nearest")
        previous_gradients = shift_lines(gradients[:-1], -shifts / 2)
        next_gradients = shift_lines(gradients[1:], shifts / 2)
        slopes = np.gradient(previous_gradients + next_gradients, axis=1) / 2
        slopes *= end_distances > np.minimum(np.abs(shifts) + 2 * blur, size / 4)
        curvatures = np.square(slopes).sum(1, keepdims=True).clip(np.finfo(float).tiny)
        shifts += ((slopes * (previous_gradients - next_gradients)).sum(1, keepdims=True) / curvatures).clip(
            -blur, blur
        )
    return shifts[:, 0]


def _compute_local_residuals(trace: _Trace, degree: int, stride: int = 1) -> Floats:
    """Return the normalised residual of each shortest run of views that a trajectory of `degree` cannot fit."""
    positions = trace.positions - trace.static_design @ np.linalg.lstsq(trace.static_design, trace.positions)[0]
    window_size = trace.basis.shape[1] * (degree + 1) + 1
    span = stride * (window_size - 1) + 1
    bases = sliding_window_view(trace.basis, span, axis=0)[..., ::stride]
    powers = np.vander(np.linspace(-1, 1, window_size), degree + 1).T
    designs = (bases[:, :, None] * powers).reshape(len(bases), -1, window_size)
    null_vectors = np.linalg.svd(designs).Vh[:, -1]
    return (null_vectors * sliding_window_view(positions, span)[:, ::stride]).sum(1)


def _estimate_deviation(residuals: Floats) -> float:
    return float(np.quantile(np.abs(residuals), _ROUGHNESS_QUANTILE) / ndtri((1 + _ROUGHNESS_QUANTILE) / 2))


def _estimate_roughness(trace: _Trace, stride: int = 1) -> float:
    """Return the standard deviation of the white part of the positions."""
    degrees = range(_MAX_TRAJECTORY_DEGREE + 1)
    return min(_estimate_deviation(_compute_local_residuals(trace, degree, stride)) for degree in degrees)


def _is_random_walk(trace: _Trace) -> bool:
    """Return whether the roughness grows with the stride, unlike a jump's, and over a broad band, unlike a cycle's."""
    if not trace.is_absolute or len(trace.positions) < _MIN_RANDOM_WALK_VIEW_COUNT:
        return False
    step_spectrum = fft.dct(np.diff(trace.positions))
    _, low_band, _, *high_bands = np.array_split(step_spectrum, 5)
    if _estimate_deviation(low_band) < _MIN_RANDOM_WALK_BAND_RATIO * _estimate_deviation(np.concatenate(high_bands)):
        return False
    return _estimate_roughness(trace, _RANDOM_WALK_STRIDE) > _MIN_RANDOM_WALK_GROWTH * _estimate_roughness(trace)


def _separate_stage_shifts(trace: _Trace, times: Floats) -> Floats:
    """Return the part of the positions that the sample's motion does not explain."""
    shifts = np.zeros(len(times))
    is_random_walk = _is_random_walk(trace)
    for segment in _split_at_jumps(trace, times):
        has_motion = np.ptp(times[segment]) > 0
        view_count = segment.stop - segment.start
        motion_times = np.arange(view_count) * float(has_motion)
        motion_design = build_motion_design(motion_times, trace.basis[segment], view_count // _VIEWS_PER_MODE)
        arrays = [trace.positions[segment], trace.static_design[segment], motion_design]
        if is_random_walk:  # its steps are white noise
            arrays = [np.diff(array, axis=0) for array in arrays]
        positions, static_design, motion_design = arrays
        if has_motion:
            static_design = add_periodic_motion(positions, static_design, trace.basis[segment][: len(positions)])
        residuals = fit_trajectory(positions, static_design, motion_design).residuals
        segment_shifts = np.append(0, residuals.cumsum()) if is_random_walk else residuals
        shifts[segment] = segment_shifts - segment_shifts.mean()
    return shifts


def _split_at_jumps(trace: _Trace, times: Floats) -> list[slice]:
    """Return the runs of views between pauses and jumps in position, after which the sample may be anywhere."""
    is_boundary = find_pauses(times)
    residuals = _compute_local_residuals(trace, degree=0)
    is_jump = np.abs(residuals) > _MIN_JUMP_SIGMAS * _estimate_deviation(residuals)
    if not is_boundary.any():
        is_boundary[trace.basis.shape[1] :] = is_jump  # a jump first affects the run that ends at it
    boundaries = [0]
    for view_index in np.flatnonzero(is_boundary):
        if min(view_index - boundaries[-1], len(times) - view_index) >= _MIN_SEGMENT_SIZE:
            boundaries.append(int(view_index))
    segments = []
    for start, stop in itertools.pairwise([*boundaries, len(times)]):
        bounds = np.linspace(start, stop, math.ceil((stop - start) / _MAX_SEGMENT_SIZE) + 1).astype(int).tolist()
        segments += [slice(*pair) for pair in itertools.pairwise(bounds)]
    return segments


def _does_alignment_reduce_mismatch(profiles: Floats, shifts: Floats, angles: Floats) -> bool:
    """Return whether the profiles become smoother, in the order of acquisition or in that of the angles."""
    gradients = gaussian_filter1d(profiles, _REGISTRATION_BLURS[-1], order=1, mode="nearest")
    aligned_gradients = shift_lines(gradients, shifts[:, None])
    for order in np.arange(len(angles)), np.argsort(angles % (2 * np.pi), kind="stable"):
        before, after = (np.diff(values[order], 2, axis=0) for values in (gradients, aligned_gradients))
        max_ratio = min(_MAX_MISMATCH_RATIO, _compute_significant_ratio(after))
        if np.abs(after).mean() < max_ratio * np.abs(before).mean():
            return True
    return False


def _compute_significant_ratio(mismatches: Floats) -> float:
    """Return the ratio of the mismatch after and before the alignment that a fit to the noise does not reach.

    Noise that is correlated along a profile has few degrees of freedom, of which a shift removes a large fraction.
    """
    powers = np.square(fft.dct(mismatches, norm="ortho")).mean(0).clip(_MIN_POWER)
    degrees_of_freedom = powers.sum() ** 2 / np.square(powers).sum()
    return math.sqrt(degrees_of_freedom / (degrees_of_freedom + _MIN_F_STATISTIC))
