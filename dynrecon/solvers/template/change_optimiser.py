"""Adam steps on a template's change in place, with its prior."""

import math

import torch
from torch import Tensor

from dynrecon.models.change import Change
from dynrecon.objective.voxel_prior import VoxelPrior
from dynrecon.projection.warp import allocate_template, get_storage
from dynrecon.solvers.template.level_setup import LevelSetup
from dynrecon.solvers.template.voxel_optimiser import VoxelOptimiser
from dynrecon.utils.storage import add_key_prefix

_AMOUNT_RATE = 1.2  # relative to the voxels' step size
_TIME_RATE = 0.7
_AMOUNT_TV_RATIO = 1.0  # to the voxels' weight of TV
_AMOUNT_HESSIAN_RATIO = 0.5
_AMOUNT_EDGE_SCALE = 0.3  # per voxel of a frame
_TIME_TV_WEIGHT = 0.08  # in units of a voxel's noise
_TIME_HESSIAN_RATIO = 0.5
_TIME_EDGE_SCALE = 0.3
_TIME_SMOOTHING = 0.005
_FOUND_CHANGE_RATIO = 0.3  # of the flow term's weight, in a sample that is known to change
_SPARSITY_SMOOTHING = 0.003
_SPARSITY_SCALE = 0.15  # the amount above which its penalty grows logarithmically


def create_zero_change(voxels: Tensor) -> Change:
    """Return a change of 0 whose ramps span the scan, so that its gradient responds to an event at any time."""
    change = Change(*(allocate_template(voxels.shape, voxels.device) for _ in Change._fields))
    change.end_times.fill_(1)
    return change


class ChangeOptimiser:
    """Steps on `change` in place. The flow term is each amount's magnitude, which makes the change sparse."""

    def __init__(self, change: Change, setup: LevelSetup, pixel_size: float, min_duration: float) -> None:
        self.change = change
        is_trusted = setup.expects_change and not setup.problem.is_single_rotation
        self._flow_weight = (_FOUND_CHANGE_RATIO if is_trusted else setup.evidence_ratio) * setup.get_flow_weight()
        self._sparsity_scale = _SPARSITY_SCALE if setup.objective.extra_terms else math.inf
        self._min_duration = min_duration
        self._is_signed = setup.problem.is_signed
        voxel_prior = setup.create_voxel_prior(pixel_size)
        oversampling = setup.plan.volume.pixel_size / pixel_size
        amount_prior = VoxelPrior(
            _AMOUNT_TV_RATIO * voxel_prior.tv_weight,
            min(_AMOUNT_EDGE_SCALE / oversampling, voxel_prior.edge_scale),
            _AMOUNT_HESSIAN_RATIO * voxel_prior.hessian_weight,
            voxel_prior.smoothing,
        )
        time_weight = _TIME_TV_WEIGHT * setup.plan.voxel_noise * oversampling
        time_prior = VoxelPrior(
            time_weight, _TIME_EDGE_SCALE, _TIME_HESSIAN_RATIO * time_weight * oversampling, _TIME_SMOOTHING
        )
        priors = amount_prior, time_prior, time_prior
        self._optimisers = [VoxelOptimiser(*pair, -math.inf) for pair in zip(change, priors, strict=True)]
        self.gradients = Change(*(optimiser.gradient for optimiser in self._optimisers))

    def update(self, voxels: Tensor, step_size: Tensor) -> None:
        """Step along `gradients` plus the prior's. Keep the values before and after the change non-negative."""
        amounts, start_times, end_times = map(get_storage, self.change)
        denominators = amounts.abs()
        denominators.addcmul_(amounts, amounts, value=1 / self._sparsity_scale).add_(_SPARSITY_SMOOTHING)
        get_storage(self.gradients.amounts).addcdiv_(amounts, denominators, value=self._flow_weight)
        for optimiser, rate in zip(self._optimisers, (_AMOUNT_RATE, _TIME_RATE, _TIME_RATE), strict=True):
            optimiser.update(rate * step_size)

        shortfalls = torch.sub(start_times, end_times, out=denominators).add_(self._min_duration).clamp_min_(0)
        start_times.sub_(shortfalls, alpha=0.5).clamp_(0, 1 - self._min_duration)
        end_times.add_(shortfalls, alpha=0.5).clamp_(self._min_duration, 1)
        if not self._is_signed:
            means = get_storage(voxels)
            before = torch.sub(means, amounts, alpha=0.5, out=denominators).clamp_min_(0)
            after = means.add_(amounts, alpha=0.5).clamp_min_(0)
            torch.sub(after, before, out=amounts)
            after.lerp_(before, 0.5)

    def get_state(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for name, optimiser in zip(Change._fields, self._optimisers, strict=True):
            state |= add_key_prefix(name, optimiser.get_state())
        return state
