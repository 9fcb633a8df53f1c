"""Diagonally preconditioned PDHG, for  min G(x) + sum F_i(K_i x).

The extrapolation is on the dual variables, so that a term may update only a random subset of its dual in each iteration
(Chambolle, Ehrhardt, Richtárik and Schönlieb, 2018).
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from dynrecon.objective.finite_differences import get_chunk_slices
from dynrecon.solvers.pdhg.graph_cache import GraphCache, benefits_from_graphs

type ProximalMap = Callable[[Tensor, Tensor], object]

_CONVERGENCE_CHECK_INTERVAL = 10  # iterations
_MIN_RELATIVE_COLUMN_SUM = 1e-4  # relative to the largest column sum
_FALLBACK_COLUMN_SUM = 1e-6  # used if all column sums are 0


class DualTerm(Protocol):
    """One term F(K x). Its dual variable y persists between solves, as a warm start."""

    # Whether `update_dual` launches the same kernels at each call, and never synchronises with the host.
    supports_graph_capture: bool

    def compute_column_sum_bound(self, x: Tensor) -> Tensor | float:
        """Return an upper bound on |K|^T sigma |K| 1, which is this term's contribution to 1 / tau."""

    def update_dual(self, x: Tensor, adjoint_sum: Tensor) -> Tensor | None:
        """Update y, and add K^T y to `adjoint_sum`. A stochastic term returns its additional extrapolation."""


class _Iteration:
    """The state of one solve. With `has_fixed_buffers`, each attribute keeps its address, as a CUDA graph requires."""

    def __init__(self, x: Tensor, terms: Sequence[DualTerm], apply_prox: ProximalMap, has_fixed_buffers: bool) -> None:
        self.x = x
        self.terms = terms
        self.apply_prox = apply_prox
        self.has_fixed_buffers = has_fixed_buffers
        self.tau = _compute_primal_step_sizes(x, terms)
        self.adjoint_sum = torch.zeros_like(x)
        self.previous_sum = torch.zeros_like(x)

    def _update_duals(self) -> list[Tensor]:
        """Return the stochastic terms' extrapolations."""
        if self.has_fixed_buffers:
            self.previous_sum.copy_(self.adjoint_sum)
        else:
            self.adjoint_sum, self.previous_sum = self.previous_sum, self.adjoint_sum
        self.adjoint_sum.zero_()
        extrapolations = [term.update_dual(self.x, self.adjoint_sum) for term in self.terms]
        return [extrapolation for extrapolation in extrapolations if extrapolation is not None]

    def _compute_direction(self, extrapolations: list[Tensor], is_first: bool) -> Tensor:
        """Return the extrapolated K^T y, in the buffer of `previous_sum`."""
        direction = (
            self.previous_sum.copy_(self.adjoint_sum) if is_first else self.previous_sum.lerp_(self.adjoint_sum, 2.0)
        )
        for extrapolation in extrapolations:
            direction += extrapolation
        return direction

    def take_step(self, is_first: bool = False) -> None:
        direction = self._compute_direction(self._update_duals(), is_first)
        self.x.addcmul_(self.tau, direction, value=-1)
        self.apply_prox(self.x, self.tau)

    def take_checked_step(self, tolerance: float) -> bool:
        """Take a step, and return whether its residual is within `tolerance`. It synchronises with the host once."""
        x = self.x
        tau = self.tau
        extrapolations = self._update_duals()
        dual_step = _compute_squared_distance(self.adjoint_sum, self.previous_sum, tau, exponent=1)
        direction = self._compute_direction(extrapolations, is_first=False)
        next_x = torch.addcmul(x, tau, direction, value=-1, out=direction)
        self.apply_prox(next_x, tau)
        primal_step = _compute_squared_distance(x, next_x, tau, exponent=-1)
        x.copy_(next_x)
        magnitude = _compute_squared_distance(x, x.new_zeros(len(x), *[1] * (x.ndim - 1)), tau, exponent=-1)
        dual_norm, primal_norm, x_norm = torch.stack([dual_step, primal_step, magnitude]).cpu().double().sqrt()
        return bool(dual_norm + primal_norm <= tolerance * x_norm)


def solve_pdhg(
    x: Tensor,
    terms: Sequence[DualTerm],
    apply_prox: ProximalMap,
    max_iteration_count: int,
    tolerance: float,
    graph_cache: GraphCache,
) -> bool:
    """Update `x` in place, and return whether the residual reached `tolerance` within `max_iteration_count`.

    `apply_prox(x, tau)` applies the proximal map of G in place. The residual is the sum of the step norms of x and of
    K^T y, in the preconditioner's metric, relative to the norm of x. Solves for the same `x` share a `graph_cache`.
    """
    uses_graph = benefits_from_graphs(x) and all(term.supports_graph_capture for term in terms)
    iteration = _Iteration(x, terms, apply_prox, has_fixed_buffers=uses_graph)
    iteration.take_step(is_first=True)
    take_step: Callable[[], object] = iteration.take_step
    if uses_graph:
        iteration, take_step = graph_cache.get_graphed_step(iteration, _Iteration.take_step, x.device)
    for iteration_number in range(2, max_iteration_count + 1):
        if iteration_number % _CONVERGENCE_CHECK_INTERVAL:
            take_step()
        elif iteration.take_checked_step(tolerance):
            return True
    return False


def compute_column_sums(x: Tensor, terms: Sequence[DualTerm]) -> Tensor:
    """Return the sum of the terms' column sum bounds, with one value for all components of a pixel."""
    column_sums = torch.zeros_like(x[:, :1])
    for term in terms:
        column_sums += term.compute_column_sum_bound(x)
    return column_sums


def _compute_primal_step_sizes(x: Tensor, terms: Sequence[DualTerm]) -> Tensor:
    """Return tau, the diagonal preconditioner."""
    column_sums = compute_column_sums(x, terms)
    min_column_sum = _MIN_RELATIVE_COLUMN_SUM * float(column_sums.max()) or _FALLBACK_COLUMN_SUM
    return column_sums.clamp_min_(min_column_sum).reciprocal_()


def _compute_squared_distance(a: Tensor, b: Tensor, tau: Tensor, exponent: int) -> Tensor:
    """Return the sum of the squared differences between `a` and `b`, weighted by `tau` ** `exponent`."""
    chunk_sums = (((a[chunk] - b[chunk]).square_() * tau[chunk] ** exponent).sum() for chunk in get_chunk_slices(a))
    return sum(chunk_sums, start=a.new_zeros(()))
