"""The hyperparameters of a feature grid's fit, and those that follow from the scan."""

import math
from typing import NamedTuple

import numpy as np

from dynrecon.networks.feature_grid import FeatureGridArchitecture
from dynrecon.problem.problem import Problem
from dynrecon.solvers.template.level_plan import LevelPlan, plan_levels

_GRID_LEVEL_COUNT = 8
_COARSEST_CELL_COUNT = 4  # along the longest axis
_MIN_HASHED_NODE_COUNT = 1 << 19
_VOXELS_PER_ROW = 4  # about, in a hashed level
_CHANNEL_COUNTS = {2: 4, 3: 3}  # by ndim
_DEFAULT_WIDTH = 16
_DEFAULT_DEPTH = 2
_MARGIN = 0.25  # of the domain's half extent, for the material that crosses its faces
_MAX_OVERSAMPLING = 1.25


class FeatureGridConfig(NamedTuple):
    """A value of None follows from the scan."""

    width: int | None
    depth: int | None
    step_count: int | None  # over all resolutions, at an effort of 1
    learning_rate: float | None
    use_soap: bool  # for the layers; the table always uses Adam
    use_fused_kernels: bool


def plan_resolutions(problem: Problem, step_count: int | None, max_level_count: int | None) -> list[LevelPlan]:
    """Return a template's finest levels. With `step_count`, their steps total about that times the effort."""
    plans = [plan._replace(oversampling=min(plan.oversampling, _MAX_OVERSAMPLING)) for plan in plan_levels(problem)]
    plans = plans[-(max_level_count or len(plans)) :]
    if step_count is None:
        return plans
    factor = step_count * problem.effort / sum(plan.step_count for plan in plans)
    return [plan._replace(step_count=max(1, round(factor * plan.step_count))) for plan in plans]


def plan_architecture(problem: Problem, final_plan: LevelPlan, config: FeatureGridConfig) -> FeatureGridArchitecture:
    volume = problem.volume
    finest_cell_size = 2 / final_plan.resolution
    coarsest_cell_size = max(2 / _COARSEST_CELL_COUNT, finest_cell_size)
    cell_sizes = np.geomspace(coarsest_cell_size, finest_cell_size, _GRID_LEVEL_COUNT)
    row_count = max(_MIN_HASHED_NODE_COUNT, math.prod(volume.shape) / _VOXELS_PER_ROW)
    return FeatureGridArchitecture(
        half_extent=tuple((volume.half_extent * (1 if problem.is_static else 1 + _MARGIN)).tolist()),
        cell_sizes=tuple(cell_sizes.tolist()),
        max_row_count=1 << round(math.log2(row_count)),
        output_count=1 if problem.is_static else _CHANNEL_COUNTS[volume.ndim],
        width=config.width or _DEFAULT_WIDTH,
        depth=config.depth or _DEFAULT_DEPTH,
    )
