"""The reconstruction of a region: a coarse fit of the entire sample, and then a fine fit around the region."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dynrecon.models.findings import MATERIAL_THRESHOLD, PROBE_TIMES
from dynrecon.models.frames import Frames
from dynrecon.models.region_model import RegionModel
from dynrecon.models.rescaled import RescaledModel
from dynrecon.models.tracking import track_points
from dynrecon.objective.terms import Objective
from dynrecon.problem.model_protocol import Model
from dynrecon.problem.problem import Problem
from dynrecon.problem.region_plan import MIN_MARGIN, get_max_motion_margin, plan_fine_volume
from dynrecon.problem.support import Support
from dynrecon.problem.units import Units
from dynrecon.projection.prediction import get_projection_volume
from dynrecon.scans.geometry import Floats, Volume
from dynrecon.solvers.base import Solver, adapt_solver
from dynrecon.solvers.checkpoint import validate_checkpoint_support
from dynrecon.solvers.fit_validation import FittedModel
from dynrecon.solvers.region_problem import crop_problem, subtract_surroundings
from dynrecon.solvers.stages import Stage, StagedSolver
from dynrecon.solvers.template.ring_offsets import RingOffsets, measure_mean_view

_COARSE_PROGRESS = 0.5
_PROBE_SIZE = 12
_UNBOUNDED = 1e6
_SCALED_UNITS = Units(length=1.0, attenuation=1.0, duration=1.0, start=0.0)


class RegionMethods(NamedTuple):
    start_coarse: Callable[[Problem], object]
    start_fine: Callable[[Problem], object]
    is_local: bool  # whether the fine method gives each pixel from the projections alone, as `Frames`
    removes_rings: bool


class _Fit(NamedTuple):
    """A solver, and its problem, whose unit of length is `length` in the entire sample's."""

    solver: Solver
    problem: Problem
    length: float = 1.0


