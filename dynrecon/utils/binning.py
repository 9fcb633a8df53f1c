"""Means over bins of detector cells. It imports no torch, so that the readers can use it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray


def compute_overlaps(cell_count: int, bin_edges: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the (cells, bins) fraction of each cell that is in each bin. Cell i extends from i to i + 1."""
    return np.diff((bin_edges - np.arange(cell_count)[:, None]).clip(0, 1), axis=1)


def average_blocks(frames: NDArray[Any], bin_shape: tuple[int, int]) -> NDArray[Any]:
    """Return the means of (views, rows, columns) `frames` over bins of whole cells, which need no overlap matrix."""
    view_count, row_count, column_count = frames.shape
    bin_height, bin_width = bin_shape
    blocks = frames.reshape(view_count, row_count // bin_height, bin_height, column_count // bin_width, bin_width)
    return blocks.mean((2, 4))


def compute_weighted_means(values: Any, weights: Any, average_bins: Callable[[Any], Any]) -> tuple[Any, Any]:
    """Return each bin's weighted mean, or 0 if it has no weight, and its mean weight, for arrays or for tensors."""
    mean_weights = average_bins(weights)
    return average_bins(values * weights) / (mean_weights + (mean_weights == 0)), mean_weights
