"""Stochastic estimators of a field's data term: from random rays, or from random frames."""

import math
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from dynrecon.problem.problem import Problem
from dynrecon.projection.external import PROJECTORS
from dynrecon.projection.rendering import Field, render_field
from dynrecon.solvers.stochastic.edges import EdgeMap
from dynrecon.solvers.stochastic.quadrature import Quadrature, integrate_rays
from dynrecon.solvers.stochastic.ray_pool import RayPool
from dynrecon.solvers.stochastic.solver import Tensors
from dynrecon.utils.errors import InputError

_UNBIASED_SAMPLING_PROGRESS = 0.4  # from this progress, the residual and its gradient use independent samples
_FULL_SAMPLING_PROGRESS = 0.8  # the sample count rises from half to its full value at this progress
_INITIAL_LOSS_WIDTH = 10.0  # decays geometrically to 1 at `_FULL_SAMPLING_PROGRESS`
_MIN_SAMPLE_COUNT = 2  # per ray
_RESPONSE_SAMPLE_FACTOR = 4  # on the residual's sample count, since a detector response widens each ray


class BatchSampler(Protocol):
    def sample_batches(self, step_count: int, progress: float, generator: torch.Generator) -> Tensors:
        """Return `step_count` batches, stacked along axis 0. `progress` goes from 0 to 1 during the run."""

    def estimate_data_term(self, image: Field, batch: Tensors) -> Tensor:
        """Return the data term of `image` on one `batch`."""


class RayBatchSampler:
    """Samples `ray_count` rays from all views for each of `step_count` steps, with `sample_count` points per ray.

    The sampling error biases the image towards blur, which is harmless until the image is sharp. So with
    `use_schedule`, early steps use fewer points, and later steps estimate the residual and its gradient from
    independent samples, which removes the bias. With a detector response the error is larger, so all steps do that.
    The schedule also widens the quadratic part of the loss at first, or else Huber would clip the sampling error.
    """

    def __init__(
        self,
        problem: Problem,
        edge_map: EdgeMap,
        step_count: int,
        ray_count: int,
        sample_count: int,
        use_schedule: bool,
    ) -> None:
        self.ray_pool = RayPool(problem, step_count * ray_count)
        self.quadrature = Quadrature(problem, edge_map)
        self.data_fidelity = problem.data_fidelity
        self.has_response = problem.detector_response is not None
        self.ray_count = ray_count
        self.sample_count = sample_count
        self.use_schedule = use_schedule

    def _get_sample_count(self, progress: float) -> int:
        if not self.use_schedule:
            return self.sample_count
        reduction_factor = 2 ** max(0, 1 - progress / _FULL_SAMPLING_PROGRESS)
        return max(_MIN_SAMPLE_COUNT, round(self.sample_count / reduction_factor))

    def sample_batches(self, step_count: int, progress: float, generator: torch.Generator) -> Tensors:
        sample_count = self._get_sample_count(progress)
        view_indices, cell_indices, batches = self.ray_pool.sample_rays(
            step_count * self.ray_count, progress, generator
        )
        if self.has_response or (self.use_schedule and progress >= _UNBIASED_SAMPLING_PROGRESS):
            residual_sample_count = sample_count * (_RESPONSE_SAMPLE_FACTOR if self.has_response else 1)
            batches["residual_points"], batches["residual_lengths"] = self.quadrature(
                view_indices, cell_indices, residual_sample_count, generator
            )
            sample_count = math.ceil(sample_count / 2)
        batches["ray_points"], batches["lengths"] = self.quadrature(view_indices, cell_indices, sample_count, generator)
        if self.use_schedule and self.data_fidelity.data is not None:
            loss_width = _INITIAL_LOSS_WIDTH ** max(0, 1 - progress / _FULL_SAMPLING_PROGRESS)
            batches["loss_widths"] = torch.full_like(batches["measured"], loss_width)
        return {name: tensor.unflatten(0, (step_count, self.ray_count)) for name, tensor in batches.items()}

    def estimate_data_term(self, image: Field, batch: Tensors) -> Tensor:
        predicted = integrate_rays(image, batch["ray_points"], batch["lengths"])
        if "residual_points" in batch:
            with torch.no_grad():
                correction = integrate_rays(image, batch["residual_points"], batch["residual_lengths"]) - predicted
            predicted = predicted + correction
        measured = batch["measured"]
        if "loss_widths" not in batch:
            return self.data_fidelity.evaluate(predicted, measured, batch.get("weights"))
        widths = batch["loss_widths"]
        weights = widths.square() * batch.get("weights", 1.0)
        return self.data_fidelity.evaluate(measured + (predicted - measured) / widths, measured, weights)


class FrameBatchSampler:
    """The published estimator: renders the image at `frame_count` of the scan's times, and projects those frames."""

    def __init__(self, problem: Problem, frame_count: int, projector_name: str | None = None) -> None:
        if problem.exposure is not None:
            raise InputError("batch='frames' does not support a scan with an exposure. Use batch='rays'.")
        if problem.ranks.size > 1:
            raise InputError(
                f"batch='frames' supports 1 rank, but there are {problem.ranks.size} ranks. Use batch='rays'."
            )
        self.problem = problem
        self.projector = PROJECTORS[projector_name](problem.geometry, problem.angles, problem.volume)
        self.times, view_time_indices = np.unique(problem.times, return_inverse=True)
        self.view_time_indices = torch.from_numpy(view_time_indices).to(problem.device)
        self.frame_count = min(frame_count, len(self.times))

    def sample_batches(self, step_count: int, progress: float, generator: torch.Generator) -> Tensors:
        sort_keys = torch.rand(
            step_count, len(self.times), generator=generator, dtype=torch.float32, device=self.problem.device
        )
        return {"time_indices": sort_keys.topk(self.frame_count).indices}

    def estimate_data_term(self, image: Field, batch: Tensors) -> Tensor:
        problem = self.problem
        time_indices = batch["time_indices"]
        frame_times = self.times[time_indices.tolist()]
        frames = torch.cat([render_field(image, problem.volume, time, 1, problem.device) for time in frame_times])
        frame_indices, view_indices = (time_indices[:, None] == self.view_time_indices).nonzero(as_tuple=True)
        operator = self.projector.get_paired_operator(frame_indices, view_indices, len(frames))
        weights = None if problem.weights is None else problem.weights[view_indices]
        predicted = problem.apply_detector_response(operator(frames))
        data_term = problem.data_fidelity.evaluate(predicted, problem.projections[view_indices], weights)
        expected_view_count = len(problem.times) * self.frame_count / len(self.times)
        return data_term * (len(view_indices) / expected_view_count)
