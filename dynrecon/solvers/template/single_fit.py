"""The fit of one template, from level to level."""

import copy
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from dynrecon.models.findings import MIN_CHANGE, measure_motion_extent
from dynrecon.models.template_model import TemplateModel, allocate_voxels
from dynrecon.problem.model_protocol import Model
from dynrecon.problem.problem import Problem
from dynrecon.solvers.stages import Recorder
from dynrecon.solvers.template import slabs, warm_start
from dynrecon.solvers.template.change_optimiser import create_zero_change
from dynrecon.solvers.template.layout import LevelLayout, make_initial_layout, plan_layout
from dynrecon.solvers.template.level import Onsets, TemplateLevel
from dynrecon.solvers.template.level_setup import LevelSetup
from dynrecon.solvers.template.motion_hierarchy import MotionHierarchy
from dynrecon.solvers.template.selection import Effects

_MAX_UNPRUNED_VOXEL_COUNT = 2**23  # a larger last level has no arrays for a change that the one before did not find
_CHANGE_SIGNIFICANCE = 2.0  # in units of a voxel's noise, after the priors have shrunk the change
_MIN_MASS = 1e-9
_CPU = torch.device("cpu")


class SingleFit:
    """One template, whose motion and change become free at the `onsets` of the first level."""

    def __init__(self, problem: Problem, hierarchy: MotionHierarchy, onsets: Onsets, record_array: Recorder) -> None:
        self._problem = problem
        self._hierarchy = hierarchy
        self._onsets = onsets
        self._record_array = record_array
        self._model: TemplateModel | None = None  # None while a whole level holds the arrays
        self._level: TemplateLevel | None = None
        self.effects = Effects()  # after the latest level
        self._motion_extent = math.inf

    @property
    def _is_dynamic(self) -> bool:
        return math.isfinite(min(self._onsets))

    def copy_fit(self) -> SingleFit:
        """Return a fit that continues independently. A level never modifies the model that it starts from."""
        other = copy.copy(self)
        other._hierarchy = copy.deepcopy(self._hierarchy)
        return other

    def get_model(self) -> TemplateModel:
        """Return the model, whose arrays the later steps modify."""
        if self._model is not None:
            return self._model
        assert self._level is not None
        return self._level.model()

    def get_state(self) -> dict[str, Tensor]:
        """Return what is not in the state of the running level."""
        state = self._hierarchy.get_state()
        if self._model is not None:
            state |= {f"arrays/{index}": array for index, array in enumerate(self._model.arrays)}
            state["motion"] = self._model.motion.coefficients
            if self._model.motion.signal is not None:
                state["model_signal"] = self._model.motion.signal
        return state

    def _record_layout(self, create_layout: Callable[[], LevelLayout]) -> LevelLayout:
        ranks = self._problem.ranks
        return LevelLayout.from_array(self._record_array(lambda: ranks.run_on_first(create_layout).to_tensor().numpy()))

    @torch.no_grad()
    def _start_model(self, setup: LevelSetup, device: torch.device) -> tuple[LevelLayout, TemplateModel]:
        """Return the layout of a level, and the model from which that level starts."""
        previous, self._model = self._model, None
        if previous is None:
            motion = self._hierarchy.compose_motion(1)
            layout = make_initial_layout(setup.plan, self._is_dynamic, motion)
            voxels = allocate_voxels(layout.template_volume, device)
            change = create_zero_change(voxels) if math.isfinite(self._onsets.change) else None
            conserves_mass = setup.objective.conserves_mass
            model = TemplateModel(layout.template_volume, voxels, motion, conserves_mass, setup.problem.support, change)
            is_motion_first = self._onsets.motion < self._onsets.change and motion.signal is None
            if setup.problem.coarse_model is None or not is_motion_first:
                return layout, model
            self._model = model
            self.initialise_from_model(setup.problem.coarse_model, setup)
            previous, self._model = self.get_model(), None
        if not self.keeps_change(setup):
            previous = copy.replace(previous, change=None)
        layout = self._record_layout(lambda: plan_layout(setup.plan, previous, self._is_dynamic))
        return layout, (previous if previous.voxels.device == device else previous.copy_to(device)).resample(
            layout.template_volume
        )

    def _get_onsets(self, setup: LevelSetup) -> Onsets:
        return (
            self._onsets if setup.is_first else Onsets(*(onset if math.isinf(onset) else 0.0 for onset in self._onsets))
        )

    def keeps_change(self, setup: LevelSetup) -> bool:
        """Return whether the level of `setup` has arrays for a change in place."""
        is_prunable = setup.is_final and math.prod(setup.plan.volume.shape) > _MAX_UNPRUNED_VOXEL_COUNT
        return math.isfinite(self._onsets.change) and (self.effects.change > 0 or not is_prunable)

    def iterate_levels(self, setup: LevelSetup, slab_count: int) -> Iterator[TemplateLevel]:
        """Yield the level of `setup`, or one for each of its slabs. The caller runs each before it takes the next."""
        setup = copy.replace(
            setup, expects_change=setup.is_final and self.effects.change > 0, motion_extent=self._motion_extent
        )
        if slab_count > 1:
            yield from self._iterate_slabs(setup, slab_count)
        else:
            yield from self._iterate_whole_level(setup)
        self.effects = Effects(*self._record_array(lambda: self._measure_effects(setup)).tolist())
        self._motion_extent = (
            self.effects.motion * setup.plan.volume.pixel_size if self.effects.has_motion else math.inf
        )
        if setup.is_final and not self.effects.change:
            self._model = copy.replace(self.get_model(), change=None)

    def _measure_effects(self, setup: LevelSetup) -> Effects:
        """Return what the fit has found by the end of the level of `setup`."""
        model = self.get_model()
        volume = setup.plan.volume
        motion = measure_motion_extent(model, model.motion.domain) / volume.pixel_size
        if model.change is None:
            return Effects(motion, model.motion.signal is not None)
        amounts = model.render_array(model.change.amounts, volume, 0.5).abs_()
        mass = float(model.render_array(model.voxels, volume, 0.5).abs_().sum())
        is_significant = float(amounts.max()) > max(MIN_CHANGE, _CHANGE_SIGNIFICANCE * setup.plan.voxel_noise)
        change = float(amounts.sum()) / max(mass, _MIN_MASS) * is_significant
        return Effects(motion, model.motion.signal is not None, change)

    def _iterate_whole_level(self, setup: LevelSetup) -> Iterator[TemplateLevel]:
        self._level = TemplateLevel(
            setup, *self._start_model(setup, setup.problem.device), self._hierarchy, self._get_onsets(setup)
        )
        yield self._level
        self._finish_level()

    def _finish_level(self) -> TemplateModel:
        assert self._level is not None
        level, self._level = self._level, None
        if level.sparsity is not None:
            level.sparsity.clear_insignificant()
        model = level.model()
        self._model = self._model or model
        return model

    def _iterate_slabs(self, setup: LevelSetup, slab_count: int) -> Iterator[TemplateLevel]:
        problem = setup.problem
        whole_layout, model = self._start_model(setup, _CPU)
        lattice_count = self._hierarchy.count_levels(setup.plan.volume) if math.isfinite(self._onsets.motion) else 1
        with torch.no_grad():
            model = copy.replace(model, motion=self._hierarchy.compose_motion(lattice_count).copy_to(_CPU))
        self._model = model
        for index in range(slab_count):
            core = slabs.get_core(model.volume, index, slab_count)
            layout = self._record_layout(lambda: slabs.plan_slab_layout(problem, setup.plan, whole_layout, model, core))  # noqa: B023
            self._hierarchy.set_coefficients(lattice_count, model.motion.coefficients.to(problem.device))
            slab = slabs.extract_slab(model, layout.template_volume, problem.device)
            self._level = TemplateLevel(setup, layout, slab, self._hierarchy, self._get_onsets(setup))
            del slab
            yield self._level
            slabs.insert_core(model, self._finish_level(), core)

    @torch.no_grad()
    def initialise_from_model(self, initial: Model, setup: LevelSetup) -> None:
        """Replace the image with that of `initial`, and the motion if it has any."""
        model = self.get_model()
        motion = model.motion
        if (
            math.isfinite(self._onsets.motion)
            and motion.signal is None
            and warm_start.has_motion(initial, motion.domain)
        ):
            lattice_count = self._hierarchy.count_levels(setup.plan.volume)
            motion = self._hierarchy.compose_motion(lattice_count)
            self._hierarchy.set_coefficients(lattice_count, warm_start.fit_coefficients(initial, motion))
            motion = self._hierarchy.compose_motion(lattice_count)
        volume = make_initial_layout(setup.plan, self._is_dynamic).template_volume
        model = copy.replace(model.resample(volume), motion=motion)
        time = warm_start.get_reference_time(motion)
        voxels = warm_start.sample_voxels(initial, volume, time, setup.problem.device)
        if model.change is not None and warm_start.is_unchanging_template(initial):
            model = copy.replace(model, change=create_zero_change(voxels))
            self.effects = self.effects._replace(change=0.0)
        if model.change is not None:
            voxels += voxels - model.change.apply_reference(voxels, voxels.new_tensor(time))
        self._model = copy.replace(model, voxels=voxels)
