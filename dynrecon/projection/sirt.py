"""The simultaneous iterative reconstruction technique, for one static image."""

from collections.abc import Callable

import torch
from torch import Tensor

from dynrecon.projection.binning import DetectorResponse
from dynrecon.projection.projector import Projector
from dynrecon.projection.response_operator import ResponseOperator

_MIN_RELATIVE_SUM = 0.01  # bounds the preconditioner for rays and pixels at the edge of the field of view


def _invert_sums(sums: Tensor) -> Tensor:
    return torch.where(sums > 0, 1 / sums.clamp_min(_MIN_RELATIVE_SUM * sums.max()), 0)


class SirtIteration:
    """Updates `image`, which starts at 0, in place and without host synchronisation.

    `reweight_rays(predicted, measured)` returns factors on `weights` in each iteration, for another data term than
    least squares.
    """

    def __init__(
        self,
        projector: Projector,
        projections: Tensor,
        weights: Tensor | None,
        nonnegative: bool,
        support: Tensor | None = None,
        response: DetectorResponse | None = None,
        reweight_rays: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> None:
        self.image = projections.new_zeros(projector.domain_shape)
        self._projector = projector
        self._projections = projections
        self._weights = torch.ones_like(projections) if weights is None else weights
        self._nonnegative = nonnegative
        self._support = support
        self._response = ResponseOperator(response, projections)
        self._reweight_rays = reweight_rays
        row_sums = self._response.compute_row_sum_bound(projector(torch.ones_like(self.image)))
        self._ray_factors = self._weights * _invert_sums(row_sums)
        self._pixel_factors = self._compute_pixel_factors(self._weights)

    def _compute_pixel_factors(self, weights: Tensor) -> Tensor:
        factors = _invert_sums(self._projector.T(self._response.compute_column_sum_bound(weights)))
        return factors if self._support is None else factors * self._support

    def update_image(self) -> None:
        predicted = self._response(self._projector(self.image))
        corrections = self._ray_factors * (self._projections - predicted)
        pixel_factors = self._pixel_factors
        if self._reweight_rays is not None:
            secant_weights = self._reweight_rays(predicted, self._projections)
            corrections *= secant_weights
            pixel_factors = self._compute_pixel_factors(self._weights * secant_weights)
        self.image.addcmul_(pixel_factors, self._projector.T(self._response.transpose(corrections)))
        if self._nonnegative:
            self.image.clamp_min_(0)


def reconstruct_sirt(
    projector: Projector, projections: Tensor, weights: Tensor | None, iteration_count: int, nonnegative: bool
) -> Tensor:
    """Return the least-squares image after `iteration_count` iterations, starting from 0."""
    iteration = SirtIteration(projector, projections, weights, nonnegative)
    for _ in range(iteration_count):
        iteration.update_image()
    return iteration.image
