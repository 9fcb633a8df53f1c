"""Adam steps on the motion's parameters at one level, with the motion's prior."""

import math

import torch
from torch import Tensor

from dynrecon.models.spline_motion import SplineMotion
from dynrecon.solvers.stochastic.optimisers import Adam
from dynrecon.solvers.template.level_plan import LevelPlan
from dynrecon.solvers.template.motion_hierarchy import MotionHierarchy
from dynrecon.solvers.template.motion_prior import MotionPrior
from dynrecon.solvers.template.motion_sparsity import MotionSparsity
from dynrecon.solvers.template.voxel_optimiser import ADAM_BETAS

_MOTION_RATE = 0.15  # voxels, over the square root of the step count
_COARSE_MOTION_RATE = 0.25
_FULL_RATE_CELL_COUNT = 4  # finer lattices take smaller steps
_RATE_EXPONENT = 0.7
_FULL_AMPLITUDE = 3.0  # voxels of motion, below which the rates fall and the prior grows
_MIN_RELATIVE_AMPLITUDE = 0.15  # relative to that
_MIN_RATE_STEP_COUNT = 60
_METRIC_UPDATE_INTERVAL = 5  # steps
_TYPICAL_SLOPE = 1.4  # of the image at an edge, per voxel
_PRIOR_WEIGHT = 0.3
_MAX_NODE_NOISE = 0.02  # beyond it, the prior stops widening with the noise
_COARSE_PRIOR_WEIGHT = 0.4
_SIGNAL_RATE = 0.5  # over the square root of the step count
_SIGNAL_WEIGHT = 1.0  # of the signal's squared second differences, in units of the negative log-likelihood


class MotionOptimiser:
    """Steps on the coarsest `lattice_count` lattices of `hierarchy`. If `is_frozen`, it leaves them as they are."""

    def __init__(
        self,
        hierarchy: MotionHierarchy,
        lattice_count: int,
        plan: LevelPlan,
        has_prior: bool,
        is_frozen: bool,
        is_first: bool,
        sparsity: MotionSparsity | None = None,
        motion_extent: float = math.inf,
    ) -> None:
        self._hierarchy = hierarchy
        self._lattice_count = lattice_count
        self._has_prior = has_prior and not is_frozen
        self._is_frozen = is_frozen
        self._sparsity = sparsity
        # A slow motion could offset an error in the baseline of the first signal, which would then remain.
        self._is_drift_frozen = is_first and hierarchy.signal is not None
        self._parameters = hierarchy.parameters[:lattice_count]
        is_final = plan.volume == hierarchy.domain and not is_first
        # A small motion bends little, and full steps would add noise that keeps the prior from converging.
        amplitude = min(1, max(_MIN_RELATIVE_AMPLITUDE, motion_extent / plan.volume.pixel_size / _FULL_AMPLITUDE))
        rate = (
            (_MOTION_RATE if is_final else _COARSE_MOTION_RATE)
            * amplitude**0.5
            * plan.volume.pixel_size
            / max(plan.step_count, _MIN_RATE_STEP_COUNT) ** 0.5
        )
        cell_counts = [max(counts) for counts in hierarchy.cell_counts[:lattice_count]]
        rates = [rate * min(1, _FULL_RATE_CELL_COUNT / count) ** _RATE_EXPONENT for count in cell_counts]
        if hierarchy.signal is not None:
            self._parameters.append(hierarchy.signal)
            rates.append(_SIGNAL_RATE / max(plan.step_count, _MIN_RATE_STEP_COUNT) ** 0.5)
        self._signal_weight = _SIGNAL_WEIGHT * plan.voxel_noise**2 / math.prod(plan.volume.shape)
        self._adam = Adam(self._parameters, rates, ADAM_BETAS)
        node_noise = plan.voxel_noise / (plan.resolution / cell_counts[-1]) ** (plan.volume.ndim / 2)
        with torch.no_grad():
            self._prior = MotionPrior(
                self.compose_motion(), min(node_noise, _MAX_NODE_NOISE) / _TYPICAL_SLOPE * 2 / plan.resolution
            )
        self._prior_weight = node_noise**2 * (_PRIOR_WEIGHT if is_final else _COARSE_PRIOR_WEIGHT) / amplitude**2

    def compose_motion(self) -> SplineMotion:
        return self._hierarchy.compose_motion(self._lattice_count)

    @torch.no_grad()
    def prepare_step(self, index: int) -> None:
        if self._has_prior and index % _METRIC_UPDATE_INTERVAL == 0:
            self._prior.update_metrics(self.compose_motion().coefficients)
            if self._sparsity is not None:
                self._sparsity.update_stiffnesses(index)

    def compute_gradients(self, loss: Tensor, motion: SplineMotion) -> list[Tensor]:
        """Add the prior of `motion` to `loss`, which is per voxel, and return the parameters' gradients."""
        if self._is_frozen:
            return []
        if self._has_prior:
            loss = loss + self._prior_weight * self._prior.evaluate(motion.coefficients)
        if motion.signal is not None:
            loss = loss + self._signal_weight * motion.signal.diff(n=2).square().sum()
        # The sum over the nodes keeps each node's gradient far above Adam's epsilon.
        scale = motion.coefficients[0].numel()
        gradients = list(torch.autograd.grad(loss * scale, self._parameters))
        if self._sparsity is not None:
            self._sparsity.add_gradients(gradients, scale)
        if self._is_drift_frozen:
            for gradient in gradients[:-1]:
                gradient[:-1] = 0
        return gradients

    def apply_gradients(self, gradients: list[Tensor], rate_factor: Tensor) -> None:
        if not self._is_frozen:
            self._adam.apply_gradients(gradients, rate_factor)

    def get_state(self) -> dict[str, Tensor]:
        metrics = {"time_metric": self._prior.time_metric, "direction_metric": self._prior.direction_metric}
        if self._sparsity is not None:
            metrics |= {f"stiffness/{index}": tensor for index, tensor in enumerate(self._sparsity.stiffnesses)}
        return self._adam.get_state() | metrics
