"""A feature grid and its motion, fitted together from coarse to fine."""

import bisect
import copy
import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dynrecon.kernels.feature_grid import FEATURE_COUNT
from dynrecon.models.feature_grid_model import FeatureGridModel
from dynrecon.networks.feature_grid import FeatureGridArchitecture, FeatureGridNetwork
from dynrecon.objective.terms import Objective
from dynrecon.problem.model_protocol import Model
from dynrecon.problem.problem import Problem
from dynrecon.scans.geometry import Volume
from dynrecon.solvers.base import Solver
from dynrecon.solvers.feature_grid.config import (
    FeatureGridConfig,
    plan_architecture,
    plan_resolutions,
)
from dynrecon.solvers.feature_grid.lattice_fit import LatticeFit
from dynrecon.solvers.feature_grid.level import FeatureGridLevel
from dynrecon.solvers.template import warm_start
from dynrecon.solvers.template.layout import LevelLayout, make_initial_layout, plan_layout
from dynrecon.solvers.template.level_plan import plan_knot_times
from dynrecon.solvers.template.level_setup import LevelSetup, resolve_objective, scale_objective
from dynrecon.solvers.template.motion_hierarchy import MotionHierarchy
from dynrecon.solvers.template.motion_optimiser import MotionOptimiser
from dynrecon.solvers.template.projection_source import ProjectionSource
from dynrecon.utils.memory import check_memory

_MIN_CACHE_BYTES = 1 << 27  # of the projections; more are read in each step
_CACHE_VOLUME_COUNT = 2
_MIN_CELL_SIZE = 0.9  # voxels; a finer level of the grid waits for a later resolution
_WORKING_VOLUME_COUNT = 8  # frames, and a slab's activations
_MARGIN_VOLUME_FACTOR = 1.3  # typical; the lattice's margins depend on the motion
_CHUNK_BYTES = 1 << 26  # of the chunks whose size does not depend on the volume
_TABLE_COPY_COUNT = 6  # itself, its gradient, two moments and two temporaries
_WARM_LEVEL_COUNT = 2  # the coarser levels only serve to find the motion
_INITIAL_FIT_STEP_COUNT = 60
_STEP_OVERHEAD = 2**13  # the fixed cost of a step, in voxels


def _create_network(architecture: FeatureGridArchitecture, seed: int) -> FeatureGridNetwork:
    """Return a network whose image is nearly 0, and constant in time."""
    network = FeatureGridNetwork(architecture, torch.Generator().manual_seed(seed % 2**63))
    head_weight = network.decoder.head.weight.detach()
    head_weight[:, 1:] = 0
    with torch.no_grad():
        head_weight[-1] -= network.decoder(head_weight.new_zeros(network.grid.feature_count))
    return network


