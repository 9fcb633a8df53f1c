"""The inputs of every step of a level: its views, its frames' times and its step sizes."""

import numpy as np
import torch
from torch import Tensor

from dynrecon.models.spline_motion import SplineMotion
from dynrecon.scans.geometry import Floats
from dynrecon.solvers.template.batches import plan_batches
from dynrecon.solvers.template.level_setup import LevelSetup
from dynrecon.solvers.template.voxel_optimiser import ADAM_BETAS

EARLY_ONSET = 0.08  # of the first level: a motion or a change needs an image before it is freed
_VOXEL_RATE = 0.25  # over the square root of the step count
_FIRST_VOXEL_RATE = 0.04
_MIN_RATE_STEP_COUNT = 40
_WARM_UP_STEP_COUNT = 4
_DECAY_FRACTION = 2 / 3  # of a level, over which the rates fall to 0
_INITIAL_TIME_RADIUS = 0.2  # about the middle time, of the views that the first step takes
_EXPANSION_FRACTION = 0.5  # of the first level, after which it takes all views


def plan_rate_factors(step_count: int) -> Floats:
    """Return each step's factor on the rates: a warm-up and a decay, times Adam's bias correction."""
    steps = np.arange(1, step_count + 1)
    factors = np.minimum(steps / _WARM_UP_STEP_COUNT, (1 - (steps - 1) / step_count) / _DECAY_FRACTION).clip(max=1)
    return factors * np.sqrt(1 - ADAM_BETAS[1] ** steps) / (1 - ADAM_BETAS[0] ** steps)


def plan_schedule(
    setup: LevelSetup, motion: SplineMotion, time_bin_count: int, is_expanding: bool, motion_onset: float
) -> dict[str, Tensor]:
    """Return tensors whose first axis is the step. With `is_expanding`, the views spread from the middle time."""
    problem = setup.problem
    plan = setup.plan
    progress = np.arange(plan.step_count) / plan.step_count
    time_radii = np.ones(plan.step_count)
    if is_expanding and time_bin_count > 1:
        time_radii = _INITIAL_TIME_RADIUS + (0.5 - _INITIAL_TIME_RADIUS) * progress / _EXPANSION_FRACTION

    angles, times = (samples[problem.views] for samples in problem.get_exposure_samples(plan.resolution))
    batches = plan_batches(
        times.mean(1), angles.mean(1), time_bin_count, plan.views_per_step, time_radii, setup.create_generator()
    )
    if np.ptp(times, axis=1).max() * time_bin_count <= 1:  # an exposure within one bin needs only one frame
        times = times.mean(1, keepdims=True)
    frame_times = (times[batches.views] * batches.weights[..., None]).sum(2) / batches.weights.sum(2)[..., None]
    weights = batches.weights * setup.get_used_views()[np.arange(plan.step_count)[:, None, None], batches.views]

    rate_factors = plan_rate_factors(plan.step_count)
    voxel_rate = _VOXEL_RATE / max(plan.step_count, _MIN_RATE_STEP_COUNT) ** 0.5
    arrays = {
        "view_weights": weights / weights.sum((1, 2), keepdims=True).clip(1e-9),
        "times": frame_times.reshape(plan.step_count, -1),
        "rate_factor": rate_factors,
        "voxel_rate": rate_factors * (_FIRST_VOXEL_RATE if setup.is_first else voxel_rate),
        "motion_rate": rate_factors * (progress >= motion_onset),
    }
    return {name: torch.from_numpy(array).to(motion.coefficients) for name, array in arrays.items()} | {
        "views": torch.from_numpy(batches.views).to(problem.device),
        "time_basis": motion.get_spline_basis(frame_times.ravel()).unflatten(0, (plan.step_count, -1)),
    }
