"""What every fit at one resolution shares: the data, the objective's weights and the held-out views."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from dynrecon.objective.terms import Objective
from dynrecon.objective.voxel_prior import VoxelPrior
from dynrecon.problem.problem import Problem
from dynrecon.solvers.template.level_plan import LevelPlan
from dynrecon.solvers.template.projection_source import ProjectionSource
from dynrecon.solvers.template.ring_offsets import RingOffsets

_TV_THRESHOLD = 0.23  # the default weight of TV, in units of a voxel's noise
_CHANGE_THRESHOLD = 0.1  # that of the flow term
_EDGE_SCALE = 1.0  # per voxel
_HESSIAN_RATIO = 0.17  # to the weight of TV
_SMOOTHING = 0.007
_SINGLE_ROTATION_EVIDENCE_RATIO = 3.0  # there, either could absorb the errors of the discretisation
# The prior for a piecewise constant sample, which flattens weak texture and barely blurs an edge.
_SHARP_TV_RATIO = 2.6
_SHARP_EDGE_SCALE = 0.08
_SHARP_HESSIAN_RATIO = 0.04
_SHARP_SMOOTHING = 0.003


def compute_default_weights(plan: LevelPlan) -> dict[str, Any]:
    """Return `alpha` and `gamma` for one resolution."""
    noise = plan.voxel_noise * plan.data_curvature
    return {"alpha": _TV_THRESHOLD * noise * 2 / plan.resolution, "gamma": _CHANGE_THRESHOLD * noise}


def resolve_objective(problem: Problem, final_plan: LevelPlan) -> Objective:
    """Return the objective at the final resolution. Without extra terms, TV(v) replaces the motion's own prior."""
    weights = compute_default_weights(final_plan)
    beta = None if problem.user_objective.extra_terms else problem.objective.beta
    return problem.user_objective.fill_defaults(Objective(weights["alpha"], beta, weights["gamma"]))


def scale_objective(objective: Objective, final_plan: LevelPlan, plan: LevelPlan) -> Objective:
    """Return the weights for `plan` that are to its defaults as those of `objective` are to `final_plan`'s."""
    defaults = compute_default_weights(plan)
    final_defaults = compute_default_weights(final_plan)
    alpha, gamma = ((getattr(objective, name) or 0.0) * defaults[name] / final_defaults[name] for name in defaults)
    return copy.replace(objective, alpha=alpha, gamma=gamma)


@dataclass(frozen=True, eq=False)
class LevelSetup:
    problem: Problem
    plan: LevelPlan
    objective: Objective
    source: ProjectionSource
    is_held_out: np.ndarray  # for each of `problem.views`
    holdout_step_count: int  # the steps that exclude those views
    is_first: bool  # whether the fit starts from an empty image
    is_final: bool = False
    is_piecewise_constant: bool = False
    expects_change: bool = False  # whether this is the last level, and the one before it found a change in place
    motion_extent: float = math.inf  # from the level before; a doubtful motion keeps full steps, which can remove it
    rings: RingOffsets | None = None  # if this level refines the offsets of `source`

    @property
    def min_value(self) -> float:
        return -math.inf if self.problem.is_signed else 0.0

    @property
    def evidence_ratio(self) -> float:
        """The factor on the evidence that a motion or a change needs."""
        return _SINGLE_ROTATION_EVIDENCE_RATIO if self.problem.is_single_rotation else 1.0

    @property
    def residual_sums(self) -> Tensor | None:
        return None if self.rings is None else self.rings.residual_sums

    def update_rings(self, rate_factor: Tensor) -> None:
        if self.rings is not None:
            self.problem.ranks.all_average([self.rings.residual_sums])
            self.rings.update(rate_factor)

    def replace_step_count(self, step_count: int) -> LevelSetup:
        holdout_step_count = self.holdout_step_count * step_count // self.plan.step_count
        return copy.replace(self, plan=self.plan._replace(step_count=step_count), holdout_step_count=holdout_step_count)

    def get_used_views(self) -> np.ndarray:
        """Return the (steps, views) mask of the views that each step may take."""
        return ~self.is_held_out | (np.arange(self.plan.step_count)[:, None] >= self.holdout_step_count)

    def create_generator(self) -> np.random.Generator:
        return np.random.default_rng([self.problem.seed, max(self.plan.volume.shape), self.problem.ranks.index])

    def get_flow_weight(self, keyframe_count: int = 1) -> float:
        """Return the flow term's weight, in units in which a keyframe's gradient is about its error."""
        return (self.objective.gamma or 0.0) / self.plan.data_curvature * keyframe_count

    def create_voxel_prior(self, pixel_size: float) -> VoxelPrior:
        oversampling = 2 / self.plan.resolution / pixel_size
        tv_weight = (self.objective.alpha or 0.0) / (self.plan.data_curvature * pixel_size)
        if not self.objective.extra_terms:
            return VoxelPrior(tv_weight, math.inf, 0.0, _SMOOTHING / oversampling)
        if self.is_piecewise_constant:
            tv_weight *= _SHARP_TV_RATIO
            hessian_weight = _SHARP_HESSIAN_RATIO * tv_weight * oversampling
            return VoxelPrior(
                tv_weight, _SHARP_EDGE_SCALE / oversampling, hessian_weight, _SHARP_SMOOTHING / oversampling
            )
        hessian_weight = _HESSIAN_RATIO * tv_weight * oversampling
        return VoxelPrior(tv_weight, _EDGE_SCALE / oversampling, hessian_weight, _SMOOTHING / oversampling)
