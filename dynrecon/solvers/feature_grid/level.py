"""The steps on a feature grid and its motion at one resolution."""

import numpy as np
import torch
from torch import Tensor

from dynrecon.models.spline_motion import SplineMotion
from dynrecon.models.template_model import CoordinateMap
from dynrecon.projection.warp import Warp
from dynrecon.projection.warp_renderer import WarpRenderer
from dynrecon.solvers.feature_grid.channel_warp import Changes, ChannelWarp
from dynrecon.solvers.feature_grid.lattice_fit import LatticeFit
from dynrecon.solvers.template.data_gradient import DataGradient
from dynrecon.solvers.template.lattice_terms import LatticeTerms
from dynrecon.solvers.template.layout import LevelLayout
from dynrecon.solvers.template.level_setup import LevelSetup
from dynrecon.solvers.template.motion_optimiser import MotionOptimiser
from dynrecon.solvers.template.schedule import EARLY_ONSET, plan_schedule
from dynrecon.utils.storage import add_key_prefix

_TIME_INCREMENT = 2**0.5 - 1  # irrational, so that the regularisers' times cover [0, 1] evenly


class FeatureGridLevel:
    """Steps on the network of `lattice_fit` and on the motion, in place.

    As for a template, it minimises the objective times a factor that makes a voxel's gradient about its error.
    """

    def __init__(
        self, setup: LevelSetup, layout: LevelLayout, lattice_fit: LatticeFit, motion_optimiser: MotionOptimiser
    ) -> None:
        problem = setup.problem
        plan = setup.plan
        objective = setup.objective
        self.layout = layout
        self._ranks = problem.ranks
        self._step_count = plan.step_count
        self._fit = lattice_fit
        self._motion_optimiser = motion_optimiser
        self._changes = Changes(lattice_fit.channels[1:], lattice_fit.gradients[1:])
        self._voxel_count = float(np.prod(2 * plan.volume.half_extent / layout.template_volume.pixel_size))
        self._objective_scale = self._voxel_count / plan.data_curvature
        self._tv_weight = (objective.alpha or 0.0) / plan.data_curvature
        self._flow_weight = (objective.gamma or 0.0) / plan.data_curvature
        motion = self.get_motion()
        self._map_coordinates = CoordinateMap(motion, layout.template_volume, objective.conserves_mass)
        self._schedule = plan_schedule(
            setup, motion, layout.time_bin_count, setup.is_first, EARLY_ONSET * setup.is_first
        )
        self._warp = Warp(motion.get_axes(layout.frame_volume.centres()))
        group_count = self._schedule["views"].shape[1]
        frames_per_group = self._schedule["times"].shape[1] // group_count
        self._data_gradient = DataGradient(problem, plan, layout, setup.source, group_count, frames_per_group)
        self._lattice_terms = LatticeTerms(problem, objective, layout, self._objective_scale)

    def _create_renderer(self, warp: Warp, coordinates: Tensor, times: Tensor) -> WarpRenderer:
        """Its frames include the changes, so a term sees the change in place and can act on it."""
        coefficients = self._changes.append_gains(coordinates, times)
        channel_warp = ChannelWarp(warp.axes, self._changes)
        return WarpRenderer(channel_warp, coefficients, self._fit.channels[0], self._fit.gradients[0])

    @torch.no_grad()
    def get_motion(self) -> SplineMotion:
        return self._motion_optimiser.compose_motion()

    def step(self, index: int) -> dict[str, Tensor]:
        fit = self._fit
        fit.start_step()
        self._motion_optimiser.prepare_step(index)
        motion = self._motion_optimiser.compose_motion()

        data_term, loss = self._differentiate_data_term(index, motion)
        terms = {"data": data_term}
        if self._lattice_terms.terms:
            self._lattice_terms.prepare_step(index)
            motion_gradient, values = self._lattice_terms.accumulate(motion, self._create_renderer)
            loss = loss + (motion.coefficients * motion_gradient).sum()
            terms |= values
        sums = fit.backpropagate(self._tv_weight, self._flow_weight, index * _TIME_INCREMENT % 1)
        terms |= {name: total / self._voxel_count for name, total in sums.items()}

        network_gradients = fit.take_gradients()
        motion_gradients = self._motion_optimiser.compute_gradients(loss / self._voxel_count, motion)
        self._ranks.all_average([*network_gradients, *motion_gradients, *terms.values()])
        fit.apply_gradients(network_gradients, index, self._step_count)
        self._motion_optimiser.apply_gradients(motion_gradients, self._schedule["motion_rate"][index])
        return terms

    def _differentiate_data_term(self, index: int, motion: SplineMotion) -> tuple[Tensor, Tensor]:
        """Add to the channels' gradients. Return the term, and a loss that has its gradient for the motion."""
        offsets = torch.tensordot(self._schedule["time_basis"][index], motion.coefficients, 1)
        renderer = self._create_renderer(self._warp, self._map_coordinates(offsets), self._schedule["times"][index])
        view_weights = self._schedule["view_weights"][index] * self._objective_scale
        gradient, data_term = self._data_gradient.accumulate(renderer, self._schedule["views"][index], view_weights)
        return data_term / self._objective_scale, (renderer.coefficients * gradient).sum()

    def get_state(self) -> dict[str, Tensor]:
        network_state = add_key_prefix("network", self._fit.optimiser.get_state())
        return network_state | add_key_prefix("motion", self._motion_optimiser.get_state())
