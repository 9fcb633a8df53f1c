"""A model's residuals on a sample of views. `Result.residual`, the data term's value and held-out scores use it."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dynrecon.models.ensemble import EnsembleModel
from dynrecon.models.frames import Frames
from dynrecon.models.rescaled import RescaledModel
from dynrecon.objective.data_terms import DataFidelity
from dynrecon.problem.measurements import Measurements
from dynrecon.problem.model_protocol import Model
from dynrecon.problem.problem import Problem
from dynrecon.projection.prediction import get_projection_volume
from dynrecon.projection.rendering import Field
from dynrecon.solvers.residual_evaluation import ResidualEvaluator
from dynrecon.utils.distributed import Ranks

_MAX_STORED_RAY_COUNT = 1 << 20
_TARGET_RAY_COUNT = 1 << 13  # the RMS of this many rays has a standard error below 1%
_TARGET_VIEW_COUNT = 32
_MIN_VIEW_COUNT = 4
# Limits on the pixels of all rendered frames. A field evaluates networks several times for each pixel.
_MAX_ARRAY_PIXEL_COUNT = 1 << 23
_MAX_FIELD_PIXEL_COUNT = 1 << 18
# A field is integrated along single rays if the whole views within its limit would be fewer than this.
_MIN_FIELD_VIEW_COUNT = 8
_MIN_FIELD_RAY_COUNT = 1 << 10


class ResidualSample(NamedTuple):
    """Vectors with one float64 element on the host for each sampled ray of positive weight."""

    predicted: Tensor
    measured: Tensor
    weights: Tensor

    @classmethod
    def concatenate(cls, samples: Sequence[ResidualSample]) -> ResidualSample:
        return cls(*map(torch.cat, zip(*samples, strict=True)))

    def compute_mean(self, values: Tensor) -> float:
        """Return the weighted mean of `values`, or 0 if there are no rays."""
        return float(values @ self.weights / self.weights.sum()) if len(values) else 0.0

    def compute_rms(self, max_quantile: float = 1.0) -> float:
        """Return the weighted RMS residual. Weighted residuals above their `max_quantile` are clipped to it."""
        squared_residuals = (self.predicted - self.measured).square()
        if max_quantile < 1 and len(squared_residuals):
            limit = float(np.quantile((squared_residuals * self.weights).numpy(), max_quantile))
            squared_residuals = squared_residuals.minimum(limit / self.weights)
        return math.sqrt(self.compute_mean(squared_residuals))

    def compute_data_term(self, data_fidelity: DataFidelity) -> float:
        return float(data_fidelity.evaluate(self.predicted, self.measured, self.weights / self.weights.mean()))


@torch.no_grad()
def compare_views(
    predict_views: Callable[[np.ndarray], Tensor], measurements: Measurements, view_indices: np.ndarray
) -> ResidualSample:
    """Predict the sorted `view_indices` in chunks, and keep their rays, or a fixed random subset if they are many."""
    ray_count = len(view_indices) * math.prod(measurements.projections.shape[1:])
    generator = np.random.default_rng(0)
    samples = []
    for chunk_view_indices, measured, weights in measurements.iterate_chunks(view_indices):
        if weights is None:
            weights = torch.ones_like(measured)
        rays = torch.stack([predict_views(chunk_view_indices).to(measured), measured, weights]).flatten(1).cpu()
        is_selected = torch.from_numpy(generator.random(rays.shape[1]) < _MAX_STORED_RAY_COUNT / ray_count)
        samples.append(ResidualSample(*rays[:, is_selected & (rays[2] > 0)].double()))
    return ResidualSample.concatenate(samples)


def sample_residuals(problem: Problem, model: Model, budget_factor: int = 1, use_slabs: bool = False) -> ResidualSample:
    """Return the residuals on a fixed sample of this rank's measured views, without communication between ranks.

    `budget_factor` multiplies the limits on the work. With `use_slabs`, no whole frame of a large volume is rendered.
    """
    detector_size = math.prod(problem.geometry.detector_shape)
    view_count = budget_factor * max(_TARGET_VIEW_COUNT, _TARGET_RAY_COUNT // detector_size)
    volume = get_projection_volume(model, problem.volume)
    pixels_per_view = math.prod(volume.shape) * problem.get_exposure_samples(max(volume.shape))[1].shape[1]
    field = _get_image_field(model)
    max_pixel_count = _MAX_ARRAY_PIXEL_COUNT if field is None else _MAX_FIELD_PIXEL_COUNT
    max_view_count = budget_factor * max_pixel_count // pixels_per_view
    has_too_few_views = max_view_count < max(_MIN_FIELD_VIEW_COUNT, _MIN_FIELD_RAY_COUNT / detector_size)
    if field is not None and has_too_few_views:
        return _compare_rays(copy.replace(problem, views=_select_views(problem, view_count), ranks=Ranks()), field)

    def predict_views(view_indices: np.ndarray) -> Tensor:
        return problem.apply_detector_response(problem.project_model(model, view_indices, use_slabs=use_slabs))

    view_indices = _select_views(problem, max(_MIN_VIEW_COUNT, min(view_count, max_view_count)))
    return compare_views(predict_views, problem.measurements, view_indices)


def _select_views(problem: Problem, max_count: int) -> np.ndarray:
    """Return sorted indices of measured views, stratified in time. A fixed stride could repeat one angle."""
    view_indices = problem.measured_views[np.argsort(problem.times[problem.measured_views], kind="stable")]
    generator = np.random.default_rng(0)
    strata = np.array_split(view_indices, min(max_count, len(view_indices)))
    return np.sort([generator.choice(stratum) for stratum in strata])


def _get_image_field(model: Any) -> Field | None:
    """Return the image as a function of points, if that is cheaper than rendering frames."""
    if isinstance(model, RescaledModel):
        field = _get_image_field(model.model)
        return None if field is None else model.rescale_field(field)
    if isinstance(model, EnsembleModel) and all(hasattr(member, "sample_image") for member in model.members):
        weighted_fields = list(
            zip((member.sample_image for member in model.members), model.ensemble_weights, strict=True)
        )
        return lambda points: torch.stack([weight * field(points) for field, weight in weighted_fields]).sum(0)
    return None if isinstance(model, Frames) else getattr(model, "sample_image", None)


def _compare_rays(problem: Problem, field: Field) -> ResidualSample:
    evaluator = ResidualEvaluator(problem)
    has_weight = evaluator.weights > 0
    measured, weights = (values[has_weight].cpu().double() for values in (evaluator.measured, evaluator.weights))
    residuals = torch.from_numpy(evaluator.compute_residuals(field)) / weights.sqrt()
    return ResidualSample(measured + residuals, measured, weights)
