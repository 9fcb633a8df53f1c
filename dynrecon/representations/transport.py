"""A neural template that is advected by a neural velocity, and may also change over time."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from dynrecon.models.field_model import MOTION_NETWORK_NAMES, FieldModel
from dynrecon.models.transport_model import TransportModel
from dynrecon.networks.architecture import LAYERS, Architecture
from dynrecon.objective import sampled
from dynrecon.objective.default_weights import DEFAULT_WEIGHTS
from dynrecon.problem.problem import Problem
from dynrecon.projection.rendering import Field
from dynrecon.representations.motion_statistics import MotionStatistics
from dynrecon.representations.neural_field import (
    NeuralField,
    estimate_relative_resolution,
    get_time_architecture,
    limit_resolution,
)
from dynrecon.solvers.stages import Stage, StagedSolver
from dynrecon.solvers.stochastic.field_solver import FieldSolver
from dynrecon.solvers.stochastic.solver import Tensors
from dynrecon.utils.validation import validate_choice, validate_integer

_DEFAULT_STEP_COUNT = 3600
_INITIAL_FIT_STEP_RATIO = 0.5  # relative to the template's step count
_TEMPLATE_S0 = 3.0  # lower than a field's, since a template has less to represent and would overfit the noise
# The lattice on which the velocity is sampled for advection: cells across, and time intervals.
_SINGLE_BODY_CELL_COUNT = {2: 16, 3: 8}
_SEPARATE_BODIES_CELL_COUNT = {2: 28, 3: 14}
_TIMES_PER_INTERVAL = 4
_MIN_INTERVAL_COUNT = 16
_MAX_INTERVAL_COUNT = {2: 48, 3: 24}
# The motion networks start from the initial fit, so they get a lower learning rate and skip part of the schedule.
_MOTION_LEARNING_RATE_FACTOR = 0.3
_SCHEDULE_OFFSET = 0.3
_KEY_BOUNDARY_OFFSET = 1e-4  # in time


@dataclass(frozen=True)
class Transport:
    """A short `NeuralField` fit estimates the motion. A template and the motion are then fitted jointly.

    docs/methods.md describes each option.
    """

    supports_distributed: ClassVar[bool] = True

    layer: str = "trident"
    keys: int | None = None
    changes: int = 3
    motion: bool = True
    steps: int | None = None
    tuned: bool = True

    def __post_init__(self) -> None:
        validate_choice("layer", self.layer, LAYERS)
        validate_choice("motion", self.motion, (True, False))
        object.__setattr__(self, "changes", validate_integer("changes", self.changes, min_value=0))
        for name in "keys", "steps":
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, validate_integer(name, value))

    def start(self, problem: Problem) -> TransportSolver | TwoStageSolver:
        problem = limit_resolution(problem)
        if self.motion and not problem.is_static:
            return TwoStageSolver(self, problem)
        return self.create_template_solver(problem)

    def get_field_options(self, step_count: int) -> NeuralField:
        return NeuralField(layer=self.layer, steps=step_count, tuned=self.tuned)

    def create_template_solver(self, problem: Problem, initial_fit: FieldSolver | None = None) -> TransportSolver:
        """Return a solver for a new template, which starts with the motion of `initial_fit` or else has none."""
        field_options = self.get_field_options(self.steps or _DEFAULT_STEP_COUNT)
        model = self._create_model(problem, field_options.get_architectures(problem)["image"], initial_fit)

        default_objective = DEFAULT_WEIGHTS["transport" if initial_fit else "static_transport"]
        objective = problem.user_objective.fill_defaults(default_objective.scale_weights(problem.regularisation_scale))

        config = field_options.get_training_config(problem)
        motion_learning_rate = _MOTION_LEARNING_RATE_FACTOR * config.motion_learning_rate
        config = config._replace(motion_learning_rate=motion_learning_rate, schedule_offset=_SCHEDULE_OFFSET)
        return TransportSolver(problem, objective, model, config, initial_fit.edge_map if initial_fit else None)

    def _create_model(
        self, problem: Problem, field_architecture: Architecture, initial_fit: FieldSolver | None
    ) -> TransportModel:
        ndim = problem.volume.ndim
        key_count = 1
        cell_count = _SINGLE_BODY_CELL_COUNT[ndim]
        if initial_fit:
            statistics = MotionStatistics(initial_fit)
            key_count = self.keys or statistics.select_key_count()
            if statistics.has_separate_bodies():
                cell_count = _SEPARATE_BODIES_CELL_COUNT[ndim]

        change_count = 0 if problem.is_static else self.changes
        space_bandwidth = 0.72 * estimate_relative_resolution(problem) ** 0.5
        time_bandwidth = 0.0 if key_count == 1 else 0.5
        bandwidths = (*[space_bandwidth] * ndim, time_bandwidth)
        architectures = {
            "image": copy.replace(
                field_architecture, bandwidths=bandwidths, output_count=1 + change_count, s0=_TEMPLATE_S0
            )
        }
        if change_count:
            architectures["change"] = get_time_architecture(change_count)
        if initial_fit:
            architectures |= {name: initial_fit.networks.architectures[name] for name in MOTION_NETWORK_NAMES}

        model = TransportModel.create_initial(
            architectures,
            problem,
            mass=problem.user_objective.conserves_mass,
            cells=cell_count,
            intervals=_select_interval_count(problem, key_count),
            keys=key_count,
        )
        if initial_fit:
            for name in MOTION_NETWORK_NAMES:
                model.networks[name].load_state_dict(initial_fit.networks.networks[name].state_dict())
        return model


def _select_interval_count(problem: Problem, key_count: int) -> int:
    """Return the count of time intervals for advection, which is a multiple of `2 * key_count`."""
    target_count = len(np.unique(problem.times)) / _TIMES_PER_INTERVAL
    target_count = min(max(target_count, _MIN_INTERVAL_COUNT), _MAX_INTERVAL_COUNT[problem.volume.ndim])
    return 2 * key_count * math.ceil(target_count / 2 / key_count)


class TransportSolver(FieldSolver):
    """In material coordinates, the flow term is the template's change in time plus its jumps between keys."""

    networks: TransportModel
    has_pretrained_motion = True

    def estimate_terms(self, batch: Tensors) -> Tensors:
        functions = self.networks.get_functions(self.config.use_fused_kernels)
        spacing = self.config.spacing
        full_collocation = sampled.Collocation.from_batch(batch)
        collocation = full_collocation.subsample_points(2)
        endpoints = torch.cat(collocation.get_difference_endpoints(spacing.image))
        template_samples = functions.sample_template(endpoints)
        times = endpoints[:, -1:]
        values = functions.mix_channels(*template_samples, times)[:, 0]

        terms = self.estimate_data_terms(functions.sample_image, batch)
        terms["tv_image"] = sampled.estimate_image_variation(collocation, values.chunk(2), spacing.image)
        terms |= self.estimate_user_terms(functions.sample_image, functions.velocity, full_collocation)
        if self.problem.is_static:
            return terms

        terms["flow"] = values.new_zeros(())
        if "change" in self.networks.architectures:
            later_values = functions.mix_channels(*template_samples, times + spacing.time)[:, 0]
            changes = (later_values - values).abs().view(2, -1).mean(0)
            terms["flow"] = collocation.estimate_mean(changes, spacing.time)
        if (key_count := self.networks.layout["keys"]) > 1:
            terms["flow"] = terms["flow"] + _estimate_key_jumps(functions.sample_image, collocation, key_count)
        if functions.velocity is None:
            return terms

        velocity_terms, _ = sampled.estimate_velocity_terms(
            functions.velocity, collocation, collocation, spacing, self.objective.get_term_weights()
        )
        return terms | velocity_terms


