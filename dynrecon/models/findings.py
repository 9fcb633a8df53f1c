"""Measurements of what a model shows: how far its material moves, and where and when it changes in place."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import max_pool2d, max_pool3d

from dynrecon.models.ensemble import get_motion_model
from dynrecon.models.frames import Frames
from dynrecon.models.keyframe_model import KeyframeModel
from dynrecon.models.region_model import RegionModel
from dynrecon.models.template_model import TemplateModel, allocate_voxels
from dynrecon.models.tracking import track_points
from dynrecon.problem.model_protocol import Model
from dynrecon.projection.rendering import sample_arrays
from dynrecon.scans.geometry import Volume

MIN_CHANGE = 0.05  # of the typical peak
MATERIAL_THRESHOLD = 0.1
PROBE_TIMES = (np.linspace(0, 1, 33) ** 1.05).tolist()  # uneven, so that they do not alias a repeated motion
_MIN_NEIGHBOUR_RATIO = 0.4  # to the largest change next to a voxel, below which its own is that one's blur
_NEIGHBOUR_MARGIN = 2  # voxels around a volume, on which the changes in it depend
_EDGE_TOLERANCE = 0.5  # voxels: the misalignment of an edge that does not count as change
_SAMPLED_TIME_COUNT = 25
_PROBE_SIZE = {2: 48, 3: 16}
_EXTENT_QUANTILE = 0.99
_MAX_FLAT_SLOPE = 0.02  # per pixel
_EPSILON = 1e-6


def _get_points(volume: Volume) -> Tensor:
    return torch.from_numpy(volume.get_points()).float()


def _dilate_image(values: Tensor) -> Tensor:
    pool = max_pool2d if values.ndim == 2 else max_pool3d
    return pool(torch.nn.functional.pad(values, [1, 1] * values.ndim, value=-math.inf)[None], 3, 1)[0]


@torch.no_grad()
def measure_motion_extent(model: Model, domain: Volume, volume: Volume | None = None) -> float:
    """Return how far the material that starts in `volume` strays from there, at a high quantile over that material."""
    volume = volume or domain
    probe = volume.limit_size(_PROBE_SIZE[volume.ndim])
    points = _get_points(probe)[model.image(probe, 0.0).abs().cpu() > MATERIAL_THRESHOLD]
    if not len(points):
        return 0.0
    trajectory = torch.stack(list(track_points(model, domain, points, PROBE_TIMES)))
    return float((trajectory - points).norm(dim=-1).amax(0).quantile(_EXTENT_QUANTILE))


def _render_central_slice(model: Model, volume: Volume) -> tuple[Tensor, Tensor]:
    """Return the slice at the middle time, and its slopes per pixel, which lack its first row and column."""
    plane = Volume((1,) * (volume.ndim - 2) + volume.shape[-2:], volume.pixel_size, volume.centre)
    image = model.image(plane, 0.5).cpu().reshape(volume.shape[-2:])
    return image, torch.hypot(image.diff(dim=0)[:, 1:], image.diff(dim=1)[1:])


@torch.no_grad()
def measure_flat_fraction(model: Model, volume: Volume) -> float:
    """Return the fraction of the material in the central slice that has no edge or texture."""
    image, slopes = _render_central_slice(model, volume)
    return float((slopes[image[1:, 1:].abs() > MATERIAL_THRESHOLD] < _MAX_FLAT_SLOPE).float().mean().nan_to_num())


@torch.no_grad()
def measure_edge_width(model: Model, volume: Volume) -> float:
    """Return the contrast over the slope of the steepest edges, in the central slice at the middle time."""
    image, slopes = _render_central_slice(model, volume)
    if not slopes.numel():
        return 0.0
    contrasts = (_dilate_image(_dilate_image(image)) + _dilate_image(_dilate_image(-image)))[1:, 1:]
    is_steep = slopes > max(float(np.quantile(slopes.numpy(), _EXTENT_QUANTILE)), _EPSILON)
    return float((contrasts / slopes)[is_steep].median().nan_to_num()) * volume.pixel_size


@torch.no_grad()
def measure_changes(model: Model, domain: Volume, volume: Volume) -> tuple[Tensor, Tensor]:
    """Return the change and its middle time, for the material at each voxel at time 0. They are 0 and NaN if none."""
    model = get_motion_model(model)
    if isinstance(model, RegionModel):
        amounts, times = _measure_region_changes(model, volume)
        return amounts, times
    padded_volume = volume.pad(_NEIGHBOUR_MARGIN)
    if isinstance(model, TemplateModel):
        amounts, times = _render_changes(model.crop_to_view(padded_volume, 0.0), padded_volume)
    else:
        amounts, times = _sample_changes(model, domain, padded_volume)
    is_change = amounts.abs() > (_MIN_NEIGHBOUR_RATIO * _dilate_image(amounts.abs())).clamp_min(MIN_CHANGE)
    interior = (slice(_NEIGHBOUR_MARGIN, -_NEIGHBOUR_MARGIN),) * volume.ndim
    return (amounts * is_change)[interior], torch.where(is_change, times.clamp(0, 1), math.nan)[interior]


def _measure_region_changes(model: RegionModel, volume: Volume) -> Tensor:
    """Return the stacked results of `measure_changes`, each voxel's from the member with the larger weight."""
    changes = torch.stack(measure_changes(model.outer, model.outer_domain, volume))
    slices = model.find_inner_slices(volume)
    window = volume.crop(*slices)
    inner_changes = measure_changes(model.inner, *map(model.convert_to_inner, (model.inner_domain, window)))
    is_inner = model.compute_pixel_weights(window) > 0.5
    changes[:, *slices] = torch.where(is_inner, torch.stack(inner_changes), changes[:, *slices])
    return changes


