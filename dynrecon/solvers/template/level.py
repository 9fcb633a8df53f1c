"""The steps on one template, its motion and its change in place, at one resolution."""

import copy
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dynrecon.models.template_model import CoordinateMap, TemplateModel, allocate_voxels
from dynrecon.projection.warp import Warp
from dynrecon.projection.warp_renderer import WarpRenderer
from dynrecon.solvers.base import Solver
from dynrecon.solvers.cuda_graph import GraphedFunction, Tensors
from dynrecon.solvers.template.change_optimiser import ChangeOptimiser
from dynrecon.solvers.template.data_gradient import DataGradient
from dynrecon.solvers.template.lattice_terms import LatticeTerms, estimate_total_variation
from dynrecon.solvers.template.layout import LevelLayout
from dynrecon.solvers.template.level_setup import LevelSetup
from dynrecon.solvers.template.motion_hierarchy import MotionHierarchy
from dynrecon.solvers.template.motion_optimiser import MotionOptimiser
from dynrecon.solvers.template.motion_sparsity import MotionSparsity
from dynrecon.solvers.template.renderers import ChangeRenderer
from dynrecon.solvers.template.schedule import plan_schedule
from dynrecon.solvers.template.voxel_optimiser import VoxelOptimiser
from dynrecon.utils.storage import add_key_prefix

_MAX_GRAPHED_VOXEL_COUNT = 2**23
_MIN_RAMP_BIN_COUNT = 1.5  # time bins, so that every ramp has a frame within it


class Onsets(NamedTuple):
    """The fractions of a level after which the motion and the change are free. Infinity keeps one as it is."""

    motion: float
    change: float


