"""Fits of a template from several starts, coarse to fine, of which the held-out views select one."""

import copy
import math
from collections.abc import Generator, Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from dynrecon.models.findings import measure_flat_fraction
from dynrecon.models.keyframe_model import KeyframeModel
from dynrecon.models.template_model import TemplateModel
from dynrecon.objective.terms import Objective
from dynrecon.problem.problem import Problem
from dynrecon.scans.geometry import Floats
from dynrecon.solvers.stages import Stage, StagedSolver, StepRange
from dynrecon.solvers.template import cycles, slabs, warm_start
from dynrecon.solvers.template.holdout_evaluator import HoldoutEvaluator, compute_rms
from dynrecon.solvers.template.keyframe_fit import KeyframeFit
from dynrecon.solvers.template.keyframe_plan import count_keyframe_steps, plan_keyframe_times, plan_windows
from dynrecon.solvers.template.level import Onsets
from dynrecon.solvers.template.level_factory import HOLDOUT_FRACTION, LevelFactory
from dynrecon.solvers.template.level_plan import plan_knot_times, plan_levels
from dynrecon.solvers.template.level_setup import LevelSetup
from dynrecon.solvers.template.motion_hierarchy import MotionHierarchy
from dynrecon.solvers.template.schedule import EARLY_ONSET
from dynrecon.solvers.template.selection import KEYFRAMES, is_rest_adequate, select_fits
from dynrecon.solvers.template.single_fit import SingleFit
from dynrecon.utils.storage import add_key_prefix

type Fit = SingleFit | KeyframeFit

_AT_REST = "at_rest"  # the static fit that accompanies the others in a single rotation
_LATE_ONSET = 0.6  # of the first level
_MAX_SMALL_VOXEL_COUNT = 2**18
_MIN_FLAT_FRACTION = 0.45
_PIECEWISE_OVERSAMPLING_RATIO = 4 / 3


class TemplateOptions(NamedTuple):
    """The fields of `Template`."""

    has_motion: bool
    has_change: bool
    keyframe_count: int | None
    interval_count: int | None
    slab_count: int | None


class Validation(NamedTuple):
    """The residuals of a fit that has not yet taken the held-out views."""

    evaluator: HoldoutEvaluator
    residuals: Floats


