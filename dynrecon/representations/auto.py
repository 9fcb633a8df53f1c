"""The default method: `Template`, and networks beside it where held-out views show that they help."""

import copy
import functools
import math
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from dynrecon.models.ensemble import EnsembleModel
from dynrecon.models.template_model import TemplateModel
from dynrecon.problem.model_protocol import Model
from dynrecon.problem.problem import Problem
from dynrecon.representations.neural_field import NeuralField
from dynrecon.representations.template import Template
from dynrecon.representations.transport import Transport
from dynrecon.scans.geometry import Floats
from dynrecon.solvers.base import Solver
from dynrecon.solvers.stages import Stage, StagedSolver, StepRange
from dynrecon.solvers.stochastic.field_solver import FieldSolver
from dynrecon.solvers.template.holdout_evaluator import compute_rms, fit_ensemble_weights
from dynrecon.solvers.template.solver import TemplateSolver

_TRIAL_STEP_COUNT = 300  # times the square root of the effort
_MIN_TRIAL_EFFORT = 0.2  # below it, the full fit of a field is about as short as a useful trial
_FIELD_STEP_COUNT = 2400
_SOLE_FIELD_STEP_COUNT = 4200  # if it is the only network
_TRANSPORT_STEP_COUNT = 2200
_CHANGE_COUNT = 4  # of a neural template
_REPEATED_FRACTION = 0.3  # of a network's steps
# Of a short field's held-out error to the template's, up to which it gets a full fit.
_MAX_TRIAL_ERROR_RATIO = 1.3
_MAX_FLOW_TRIAL_ERROR_RATIO = 2.0
_MIN_EXCESS_ERROR_RATIO = 1.1  # of a textured template's held-out error to the noise, below which nothing can be gained
_MIN_ENSEMBLE_WEIGHT = 0.2
_MAX_NETWORK_RESOLUTION = {2: 128, 3: 64}  # the networks see a detector binned to about this many cells, for a cube
_MAX_RENDERED_SIZE = {2: 256, 3: 96}  # pixels across, on which a network is projected to the held-out views
_NETWORK_COST = 1e9  # of the networks' fits, in the template's voxels times views


@dataclass(frozen=True)
class Auto:
    """The default method of `reconstruct`. docs/methods.md describes it."""

    supports_distributed: ClassVar[bool] = True
    supports_negative_values: ClassVar[bool] = True

    def start(self, problem: Problem) -> AutoSolver:
        return AutoSolver(problem)


def select_ensemble(residuals: Mapping[str, Floats]) -> dict[str, float]:
    """Return the weights that minimise the error of the models' mean, without the models whose weight is small."""
    weights = dict(zip(residuals, fit_ensemble_weights(list(residuals.values())).tolist(), strict=True))
    weakest = min(weights, key=weights.__getitem__)
    if weights[weakest] >= _MIN_ENSEMBLE_WEIGHT:
        return weights
    return select_ensemble({name: values for name, values in residuals.items() if name != weakest})


