"""The data fidelity as a PDHG term, optionally stochastic and distributed."""

import numpy as np
import torch
from torch import Tensor

from dynrecon.objective.data_terms import DataFidelity
from dynrecon.projection.binning import DetectorResponse
from dynrecon.projection.dynamic_projector import DynamicProjector
from dynrecon.projection.projector import Projector
from dynrecon.projection.response_operator import ResponseOperator
from dynrecon.scans.geometry import Floats
from dynrecon.utils.distributed import Ranks

_MIN_RAY_LENGTH = 0.1  # bounds the dual step size of rays that barely intersect the volume


class DataTerm:
    """`term_weight` times `fidelity`, of the projections after the detector's `response`.

    The views are interleaved in time order into `batch_count` batches, and each iteration updates one batch.
    `times` is (views, exposure samples), as for `DynamicProjector`. Each rank processes its `local_view_indices`.
    """

    def __init__(
        self,
        projector: Projector,
        times: Floats,
        frame_times: Floats,
        measured: Tensor,
        weights: Tensor | None,
        *,
        fidelity: DataFidelity,
        response: DetectorResponse | None,
        term_weight: float,
        dual_step_factor: float,
        batch_count: int,
        ranks: Ranks,
        local_view_indices: np.ndarray,
    ) -> None:
        self.ranks = ranks
        self.measured = measured
        self.weights = weights
        self.fidelity = fidelity
        self.response = ResponseOperator(response, measured)
        has_fixed_kernels = batch_count == 1 and ranks.size == 1 and response is None
        self.supports_graph_capture = has_fixed_kernels and type(projector) is Projector  # subclasses synchronise
        self.dual = torch.zeros_like(measured)
        sorted_view_indices = local_view_indices[np.argsort(times[local_view_indices, 0], kind="stable")]
        self.batch_view_indices = [
            torch.from_numpy(sorted_view_indices[batch_index::batch_count].copy()).to(measured.device)
            for batch_index in range(batch_count)
        ]
        self.operators = [
            DynamicProjector(projector, view_indices, times, frame_times) for view_indices in self.batch_view_indices
        ]
        self._generator = np.random.default_rng(0)
        self._pending_batch_indices: list[int] = []
        self._cached_adjoint: Tensor | None = None  # K^T y over all batches

        image_shape = len(frame_times), 1, *projector.domain_shape
        ray_lengths = self.response.compute_row_sum_bound(self._project_views(measured.new_ones(image_shape)))
        # The dual has the units of the data, so the ray weights are applied with K^T.
        ray_weights = torch.ones_like(measured) if weights is None else weights
        self.adjoint_weights = term_weight / measured.numel() * ray_weights
        self.sigma = dual_step_factor / ray_lengths.clamp_min(_MIN_RAY_LENGTH)
        self._column_sum_bound = measured.new_zeros(image_shape)
        for view_indices, operator in zip(self.batch_view_indices, self.operators, strict=True):
            row_weights = (self.adjoint_weights * self.sigma * ray_lengths)[view_indices]
            column_sums = operator.transpose(self.response.compute_column_sum_bound(row_weights))
            torch.maximum(self._column_sum_bound, column_sums.mul_(batch_count), out=self._column_sum_bound)
        ranks.all_average([self._column_sum_bound])

    def _project_views(self, x: Tensor) -> Tensor:
        """Return the projections of `x` in this rank's views, and 0 in the other views."""
        predicted = torch.zeros_like(self.measured)
        for view_indices, operator in zip(self.batch_view_indices, self.operators, strict=True):
            predicted[view_indices] = operator(x)
        return predicted

    def _backproject_batch(self, batch_index: int, batch_dual: Tensor) -> Tensor:
        """Return K^T applied to `batch_dual`, averaged over the ranks."""
        weighted_dual = batch_dual * self.adjoint_weights[self.batch_view_indices[batch_index]]
        image = self.operators[batch_index].transpose(self.response.transpose(weighted_dual))
        self.ranks.all_average([image])
        return image

    def compute_column_sum_bound(self, x: Tensor) -> Tensor:
        return self._column_sum_bound

    def reset_sampling(self, seed: list[int]) -> None:
        """Reset all state except `dual`, so that later iterations depend only on `dual` and `seed`."""
        self._generator = np.random.default_rng(seed)
        self._pending_batch_indices = []
        self._cached_adjoint = None

    def _take_dual_step(self, dual: Tensor, predicted: Tensor, view_indices: Tensor) -> Tensor:
        """Take the step of least squares with the secant weights, whose fixed point is the loss's derivative."""
        measured = self.measured[view_indices]
        sigma = self.sigma[view_indices]
        is_quadratic = self.fidelity.data is None
        damping = sigma if is_quadratic else sigma / self.fidelity.compute_secant_weights(predicted, measured)
        return torch.addcmul(dual, sigma, predicted - measured) / (1 + damping)

    def update_dual(self, x: Tensor, adjoint_sum: Tensor) -> Tensor | None:
        batch_count = len(self.batch_view_indices)
        if not self._pending_batch_indices:
            self._pending_batch_indices = self._generator.permutation(batch_count).tolist()
        batch_index = self._pending_batch_indices.pop()
        view_indices = self.batch_view_indices[batch_index]
        old_dual = self.dual[view_indices]
        new_dual = self._take_dual_step(old_dual, self.response(self.operators[batch_index](x)), view_indices)
        if batch_count == 1:
            self.dual[view_indices] = new_dual
            adjoint_sum += self._backproject_batch(batch_index, new_dual)
            return None

        if self._cached_adjoint is None:
            self._cached_adjoint = torch.zeros_like(x)
            for other_index, other_view_indices in enumerate(self.batch_view_indices):
                self._cached_adjoint += self._backproject_batch(other_index, self.dual[other_view_indices])
        self.dual[view_indices] = new_dual
        adjoint_increment = self._backproject_batch(batch_index, new_dual - old_dual)
        self._cached_adjoint += adjoint_increment
        adjoint_sum += self._cached_adjoint
        return adjoint_increment.mul_(batch_count - 1)

    def compute_value(self, x: Tensor, weights: Tensor | None) -> float:
        """Return the data fidelity of `x` for the ray weights `weights`, without the factor `term_weight`."""
        predicted = self.response(self._project_views(x))
        local_value = float(self.fidelity.evaluate(predicted, self.measured, weights))
        return self.ranks.all_sum(local_value) / self.ranks.size

    def reset_view_duals(self, view_indices: np.ndarray) -> None:
        """Set `dual` to 0 at `view_indices`. The values that accumulated there at weight 0 would cause oscillation."""
        self.dual[view_indices] = 0
        self.synchronise_duals()

    def synchronise_duals(self) -> None:
        """Gather the duals of all views on every rank, so that all ranks have the same state."""
        if self.ranks.size == 1:
            return
        local_view_indices = torch.cat(self.batch_view_indices)
        local_dual = torch.zeros_like(self.dual)
        local_dual[local_view_indices] = self.dual[local_view_indices] * self.ranks.size
        self.dual.copy_(local_dual)
        self.ranks.all_average([self.dual])