def _render_changes(model: TemplateModel, volume: Volume) -> tuple[Tensor, Tensor]:
    if (change := model.change) is None:
        zeros = torch.zeros(volume.shape, dtype=torch.float32)
        return zeros, zeros
    array = allocate_voxels(model.volume, model.voxels.device)
    magnitudes = model.render_array(torch.abs(change.amounts, out=array), volume, 0.0)
    moments = model.render_array(array.mul_(change.start_times + change.end_times), volume, 0.0)
    amounts = model.mask_image(model.render_array(change.amounts, volume, 0.0), volume)
    return amounts.cpu(), (moments / (2 * magnitudes + _EPSILON)).cpu()


def _sample_changes(model: Model, domain: Volume, volume: Volume) -> tuple[Tensor, Tensor]:
    """Follow each voxel's material. The time comes from its mean value, which is exact for a jump or a ramp."""
    times = np.linspace(0, 1, _SAMPLED_TIME_COUNT)
    if isinstance(model, KeyframeModel | Frames) and len(model.times) < len(times):
        times = np.union1d([0.0, 1.0], model.times.clip(0, 1))
    lattice = domain.limit_size(math.ceil(2 * domain.half_extent.max() / volume.pixel_size))
    trajectory = track_points(model, domain, _get_points(volume), times.tolist())

    def sample_image(time: float, points: Tensor) -> Tensor:
        lower, upper = points.flatten(0, -2).aminmax(dim=0)
        window = lattice.crop(*lattice.find_slices(lower.numpy(), upper.numpy(), margin=1))
        return sample_arrays(model.image(window, time).cpu()[None], window, points, padding_mode="border")[..., 0]

    series = map(sample_image, times.tolist(), trajectory, strict=True)
    first = last = next(series)
    mean = torch.zeros_like(first)
    for duration, values in zip(np.diff(times), series, strict=True):
        mean += duration * (last + values) / 2
        last = values
    amounts = last - first
    edges = torch.minimum(_dilate_image(first) + _dilate_image(-first), _dilate_image(last) + _dilate_image(-last)) / 2
    return amounts * (amounts.abs() > _EDGE_TOLERANCE * edges), (last - mean) / amounts
