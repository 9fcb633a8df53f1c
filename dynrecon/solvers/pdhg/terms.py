"""The regularisers as PDHG terms. Arrays are (frames, components, *shape).

A term's dual step size is `dual_step_factor` * `term_weight`, where `term_weight` may vary by pixel. The factor should
be about the reciprocal of a typical jump in x.
"""

import torch
from torch import Tensor

from dynrecon.kernels import pdhg as kernels
from dynrecon.objective.affine_fit import AffineFit
from dynrecon.objective.builtin_terms import AFFINE_WEIGHT
from dynrecon.objective.finite_differences import add_transposed_difference, compute_forward_differences
from dynrecon.objective.flow import FlowOperator, WarpedFlowOperator

_SLOPE_EPSILON = 1e-20  # added to the squared norm of a slope, to avoid division by 0


def _supports_fused_kernels(x: Tensor) -> bool:
    return x.device.type == "cpu" and x.dtype == torch.float32


class TotalVariationTerm:
    """The sum of `term_weight` times the norm of each component's spatial gradient.

    Forward differences are biased towards one diagonal. With `is_mirrored`, the row order is reversed, which gives the
    opposite bias; `term_weight` must then be constant within each frame.
    """

    supports_graph_capture = True

    def __init__(self, dual: Tensor, term_weight: Tensor, dual_step_factor: float, is_mirrored: bool = False) -> None:
        self.dual = dual
        self.term_weight = term_weight
        self.dual_step_factor = dual_step_factor
        self.is_mirrored = is_mirrored

    def compute_column_sum_bound(self, x: Tensor) -> Tensor:
        bound = 2 * len(self.dual) * self.term_weight
        for axis in range(2, x.ndim):
            bound += 2 * self.term_weight.roll(1, axis)
        return self.dual_step_factor * bound

    def update_dual(self, x: Tensor, adjoint_sum: Tensor) -> None:
        if _supports_fused_kernels(x):
            kernels.update_variation_dual(
                x, self.dual, self.term_weight, self.dual_step_factor, self.is_mirrored, adjoint_sum
            )
            return
        accumulator = torch.zeros_like(adjoint_sum) if self.is_mirrored else adjoint_sum
        self.dual.add_(compute_forward_differences(x.flip(-2) if self.is_mirrored else x), alpha=self.dual_step_factor)
        self.dual /= self.dual.square().sum(0).sqrt_().clamp_min_(1)
        for axis, axis_dual in enumerate(self.dual, start=2):
            add_transposed_difference(accumulator, axis_dual * self.term_weight, axis)
        if self.is_mirrored:
            adjoint_sum += accumulator.flip(-2)


class LocalShearTerm:
    """The edge-weighted total variation of the velocity less its affine part, plus a multiple of that part's L1 norm.

    `term_weight` has one value for each interval, and multiplies differences between adjacent pixels.
    """

    supports_graph_capture = True

    def __init__(
        self,
        variation_dual: Tensor,
        matrix_dual: Tensor,
        term_weight: Tensor,
        edge_weights: Tensor,
        pixel_size: float,
        dual_step_factor: float,
    ) -> None:
        self.variation = TotalVariationTerm(variation_dual, term_weight * edge_weights, dual_step_factor)
        self.fit = AffineFit(edge_weights[:, 0], pixel_size)
        self.matrix_dual = matrix_dual
        matrix_scale = AFFINE_WEIGHT * pixel_size * edge_weights[0].numel()
        self.matrix_weight = matrix_scale * term_weight.view(-1, 1, 1)
        # With this step size, the matrices add `dual_step_factor` times the variation's weight to each column sum.
        self.matrix_sigma = dual_step_factor / (matrix_scale * self.fit.squared_norms.view(-1, 1, 1))
        # The norm of the affine part's differences, relative to the bound on that of all differences.
        squared_ratios = self.fit.squared_norms * edge_weights.flatten(1).sum(1) / (4 * len(variation_dual))
        self.norm_ratios = (pixel_size * squared_ratios.sqrt()).view(term_weight.shape)

    def compute_column_sum_bound(self, x: Tensor) -> Tensor:
        variation_bound = self.variation.compute_column_sum_bound(x) * (1 + self.norm_ratios) ** 2
        return variation_bound + self.variation.dual_step_factor * self.variation.term_weight

    def update_dual(self, x: Tensor, adjoint_sum: Tensor) -> None:
        matrices = self.fit.fit_matrices(x)
        variation_adjoint = torch.zeros_like(x)
        self.variation.update_dual(x - self.fit.render_velocities(matrices), variation_adjoint)
        self.matrix_dual.addcmul_(self.matrix_sigma, matrices).clamp_(-1, 1)
        matrix_adjoint = self.matrix_weight * self.matrix_dual - self.fit.transpose_rendering(variation_adjoint)
        adjoint_sum += variation_adjoint.add_(self.fit.transpose_fit(matrix_adjoint))


class TemporalHuberTerm:
    """The sum of `term_weight` |K x|, for an `operator` K between frames. It is quadratic below `huber_threshold`."""

    supports_graph_capture = True

    def __init__(
        self,
        dual: Tensor,
        operator: FlowOperator,
        term_weight: float,
        dual_step_factor: float,
        huber_threshold: float = 0.0,
    ) -> None:
        self.dual = dual
        self.operator = operator
        self.term_weight = term_weight
        self.dual_step_factor = dual_step_factor
        self.shrinkage_factor = 1 / (1 + dual_step_factor * huber_threshold)

    def compute_column_sum_bound(self, x: Tensor) -> Tensor | float:
        bound = self.operator.compute_column_sum_bound(x)
        bound *= self.dual_step_factor * self.term_weight
        return bound

    def update_dual(self, x: Tensor, adjoint_sum: Tensor) -> None:
        if isinstance(self.operator, WarpedFlowOperator) and _supports_fused_kernels(x):
            coefficients = self.dual_step_factor, self.shrinkage_factor, self.term_weight
            kernels.update_warped_dual(x, self.dual, self.operator.shifts, coefficients, adjoint_sum)
            return
        self.dual.add_(self.operator(x), alpha=self.dual_step_factor)
        if self.shrinkage_factor != 1:
            self.dual *= self.shrinkage_factor
        self.dual.clamp_(-1, 1)
        self.operator.add_transpose(adjoint_sum, self.dual * self.term_weight)


class LinearResidualProx:
    """The proximal map of the sum of `term_weight` |offset + slope . x|: the flow term, with the velocity as x."""

    def __init__(self, offset: Tensor, slope: Tensor, term_weight: float, huber_threshold: float = 0.0) -> None:
        self.offset = offset
        self.slope = slope
        self.term_weight = term_weight
        self.huber_threshold = huber_threshold
        self.squared_slope_norm = slope.square().sum(1, keepdim=True).add_(_SLOPE_EPSILON)
        self._cached_tau: Tensor | None = None

    def _cache_step_bounds(self, tau: Tensor) -> None:
        self._cached_tau = tau
        self._max_step = self.term_weight * tau
        self._min_step = -self._max_step
        self._step_per_residual = (self.squared_slope_norm + self.huber_threshold / self._max_step).reciprocal_()

    def __call__(self, x: Tensor, tau: Tensor) -> None:
        if tau is not self._cached_tau:
            self._cache_step_bounds(tau)
        residual = self.offset.clone()
        for slope, component in zip(self.slope.split(1, dim=1), x.split(1, dim=1), strict=True):
            residual.addcmul_(slope, component)
        step = residual.mul_(self._step_per_residual).clamp_(self._min_step, self._max_step)
        x.addcmul_(self.slope, step, value=-1)