class TemplateLevel(Solver):
    """Steps in place on the arrays of `model`, and on the motion in `hierarchy`.

    It minimises the objective times a factor that makes a voxel's gradient about as large as its error.
    """

    def __init__(
        self, setup: LevelSetup, layout: LevelLayout, model: TemplateModel, hierarchy: MotionHierarchy, onsets: Onsets
    ) -> None:
        problem = setup.problem
        plan = setup.plan
        objective = setup.objective
        self.steps = plan.step_count
        self._model = model
        self._setup = setup
        self._ranks = problem.ranks
        is_frozen = math.isinf(onsets.motion)
        lattice_count = 1 if is_frozen else hierarchy.count_levels(plan.volume)
        self.sparsity = None
        if objective.extra_terms and not is_frozen:
            self.sparsity = MotionSparsity(hierarchy, lattice_count, setup, model.voxels, model.volume)
        self._motion_optimiser = MotionOptimiser(
            hierarchy,
            lattice_count,
            plan,
            objective.extra_terms,
            is_frozen,
            setup.is_first,
            self.sparsity,
            setup.motion_extent,
        )
        self._voxel_count = float(np.prod(2 * plan.volume.half_extent / model.volume.pixel_size))
        objective_scale = self._voxel_count / plan.data_curvature
        self._data_scale = objective_scale * len(layout.rows) / plan.geometry.detector_shape[0]
        motion = self.model().motion
        self._warp = Warp(motion.get_axes(layout.frame_volume.centres()))
        self._map_coordinates = CoordinateMap(motion, model.volume, objective.conserves_mass)

        prior = setup.create_voxel_prior(model.volume.pixel_size)
        self._voxel_optimiser = VoxelOptimiser(model.voxels, prior, setup.min_value)
        self._change_optimiser = None
        if model.change is not None:
            time_step = float(np.median(np.diff(np.unique(problem.times))))
            min_duration = max(_MIN_RAMP_BIN_COUNT / layout.time_bin_count, time_step)
            self._change_optimiser = ChangeOptimiser(model.change, setup, model.volume.pixel_size, min_duration)
            self._buffers = [allocate_voxels(model.volume, problem.device) for _ in range(2)]

        is_expanding = setup.is_first and onsets.motion < onsets.change and motion.signal is None
        self._schedule = plan_schedule(setup, motion, layout.time_bin_count, is_expanding, onsets.motion)
        is_change_free = torch.arange(self.steps, device=problem.device) >= math.ceil(
            min(onsets.change, 1) * self.steps
        )
        self._schedule["change_rate"] = self._schedule["voxel_rate"] * is_change_free
        group_count = self._schedule["views"].shape[1]
        frames_per_group = self._schedule["times"].shape[1] // group_count
        self._data_gradient = DataGradient(
            problem, plan, layout, setup.source, group_count, frames_per_group, setup.residual_sums
        )
        self._lattice_terms = LatticeTerms(problem, objective, layout, objective_scale)

        self._graphed_step: Callable[[Tensors], Tensors] | None = None
        is_small = math.prod(plan.volume.shape) <= _MAX_GRAPHED_VOXEL_COUNT
        has_host_code = self._lattice_terms.terms or problem.detector_response is not None or not setup.source.is_cached
        if model.voxels.is_cuda and is_small and not has_host_code and problem.ranks.size == 1:
            self._graphed_step = GraphedFunction(self._take_step, problem.device)

    @torch.no_grad()
    def model(self) -> TemplateModel:
        """Return the model, whose arrays the later steps modify."""
        return copy.replace(
            self._model, motion=self._motion_optimiser.compose_motion().copy_to(self._model.voxels.device)
        )

    def step(self, index: int) -> Tensors:
        self._motion_optimiser.prepare_step(index)
        self._lattice_terms.prepare_step(index)
        batch = {name: values[index] for name, values in self._schedule.items()}
        terms = (self._graphed_step or self._take_step)(batch)
        if index + 1 == self.steps:
            self._graphed_step = None  # it refers to this level, and would delay the release of its arrays
        return terms

    def _create_renderer(self, warp: Warp, coefficients: Tensor, times: Tensor) -> WarpRenderer:
        arguments = warp, coefficients, self._model.voxels, self._voxel_optimiser.gradient
        if (optimiser := self._change_optimiser) is None:
            return WarpRenderer(*arguments)
        return ChangeRenderer(*arguments, times, optimiser.change, optimiser.gradients, self._buffers)

    def _take_step(self, batch: Tensors) -> Tensors:
        voxels = self._model.voxels
        motion = self._motion_optimiser.compose_motion()
        offsets = torch.tensordot(motion.append_signal(batch["time_basis"], batch["times"]), motion.coefficients, 1)
        renderer = self._create_renderer(self._warp, self._map_coordinates(offsets), batch["times"])
        view_weights = batch["view_weights"] * self._data_scale
        coefficient_gradient, data_term = self._data_gradient.accumulate(renderer, batch["views"], view_weights)
        loss = (renderer.coefficients * coefficient_gradient).sum()
        terms = {
            "data": data_term / self._data_scale,
            "tv_image": estimate_total_variation(voxels, self._model.volume.pixel_size),
        }
        if self._lattice_terms.terms:
            motion_gradient, values = self._lattice_terms.accumulate(motion, self._create_renderer)
            loss = loss + (motion.coefficients * motion_gradient).sum()
            terms |= values
        motion_gradients = self._motion_optimiser.compute_gradients(loss / self._voxel_count, motion)
        change_gradients = () if self._change_optimiser is None else self._change_optimiser.gradients
        self._ranks.all_average([renderer.gradient, *change_gradients, *motion_gradients, *terms.values()])
        self._voxel_optimiser.update(batch["voxel_rate"])
        self._motion_optimiser.apply_gradients(motion_gradients, batch["motion_rate"])
        self._setup.update_rings(batch["rate_factor"])
        if self._change_optimiser is not None:
            self._change_optimiser.update(voxels, batch["change_rate"])
            terms["flow"] = self._change_optimiser.change.amounts.abs().mean()
        return terms

    def state(self) -> Tensors:
        state = self._voxel_optimiser.get_state() | add_key_prefix("motion", self._motion_optimiser.get_state())
        if self._change_optimiser is not None:
            state |= add_key_prefix("change", self._change_optimiser.get_state())
        return state | {f"arrays/{index}": array for index, array in enumerate(self._model.arrays)}