class AutoSolver(StagedSolver):
    """The result is the mean of `Template` and any networks, with the weights of `select_ensemble`."""

    choices: dict[str, float]

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        template_cost = math.prod(problem.volume.shape) * len(problem.times)
        self._template_progress = 0.5 + 0.5 * template_cost / (template_cost + _NETWORK_COST)
        super().__init__(math.ceil(_FIELD_STEP_COUNT * problem.effort))

    def iterate_stages(self) -> Iterator[Stage]:
        template = Template().start(self._problem)
        self._members: dict[str, Solver] = {"template": template}
        self.choices = {"template": 1.0}
        self.checks_residual_structure = True
        self.objective = template.objective
        yield Stage(template, self._template_progress)
        self.held_out_error = template.held_out_error
        if template.validation is not None and not self._problem.is_signed:  # a network is non-negative
            self._evaluator = template.validation.evaluator
            self._residuals = {"template": template.validation.residuals}
            yield from self._iterate_networks(template)

    def _iterate_networks(self, template: TemplateSolver) -> Iterator[Stage]:
        """Networks gain slowly. So they get a full fit only if a short one helps, or if the sample suits them."""
        model = template.model()
        has_motion = not isinstance(model, TemplateModel) or bool(model.motion.coefficients.any())
        if not has_motion and not template.is_piecewise_constant:
            return
        problem = self._problem.bin_detector(self._problem.compute_max_resolution(_MAX_NETWORK_RESOLUTION))
        is_representable = template.is_piecewise_constant and problem.geometry == self._problem.geometry
        has_transport = is_representable and not template.follows_flow
        problem = copy.replace(problem, effort=1.0, initial=None)
        effort = self._problem.effort
        progress = np.linspace(self._template_progress, 1, 1 + has_motion + has_transport).tolist()
        if has_motion and not is_representable and effort >= _MIN_TRIAL_EFFORT:
            held_out_error = compute_rms(self._residuals["template"][1])
            if not template.is_piecewise_constant and held_out_error < _MIN_EXCESS_ERROR_RATIO * self._problem.noise:
                return
            trial = NeuralField(steps=math.ceil(_TRIAL_STEP_COUNT * effort**0.5))
            solver = trial.create_field_solver(self._exclude_held_out(problem))
            yield Stage(solver, self._template_progress)
            self._update_ensemble("field", solver)
            field_error, template_error = (compute_rms(self._residuals[name][0]) for name in ("field", "template"))
            max_ratio = _MAX_FLOW_TRIAL_ERROR_RATIO if template.follows_flow else _MAX_TRIAL_ERROR_RATIO
            if field_error > max_ratio * template_error:
                return
        field = None
        if has_motion:
            step_count = _FIELD_STEP_COUNT if has_transport else _SOLE_FIELD_STEP_COUNT
            options = NeuralField(steps=math.ceil(step_count * effort))
            field = yield from self._fit_network("field", options.create_field_solver, problem, *progress[:2])
        if has_transport:
            change_count = _CHANGE_COUNT if isinstance(model, TemplateModel) and model.change else 0
            transport = Transport(steps=math.ceil(_TRANSPORT_STEP_COUNT * effort), changes=change_count)
            create_solver = functools.partial(transport.create_template_solver, initial_fit=field)
            yield from self._fit_network("transport", create_solver, problem, *progress[-2:])

    def _exclude_held_out(self, problem: Problem) -> Problem:
        return copy.replace(problem, views=np.setdiff1d(problem.views, self._evaluator.views))

    def _fit_network(
        self, name: str, create_solver: Callable[[Problem], FieldSolver], problem: Problem, start: float, end: float
    ) -> Generator[Stage, None, FieldSolver]:
        """Fit without the held-out views, and then repeat the last steps with them. Return the first solver."""
        solver = create_solver(self._exclude_held_out(problem))
        yield Stage(solver, end - (end - start) * _REPEATED_FRACTION / (1 + _REPEATED_FRACTION))
        self._update_ensemble(name, solver)
        if name in self.choices:
            first_step = solver.block_size * math.floor((1 - _REPEATED_FRACTION) * solver.steps / solver.block_size)
            self._members[name] = final_solver = create_solver(problem)
            final_solver.restore_state(first_step, {key: value.cpu().numpy() for key, value in solver.state().items()})
            yield Stage(StepRange(final_solver, range(first_step, solver.steps)), end)
        return solver

    def _update_ensemble(self, name: str, solver: FieldSolver) -> None:
        """Add `solver` as a candidate, and select the ensemble among it and the present members."""
        volume = self._problem.volume
        volume = volume.resampled(min(2 * max(volume.shape), _MAX_RENDERED_SIZE[volume.ndim]))
        self._members[name] = solver
        self._residuals = {key: self._residuals[key] for key in {"template": 0, **self.choices}}
        self._residuals[name] = self.record_array(lambda: self._evaluator.compute_residuals(solver.model(), volume))
        self.choices = select_ensemble({key: values[0] for key, values in self._residuals.items()})
        self.held_out_error = compute_rms(
            np.sum([weight * self._residuals[key][1] for key, weight in self.choices.items()], 0)
        )
        self.objective = self._members[max(self.choices, key=self.choices.__getitem__)].objective
        # A network in 3D would take longer to render for that check than to fit.
        self.checks_residual_structure = volume.ndim == 2 or list(self.choices) == ["template"]
        self.resolution = None if "template" in self.choices else solver.problem.resolution

    def model(self) -> Model:
        members = tuple(self._members[name].model() for name in self.choices)
        if len(members) == 1:
            return members[0]
        weights = tuple(self.choices.values())
        return EnsembleModel(members, weights, int(np.argmax(weights)))
