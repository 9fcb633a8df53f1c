"""The levels of one run, with the data that each of them fits."""

import copy
import math

import numpy as np
from torch import Tensor

from dynrecon.problem.holdout import split_problem
from dynrecon.problem.problem import Problem
from dynrecon.projection.binning import bin_projections
from dynrecon.solvers.stages import Recorder
from dynrecon.solvers.template import slabs
from dynrecon.solvers.template.layout import make_layout
from dynrecon.solvers.template.level_plan import LevelPlan, plan_levels
from dynrecon.solvers.template.level_setup import LevelSetup, resolve_objective, scale_objective
from dynrecon.solvers.template.projection_source import ProjectionSource
from dynrecon.solvers.template.ring_offsets import RingOffsets, measure_mean_view
from dynrecon.utils.memory import get_free_memory

HOLDOUT_FRACTION = 0.7  # of the last level's steps
_CACHE_BYTES = 1 << 27  # of projections that are held even if they are larger than the level's arrays
_STEP_OVERHEAD = 2**22  # the fixed cost of a step, in voxels times views
_FIRST_LEVEL_FIT_COUNT = 3
_MIN_NOISE_FRACTION = 0.5


class LevelFactory:
    """All levels but the last exclude the held-out views, and the last one takes them for its final steps."""

    def __init__(self, problem: Problem, record_array: Recorder) -> None:
        self._problem = problem
        split = split_problem(problem)
        self.is_held_out = np.isin(problem.views, [] if split is None else split.held_out.views)
        self.training_indices = np.flatnonzero(~self.is_held_out & np.isin(problem.views, problem.measured_views))
        mean_view = record_array(lambda: measure_mean_view(problem, problem.views[self.training_indices]))
        self._rings = RingOffsets(mean_view, problem.device) if mean_view.size else None
        if self._rings is not None:  # the noise was estimated from differences between cells, offsets included
            variance = max(problem.noise**2 - self._rings.spread**2, (_MIN_NOISE_FRACTION * problem.noise) ** 2)
            problem = copy.replace(problem, noise=math.sqrt(variance))
        self.plans = plan_levels(problem)
        self.objective = resolve_objective(problem, self.plans[-1])
        self._finest_source: ProjectionSource | None = None

    def create_setup(self, index: int) -> LevelSetup:
        problem = self._problem
        plan = self.plans[index]
        is_final = plan is self.plans[-1]
        source = self._create_source(plan)
        refines_rings = is_final and source.cells == problem.geometry.detector_shape
        if self._rings is not None and refines_rings:
            source.offsets = self._rings.values
        elif self._rings is not None:
            source.offsets = bin_projections(problem.geometry, self._rings.values[None], None, source.cells)[1][0]
        return LevelSetup(
            problem,
            plan,
            scale_objective(self.objective, self.plans[-1], plan),
            source,
            self.is_held_out,
            holdout_step_count=math.floor((HOLDOUT_FRACTION if is_final else 1) * plan.step_count),
            is_first=index == 0,
            is_final=is_final,
            rings=self._rings if refines_rings else None,
        )

    def _create_source(self, plan: LevelPlan) -> ProjectionSource:
        """On a GPU with room for the whole scan, it is read once and binned there for every level."""
        problem = self._problem
        final_plan = self.plans[-1]
        unused_bytes = get_free_memory(problem.device) - slabs.estimate_level_bytes(make_layout(final_plan, 1), True)
        cache_bytes: float = _CACHE_BYTES
        if problem.device.type == "cuda":
            cache_bytes = max(cache_bytes, unused_bytes / 2)
            if self._finest_source is None:
                self._finest_source = ProjectionSource(problem, final_plan.geometry.detector_shape, cache_bytes)
        if plan is final_plan and self._finest_source is not None:
            return self._finest_source
        if plan is not final_plan and unused_bytes > 0:
            cache_bytes += 2 * 4 * math.prod(problem.volume.shape)
        return ProjectionSource(problem, plan.geometry.detector_shape, cache_bytes, self._finest_source)

    def release_cache(self) -> None:
        self._finest_source = None

    def get_progress_range(self, index: int) -> tuple[float, float]:
        """Return the run's progress before and after a level."""
        costs = [
            plan.step_count * (math.prod(plan.volume.shape) * plan.views_per_step + _STEP_OVERHEAD)
            for plan in self.plans
        ]
        costs[0] *= _FIRST_LEVEL_FIT_COUNT
        bounds = np.cumsum([0, *costs]) / sum(costs)
        return float(bounds[index]), float(bounds[index + 1])

    def get_state(self) -> dict[str, Tensor]:
        return {} if self._rings is None else {"ring_offsets": self._rings.values}
