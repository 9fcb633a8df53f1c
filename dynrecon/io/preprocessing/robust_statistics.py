"""Statistics that outliers do not affect."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import median_filter
from scipy.special import ndtri

_MEDIAN_RADIUS = 3  # in cells
_MAX_SAMPLE_SIZE = 1 << 16


def subsample_finite_values(values: NDArray[Any]) -> NDArray[Any]:
    """Return a bounded number of the finite `values`, or a single 0 if there is none."""
    stride = values.size // _MAX_SAMPLE_SIZE | 1  # odd, so that it rarely divides the row length
    sample = values.ravel()[::stride]
    sample = sample[np.isfinite(sample)]
    return sample if len(sample) else np.zeros(1)


def estimate_deviation(residuals: NDArray[Any]) -> float:
    """Return the standard deviation of zero-mean `residuals`, from their median magnitude."""
    return float(np.median(np.abs(subsample_finite_values(residuals))) / ndtri(0.75))


def compute_row_medians(frame: NDArray[Any]) -> NDArray[Any]:
    """Return the median of each cell and its nearest neighbours in the row."""
    padded = np.pad(frame, ((0, 0), (_MEDIAN_RADIUS, _MEDIAN_RADIUS)), mode="reflect")
    medians = median_filter(padded.ravel(), 2 * _MEDIAN_RADIUS + 1)  # SciPy's 1D filter is several times faster
    return medians.reshape(padded.shape)[:, _MEDIAN_RADIUS:-_MEDIAN_RADIUS]