class TemplateSolver(StagedSolver):
    """Every level but the last is a trial, after which the fits that predict the held-out views worse drop out."""

    objective: Objective
    checks_residual_structure = True
    validation: Validation | None  # the selected fit's latest
    follows_flow: bool  # whether it has keyframes, or a template that may imitate a flow
    is_piecewise_constant: bool  # whether much of the sample is without texture

    def __init__(self, problem: Problem, options: TemplateOptions) -> None:
        self._problem = problem
        self._options = options._replace(has_motion=False, has_change=False) if problem.is_static else options
        self._keyframe_times = plan_keyframe_times(problem, options.keyframe_count)
        plans = plan_levels(problem)
        slabs.plan_slab_count(problem, plans[-1], options.slab_count, has_change=False)  # refuses what cannot fit
        super().__init__(sum(plan.step_count for plan in plans))

    def iterate_stages(self) -> Iterator[Stage]:
        self.validation = None
        self.is_piecewise_constant = False
        self.follows_flow = False
        self._levels = LevelFactory(self._problem, self.record_array)
        self.objective = self._levels.objective
        self._fits = self._create_fits()  # the first is the preferred one
        for index in range(int(self.record_array(lambda: slabs.count_trial_levels(self._problem, self._levels.plans)))):
            yield from self._run_trial(index)
        yield from self._run_last_level()
        self._levels.release_cache()
        if self.validation is not None:
            self.held_out_error = compute_rms(self.validation.residuals[1])

    def _create_single_fit(self, motion_onset: float, change_onset: float, signal: Floats | None = None) -> SingleFit:
        problem = self._problem
        options = self._options
        knot_times = plan_knot_times(problem, options.interval_count)
        hierarchy = MotionHierarchy(problem.volume, knot_times, problem.device, signal)
        onsets = Onsets(
            motion_onset if options.has_motion else math.inf, change_onset if options.has_change else math.inf
        )
        return SingleFit(problem, hierarchy, onsets, self.record_array)

    def _create_fits(self) -> dict[str, Fit]:
        """Whichever of a motion and a change is freed first tends to imitate the other, so both orders are tried."""
        options = self._options
        has_keyframes = len(self._keyframe_times) > 1
        keyframe_fit = KeyframeFit(self._keyframe_times, options.has_motion)
        if has_keyframes and options.keyframe_count is not None:
            return {KEYFRAMES: keyframe_fit}
        fits: dict[str, Fit] = {}
        if options.has_motion or not options.has_change:
            fits["motion"] = self._create_single_fit(EARLY_ONSET, _LATE_ONSET)
        can_compare = self._levels.is_held_out.any()
        if options.has_change and (can_compare or not fits):
            fits["change"] = self._create_single_fit(_LATE_ONSET, EARLY_ONSET)
        if can_compare and self._problem.is_single_rotation and (options.has_motion or options.has_change):
            fits[_AT_REST] = self._create_single_fit(math.inf, math.inf)
        elif options.has_change and can_compare and has_keyframes:
            fits[KEYFRAMES] = keyframe_fit
        name = warm_start.get_fit_name(self._problem.initial)
        return {name: fits[name]} if name in fits else fits

    def _run_trial(self, index: int) -> Iterator[Stage]:
        setup = self._levels.create_setup(index)
        fit_count = len(self._fits)
        progress = np.linspace(*self._levels.get_progress_range(index), fit_count + 1 + setup.is_first).tolist()
        validations = {}
        for position, (name, fit) in enumerate(list(self._fits.items())):
            validations[name] = yield from self._run_level(fit, setup, *progress[position : position + 2])
        if not setup.is_held_out.any():
            return
        if setup.is_first and self._options.has_motion and isinstance(first_fit := self._fits.get("motion"), SingleFit):
            signal = self.record_array(
                lambda: cycles.find_signal(setup, first_fit.get_model(), self._levels.training_indices)
            )
            if len(signal):
                self._fits["cycles"] = self._create_single_fit(EARLY_ONSET, _LATE_ONSET, signal)
                validations["cycles"] = yield from self._run_level(self._fits["cycles"], setup, *progress[-2:])
        residuals = {name: validation.residuals[0] for name, validation in validations.items() if validation}
        rest_residuals = residuals.pop(_AT_REST, None)
        effects = {name: fit.effects for name in residuals if isinstance(fit := self._fits[name], SingleFit)}
        names = select_fits(residuals, effects)
        if rest_residuals is not None:  # only a fine level can judge it, so a small volume waits for its last one
            is_last = index + 2 == len(self._levels.plans) and not self._is_small
            is_adequate = is_last and is_rest_adequate(rest_residuals, residuals[names[0]], effects[names[0]])
            names.insert(0 if is_adequate else len(names), _AT_REST)
        self._fits = {name: self._fits[name] for name in names}
        self.validation = validations[names[0]]

    @property
    def _is_small(self) -> bool:
        return math.prod(self._problem.volume.shape) <= _MAX_SMALL_VOXEL_COUNT

    def _run_last_level(self) -> Iterator[Stage]:
        """A small volume also gets an alternative fit, and keeps the one that predicts the held-out views better."""
        problem = self._problem
        setup = self._levels.create_setup(len(self._levels.plans) - 1)
        fit = self._get_preferred_fit()
        if problem.initial is not None:  # it may have been fitted to the held-out views
            fit.initialise_from_model(problem.initial, setup)
            setup = copy.replace(setup, holdout_step_count=0)
            _, alternative_setup = self._create_alternative(fit, setup)
            if alternative_setup.is_piecewise_constant and self._is_flat(fit):
                setup = alternative_setup
        alternative, alternative_setup = self._create_alternative(fit, setup)
        at_rest = self._fits.get(_AT_REST) if self._is_small else None
        rest_alternative = self._create_alternative(at_rest, setup)[0] if at_rest else None
        fits = {"preferred": fit, "alternative": alternative, _AT_REST: at_rest, "rest_alternative": rest_alternative}
        self._fits = {name: other for name, other in fits.items() if other}
        start, end = self._levels.get_progress_range(len(self._levels.plans) - 1)
        middle = start + (end - start) / (2 if alternative else 1)
        validation = yield from self._run_level(fit, setup, start, middle)
        if validation and at_rest and isinstance(fit, SingleFit) and not fit.effects.has_cycles:
            rest_validation = yield from self._run_level(at_rest, setup, middle, middle)
            if rest_validation and is_rest_adequate(rest_validation.residuals[0], validation.residuals[0], fit.effects):
                fit = at_rest
                alternative = rest_alternative
                validation = rest_validation
        self.validation = validation or self.validation
        self.is_piecewise_constant = self._is_flat(fit)
        # The held-out views barely show the detail that the other prior would remove from a texture.
        if validation and alternative and (self.is_piecewise_constant or not alternative_setup.is_piecewise_constant):
            alternative_validation = yield from self._run_level(alternative, alternative_setup, middle, end)
            if alternative_validation and compute_rms(alternative_validation.residuals[0]) < compute_rms(
                validation.residuals[0]
            ):
                self.validation = alternative_validation
                fit = alternative
        self.follows_flow = not isinstance(fit, SingleFit) or fit.effects.is_possibly_flow
        self._fits = {"selected": fit}

    def _is_flat(self, fit: Fit) -> bool:
        fraction = self.record_array(lambda: measure_flat_fraction(fit.get_model(), self._problem.volume))
        return bool(fraction > _MIN_FLAT_FRACTION)

    def _create_alternative(self, fit: Fit, setup: LevelSetup) -> tuple[Fit | None, LevelSetup]:
        """Return the keyframes if `fit` may imitate a flow, and otherwise `fit` with the other prior."""
        problem = self._problem
        if not self._is_small or not isinstance(fit, SingleFit):
            return None, setup
        if KEYFRAMES in self._fits and fit.effects.is_possibly_flow:
            return self._fits[KEYFRAMES], setup
        if not self.objective.extra_terms or problem.user_objective.alpha is not None:
            return None, setup
        plan = setup.plan._replace(oversampling=setup.plan.oversampling * _PIECEWISE_OVERSAMPLING_RATIO)
        return fit.copy_fit(), copy.replace(setup, plan=plan, is_piecewise_constant=True)

    def _run_level(
        self, fit: Fit, setup: LevelSetup, start: float, end: float
    ) -> Generator[Stage, None, Validation | None]:
        """Yield the stages of one fit at one level, which advance the progress from `start` to `end`.

        A last level that is solved in parts has no step at which it could be validated, so it takes all views.
        """
        problem = self._problem
        if isinstance(fit, KeyframeFit):
            setup = setup.replace_step_count(count_keyframe_steps(setup)) if setup.is_final else setup
            size = int(self.record_array(lambda: slabs.plan_window_size(problem, setup.plan)))
            part_count = len(plan_windows(len(self._keyframe_times), size))
        elif setup.is_final:
            arguments = problem, setup.plan, self._options.slab_count, fit.keeps_change(setup)
            size = part_count = int(self.record_array(lambda: slabs.plan_slab_count(*arguments)))
        else:
            size = part_count = 1
        if not setup.is_held_out.any() or (setup.is_final and part_count > 1):
            setup = copy.replace(setup, holdout_step_count=0)
        first_step = setup.holdout_step_count if setup.is_final else 0
        part_ends = iter(np.linspace(start, end, part_count + 1).tolist()[1:])
        validation = None
        for level in fit.iterate_levels(setup, size):
            if first_step:
                yield Stage(StepRange(level, range(first_step)), start + HOLDOUT_FRACTION * (end - start), False)
                validation = self._validate_fit(fit, setup)
            yield Stage(StepRange(level, range(first_step, level.steps)), next(part_ends), False)
            del level  # frees its arrays before the next part allocates its own
        return self._validate_fit(fit, setup) if setup.holdout_step_count and not setup.is_final else validation

    def _validate_fit(self, fit: Fit, setup: LevelSetup) -> Validation:
        evaluator = HoldoutEvaluator(setup)
        residuals = self.record_array(lambda: evaluator.compute_residuals(fit.get_model(), setup.plan.volume))
        return Validation(evaluator, residuals)

    def _get_preferred_fit(self) -> Fit:
        return next(iter(self._fits.values()))

    def get_shared_state(self) -> dict[str, Tensor]:
        state = self._levels.get_state()
        for name, fit in self._fits.items():
            state |= add_key_prefix(name, fit.get_state())
        return state

    def model(self) -> TemplateModel | KeyframeModel:
        model = self._get_preferred_fit().get_model()
        return model if self.is_finished else model.copy()
