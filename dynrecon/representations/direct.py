"""Baselines without a motion model: filtered backprojection and SIRT, static or in a sliding window."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import Tensor

from dynrecon.models.frames import Frames
from dynrecon.objective.terms import Objective
from dynrecon.problem.problem import Problem
from dynrecon.projection.fbp import FILTERS, reconstruct_fbp
from dynrecon.projection.projector import Projector
from dynrecon.projection.sirt import SirtIteration
from dynrecon.scans.geometry import Floats
from dynrecon.solvers.base import Solver
from dynrecon.solvers.pdhg.graph_cache import benefits_from_graphs, create_graphed_step
from dynrecon.utils.errors import FitWarning, InputError
from dynrecon.utils.memory import check_memory
from dynrecon.utils.validation import validate_choice, validate_integer

_FRAMES_PER_WINDOW = 4
_SMALL_TIME_STEP_COUNT = 100  # up to this count, each time step gets a frame however wide the window is
_TIME_TOLERANCE = 1e-9
_FLOAT32_BYTES = 4
_PROJECTION_COPY_COUNT = 5
_TEMPORARY_IMAGE_COUNT = 5


@dataclass(frozen=True)
class _WindowedMethod:
    """Each frame uses the `window` views nearest in time, or all views if `window` is None."""

    window: int | None = None

    def __post_init__(self) -> None:
        if self.window is not None:
            object.__setattr__(self, "window", validate_integer("window", self.window))


@dataclass(frozen=True)
class FBP(_WindowedMethod):
    """Filtered backprojection, which in a cone beam is FDK. `filter` is "ramp", "shepp-logan" or "hann"."""

    supports_negative_values: ClassVar[bool] = True
    filter: str = "ramp"

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_choice("filter", self.filter, FILTERS)

    def start(self, problem: Problem) -> WindowSolver:
        if (data := problem.user_objective.data) is not None:
            raise InputError(f"FBP cannot take the data term {type(data).__name__}. Use SIRT, or omit data.")
        if problem.initial is not None:
            raise InputError("FBP is not iterative, so it cannot start from initial. Use SIRT, or omit initial.")
        if problem.detector_response is not None:
            message = "FBP does not correct for the scan's detector_response. SIRT and the other methods do."
            warnings.warn(message, FitWarning, stacklevel=2)
        return WindowSolver(self, problem)

    def reconstruct_frame(self, problem: Problem, view_indices: np.ndarray, time: float) -> Tensor:
        weights = _select_weights(problem, view_indices)
        if weights is not None and not weights.any():
            raise InputError(f"With window={self.window}, a frame has no ray with any weight. Widen the window.")
        projections = problem.projections[view_indices]
        angles = problem.angles[view_indices]
        image = reconstruct_fbp(projections, weights, problem.geometry, angles, problem.volume, self.filter)
        return image if problem.support is None else image * problem.support


FDK = FBP


@dataclass(frozen=True)
class SIRT(_WindowedMethod):
    """The simultaneous iterative reconstruction technique, starting from zero.

    By default it is `nonnegative`, unless the projections show negative attenuation.
    """

    iterations: int = 100
    nonnegative: bool | None = None

    @property
    def supports_negative_values(self) -> bool:
        return not self.nonnegative

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "iterations", validate_integer("iterations", self.iterations))

    def start(self, problem: Problem) -> WindowSolver:
        return WindowSolver(self, problem)

    def reconstruct_frame(self, problem: Problem, view_indices: np.ndarray, time: float) -> Tensor:
        projector = Projector(problem.geometry, problem.angles[view_indices], problem.volume)
        fidelity = problem.data_fidelity
        iteration = SirtIteration(
            projector,
            problem.projections[view_indices],
            _select_weights(problem, view_indices),
            not problem.is_signed if self.nonnegative is None else self.nonnegative,
            problem.support,
            problem.detector_response,
            None if fidelity.data is None else fidelity.compute_secant_weights,
        )
        image = iteration.image
        if problem.initial is not None:
            initial_image = problem.initial.image(problem.volume, time)
            image.copy_(initial_image if problem.support is None else initial_image * problem.support)
        update_image: Callable[[], object] = iteration.update_image
        if problem.detector_response is None and benefits_from_graphs(image):
            update_image = create_graphed_step(update_image, image.device)
        for _ in range(math.ceil(problem.projection_effort * self.iterations)):
            update_image()
        return image


class WindowSolver(Solver):
    """Reconstructs one frame in each step."""

    def __init__(self, method: FBP | SIRT, problem: Problem) -> None:
        if terms := problem.user_objective.get_user_terms():
            raise InputError(
                f"{type(method).__name__} cannot take the term {terms[0].name!r}, because it has no regularisers. "
                "Use Grid(motion=False), or omit terms."
            )
        self.objective = Objective(data=problem.user_objective.data).fill_defaults(Objective())
        self.method = method
        self.problem = problem
        view_count = len(problem.times)
        self.window_size = min(method.window or view_count, view_count)
        self.frame_times = select_window_centres(problem.times, self.window_size)
        self.steps = len(self.frame_times)
        image_count = 2 * self.steps + _TEMPORARY_IMAGE_COUNT  # `model` copies the frames
        value_count = _PROJECTION_COPY_COUNT * problem.size + image_count * math.prod(problem.volume.shape)
        check_memory(
            problem.device,
            _FLOAT32_BYTES * value_count,
            type(method).__name__,
            f"Use fewer rows or pixels, or a wider window to reduce the frame count of {self.steps}.",
        )
        self.images = problem.projections.new_zeros(self.steps, *problem.volume.shape)

    def step(self, index: int) -> dict[str, Tensor]:
        problem = self.problem
        view_indices = _find_nearest_views(problem.times, self.frame_times[index], self.window_size)
        self.images[index] = self.method.reconstruct_frame(problem, view_indices, float(self.frame_times[index]))
        projector = Projector(problem.geometry, problem.angles[view_indices], problem.volume)
        predicted = projector(self.images[index])
        if problem.detector_response is not None:
            predicted = problem.detector_response(predicted)
        weights = _select_weights(problem, view_indices)
        return {"window_data": problem.data_fidelity.evaluate(predicted, problem.projections[view_indices], weights)}

    def state(self) -> dict[str, Tensor]:
        return {"images": self.images}

    def model(self) -> Frames:
        return Frames(self.problem.volume, self.frame_times, self.images.clone())


def _select_weights(problem: Problem, view_indices: np.ndarray) -> Tensor | None:
    return None if problem.weights is None else problem.weights[view_indices]


def select_window_centres(view_times: Floats, window_size: int) -> Floats:
    """Return the frames' times, whose count has no upper limit.

    The window slides by a quarter of its size, or at least one view. If views are grouped in time steps, each time step
    gets a frame instead, unless the time steps are both numerous and denser than those window positions.
    """
    sorted_times = np.sort(view_times)
    distinct_times = np.unique(view_times)
    last_start = len(view_times) - window_size
    position_count = min(math.ceil(_FRAMES_PER_WINDOW * last_start / window_size), last_start) + 1
    has_time_steps = len(distinct_times) < len(view_times)
    if last_start > 0 and has_time_steps and len(distinct_times) <= max(position_count, _SMALL_TIME_STEP_COUNT):
        return distinct_times
    starts = np.linspace(0, last_start, position_count).round().astype(int)
    return np.unique([sorted_times[start : start + window_size].mean() for start in starts])


def _find_nearest_views(view_times: Floats, time: float, view_count: int) -> np.ndarray:
    """Return the indices of the `view_count` views nearest to `time`, and of any that tie with the farthest."""
    distances = np.abs(view_times - time)
    max_distance = np.partition(distances, view_count - 1)[view_count - 1]
    return np.flatnonzero(distances <= max_distance + _TIME_TOLERANCE)
