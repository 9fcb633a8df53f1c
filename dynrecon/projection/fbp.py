"""Filtered backprojection in parallel and fan beams, and FDK in cone beams, for any set of angles."""

import math
from collections.abc import Callable

import numpy as np
import torch
from scipy.ndimage import distance_transform_edt
from torch import Tensor
from torch.nn.functional import pad

from dynrecon.projection.orbits import get_column_directions, is_nearly_circular
from dynrecon.projection.rays import Beam
from dynrecon.projection.redundancy import compute_angular_weights
from dynrecon.projection.voxel_backprojection import backproject_voxels
from dynrecon.scans.geometry import Floats, Geometry, ViewVectors, Volume
from dynrecon.utils.errors import InputError

# Windows on the ramp filter, as functions of the frequency in cycles per cell.
FILTERS: dict[str, Callable[[Tensor], Tensor]] = {
    "ramp": torch.ones_like,
    "shepp-logan": torch.sinc,
    "hann": lambda frequency: torch.cos(math.pi * frequency) ** 2,
}

_CPU_CHUNK_SIZE = 1 << 22  # samples of the zero-padded rows that are filtered at a time
_GPU_CHUNK_SIZE = 1 << 25
_FOOTPRINT_SAFETY_FACTOR = 1.2
_VIEW_AXIS_SPACING = 1e6  # in cells: large enough that a cell's nearest neighbour is in the same view


