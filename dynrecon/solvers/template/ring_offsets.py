"""An offset for each detector cell, which an error in its gain adds to every view, and which would become a ring.

A structure that is symmetric about the axis gives the same data. So the offsets have only the detail of a few cells,
and are bounded by the spread that most cells show. A clean detector has none, and a wire or a tube's wall exceeds it.
"""

import numpy as np
import torch
from torch import Tensor

from dynrecon.problem.noise import estimate_white_noise
from dynrecon.problem.problem import Problem

_MIN_VIEW_COUNT = 16
_MIN_CELL_COUNT = 64  # in a row; with fewer, the sample's own structure is as rough as offsets are
_MAX_VIEW_COUNT = 512  # from which the first estimate is made
_MIN_NOISE_RATIO = 2.5  # of the offsets' spread to the noise of the mean view
_MIN_SPREAD = 0.002  # below it, a ring is invisible, and the spread may be the sample's own
_WINDOW_COUNT = 10
_MIN_LOCAL_RATIO = 0.25  # of the smoothest window's spread to the detector's
_MAX_OFFSET = 3.0  # in units of the spread
_BLUR_RADIUS = 3.0  # cells: broader structure belongs to the sample
_RATE = 0.3


def _make_high_pass(cell_count: int) -> Tensor:
    """Return the matrix that subtracts from each cell the value of a local quadratic fit."""
    cells = torch.arange(cell_count, dtype=torch.float64)
    distances = (cells - cells[:, None]) / _BLUR_RADIUS
    weights = (-0.5 * distances**2).exp()
    moments = torch.stack([(weights * distances**power).sum(1) for power in range(5)], 1)
    polynomials = torch.linalg.pinv(moments.unfold(1, 3, 1))[:, 0, :, None]
    smoothing = weights * (polynomials[:, 0] + distances * (polynomials[:, 1] + distances * polynomials[:, 2]))
    return (torch.eye(cell_count, dtype=torch.float64) - smoothing.T).float()


def measure_mean_view(problem: Problem, view_indices: np.ndarray) -> np.ndarray:
    """Return the mean of all ranks' views, with NaN where it has no weight, or nothing if it shows no offsets."""
    has_enough_views = all(problem.ranks.all_gather(len(view_indices) >= _MIN_VIEW_COUNT))
    if not has_enough_views or problem.geometry.detector_shape[-1] < _MIN_CELL_COUNT:
        return np.zeros(0)
    sample = np.sort(np.random.default_rng(0).permutation(view_indices)[: _MAX_VIEW_COUNT // problem.ranks.size])
    sums = np.zeros((2, 2, *problem.geometry.detector_shape))  # of the values and the weights, in two halves
    for half, views in enumerate((sample[::2], sample[1::2])):
        for _, values, weights in problem.measurements.iterate_chunks(views):
            weights = torch.ones_like(values) if weights is None else weights
            sums[:, half] += torch.stack([(values * weights).sum(0), weights.sum(0)]).cpu().numpy()
    totals, weights = problem.ranks.all_sum(sums)
    first, second = np.divide(totals, weights, out=np.full_like(totals, np.nan), where=weights > 0)
    mean = (first + second) / 2
    noise = _estimate_spread((first - second) / 2)  # outliers included
    has_offsets = _estimate_spread(mean) > max(_MIN_NOISE_RATIO * noise, _MIN_SPREAD) and _is_rough_everywhere(mean)
    return mean if has_offsets else np.zeros(0)


def _is_rough_everywhere(mean_view: np.ndarray) -> bool:
    """Offsets roughen every part of the detector, whereas a sample leaves some part smooth, such as the air."""
    window_size = mean_view.shape[-1] // _WINDOW_COUNT
    squares = np.diff(mean_view, 2).reshape(-1, mean_view.shape[-1] - 2) ** 2 / 6
    variances = np.ma.masked_invalid(np.lib.stride_tricks.sliding_window_view(squares, window_size, 1).mean(2)).mean(0)
    return bool(variances.min() > (_MIN_LOCAL_RATIO * _estimate_spread(mean_view)) ** 2)


def _estimate_spread(mean_view: np.ndarray) -> float:
    return estimate_white_noise(np.nan_to_num(mean_view), np.isfinite(mean_view).astype(float))


def _fill_gaps(row: np.ndarray) -> np.ndarray:
    cells = np.flatnonzero(np.isfinite(row))
    return np.interp(np.arange(len(row)), cells, row[cells]) if len(cells) else np.zeros_like(row)


class RingOffsets:
    """`values` start as the detail of `mean_view`, and then follow the residuals of the fit."""

    def __init__(self, mean_view: np.ndarray, device: torch.device) -> None:
        self.spread = _estimate_spread(mean_view)
        self._limit = _MAX_OFFSET * self.spread
        self._high_pass = _make_high_pass(mean_view.shape[-1]).to(device)
        filled = torch.from_numpy(np.apply_along_axis(_fill_gaps, -1, mean_view)).to(self._high_pass)
        self.values = (filled @ self._high_pass).clamp(-self._limit, self._limit)
        self.residual_sums = self.values.new_zeros(2, *mean_view.shape)  # of the weighted residuals and the weights

    def update(self, rate_factor: Tensor) -> None:
        """Move the offsets by the mean residual since the last call, which is predicted minus measured."""
        residuals = self.residual_sums[0] / self.residual_sums[1].clamp_min(1e-20)
        self.values.sub_(_RATE * rate_factor * (residuals @ self._high_pass)).clamp_(-self._limit, self._limit)
        self.residual_sums.zero_()
