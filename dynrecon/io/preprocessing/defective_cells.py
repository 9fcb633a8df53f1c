"""Detection of cells that do not measure the beam. Each test needs evidence that no sample can produce."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import median_filter

from dynrecon.io.preprocessing.robust_statistics import compute_row_medians, estimate_deviation
from dynrecon.utils.errors import InputError

_DEAD_CELL_THRESHOLD = 0.1  # relative to the median response of the neighbouring cells
_MAX_DEAD_FRACTION = 0.9
_MIN_ANOMALY = 0.05  # relative to the neighbours' response
_ANOMALY_NOISE_FACTOR = 6
_NEIGHBOUR_OFFSETS = np.array([-3, -2, -1, 1, 2, 3])
_MIN_STUCK_VIEW_COUNT = 8
_MIN_NEIGHBOUR_CHANGE_RATE = 0.8  # the fraction of view pairs in which a stuck cell's neighbours differ


def find_defective_cells(
    flat: NDArray[Any], dark: NDArray[Any], read_sample_views: Callable[[], NDArray[Any]]
) -> NDArray[np.bool_]:
    """Return the cells that are dead, or whose `flat` or `dark` is an outlier that leaves a stripe in the views."""
    with np.errstate(invalid="ignore"):
        response = np.nan_to_num(flat - dark, posinf=0, neginf=0)
    neighbour_response = compute_row_medians(response)
    is_defective = response <= (_DEAD_CELL_THRESHOLD * neighbour_response).clip(0)
    if is_defective.mean() > _MAX_DEAD_FRACTION:
        raise InputError(
            f"The flat is no brighter than the dark in {is_defective.mean():.0%} of the cells. "
            "Check whether flats and darks are swapped."
        )
    with np.errstate(all="ignore"):
        flat_anomalies = _select_anomalies(np.log(response / neighbour_response))
        dark_anomalies = _select_anomalies((dark - compute_row_medians(np.nan_to_num(dark))) / neighbour_response)
    anomalies = np.maximum(flat_anomalies, dark_anomalies)
    rows, columns = np.nonzero((anomalies > 0) & ~is_defective)
    if len(rows):
        stripe_heights = _measure_stripes(read_sample_views(), response, dark, rows, columns)
        is_defective[rows, columns] = stripe_heights > anomalies[rows, columns] / 2
    return is_defective


def _select_anomalies(deviations: NDArray[Any]) -> NDArray[Any]:
    """Return the magnitudes of the outliers among `deviations`, and 0 elsewhere."""
    noise = estimate_deviation(np.diff(deviations)) / np.sqrt(2)  # a cell that is its own median has no deviation
    threshold = max(_MIN_ANOMALY, _ANOMALY_NOISE_FACTOR * noise)
    magnitudes = np.abs(deviations)
    return np.where(magnitudes > threshold, magnitudes, 0)


def _measure_stripes(
    views: NDArray[Any], response: NDArray[Any], dark: NDArray[Any], rows: NDArray[Any], columns: NDArray[Any]
) -> NDArray[Any]:
    """Return by how much the line integrals at (`rows`, `columns`) typically differ from their neighbours'."""
    window_columns = (columns[:, None] + [0, *_NEIGHBOUR_OFFSETS]).clip(0, views.shape[2] - 1)
    cells = rows[:, None], window_columns
    with np.errstate(all="ignore"):
        line_integrals = np.nan_to_num(np.log(response[cells] / (views[:, *cells] - dark[cells]).clip(0)), posinf=1e3)
    differences = line_integrals[..., 0] - np.median(line_integrals[..., 1:], axis=-1)
    return np.abs(np.median(differences, axis=0))


def find_stuck_cells(views: NDArray[Any]) -> NDArray[np.bool_]:
    """Return the cells that have one value in all `views`, while noise changes that of their neighbours."""
    change_counts = (views[1:] != views[:-1]).sum(0, dtype=np.uint8)
    is_stuck = (change_counts == 0) & (len(views) >= _MIN_STUCK_VIEW_COUNT)
    rows = np.flatnonzero(is_stuck.any(1))
    neighbour_change_counts = median_filter(change_counts[rows], (1, len(_NEIGHBOUR_OFFSETS) + 1), mode="nearest")
    is_stuck[rows] &= neighbour_change_counts >= _MIN_NEIGHBOUR_CHANGE_RATE * (len(views) - 1)
    return is_stuck
