"""The problem of a region: the rays that cross it, without the projections of what is outside it."""

import copy
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dynrecon.models.region_model import render_interpolated
from dynrecon.models.rescaled import RescaledModel
from dynrecon.objective.data_terms import Poisson
from dynrecon.problem.measurements import Measurements
from dynrecon.problem.problem import Problem
from dynrecon.projection.footprints import DetectorWindows
from dynrecon.projection.prediction import ImageRenderer, predict_views
from dynrecon.projection.window_geometry import WindowGeometry
from dynrecon.scans.geometry import Volume
from dynrecon.utils.errors import InputError
from dynrecon.utils.scratch_array import allocate_scratch_array


def crop_problem(problem: Problem, volume: Volume) -> tuple[Problem, DetectorWindows]:
    """Return the problem on `volume` and on the cells that see it, in lengths in which `volume` spans [-1, 1].

    Its measurements are still those of the entire sample, on the entire detector.
    """
    length = float(volume.half_extent.max())
    windows = DetectorWindows.cover_detector(problem.geometry, len(problem.angles))
    if problem.detector_response is None:  # it takes entire views
        sweeps = np.zeros(len(problem.angles)) if problem.exposure is None else problem.exposure.sweeps
        end_angles = problem.angles[:, None] + np.outer(sweeps, [-0.5, 0.5])
        windows = DetectorWindows.cover_volume(problem.geometry, end_angles, volume)
    geometry = WindowGeometry.from_windows(problem.geometry, problem.angles, windows, volume.centre)
    initial = problem.initial
    cropped_problem = copy.replace(
        problem,
        measurements=copy.replace(problem.measurements, unit=problem.measurements.unit * length),
        angles=geometry.angles,
        geometry=geometry.scale_lengths(1 / length),
        volume=Volume(volume.shape, volume.pixel_size / length),
        noise=problem.noise / length,
        projection_unit=problem.projection_unit * length,
        initial=initial.focus_on(volume) if isinstance(initial, RescaledModel) else initial,
    )
    return cropped_problem, windows


class _RaySums(NamedTuple):
    """Sums over the rays in the windows. All but the first are weighted."""

    ray_count: float
    weight: float
    squared_residual: float  # of the coarse model
    outside: float  # the magnitude of the coarse model's projection outside the volume
    total: float  # that of the entire coarse model
    outside_transmission: float  # 1 unless the data term is Poisson
    transmission: float  # likewise


@torch.no_grad()
def subtract_surroundings(
    problem: Problem, windows: DetectorWindows, coarse_volume: Volume, offsets: Tensor | None
) -> Problem:
    """Finish a problem from `crop_problem`: subtract its `coarse_model` outside its volume, and each cell's `offsets`.

    That model is projected from `coarse_volume`. With `Poisson`, the weights restore each ray's count.
    """
    assert problem.coarse_model is not None
    render_inside = functools.partial(render_interpolated, problem.coarse_model, coarse_volume)
    is_poisson = isinstance(problem.user_objective.data, Poisson)
    exponent = -problem.projection_unit if is_poisson else 0.0
    shape = len(problem.angles), *windows.shape
    projections = allocate_scratch_array(shape)
    weights = allocate_scratch_array(shape) if is_poisson or problem.measurements.weights is not None else None
    sums = np.zeros(len(_RaySums._fields))
    for view_indices, measured, ray_weights in _iterate_windows(problem, windows, offsets):
        total = _project_image(problem, problem.coarse_model.image, coarse_volume, view_indices)
        outside = total - _project_image(problem, render_inside, problem.volume, view_indices)
        outside_transmissions = (exponent * outside).exp()
        projections[view_indices] = (measured - outside).cpu().numpy()
        if weights is not None:
            weights[view_indices] = (ray_weights * outside_transmissions).cpu().numpy()
        factors = (
            1,
            (measured - total) ** 2,
            outside.abs(),
            total.abs(),
            outside_transmissions,
            (exponent * measured).exp(),
        )
        terms = ray_weights > 0, *(ray_weights * factor for factor in factors)
        sums += [float(term.sum(dtype=torch.float64)) for term in terms]
    ray_sums = _RaySums(*problem.ranks.all_sum(sums).tolist())
    if not ray_sums.ray_count:
        raise InputError("No ray with a nonzero weight crosses the volume. Check its centre and the scan's weights.")

    window_ray_count = problem.ranks.all_sum(len(problem.views)) * math.prod(windows.shape)
    noise = _estimate_total_noise(problem.noise / math.sqrt(ray_sums.weight / window_ray_count), ray_sums)
    objective = problem.user_objective
    if is_poisson:  # this count gives a typical ray that noise
        photon_count = ray_sums.outside_transmission / ray_sums.transmission / (noise * problem.projection_unit) ** 2
        objective = copy.replace(objective, data=Poisson(photon_count))
    mean_weight = ray_sums.outside_transmission / window_ray_count
    return copy.replace(
        problem,
        measurements=Measurements(projections, weights, 1.0, mean_weight, problem.device),
        ray_count=int(ray_sums.ray_count),
        noise=noise,
        user_objective=objective,
        material_weight=1.0,
    )


def _estimate_total_noise(noise: float, sums: _RaySums) -> float:
    """Add to `noise` the detail that the coarse model lacks outside the volume, which stays in the measurements."""
    detail_variance = max(sums.squared_residual / sums.weight - noise**2, 0.0)
    outside_fraction = min(sums.outside / sums.total, 1.0) if sums.total else 0.0
    return math.sqrt(noise**2 + outside_fraction * detail_variance)


def _iterate_windows(
    problem: Problem, windows: DetectorWindows, offsets: Tensor | None
) -> Iterator[tuple[np.ndarray, Tensor, Tensor]]:
    """Yield (view indices, projections, weights) in `windows`, for each chunk of the problem's views."""
    for view_indices, measured, weights in problem.measurements.iterate_chunks(problem.views):
        if offsets is not None:
            measured[torch.from_numpy(np.isin(view_indices, problem.measured_views))] -= offsets
        slices = list(map(windows.get_slices, view_indices.tolist()))
        measured = _crop_views(measured, slices)
        yield view_indices, measured, torch.ones_like(measured) if weights is None else _crop_views(weights, slices)


def _crop_views(views: Tensor, slices: list[tuple[slice, ...]]) -> Tensor:
    return torch.stack([view[window] for view, window in zip(views, slices, strict=True)])


def _project_image(problem: Problem, render_image: ImageRenderer, volume: Volume, view_indices: np.ndarray) -> Tensor:
    exposure = None if problem.exposure is None else problem.exposure.select_views(view_indices)
    angles = problem.angles[view_indices]
    views = predict_views(render_image, volume, problem.geometry, angles, problem.times[view_indices], exposure)
    return problem.apply_detector_response(views.to(problem.device))
