"""Bayesian linear regression of a position in each view on a static model and a smooth trajectory of the sample."""

from typing import NamedTuple

import numpy as np

from dynrecon.scans.geometry import Floats

_VARIANCE_RATIOS = np.append(0, np.logspace(-2, 8, 21))  # candidates for the trajectory's variance over the noise's
_MAX_LOG_EVIDENCE_GAP = 6.0  # candidates within this of the best contribute to the error bounds
_ERROR_BOUND_SIGMAS = 4.0
_MIN_NOISE_VARIANCE = 1e-6
_FREQUENCY_OVERSAMPLING = 8
_MAX_SINUSOID_COUNT = 6
_VIEWS_PER_SINUSOID = 30
_MIN_PEAK_POWER_RATIO = 8  # to the median power


class TrajectoryFit(NamedTuple):
    coefficients: Floats  # of the static design
    error_bounds: Floats  # of `coefficients`; they increase with any motion that is indistinguishable from them
    residuals: Floats  # after the static model and the trajectory
    motion_rms: float  # the part of the positions that neither the static model nor the noise explains


def build_rotation_basis(angles: Floats) -> Floats:
    return np.stack([np.cos(angles), np.sin(angles)], axis=1)


def normalise_times(times: Floats) -> Floats:
    return (times - times.min()) / (np.ptp(times) or 1)


def build_motion_design(times: Floats, basis: Floats, mode_count: int) -> Floats:
    """Return `basis` (views, functions) times a linear drift and cosine modes in time, scaled by a smoothness prior."""
    normalised_times = normalise_times(times)
    orders = np.arange(1, mode_count + 1)
    cosine_modes = np.cos(np.pi * normalised_times[:, None] * orders) / orders**1.5
    time_basis = np.column_stack([2 * normalised_times - 1, cosine_modes])
    design = time_basis[:, :, None] * basis[:, None]
    return design.reshape(len(times), -1) * (np.ptp(times) > 0)


def add_periodic_motion(positions: Floats, design: Floats, basis: Floats) -> Floats:
    """Return `design` with `basis` times each significant sinusoid of the view index in `positions`."""
    view_count = len(positions)
    fft_size = _FREQUENCY_OVERSAMPLING * view_count
    normalised_basis = basis / np.linalg.norm(basis, axis=0).clip(np.finfo(float).eps)
    for _ in range(min(_MAX_SINUSOID_COUNT, view_count // _VIEWS_PER_SINUSOID)):
        residuals = positions - design @ np.linalg.lstsq(design, positions)[0]
        spectra = np.fft.rfft(normalised_basis * residuals[:, None], fft_size, axis=0)
        powers = np.square(np.abs(spectra)).sum(1)
        if powers.max() <= _MIN_PEAK_POWER_RATIO * np.median(powers):
            break
        phases = 2 * np.pi * powers.argmax() / fft_size * np.arange(view_count)[:, None]
        design = np.column_stack([design, basis * np.cos(phases), basis * np.sin(phases)])
    return design


def fit_trajectory(positions: Floats, static_design: Floats, motion_design: Floats) -> TrajectoryFit:
    """Fit `positions` with white noise, at the variance of the motion's coefficients that has the highest evidence."""
    # Project out the static model.
    static_inverse = np.linalg.pinv(static_design)
    motion_biases = static_inverse @ motion_design
    left_vectors, singular_values, right_vectors = np.linalg.svd(
        motion_design - static_design @ motion_biases, full_matrices=False
    )
    static_coefficients = static_inverse @ positions
    residual = positions - static_design @ static_coefficients
    residual_components = left_vectors.T @ residual

    # Compute the evidence of each variance ratio.
    degrees_of_freedom = len(positions) - static_design.shape[1]
    variance_factors = 1 + _VARIANCE_RATIOS[:, None] * singular_values**2
    explained_squares = (residual_components**2 * (1 - 1 / variance_factors)).sum(1)
    noise_variances = ((residual @ residual - explained_squares) / degrees_of_freedom).clip(_MIN_NOISE_VARIANCE)
    log_evidence = -0.5 * (degrees_of_freedom * np.log(noise_variances) + np.log(variance_factors).sum(1))

    # Correct the static coefficients for the bias that the motion causes.
    bias_components = right_vectors @ motion_biases.T
    motion_components = _VARIANCE_RATIOS[:, None] * singular_values * residual_components / variance_factors
    coefficients = static_coefficients - motion_components @ bias_components
    unobserved_variances = (np.square(motion_biases).sum(1) - np.square(bias_components).sum(0)).clip(0)
    bias_variances = (1 / variance_factors) @ bias_components**2 + unobserved_variances
    relative_variances = np.square(static_inverse).sum(1) + _VARIANCE_RATIOS[:, None] * bias_variances

    best_index = log_evidence.argmax()
    is_plausible = log_evidence > log_evidence.max() - _MAX_LOG_EVIDENCE_GAP
    standard_errors = np.sqrt(noise_variances[:, None] * relative_variances)
    error_bounds = np.abs(coefficients - coefficients[best_index]) + _ERROR_BOUND_SIGMAS * standard_errors
    return TrajectoryFit(
        coefficients[best_index],
        error_bounds[is_plausible].max(0),
        residual - left_vectors @ (singular_values * motion_components[best_index]),
        float(np.sqrt(max(0, noise_variances[0] - noise_variances[best_index]))),
    )
