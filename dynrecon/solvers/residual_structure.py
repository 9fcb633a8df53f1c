"""The search for a part of the sample that a result misses at some times, in its backprojected residual."""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.ndimage import gaussian_filter

from dynrecon.problem.model_protocol import Model
from dynrecon.problem.problem import Problem
from dynrecon.projection.binning import bin_projections
from dynrecon.projection.projector import Projector
from dynrecon.solvers.template.data_gradient import make_ramp_matrix
from dynrecon.solvers.template.level_plan import plan_level

_WINDOW_COUNT = 8
_MAX_VIEWS_PER_WINDOW = 32
_MIN_VIEWS_PER_WINDOW = 6
_MAX_RENDERED_VOXEL_COUNT = 2**24  # in all frames, unless the windows would have too few views
_MAP_SIZE = {2: 64, 3: 32}
_SMOOTHING = 1.0  # pixels of the map
_MIN_SIGNIFICANCE = 7.0  # in standard deviations
_MIN_ERROR = 0.2  # of the typical peak
_DEVIATIONS_PER_MEDIAN = 1.4826


class ResidualPeak(NamedTuple):
    """In scaled units."""

    error: float  # about that of the image
    position: tuple[float, ...]
    start_time: float
    end_time: float


def _select_windows(problem: Problem) -> list[np.ndarray]:
    """Return a random sample of the views in each of some consecutive ranges of times."""
    views = problem.measured_views
    times = np.unique(problem.times[views])
    window_count = min(_WINDOW_COUNT, len(times), len(views) // _MIN_VIEWS_PER_WINDOW)
    size = _MAX_RENDERED_VOXEL_COUNT // (_WINDOW_COUNT * math.prod(problem.volume.shape))
    size = int(np.clip(size, _MIN_VIEWS_PER_WINDOW, _MAX_VIEWS_PER_WINDOW))
    generator = np.random.default_rng(0)
    groups = np.array_split(times, window_count) if window_count > 1 else []
    return [np.sort(generator.permutation(views[np.isin(problem.times[views], group)])[:size]) for group in groups]


@torch.no_grad()
def find_residual_peak(problem: Problem, model: Model) -> ResidualPeak | None:
    """Return where and when the image's error most exceeds its median over time, if that is large and significant."""
    windows = _select_windows(problem)
    if not windows:
        return None
    volume = problem.volume.limit_size(_MAP_SIZE[problem.volume.ndim])
    plan = plan_level(problem, volume, 1, 1.0, is_final=False)
    cells = plan.geometry.detector_shape
    ramp = make_ramp_matrix(cells[-1]).to(problem.device)
    maps = []
    for window in windows:
        chunks = []
        for views, measured, weights in problem.measurements.iterate_chunks(window):
            predicted = problem.apply_detector_response(problem.project_model(model, views, problem.volume))
            robust_weights = problem.data_fidelity.compute_secant_weights(predicted, measured)
            robust_weights = robust_weights / problem.data_fidelity.compute_secant_weights(measured, measured)
            chunks.append(bin_projections(problem.geometry, (measured - predicted) * robust_weights, weights, cells)[1])
        residuals = torch.cat(chunks).nan_to_num()
        errors = Projector(plan.geometry, problem.angles[window], volume).T(residuals @ ramp)
        scale = math.prod(volume.shape) / (residuals.numel() * plan.data_curvature)
        maps.append(gaussian_filter(scale * errors.cpu().numpy(), _SMOOTHING))
    deviations = np.abs(np.array(maps) - np.median(maps, axis=0))
    noise = _DEVIATIONS_PER_MEDIAN * np.median(deviations)
    window_index, *indices = np.unravel_index(deviations.argmax(), deviations.shape)
    if deviations.max() <= max(_MIN_ERROR, _MIN_SIGNIFICANCE * noise):
        return None
    times = problem.times[windows[window_index]]
    position = tuple(float(centres[index]) for centres, index in zip(volume.centres(), indices, strict=True))
    return ResidualPeak(float(deviations.max()), position, float(times.min()), float(times.max()))
