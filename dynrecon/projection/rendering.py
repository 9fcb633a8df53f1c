"""Rendering of fields to pixel arrays, and interpolation of arrays at points."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, pad

from dynrecon.projection.rays import make_centred_lattice
from dynrecon.scans.geometry import Volume

# Maps (..., d + 1) points, whose last coordinate is time, to (..., components) values.
type Field = Callable[[Tensor], Tensor]

_POINT_CHUNK_SIZE = 1 << 17
_MAX_SLAB_PIXEL_COUNT = 1 << 22


def split_into_slabs(volume: Volume) -> list[tuple[slice, Volume]]:
    """Split `volume` along its first axis, and return the index range and the volume of each slab."""
    size, *slice_shape = volume.shape
    thickness = max(1, _MAX_SLAB_PIXEL_COUNT // math.prod(slice_shape))
    if thickness >= size:
        return [(slice(None), volume)]
    ranges = [slice(start, min(start + thickness, size)) for start in range(0, size, thickness)]
    return [(indices, volume.crop(indices)) for indices in ranges]


def sample_arrays(
    arrays: Tensor, volume: Volume, positions: Tensor, mode: str = "bilinear", padding_mode: str = "zeros"
) -> Tensor:
    """Return the (..., components) values of (components, *shape) `arrays` at (..., d) `positions`."""
    coordinates = [
        (coordinate - centre) / half_extent
        for coordinate, centre, half_extent in zip(positions.unbind(-1), volume.centre, volume.half_extent, strict=True)
    ]
    grid = torch.stack(coordinates[::-1], -1).view(*[1] * volume.ndim, -1, volume.ndim)
    values = grid_sample(arrays[None], grid, mode, padding_mode, align_corners=False)
    return values.view(len(arrays), -1).T.reshape(*positions.shape[:-1], len(arrays))


def render_field(field: Field, volume: Volume, time: float, samples_per_axis: int, device: torch.device) -> Tensor:
    """Return (components, *shape): the mean of `field` over `samples_per_axis` points along each axis of a pixel."""
    subpixel_lattice = make_centred_lattice((samples_per_axis,) * volume.ndim)
    subpixel_offsets = (subpixel_lattice * volume.pixel_size / samples_per_axis).float().to(device)
    first_axis, *other_axes = (torch.from_numpy(axis).float().to(device) for axis in volume.centres())
    chunk_size = max(1, _POINT_CHUNK_SIZE // (len(subpixel_offsets) * math.prod(volume.shape[1:])))
    chunks = []
    for coordinates in first_axis.split(chunk_size):
        positions = torch.cartesian_prod(coordinates, *other_axes)[:, None] + subpixel_offsets
        chunks.append(field(pad(positions, (0, 1), value=time)).mean(1))
    return torch.cat(chunks).T.reshape(-1, *volume.shape)
