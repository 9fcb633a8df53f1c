"""Projection of a sequence of frames, interpolated linearly to the time of each view."""

import numpy as np
import torch
from torch import Tensor

from dynrecon.projection.projector import Projector
from dynrecon.scans.geometry import Floats

_INDEX_DECIMALS = 6  # a time that equals a knot up to rounding error uses that knot alone


def find_interpolation_knots(knots: Floats, times: Floats) -> tuple[np.ndarray, np.ndarray, Floats]:
    """Return the indices of the sorted `knots` before and after each time, and the latter's interpolation weight."""
    fractional_indices = np.interp(times, knots, np.arange(len(knots))).round(_INDEX_DECIMALS)
    previous_indices = np.floor(fractional_indices).astype(int)
    next_indices = np.minimum(previous_indices + 1, len(knots) - 1)
    return previous_indices, next_indices, fractional_indices - previous_indices


class DynamicProjector:
    """Maps (frames, 1, *shape) to the projections of the views in `view_indices`.

    `times` is (views, samples): a view is the mean over its time samples, which are consecutive angles of `projector`.
    """

    def __init__(self, projector: Projector, view_indices: Tensor, times: Floats, frame_times: Floats) -> None:
        device = view_indices.device
        sample_count = times.shape[1]
        self._view_count = len(view_indices)

        # There is one (frame, view) pair for each of the two knots, each time sample and each view, in that order.
        sample_times = times[view_indices.cpu().numpy()].T.ravel()
        previous_indices, next_indices, next_weights = find_interpolation_knots(frame_times, sample_times)
        frame_indices = np.concatenate([previous_indices, next_indices])
        weights = np.concatenate([1 - next_weights, next_weights]) / sample_count
        pair_indices = np.flatnonzero(weights)
        pair_indices = pair_indices[np.argsort(frame_indices[pair_indices], kind="stable")]

        detector_ndim = projector.volume.ndim - 1
        self._output_indices = torch.from_numpy(pair_indices % self._view_count).to(device)
        self._weights = torch.from_numpy(weights[pair_indices]).to(device).view(-1, *[1] * detector_ndim)
        pair_frame_indices = torch.from_numpy(frame_indices[pair_indices]).to(device)
        sample_indices = torch.from_numpy(pair_indices // self._view_count % sample_count).to(device)
        angle_indices = view_indices[self._output_indices] * sample_count + sample_indices
        self._operator = projector.get_paired_operator(pair_frame_indices, angle_indices, len(frame_times))

    def __call__(self, frames: Tensor) -> Tensor:
        pair_projections = self._operator(frames[:, 0]).mul_(self._weights.to(frames.dtype))
        projections = pair_projections.new_zeros(self._view_count, *pair_projections.shape[1:])
        return projections.index_add_(0, self._output_indices, pair_projections)

    def transpose(self, projections: Tensor) -> Tensor:
        """Return the (frames, 1, *shape) backprojection of `projections`."""
        pair_projections = projections[self._output_indices].mul_(self._weights.to(projections.dtype))
        return self._operator.T(pair_projections)[:, None]
