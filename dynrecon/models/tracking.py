"""Point tracking through a model's velocity, and the strain of a displacement."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from dynrecon.models.ensemble import get_motion_model
from dynrecon.models.keyframe_model import KeyframeModel
from dynrecon.models.region_model import RegionModel
from dynrecon.models.rescaled import RescaledModel
from dynrecon.models.template_model import TemplateModel
from dynrecon.problem.model_protocol import Model
from dynrecon.projection.rendering import sample_arrays
from dynrecon.scans.geometry import Volume

_STEPS_PER_UNIT_TIME = 64
_MAX_LATTICE_SIZE = {2: 256, 3: 48}  # velocity samples along the longest axis, by ndim


@torch.no_grad()
def track_points(model: Model, domain: Volume, positions: Tensor, times: Sequence[float]) -> Iterator[Tensor]:
    """Yield, for each of `times`, the positions of the material that is at (..., d) `positions` at `times[0]`.

    All values are in scaled units. A template's spline is inverted directly, and keyframes' links are chained.
    Any other model's velocity is integrated
    by the classical fourth-order Runge-Kutta method.
    """
    model = get_motion_model(model)
    if isinstance(model, RegionModel):
        yield from _track_in_region(model, positions, times)
        return
    if isinstance(model, RescaledModel):
        origin = positions.new_tensor(model.origin)
        source_times = model.convert_times(np.array(times, float)).clip(0, 1).tolist()
        source_positions = positions * model.length_ratio + origin
        for points in track_points(model.model, model.convert_volume(domain), source_positions, source_times):
            yield (points - origin) / model.length_ratio
        return
    if isinstance(model, TemplateModel):
        yield from model.motion.track_points(positions, times)
        return
    if isinstance(model, KeyframeModel):
        yield from model.track_points(positions, times)
        return
    lattice = domain.resampled(min(2 * max(domain.shape), _MAX_LATTICE_SIZE[domain.ndim]))

    def sample_velocity(velocity: Tensor, sample_positions: Tensor) -> Tensor:
        return sample_arrays(velocity.to(sample_positions), lattice, sample_positions, padding_mode="border")

    start_velocity = model.velocity(lattice, times[0])
    for previous_time, time in itertools.pairwise([times[0], *times]):
        step_count = math.ceil(abs(time - previous_time) * _STEPS_PER_UNIT_TIME)
        for start_time, end_time in itertools.pairwise(np.linspace(previous_time, time, 1 + step_count).tolist()):
            time_step = end_time - start_time
            midpoint_velocity = model.velocity(lattice, (start_time + end_time) / 2)
            end_velocity = model.velocity(lattice, end_time)
            k1 = sample_velocity(start_velocity, positions)
            k2 = sample_velocity(midpoint_velocity, positions + time_step / 2 * k1)
            k3 = sample_velocity(midpoint_velocity, positions + time_step / 2 * k2)
            k4 = sample_velocity(end_velocity, positions + time_step * k3)
            positions = positions + time_step / 6 * (k1 + 2 * (k2 + k3) + k4)
            start_velocity = end_velocity
        yield positions


def _track_in_region(model: RegionModel, positions: Tensor, times: Sequence[float]) -> Iterator[Tensor]:
    """The inner member moves the material that is within it at both times, and the outer member the rest."""
    centre = positions.new_tensor(model.inner_domain.centre)
    inner_domain = model.convert_to_inner(model.inner_domain)
    inner_trajectory = track_points(model.inner, inner_domain, (positions - centre) / model.inner_length, times)
    start_weights = model.compute_weights(positions.unbind(-1))
    outer_trajectory = None
    for index, inner_points in enumerate(inner_trajectory):
        points = inner_points * model.inner_length + centre
        weights = start_weights.minimum(model.compute_weights(points.unbind(-1)))
        if outer_trajectory is None and (weights < 1).any():
            outer_trajectory = track_points(model.outer, model.outer_domain, positions, [times[0], *times[index:]])
            next(outer_trajectory)
        yield points if outer_trajectory is None else next(outer_trajectory).lerp(points, weights[..., None])


def _compute_region_displacement(model: RegionModel, volume: Volume, *times: float) -> Tensor:
    def render_inner(window: Volume) -> tuple[Tensor, Tensor]:
        domain, inner_window = map(model.convert_to_inner, (model.inner_domain, window))
        displacement = compute_displacement(model.inner, domain, inner_window, *times) * model.inner_length
        starts = [torch.from_numpy(axis).to(displacement) for axis in np.ix_(*window.centres())]
        ends = [start + component for start, component in zip(starts, displacement, strict=True)]
        return displacement, model.compute_weights(ends).minimum(model.compute_weights(starts))

    return model.blend_members(
        volume, lambda window: compute_displacement(model.outer, model.outer_domain, window, *times), render_inner
    )


@torch.no_grad()
def compute_displacement(model: Model, domain: Volume, volume: Volume, start_time: float, end_time: float) -> Tensor:
    """Return the (d, *volume.shape) displacement of the material that is at each pixel's centre at `start_time`."""
    model = get_motion_model(model)
    if isinstance(model, RegionModel):
        return _compute_region_displacement(model, volume, start_time, end_time)
    if isinstance(model, TemplateModel):
        return model.motion.render_displacement(volume, start_time, end_time)
    if isinstance(model, KeyframeModel):
        return model.render_displacement(volume, start_time, end_time)
    centres = torch.from_numpy(volume.get_points())
    _, end_positions = track_points(model, domain, centres, [start_time, end_time])
    return (end_positions - centres).movedim(-1, 0)