def _estimate_key_jumps(image: Field, collocation: sampled.Collocation, key_count: int) -> Tensor:
    """Return the mean absolute jump of `image`, summed over the time boundaries between consecutive keys."""
    boundary_count = key_count - 1
    boundary_times = ((collocation.points[:, -1:] * boundary_count).floor() + 1) / key_count
    point_pairs = torch.stack(
        [
            torch.cat([collocation.points[:, :-1], boundary_times + offset], 1)
            for offset in (-_KEY_BOUNDARY_OFFSET, _KEY_BOUNDARY_OFFSET)
        ]
    )
    jumps = image(point_pairs).diff(dim=0).abs().flatten()
    return boundary_count * collocation.estimate_mean(jumps)


class TwoStageSolver(StagedSolver):
    """Runs the initial `NeuralField` fit, and then the template's."""

    def __init__(self, options: Transport, problem: Problem) -> None:
        self.options = options
        self.problem = problem
        template_step_count = options.steps or _DEFAULT_STEP_COUNT
        field_options = options.get_field_options(math.ceil(template_step_count * _INITIAL_FIT_STEP_RATIO))
        self.current_solver = field_options.create_field_solver(problem)
        super().__init__(self.current_solver.steps + math.ceil(problem.effort * template_step_count))

    def iterate_stages(self) -> Iterator[Stage]:
        self.objective = self.current_solver.objective
        yield Stage(self.current_solver, self.current_solver.steps / self.steps)
        self.current_solver = self.options.create_template_solver(self.problem, self.current_solver)
        self.objective = self.current_solver.objective
        yield Stage(self.current_solver, 1.0)

    def model(self) -> FieldModel:
        return self.current_solver.model()
