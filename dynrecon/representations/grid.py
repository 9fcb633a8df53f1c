"""The image and the velocity as arrays, solved alternately by PDHG (Burger, Dirks and Schönlieb, 2018)."""

import copy
import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from dynrecon.models.frames import Frames
from dynrecon.objective.default_weights import DEFAULT_WEIGHTS
from dynrecon.objective.terms import Objective
from dynrecon.problem.frame_selection import get_grid_frame_count
from dynrecon.problem.holdout import split_problem
from dynrecon.problem.problem import Problem
from dynrecon.problem.size_estimates import estimate_grid_bytes
from dynrecon.projection.external import PROJECTORS
from dynrecon.scans.calibration.sinogram import compute_total_rotation
from dynrecon.scans.geometry import Floats
from dynrecon.solvers.base import Solver
from dynrecon.solvers.pdhg.resolution_level import ResolutionLevel, scale_default_alpha
from dynrecon.solvers.pdhg.sampled_terms import estimate_sampled_term_bytes, select_sampled_terms
from dynrecon.utils.memory import check_memory
from dynrecon.utils.validation import validate_choice, validate_float, validate_integer

# The flow term is quadratic below this change between frames. Alternating minimisation would stall at an L1 kink.
_HUBER_THRESHOLD = 0.05
_DEFAULT_ALTERNATION_COUNT = 25  # at each resolution level
_DEFAULT_ITERATION_COUNT = 15  # in each alternation
_FINAL_ITERATION_MULTIPLIER = 3
_WARM_START_ITERATION_MULTIPLIER = 4  # in the first step, whose duals start at 0 and so perturb the initial image
_INITIAL_ALPHA_MULTIPLIER = 3  # the initial motion is easier to estimate from a smoother image
_ITERATIONS_PER_STEP_WITHOUT_MOTION = 50
_MIN_ITERATION_COUNT_WITHOUT_MOTION = 85
_MAX_ITERATION_COUNT_WITHOUT_MOTION = 400
# Without motion, the frames of a static scan or of a single turn are nearly one image, which all the views constrain.
_MAX_SINGLE_IMAGE_HALF_TURN_COUNT = 2.5
_SINGLE_IMAGE_MIN_ITERATION_COUNT = 200
_SINGLE_IMAGE_DATA_STEP_MULTIPLIER = 2.5
_MIN_LEVEL_SIZE = 12  # pixels across
_MIN_PREVIEW_SIZE = {2: 256, 3: 64}  # an effort below 1 also reduces the pixels across, down to this count


@dataclass(frozen=True)
class Grid:
    """Arrays and finite differences. With `motion=False` the velocity is 0, which gives space-time TV.

    docs/methods.md describes each option.
    """

    supports_negative_values: ClassVar[bool] = True
    motion: bool = True
    frames: int | None = None
    scheme: str = "warped"
    batches: int | None = None
    alternations: int | None = None
    iterations: int | None = None
    tolerance: float = 1e-4
    precise: bool | None = None
    projector: str | None = None

    def __post_init__(self) -> None:
        validate_choice("motion", self.motion, (True, False))
        validate_choice("precise", self.precise, (True, False, None))
        validate_choice("projector", self.projector, PROJECTORS)
        validate_choice("scheme", self.scheme, ("warped", "published"))
        for name in "frames", "batches", "alternations", "iterations":
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, validate_integer(name, value))
        object.__setattr__(self, "tolerance", validate_float("tolerance", self.tolerance, min_value=0))

    @classmethod
    def published(cls, **changes: Any) -> Grid:
        """Return the published scheme: the flow term linearised about zero velocity, one level, and one batch."""
        return copy.replace(cls(scheme="published", batches=1, alternations=10, iterations=500), **changes)

    def start(self, problem: Problem) -> GridSolver:
        return GridSolver(self, problem)


def select_frame_times(problem: Problem, frame_count: int | None, has_motion: bool = True) -> Floats:
    """Return `frame_count` quantiles of the scan's distinct times. docs/methods.md gives the default count."""
    times = np.unique(problem.times)
    if frame_count is None:
        frame_count = min(get_grid_frame_count(times, problem.volume, has_motion), _get_max_frame_count(problem))
    if len(times) == 1 or frame_count == 1:
        return times[:1]
    return np.interp(np.linspace(0, len(times) - 1, frame_count), np.arange(len(times)), times)


