"""Joseph's method: a ray takes one interpolated sample from each slab of pixels normal to its dominant axis.

The CPU uses `kernels.joseph`. Other devices use the torch implementation, which is the kernels' reference.
Both process (frame, view) pairs: pair i projects frame `frame_indices[i]` along the rays of view `view_indices[i]`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from dynrecon.kernels import joseph as kernels
from dynrecon.projection.rays import ZERO_DIVISOR_SUBSTITUTE, Rays
from dynrecon.scans.geometry import Volume

_SAMPLE_CHUNK_SIZE = 1 << 22  # bounds the memory of the torch implementation


class Paths(NamedTuple):
    """Rays in pixel indices, shaped (views, rays, ...). The other axes follow the dominant one cyclically."""

    slabs: Tensor  # the dominant axis, then the start and stop indices of the slabs that the ray intersects
    lines: Tensor  # the length per slab; then, for each other axis, the index at slab 0 and its increment per slab


def trace_rays(rays: Rays, volume: Volume) -> Paths:
    """Return the paths of `rays` through `volume`."""
    shape = torch.tensor(volume.shape, device=rays.origins.device)
    dominant_axes = rays.directions.abs().argmax(-1, keepdim=True)
    axis_order = (dominant_axes + torch.arange(volume.ndim, device=shape.device)) % volume.ndim
    relative_origins = rays.origins - rays.origins.new_tensor(volume.centre)
    origins = (relative_origins / volume.pixel_size + (shape - 1) / 2).gather(-1, axis_order)
    directions = rays.directions.gather(-1, axis_order)
    sizes = shape[axis_order]

    slopes = directions[..., 1:] / directions[..., :1]
    intercepts = origins[..., 1:] - slopes * origins[..., :1]
    step_lengths = volume.pixel_size / directions[..., :1].abs()
    lines = torch.cat([step_lengths, torch.stack([intercepts, slopes], -1).flatten(-2)], -1)

    inverse_slopes = 1 / torch.where(slopes == 0, ZERO_DIVISOR_SUBSTITUTE, slopes)
    lower_crossings = (-1 - intercepts) * inverse_slopes
    upper_crossings = (sizes[..., 1:] - intercepts) * inverse_slopes
    entries = torch.minimum(lower_crossings, upper_crossings).amax(-1)
    exits = torch.maximum(lower_crossings, upper_crossings).amin(-1)
    slab_ranges = torch.stack([entries, exits], -1).floor() + 1
    slab_ranges = slab_ranges.clamp_min(0).minimum(sizes[..., :1])
    return Paths(torch.cat([dominant_axes.int(), slab_ranges.int()], -1), lines)


def project_pairs(
    padded_frames: Tensor, interior: Tensor, paths: Paths, frame_indices: Tensor, view_indices: Tensor
) -> Tensor:
    """Return the (pairs, rays) line integrals of the tensors of `PaddedFrames`."""
    if padded_frames.device.type != "cpu":
        return project_reference(interior, paths, frame_indices, view_indices)
    output = padded_frames.new_zeros(len(view_indices), paths.lines.shape[1])
    arrays = _convert_to_arrays(*paths, frame_indices, view_indices, output)
    kernels.project_pairs(*_get_frame_arguments(padded_frames, interior), *arrays)
    return output


def backproject_pairs(
    ray_values: Tensor,
    paths: Paths,
    frame_indices: Tensor,
    view_indices: Tensor,
    padded_frames: Tensor,
    interior: Tensor,
) -> None:
    """Add the adjoint of `project_pairs` to the tensors of `PaddedFrames`. `frame_indices` must be sorted."""
    if padded_frames.device.type != "cpu":
        backproject_reference(ray_values, paths, frame_indices, view_indices, interior)
        return
    pair_offsets = torch.searchsorted(frame_indices, torch.arange(len(padded_frames) + 1))
    arrays = _convert_to_arrays(*paths, pair_offsets, view_indices, ray_values)
    kernels.backproject_pairs(*_get_frame_arguments(padded_frames, interior), *arrays)


def _get_frame_arguments(padded_frames: Tensor, interior: Tensor) -> tuple[Any, tuple[int, ...], tuple[int, ...]]:
    """Return the flattened frames, their unpadded shape and their strides."""
    return padded_frames.flatten(1).numpy(), tuple(interior.shape[1:]), interior.stride()[1:]


def _convert_to_arrays(*tensors: Tensor) -> list[Any]:
    return [tensor.contiguous().numpy() for tensor in tensors]


def _integrate_frame(frame: Tensor, paths: Paths, view_indices: Tensor) -> Tensor:
    """Return the (views, rays) line integrals of one frame."""
    ndim = frame.ndim
    lines = paths.lines[view_indices][..., None, :]
    slab_indices = torch.arange(max(frame.shape), device=frame.device, dtype=lines.dtype)[:, None]
    in_slab_positions = lines[..., 1::2] + slab_indices * lines[..., 2::2]
    rolled_positions = torch.cat([slab_indices.expand_as(in_slab_positions[..., :1]), in_slab_positions], -1)
    axis_order = (torch.arange(ndim, device=frame.device) - paths.slabs[view_indices][..., None, :1]) % ndim
    positions = rolled_positions.gather(-1, axis_order.expand_as(rolled_positions))
    grid = (2 * positions + 1) / lines.new_tensor(frame.shape) - 1
    grid = grid.flip(-1).to(frame.dtype).view(1, *[1] * (ndim - 1), -1, ndim)
    samples = grid_sample(frame[None, None], grid, align_corners=False)
    return samples.view(positions.shape[:-1]).sum(-1) * lines[..., 0, 0].to(frame.dtype)


def _group_pairs_by_frame(frame_indices: Tensor, paths: Paths, shape: torch.Size) -> list[tuple[int, Tensor]]:
    """Return chunks of pair indices, each with the index of the frame that its pairs use."""
    chunk_size = max(1, _SAMPLE_CHUNK_SIZE // (paths.lines.shape[1] * max(shape)))
    return [
        (frame, pair_indices)
        for frame in frame_indices.unique().tolist()
        for pair_indices in (frame_indices == frame).nonzero()[:, 0].split(chunk_size)
    ]


def project_reference(frames: Tensor, paths: Paths, frame_indices: Tensor, view_indices: Tensor) -> Tensor:
    """The torch implementation of `project_pairs`, for unpadded `frames`."""
    output = frames.new_empty(len(view_indices), paths.lines.shape[1])
    for frame, pair_indices in _group_pairs_by_frame(frame_indices, paths, frames.shape[1:]):
        output[pair_indices] = _integrate_frame(frames[frame], paths, view_indices[pair_indices])
    return output


@torch.enable_grad()
def backproject_reference(
    ray_values: Tensor, paths: Paths, frame_indices: Tensor, view_indices: Tensor, frames: Tensor
) -> None:
    """The torch implementation of `backproject_pairs`, which adds to unpadded `frames`."""
    zero_frame = torch.zeros_like(frames[0], requires_grad=True)
    for frame, pair_indices in _group_pairs_by_frame(frame_indices, paths, frames.shape[1:]):
        integrals = _integrate_frame(zero_frame, paths, view_indices[pair_indices])
        frames[frame] += torch.autograd.grad(integrals, zero_frame, ray_values[pair_indices])[0]