def reconstruct_fbp(
    projections: Tensor, weights: Tensor | None, geometry: Geometry, angles: Floats, volume: Volume, filter_name: str
) -> Tensor:
    """Return the image. A ray whose weight is 0 takes its nearest neighbour's value; other `weights` are ignored."""
    view_indices = np.arange(len(angles))
    if weights is not None:
        view_indices = view_indices[weights.any(tuple(range(1, weights.ndim))).cpu().numpy()]
    angles = angles[view_indices]
    views = geometry.get_view_vectors(angles)
    if not is_nearly_circular(views):
        raise InputError("Filtered backprojection needs a detector that faces a circular orbit. Use SIRT instead.")
    beam = Beam(geometry, angles, projections.device)
    column_count = geometry.detector_shape[-1]

    # The first view's rays represent those of all views, since the orbit is nearly circular.
    normals = torch.from_numpy(views.detector_normals).to(projections.device)
    ray_directions = beam.get_all_rays(slice(0, 1)).directions[0].view(*geometry.detector_shape, -1)
    column_direction = torch.from_numpy(get_column_directions(views)[0]).to(normals)
    cosines = ray_directions @ normals[0]
    fan_angles = torch.atan2(ray_directions @ column_direction, cosines).view(-1, column_count)[0]
    offset = _get_offset_in_cells(views)
    angular_weights = torch.from_numpy(
        compute_angular_weights(angles, fan_angles.cpu().numpy(), beam.is_parallel, offset)
    )
    angular_weights = angular_weights.to(projections).view(len(angles), *[1] * (geometry.ndim - 2), -1)
    cosines = cosines.to(projections)

    farthest_corner = np.abs(volume.centre) + volume.half_extent
    footprint_radius = np.linalg.norm(farthest_corner[-2:]) * geometry.magnification / geometry.pitch[-1]
    overhang = _FOOTPRINT_SAFETY_FACTOR * (footprint_radius + abs(offset)) - column_count / 2
    margin = int(np.clip(overhang, 1, column_count + 2 * abs(offset)))
    filtered_shape = (math.prod(geometry.detector_shape[:-1]), column_count + 2 * margin)
    frequency_response = _compute_frequency_response(filtered_shape[1], filter_name).to(projections)
    matrices = _compute_view_matrices(beam, normals, filtered_shape).to(projections)

    max_sample_count = _CPU_CHUNK_SIZE if projections.device.type == "cpu" else _GPU_CHUNK_SIZE
    chunk_size = max(1, max_sample_count // (filtered_shape[0] * _get_fft_size(filtered_shape[1])))
    image = projections.new_zeros(volume.shape)
    for start in range(0, len(angles), chunk_size):
        chunk = slice(start, start + chunk_size)
        values = projections[view_indices[chunk]]
        if weights is not None:
            values = _fill_missing_rays(values, weights[view_indices[chunk]] == 0)
        values = _apply_ramp_filter(values * cosines * angular_weights[chunk], margin, frequency_response)
        values = values * (geometry.magnification / geometry.pitch[-1])
        backproject_voxels(values.reshape(-1, *filtered_shape), matrices[chunk], volume, image)
    return image


def _get_offset_in_cells(views: ViewVectors) -> float:
    """Return the position of the detector's centre along its columns, relative to the axis."""
    steps = views.steps[:, -1]
    return float(np.median((views.centre * steps).sum(1) / np.square(steps).sum(1)))


def _fill_missing_rays(projections: Tensor, is_missing: Tensor) -> Tensor:
    if not is_missing.any():
        return projections
    spacing = (_VIEW_AXIS_SPACING, *[1] * (is_missing.ndim - 1))
    nearest_indices = distance_transform_edt(
        is_missing.cpu().numpy(), spacing, return_distances=False, return_indices=True
    )
    return projections[tuple(torch.from_numpy(nearest_indices).to(projections.device))]


def _get_fft_size(column_count: int) -> int:
    return 1 << (2 * column_count).bit_length()


def _compute_frequency_response(column_count: int, filter_name: str) -> Tensor:
    """Return the real spectrum of the windowed ramp filter, for rows of `column_count` cells."""
    fft_size = _get_fft_size(column_count)
    offsets = torch.fft.fftfreq(fft_size, 1 / fft_size, dtype=torch.float64).round()
    ramp_kernel = torch.where(offsets == 0, 0.25, -(offsets % 2) / (math.pi * offsets) ** 2)
    window = FILTERS[filter_name](torch.fft.rfftfreq(fft_size, dtype=torch.float64))
    return torch.fft.rfft(ramp_kernel).real * window


def _apply_ramp_filter(projections: Tensor, margin: int, frequency_response: Tensor) -> Tensor:
    """Filter along the rows, extended by `margin` cells on each side to cover the volume's corners."""
    column_count = projections.shape[-1] + 2 * margin
    taper = torch.cos(torch.arange(1, margin + 1).to(projections) / margin * (math.pi / 2)) ** 2
    extended_rows = torch.cat([projections[..., :1] * taper.flip(0), projections, projections[..., -1:] * taper], -1)
    fft_size = _get_fft_size(column_count)
    spectrum = torch.fft.rfft(extended_rows, fft_size) * frequency_response
    return torch.fft.irfft(spectrum, fft_size)[..., :column_count]


def _compute_view_matrices(beam: Beam, normals: Tensor, filtered_shape: tuple[int, int]) -> Tensor:
    """Return the matrices of `backproject_voxels`, for a centred detector of (rows, columns) `filtered_shape`."""
    dual_steps = beam.steps / beam.steps.square().sum(-1, keepdim=True)
    if beam.is_parallel:
        depth_row = pad(torch.zeros_like(beam.source), (0, 1), value=1.0)
        detector_rows = torch.cat([dual_steps, -dual_steps @ beam.centre[..., None]], -1)
    else:
        depth_gradient = normals / -(normals * beam.source).sum(-1, keepdim=True)
        depth_row = pad(depth_gradient, (0, 1), value=1.0)
        magnification = 1 + (beam.centre * depth_gradient).sum(-1)[:, None, None]
        detector_rows = torch.cat([dual_steps, -dual_steps @ beam.source[..., None]], -1) * magnification
        detector_rows = detector_rows + dual_steps @ (beam.source - beam.centre)[..., None] * depth_row[:, None]
    detector_rows = pad(detector_rows.flip(1), (0, 0, 0, 2 - len(beam.detector_shape)))
    detector_rows = detector_rows * (2 / detector_rows.new_tensor(filtered_shape[::-1]))[:, None]
    return torch.cat([detector_rows, depth_row[:, None]], 1)