class RegionSolver(StagedSolver):
    """Reconstructs `region`. Without a `coarse_volume`, one fit covers the entire sample with the region's pixels."""

    def __init__(
        self,
        problem: Problem,
        region: Volume,
        coarse_volume: Volume | None,
        support: Support | None,
        methods: RegionMethods,
    ) -> None:
        self._problem = problem
        self._region = region
        self._coarse_volume = coarse_volume
        self._support = support
        self._methods = methods
        super().__init__(1)

    def iterate_stages(self) -> Iterator[Stage]:
        problem = self._problem
        self._fits: list[_Fit] = []
        self._fine_volume: Volume | None = None
        if self._coarse_volume is None:
            empty_volume = problem.volume.resampled(1)
            images = torch.zeros(1, *empty_volume.shape, dtype=torch.float32, device=problem.device)
            self._outer: Model = Frames(empty_volume, np.zeros(1), images)
            margins = np.array(problem.volume.shape)
        else:
            coarse_problem = self._create_coarse_problem(self._coarse_volume)
            yield self._start_fit(self._methods.start_coarse, coarse_problem, 1.0, _COARSE_PROGRESS)
            self._outer = self._fits[0].solver.model()
            margins = MIN_MARGIN + self.record_array(lambda: problem.ranks.run_on_first(self._measure_motion))
        self._fine_volume = volume = plan_fine_volume(self._region, problem.volume, margins)
        self._ramps = _plan_ramps(self._region, volume, problem.volume)
        if self._methods.is_local:
            yield self._start_fit(self._methods.start_fine, self._apply_support(problem, volume, volume), 1.0, 1.0)
        else:
            length = float(volume.half_extent.max())
            yield self._start_fit(self._methods.start_fine, self._create_fine_problem(volume), length, 1.0)

    def _start_fit(self, start: Callable[[Problem], object], problem: Problem, length: float, progress: float) -> Stage:
        self._fits.append(_Fit(adapt_solver(start(problem), problem.user_objective), problem, length))
        self._copy_attributes()
        return Stage(self._fits[-1].solver, progress)

    def _apply_support(self, problem: Problem, volume: Volume, placed_volume: Volume) -> Problem:
        """Return `problem` on `volume`, which is `placed_volume` in the entire sample's coordinates."""
        support = None if self._support is None else self._support.render_mask(placed_volume)
        return copy.replace(problem, volume=volume, support=support)

    def _create_coarse_problem(self, volume: Volume) -> Problem:
        """The user's weights and terms are for the region's fit."""
        user_objective = self._problem.user_objective
        objective = Objective(motion=user_objective.motion, data=user_objective.data)
        problem = self._apply_support(copy.replace(self._problem, user_objective=objective), volume, volume)
        return problem.bin_detector(2 / volume.pixel_size)

    def _create_fine_problem(self, volume: Volume) -> Problem:
        problem, windows = crop_problem(self._problem, volume)
        problem = self._apply_support(problem, problem.volume, volume)
        if self._coarse_volume is None:
            return problem
        coarse_model = RescaledModel(self._outer, _SCALED_UNITS, _SCALED_UNITS, problem.device).focus_on(volume)
        coarse_volume = coarse_model.convert_source_volume(get_projection_volume(self._outer, self._coarse_volume))
        offsets = self._estimate_ring_offsets()
        offsets = None if offsets is None else offsets / coarse_model.length_ratio
        return subtract_surroundings(copy.replace(problem, coarse_model=coarse_model), windows, coarse_volume, offsets)

    def _estimate_ring_offsets(self) -> Tensor | None:
        """The fine fit cannot find them, since its windows move over the detector."""
        problem = self._problem
        if not self._methods.removes_rings:
            return None
        mean_view = measure_mean_view(problem, problem.measured_views)
        return RingOffsets(mean_view, problem.device).values if mean_view.size else None

    @torch.no_grad()
    def _measure_motion(self) -> np.ndarray:
        """Return how many pixels the material that is in the region at some time moves, along each axis."""
        assert self._coarse_volume is not None
        region = self._region
        probe = region.limit_size(_PROBE_SIZE)
        distances = np.zeros(region.ndim)
        for time in 0.0, 0.5, 1.0:
            is_material = self._outer.image(probe, time).abs().cpu() > MATERIAL_THRESHOLD
            if is_material.any():
                points = torch.from_numpy(probe.get_points())[is_material]
                trajectory = track_points(self._outer, self._coarse_volume, points, [time, *PROBE_TIMES])
                offsets = (torch.stack(list(trajectory)) - points).nan_to_num().abs()
                distances = np.maximum(distances, offsets.amax((0, 1)).numpy())
        return (distances / region.pixel_size).clip(max=get_max_motion_margin(region)).round().astype(int)

    def _copy_attributes(self) -> None:
        solver, problem, length = self._fits[-1]
        is_fine = self._fine_volume is not None
        self.converged = is_fine and solver.converged
        self.objective = copy.replace(solver.objective or problem.objective, data=self._problem.user_objective.data)
        self.choices = solver.choices
        self.checks_residual_structure = solver.checks_residual_structure
        self.held_out_error = None if solver.held_out_error is None else solver.held_out_error * length
        self.resolution = None if solver.resolution is None else solver.resolution / length

    def step(self, index: int) -> Mapping[str, Any]:
        terms = super().step(index)
        self._copy_attributes()
        return terms

    def state(self) -> dict[str, Tensor]:
        validate_checkpoint_support(self._fits[-1].solver)
        return super().state()

    def restore_state(self, step_count: int, arrays: Mapping[str, Any]) -> None:
        super().restore_state(step_count, arrays)
        self._copy_attributes()

    def list_fitted_models(self, model: Model) -> list[FittedModel]:
        """Return each fit's problem with its part of `model`, which is from `self.model`."""
        if self._methods.is_local:
            return [FittedModel(self._problem, model)]
        members = model.members[-len(self._fits) :] if isinstance(model, RegionModel) else (model,)
        return [FittedModel(fit.problem, member) for fit, member in zip(self._fits, members, strict=True)]

    def model(self) -> Model:
        model = self._fits[-1].solver.model()
        if (volume := self._fine_volume) is None:
            return model
        if self._methods.is_local:
            assert isinstance(model, Frames)
            model = copy.replace(model, volume=Volume(volume.shape, 2 / max(volume.shape)))
        return RegionModel((self._outer, model), self._coarse_volume or self._problem.volume, volume, self._ramps)


def _plan_ramps(region: Volume, volume: Volume, domain: Volume) -> Floats:
    """Return `RegionModel.ramps` in the margin of `volume`. Where it reaches a face of `domain`, there is none."""
    lower, upper = volume.bounds
    width = MIN_MARGIN * volume.pixel_size
    first = np.minimum(lower + width, region.bounds[0])
    last = np.maximum(upper - width, region.bounds[1])
    ramps = np.array([lower, first, last, upper])
    ramps[:2, lower < domain.bounds[0] + volume.pixel_size] -= _UNBOUNDED
    ramps[2:, upper > domain.bounds[1] - volume.pixel_size] += _UNBOUNDED
    return ramps
