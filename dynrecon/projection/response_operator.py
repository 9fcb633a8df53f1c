"""A detector response as a linear operator, with its transpose and the bounds that preconditioners need."""

import torch
from torch import Tensor

from dynrecon.projection.binning import DetectorResponse
from dynrecon.projection.operator_norm import estimate_max_eigenvalue


class ResponseOperator:
    """`response`, or the identity if it is None, for views on the detector and the device of `views`."""

    def __init__(self, response: DetectorResponse | None, views: Tensor) -> None:
        self.response = response
        self.norm = 1.0
        if response is not None:
            self.norm = estimate_max_eigenvalue(lambda probe: self.transpose(self(probe)), views[:1]) ** 0.5

    @torch.no_grad()
    def __call__(self, views: Tensor) -> Tensor:
        return views if self.response is None else self.response(views)

    @torch.enable_grad()
    def transpose(self, views: Tensor) -> Tensor:
        if self.response is None:
            return views
        origin = torch.zeros_like(views, requires_grad=True)
        return torch.autograd.grad(self.response(origin.clone()), origin, views)[0]

    def compute_row_sum_bound(self, row_sums: Tensor) -> Tensor:
        """Return the row sums of the response after a projector that has `row_sums`.

        The norm bounds the gain of a response with negative entries, which cancel in a plain sum.
        """
        return row_sums if self.response is None else torch.maximum(self.norm * row_sums, self(row_sums.clone()).abs())

    def compute_column_sum_bound(self, row_weights: Tensor) -> Tensor:
        """Return the column sums of the response, with its rows weighted by `row_weights`."""
        if self.response is None:
            return row_weights
        return torch.maximum(self.norm * row_weights, self.transpose(row_weights).abs())
