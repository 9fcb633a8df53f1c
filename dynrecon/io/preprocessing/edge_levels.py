"""The line integral at the detector's edges in each view, without the part that noise explains."""

import numpy as np
from scipy.special import fdtrc

from dynrecon.scans.geometry import Floats
from dynrecon.utils.lazy_array import Indices

_MAX_RELATIVE_EDGE_DEVIATION = 3  # relative to the median over all views
_EDGE_DEVIATION_TOLERANCE = 1e-5
_TREND_DEGREE = 2
_NOISE_FACTOR = 1.5  # a margin on the estimated noise variance
_SIGNIFICANCE_LEVEL = 1e-3
_MIN_VARIANCE = 1e-30  # prevents division by zero
_MIN_LEVEL = 1e-4


def estimate_edge_levels(edges: Floats, fluxes: Floats, relative_flat_variance: float) -> Floats | None:
    """Return the denoised level of each view's `edges`, or None if there are no valid edges.

    The levels are 0 unless their mean, trend or flicker is significant. The noise of the flats, whose variance is
    `relative_flat_variance` times a view's, is shared by consecutive views, so it adds to the mean and the trend.
    """
    view_count, edge_cell_count = edges.shape
    clear_indices = _find_clear_views(edges, fluxes)
    if not len(clear_indices):
        return None
    levels = edges[clear_indices].mean(1)
    residuals = edges[clear_indices] - levels[:, None]
    residual_degrees = max(1, (len(levels) - 1) * (edge_cell_count - 1))
    residual_variance = np.square(residuals - residuals.mean(0)).sum() / residual_degrees
    noise_variance = max(_NOISE_FACTOR * residual_variance / edge_cell_count, _MIN_VARIANCE)

    trend = fit_trend(clear_indices, levels, _TREND_DEGREE)
    flicker = levels - trend
    relative_trend_variance = 1 / len(levels) + relative_flat_variance
    squares_and_degrees = [
        (levels.mean() ** 2 / relative_trend_variance, 1),
        (np.var(trend) / relative_trend_variance, _TREND_DEGREE),
        (np.square(flicker).sum(), max(1, len(levels) - _TREND_DEGREE - 1)),
    ]
    p_value = min(
        fdtrc(degrees, residual_degrees, squares / degrees / noise_variance) for squares, degrees in squares_and_degrees
    )
    signal_fraction = max(0.0, 1 - noise_variance / max(np.var(flicker), _MIN_VARIANCE))
    drift = np.interp(np.arange(view_count), clear_indices, trend + signal_fraction * flicker)
    return drift * (p_value < _SIGNIFICANCE_LEVEL and np.abs(drift).max() > _MIN_LEVEL)


def _find_clear_views(edges: Floats, fluxes: Floats) -> Indices:
    """Return the views whose `edges` are valid and not reached by the sample."""
    valid_indices = np.flatnonzero(np.isfinite(edges).all(1))
    if not edges[valid_indices].size:
        return valid_indices[:0]
    residuals = edges[valid_indices] - edges[valid_indices].mean(1, keepdims=True)
    deviations = (residuals - np.median(residuals, axis=0)).std(1, ddof=1) * np.sqrt(fluxes[valid_indices])
    return valid_indices[deviations <= _MAX_RELATIVE_EDGE_DEVIATION * np.median(deviations) + _EDGE_DEVIATION_TOLERANCE]


def fit_trend(view_indices: Indices, values: Floats, max_degree: int) -> Floats:
    """Return the least-squares polynomial through `values`, at `view_indices`."""
    degree = min(max_degree, len(view_indices) - 1)
    return np.polynomial.Polynomial.fit(view_indices, values, degree, domain=(-1, view_indices[-1] + 1))(view_indices)
