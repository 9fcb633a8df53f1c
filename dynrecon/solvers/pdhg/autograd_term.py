"""Any affine `Term` as a PDHG term, with its transpose from autograd and its step sizes from random probes."""

from collections.abc import Callable

import torch
from torch import Tensor

from dynrecon.projection.operator_norm import EIGENVALUE_SAFETY_FACTOR, estimate_max_eigenvalue, sample_random_signs

_PROBE_COUNT = 2
_MIN_ROW_NORM = 1e-10  # for an operator that is 0 at the other variable's current value
_QUADRATIC_STEP_SIZE = 2.0  # the second derivative of a square
_MAX_RELATIVE_COLUMN_SUM = 2.0


class AutogradTerm:
    """The sum of `sample_weights` times the `norm`, "l1" or "l2", of the vectors of the affine `compute_residual(x)`.

    `reference_column_sum` is the other terms' mean contribution to 1 / tau. The dual step is limited to a comparable
    contribution, because a heavily weighted term, which acts as a constraint, would otherwise stop x from moving.
    """

    supports_graph_capture = False  # a user's function may synchronise with the host

    def __init__(
        self,
        dual: Tensor,
        compute_residual: Callable[[Tensor], Tensor],
        x: Tensor,
        sample_weights: Tensor,
        norm: str,
        dual_step_factor: float,
        reference_column_sum: float,
    ) -> None:
        self.dual = dual
        self.compute_residual = compute_residual
        self.sample_weights = sample_weights
        self.norm = norm

        offset = compute_residual(torch.zeros_like(x)).detach()
        row_norms = self._estimate_row_norms(x, offset)
        self.sigma = (dual_step_factor if norm == "l1" else _QUADRATIC_STEP_SIZE * row_norms.min()) / row_norms

        def apply_normal_operator(probe: Tensor) -> Tensor:
            # Entries of order 1 are not lost to rounding when the offset is subtracted.
            scale = probe.numel() ** 0.5
            return self._apply_transpose(probe * scale, lambda residual: self.sigma * (residual - offset)) / scale

        self._column_sum_bound = EIGENVALUE_SAFETY_FACTOR * estimate_max_eigenvalue(apply_normal_operator, x)
        max_column_sum = _MAX_RELATIVE_COLUMN_SUM * reference_column_sum
        if 0 < max_column_sum < self._column_sum_bound:
            self.sigma *= max_column_sum / self._column_sum_bound
            self._column_sum_bound = max_column_sum

    @torch.no_grad()
    def _estimate_row_norms(self, x: Tensor, offset: Tensor) -> Tensor:
        """Return the RMS norm of each sample's rows. The mean is a lower bound, since few probes give a noisy value."""
        squared_norms = torch.zeros_like(offset[..., :1, :1])
        for seed in range(1, _PROBE_COUNT + 1):
            response = self.compute_residual(sample_random_signs(x, seed)) - offset
            squared_norms += response.square_().mean((-2, -1), keepdim=True) / _PROBE_COUNT
        return squared_norms.clamp_min_(squared_norms.mean()).sqrt_().clamp_min_(_MIN_ROW_NORM)

    @torch.enable_grad()
    def _apply_transpose(self, x: Tensor, compute_dual: Callable[[Tensor], Tensor]) -> Tensor:
        """Return K^T of the weighted `compute_dual(residual)`, for the residual at `x`."""
        x = x.detach().requires_grad_()
        residual = self.compute_residual(x)
        return torch.autograd.grad(residual, x, compute_dual(residual.detach()) * self.sample_weights)[0]

    def _take_dual_step(self, residual: Tensor) -> Tensor:
        self.dual.addcmul_(self.sigma, residual)
        if self.norm == "l2":
            return self.dual.div_(1 + self.sigma / 2)
        if self.dual.shape[-1] == 1:
            return self.dual.clamp_(-1, 1)
        return self.dual.div_(torch.linalg.vector_norm(self.dual, dim=-1, keepdim=True).clamp_min_(1))

    def compute_column_sum_bound(self, x: Tensor) -> float:
        return self._column_sum_bound

    def update_dual(self, x: Tensor, adjoint_sum: Tensor) -> None:
        adjoint_sum += self._apply_transpose(x, self._take_dual_step)