class FeatureGridSolver(Solver):
    objective: Objective

    def __init__(self, problem: Problem, config: FeatureGridConfig) -> None:
        self._problem = problem
        self._config = config
        self._has_initial_motion = problem.initial is not None and (
            problem.is_static or warm_start.has_motion(problem.initial, problem.volume)
        )
        max_level_count = _WARM_LEVEL_COUNT if self._has_initial_motion else None
        self._plans = plan_resolutions(problem, config.step_count, max_level_count)
        self._level_ends = list(itertools.accumulate(plan.step_count for plan in self._plans))
        self.steps = self._level_ends[-1]
        self.objective = resolve_objective(problem, self._plans[-1])
        architecture = plan_architecture(problem, self._plans[-1], config)
        self._check_memory(architecture)
        self._network = _create_network(architecture, problem.seed).to(problem.device)
        self._hierarchy = MotionHierarchy(problem.volume, plan_knot_times(problem, None), problem.device)
        self._level_index = 0
        self._start_level(make_initial_layout(self._plans[0], not problem.is_static))
        if problem.initial is not None:
            self._fit_initial_model(problem.initial)

    def _check_memory(self, architecture: FeatureGridArchitecture) -> None:
        plan = self._plans[-1]
        voxel_count = _MARGIN_VOLUME_FACTOR * math.prod(plan.volume.shape) * plan.oversampling**plan.volume.ndim
        volume_count = 2 * architecture.output_count + _WORKING_VOLUME_COUNT
        table_size = FEATURE_COUNT * int(architecture.plan_levels()[:, 1].sum())
        value_count = math.ceil(volume_count * voxel_count + _TABLE_COPY_COUNT * table_size)
        required_bytes = torch.float32.itemsize * value_count + _CHUNK_BYTES
        check_memory(self._problem.device, required_bytes, "The feature grid", "Use a smaller volume, or Template.")

    def _count_motion_lattices(self) -> int:
        return 1 if self._problem.is_static else self._hierarchy.count_levels(self._plans[self._level_index].volume)

    def _fit_initial_model(self, initial: Model) -> None:
        """Fit the motion to the paths of `initial`, and the network to its image at the reference time."""
        lattice = self._level.layout.template_volume
        with torch.no_grad():
            motion = self._level.get_motion()
            if not self._problem.is_static:
                coefficients = warm_start.fit_coefficients(initial, motion)
                self._hierarchy.set_coefficients(self._count_motion_lattices(), coefficients)
            time = warm_start.get_reference_time(motion)
            voxels = warm_start.sample_voxels(initial, lattice, time, self._problem.device)
        LatticeFit(self._network, lattice, self._config).fit_voxels(voxels, _INITIAL_FIT_STEP_COUNT)

    def _start_level(self, layout: LevelLayout) -> None:
        problem = self._problem
        plan = self._plans[self._level_index]
        final_plan = self._plans[-1]
        min_cell_size = 0 if plan is final_plan else _MIN_CELL_SIZE * plan.volume.pixel_size
        self._network.grid.extend_levels(sum(size >= min_cell_size for size in self._network.architecture.cell_sizes))
        lattice_fit = LatticeFit(self._network, layout.template_volume, self._config)

        objective = scale_objective(self.objective, final_plan, plan)
        is_first = self._level_index == 0 and not self._has_initial_motion
        motion_optimiser = MotionOptimiser(
            self._hierarchy, self._count_motion_lattices(), plan, objective.extra_terms, problem.is_static, is_first
        )
        volume_bytes = torch.float32.itemsize * math.prod(problem.volume.shape)
        cache_bytes = _MIN_CACHE_BYTES + _CACHE_VOLUME_COUNT * volume_bytes
        source = ProjectionSource(problem, plan.geometry.detector_shape, cache_bytes)
        setup = LevelSetup(problem, plan, objective, source, np.zeros(len(problem.views), bool), 0, is_first)
        self._level = FeatureGridLevel(setup, layout, lattice_fit, motion_optimiser)

    def _plan_next_layout(self) -> LevelLayout:
        plan = self._plans[self._level_index + 1]
        return plan_layout(plan, self.model().render_template(0.5), not self._problem.is_static)

    def step(self, index: int) -> dict[str, Tensor]:
        if index == self._level_ends[self._level_index]:
            layout = self._problem.ranks.run_on_first(self._plan_next_layout)
            del self._level  # frees its arrays before the next ones are allocated
            self._level_index += 1
            self._start_level(layout)
        level_start = self._level_ends[self._level_index] - self._plans[self._level_index].step_count
        return self._level.step(index - level_start)

    def get_progress(self, step_count: int) -> float:
        level_costs = [math.prod(plan.volume.shape) + _STEP_OVERHEAD for plan in self._plans]
        step_costs = np.repeat(level_costs, [plan.step_count for plan in self._plans])
        return float(step_costs[:step_count].sum() / step_costs.sum())

    def state(self) -> dict[str, Tensor]:
        return self._level.get_state() | {"layout": self._level.layout.to_tensor()}

    def restore_state(self, step_count: int, arrays: Mapping[str, Any]) -> None:
        del self._level
        self._level_index = bisect.bisect_left(self._level_ends, step_count)
        self._start_level(LevelLayout.from_array(arrays["layout"]))
        super().restore_state(step_count, arrays)

    def model(self) -> FeatureGridModel:
        network = copy.deepcopy(self._network).requires_grad_(False)
        volume = self._level.layout.template_volume
        lattice = Volume(volume.shape, volume.pixel_size)
        motion = self._level.get_motion()
        return FeatureGridModel(network, lattice, motion, self.objective.conserves_mass, self._problem.support)