def _get_max_frame_count(problem: Problem) -> int:
    """Return the frame count that the rotation supports: 2 for a half turn, 8 for a turn, and 32 for two turns.

    Each frame covers a narrow range of angles, and depends on other half turns for the rest.
    """
    if problem.prior_view_count:  # the prior image provides all the angles
        return len(problem.times)
    return max(2, round(2 * _count_half_turns(problem) ** 2))


def _count_half_turns(problem: Problem) -> float:
    return compute_total_rotation(problem.angles[np.argsort(problem.times, kind="stable")]) / np.pi


class Alternation(NamedTuple):
    """The parameters of one solver step."""

    level_size: int  # pixels across
    iteration_count: int
    continuation_progress: float  # from 0 to 1; at 1, all the views and the unmodified objective are used

    @property
    def is_final_stage(self) -> bool:
        return self.continuation_progress == 1


class GridSolver(Solver):
    objective: Objective

    def __init__(self, options: Grid, problem: Problem) -> None:
        self.options = options
        self.problem = problem
        self.frame_times = select_frame_times(problem, options.frames, options.motion)
        is_warped = options.scheme == "warped"
        self.has_motion = options.motion and len(self.frame_times) > 1
        self.uses_continuation = self.has_motion and is_warped
        is_single_turn = _count_half_turns(problem) < _MAX_SINGLE_IMAGE_HALF_TURN_COUNT
        self.is_single_image = not self.has_motion and (problem.is_static or is_single_turn)

        default_objective = self._get_default_objective().scale_weights(problem.regularisation_scale)
        self.objective = problem.user_objective.fill_defaults(default_objective)
        sampled_terms = select_sampled_terms(self.objective, problem, self.has_motion)
        required_bytes = estimate_grid_bytes(problem.size, len(self.frame_times), problem.volume, self.has_motion)
        required_bytes += estimate_sampled_term_bytes(sampled_terms, len(self.frame_times), problem.volume)
        check_memory(problem.device, required_bytes, "Grid", "Use fewer frames or pixels, or the default method.")

        self.schedule = self._build_schedule() if self.has_motion else self._build_schedule_without_motion()
        self.steps = len(self.schedule)
        self.resolution = self.schedule[-1].level_size
        self.split = split_problem(problem) if self.uses_continuation else None
        self.level = ResolutionLevel(
            self.split.training if self.split else problem,
            self.frame_times,
            self.schedule[0].level_size,
            self.has_motion,
            is_warped,
            options.batches,
            PROJECTORS[options.projector],
            sampled_terms,
            _SINGLE_IMAGE_DATA_STEP_MULTIPLIER if self.is_single_image else 1.0,
        )
        if problem.initial is not None:
            self.level.initialise_from_model(problem.initial)
        self.is_in_final_stage = False

    def _get_default_objective(self) -> Objective:
        name = "grid" if self.uses_continuation else "published_grid" if self.has_motion else "static_grid"
        weights = DEFAULT_WEIGHTS["single_turn_grid" if self.is_single_image else name]
        return scale_default_alpha(weights, self.problem)

    def _build_schedule(self) -> list[Alternation]:
        alternation_count = math.ceil(self.problem.effort * (self.options.alternations or _DEFAULT_ALTERNATION_COUNT))
        iteration_count = self.options.iterations or _DEFAULT_ITERATION_COUNT
        if not self.uses_continuation:
            return [Alternation(max(self.problem.volume.shape), iteration_count, 1.0)] * alternation_count
        level_sizes = self._select_level_sizes()
        step_sizes = [size for size in level_sizes for _ in range(alternation_count)]
        continuation = [
            Alternation(size, iteration_count, index / len(step_sizes)) for index, size in enumerate(step_sizes)
        ]
        if self._has_initial_motion(level_sizes[0]):  # the coarse levels would discard its detail
            continuation = continuation[-alternation_count:]
            continuation[0] = continuation[0]._replace(
                iteration_count=_WARM_START_ITERATION_MULTIPLIER * iteration_count
            )
        final_alternation = Alternation(level_sizes[-1], _FINAL_ITERATION_MULTIPLIER * iteration_count, 1.0)
        return continuation + [final_alternation] * math.ceil(alternation_count / 4)

    def _has_initial_motion(self, level_size: int) -> bool:
        initial = self.problem.initial
        volume = self.problem.volume.resampled(level_size)
        return initial is not None and any(initial.velocity(volume, float(time)).any() for time in self.frame_times)

    def _select_level_sizes(self) -> list[int]:
        """Return the pixels across each resolution level, from coarse to fine."""
        volume = self.problem.volume
        finest_size = max(volume.shape)
        if self.problem.support is None:  # the boundary of a support needs the full resolution
            preview_size = round(finest_size * self.problem.effort ** (1 / volume.ndim))
            finest_size = min(finest_size, max(_MIN_PREVIEW_SIZE[volume.ndim], preview_size))
        level_sizes = [finest_size]
        while level_sizes[0] >= 2 * _MIN_LEVEL_SIZE:
            level_sizes.insert(0, math.ceil(level_sizes[0] / 2))
        return level_sizes

    def _build_schedule_without_motion(self) -> list[Alternation]:
        problem = self.problem
        # Convergence is slower at a higher resolution, and with many views in batches.
        default_count = max(8.5 * len(problem.times) ** 0.5, 1.3 * problem.resolution)
        min_count = _SINGLE_IMAGE_MIN_ITERATION_COUNT if self.is_single_image else _MIN_ITERATION_COUNT_WITHOUT_MOTION
        default_count = np.clip(default_count, min_count, _MAX_ITERATION_COUNT_WITHOUT_MOTION)
        total_count = math.ceil(problem.projection_effort * (self.options.iterations or int(default_count)))
        return [
            Alternation(max(problem.volume.shape), min(_ITERATIONS_PER_STEP_WITHOUT_MOTION, total_count - start), 1.0)
            for start in range(0, total_count, _ITERATIONS_PER_STEP_WITHOUT_MOTION)
        ]

    def seek(self, steps: int) -> None:
        """Switch to the resolution level and the stage of step index `steps - 1`."""
        alternation = self.schedule[steps - 1]
        if alternation.level_size != max(self.level.volume.shape):
            self.level = self.level.create_finer_level(alternation.level_size)
        if alternation.is_final_stage and not self.is_in_final_stage:
            is_precise = self.uses_continuation if self.options.precise is None else self.options.precise
            if is_precise or self.split:
                self.level.start_final_stage(self.problem, is_precise)
            self.is_in_final_stage = True

    def step(self, index: int) -> dict[str, float]:
        alternation = self.schedule[index]
        iteration_count = alternation.iteration_count
        seed = [self.problem.seed, index]
        if self.split and alternation.is_final_stage and not self.is_in_final_stage:
            self._validate_motion(self.split.held_out, 8 * iteration_count // 3, seed)
        self.seek(index + 1)

        objective = self.objective
        if self.uses_continuation:
            alpha_multiplier = _INITIAL_ALPHA_MULTIPLIER ** (1 - alternation.continuation_progress)
            objective = copy.replace(objective, alpha=(objective.alpha or 0) * alpha_multiplier)
        is_motion_rejected = self.uses_continuation and self.is_in_final_stage and not self.level.velocity.any()
        huber_threshold = _HUBER_THRESHOLD if self.uses_continuation and not is_motion_rejected else 0.0
        tolerance = self.options.tolerance
        if self.has_motion and index > 0 and not is_motion_rejected:
            self.level.solve_velocity(objective, iteration_count, huber_threshold, tolerance)
        has_image_converged = self.level.solve_image(objective, iteration_count, huber_threshold, tolerance, seed)
        self.converged = has_image_converged and not self.has_motion
        return self.level.compute_terms()

    def _validate_motion(self, held_out_problem: Problem, iteration_count: int, seed: list[int]) -> None:
        """Keep the velocity only if it predicts the held-out views better than a zero velocity does.

        An unconstrained velocity can fit a change in place with a spurious flow, which distorts the image.
        """
        level = self.level
        _, _, held_out_weights = level.get_binned_measurements(held_out_problem)
        error_with_motion = level.data_term.compute_value(level.image, held_out_weights)
        saved_image = level.image.clone()
        saved_velocity = level.velocity.clone()
        level.velocity.zero_()
        level.solve_image(self.objective, iteration_count, 0.0, self.options.tolerance, seed)
        error_without_motion = level.data_term.compute_value(level.image, held_out_weights)
        if error_with_motion < error_without_motion:
            level.image.copy_(saved_image)
            level.velocity.copy_(saved_velocity)

    def state(self) -> dict[str, Tensor]:
        return self.level.get_state()

    def model(self) -> Frames:
        images = self.level.image[:, 0].clone()
        velocities = self.level.velocity.clone() if self.has_motion else None
        return Frames(self.level.volume, self.frame_times, images, velocities)
