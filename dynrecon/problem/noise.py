"""Estimation of the noise, and detection of outliers, from differences along the detector's rows."""

import math

import numpy as np
import torch
from scipy.ndimage import median_filter
from scipy.special import comb, ndtri
from torch import Tensor

from dynrecon.projection.binning import DetectorResponse
from dynrecon.scans.phase_filter import FILTER_LENGTHS_KEY, compute_transfer_function, get_angular_frequencies
from dynrecon.scans.scan import Scan

_DIFFERENCE_ORDER = 4
_QUANTILE = 0.25
_SPECTRUM_TEST_ORDERS = 8, 12  # high enough that the signal contributes little
_PROBE_RAY_COUNT = 1 << 14
_SPECTRUM_SIZE = 1024
_MEDIAN_WINDOW_SIZE = 7
_OUTLIER_THRESHOLD = 5  # in standard deviations of the noise
_MIN_OUTLIER_FRACTION = 0.02  # of the typical largest projection, for a scan with little noise


def estimate_white_noise(projections: np.ndarray, weights: np.ndarray, order: int = _DIFFERENCE_ORDER) -> float:
    """Estimate the noise from a low quantile of high-order differences along the detector, which is robust to edges."""
    if projections.shape[-1] <= order:
        return 0.0
    min_weights = np.lib.stride_tricks.sliding_window_view(weights, order + 1, axis=-1).min(-1)
    if not min_weights.any():
        return 0.0
    differences = np.abs(np.diff(projections, order)) * np.sqrt(min_weights)
    half_normal_quantile = ndtri((1 + _QUANTILE) / 2)
    noise_gain = math.sqrt(comb(2 * order, order))
    return float(np.quantile(differences[min_weights > 0], _QUANTILE) / half_normal_quantile / noise_gain)


def estimate_scan_noise(rows: np.ndarray, weights: np.ndarray, scan: Scan) -> float:
    """Return the standard deviation of the noise on a ray of weight 1, from some `rows` of the projections."""
    if filter_lengths := scan.about.get(FILTER_LENGTHS_KEY):
        return estimate_white_noise(rows, weights) * _compute_correlation_factor(filter_lengths)
    return estimate_noise(rows, weights, scan.detector_response, scan.geometry.detector_shape)


def _compute_correlation_factor(filter_lengths: list[float]) -> float:
    """Return the ratio of the noise after phase retrieval to what `estimate_white_noise` finds in it."""
    powers = np.square(compute_transfer_function((_SPECTRUM_SIZE, _SPECTRUM_SIZE), filter_lengths)).mean(0)
    difference_powers = np.sin(get_angular_frequencies(_SPECTRUM_SIZE) / 2) ** (2 * _DIFFERENCE_ORDER)
    return math.sqrt(powers.mean() / np.average(powers, weights=difference_powers))


def estimate_noise(
    rows: np.ndarray, weights: np.ndarray, response: DetectorResponse | None, detector_shape: tuple[int, ...]
) -> float:
    """Return the standard deviation of the noise on a ray of weight 1, from some `rows` of the projections.

    Noise that arises before `response` is filtered by it, so its differences understate it. Its spectrum identifies it.
    """
    noise = estimate_white_noise(rows, weights)
    if response is None:
        return noise
    view_count = math.ceil(_PROBE_RAY_COUNT / math.prod(detector_shape))
    white_noise = np.random.default_rng(0).standard_normal((view_count, *detector_shape), np.float32)
    probe = response(torch.from_numpy(white_noise)).detach().double().numpy()
    lower, higher = (estimate_white_noise(rows, weights, order) for order in _SPECTRUM_TEST_ORDERS)
    probe_lower, probe_higher = (
        estimate_white_noise(probe, np.ones_like(probe), order) for order in _SPECTRUM_TEST_ORDERS
    )
    if not all([lower, higher, probe_lower, probe_higher]):
        return noise
    slope = math.log(higher / lower)  # 0 for white noise
    probe_slope = math.log(probe_higher / probe_lower)
    is_filtered = abs(slope - probe_slope) < abs(slope)
    return higher / probe_higher * float(probe.std()) if is_filtered else noise


def remove_outliers(projections: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return `projections` with each isolated outlier replaced by its neighbours' median, and the outliers' mask."""
    values = projections.numpy()
    ray_weights = weights.numpy()
    medians = median_filter(values, (*[1] * (values.ndim - 1), _MEDIAN_WINDOW_SIZE), mode="wrap")
    threshold = max(
        _OUTLIER_THRESHOLD * estimate_white_noise(values, ray_weights), _MIN_OUTLIER_FRACTION * float(medians.max())
    )
    is_outlier = np.abs(values - medians) * np.sqrt(ray_weights) > threshold
    return torch.from_numpy(np.where(is_outlier, medians, values)), torch.from_numpy(is_outlier)
