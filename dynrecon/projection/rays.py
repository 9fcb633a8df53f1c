"""The conversion of a geometry's view vectors to rays, which every geometry and projector uses."""

import math
from typing import NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from dynrecon.scans.geometry import Geometry

ZERO_DIVISOR_SUBSTITUTE = 1e-20  # keeps the intersections of axis-parallel rays finite


class Rays(NamedTuple):
    """Lines origin + s * direction. Directions are unit vectors, and an origin is its line's point nearest to 0."""

    origins: Tensor  # (..., d)
    directions: Tensor  # (..., d)
    starts: Tensor  # (...): s at the source

    def intersect_box(self, half_extent: Tensor) -> tuple[Tensor, Tensor]:
        """Return s where each ray enters a centred box, and its length in the box. Both are 0 if it does not enter."""
        inverse_directions = 1 / torch.where(self.directions == 0, ZERO_DIVISOR_SUBSTITUTE, self.directions)
        midpoints = -self.origins * inverse_directions
        half_lengths = half_extent * inverse_directions.abs()
        entries = (midpoints - half_lengths).amax(-1).maximum(self.starts)
        exits = (midpoints + half_lengths).amin(-1)
        lengths = (exits - entries).clamp_min(0)
        return torch.where(lengths > 0, entries, 0), lengths


class Beam:
    """The rays of `geometry` at `angles`, computed on demand in float64."""

    def __init__(self, geometry: Geometry, angles: ArrayLike, device: torch.device | str = "cpu") -> None:
        vectors = geometry.get_view_vectors(angles)
        self.is_parallel = vectors.parallel
        self.detector_shape = geometry.detector_shape
        self.source = torch.from_numpy(vectors.source).to(device)
        self.centre = torch.from_numpy(vectors.centre).to(device)
        self.steps = torch.from_numpy(vectors.steps).to(device)
        self.cell_positions = make_centred_lattice(self.detector_shape).to(device)

    def get_rays(self, view_indices: Tensor | slice, positions: Tensor) -> Rays:
        """Return the rays of n views to (n or 1, m, d - 1) `positions`, in cells from the detector's centre."""
        detector_points = self.centre[view_indices, None] + positions @ self.steps[view_indices]
        source = self.source[view_indices, None]
        if self.is_parallel:
            directions = source.expand_as(detector_points)
            starts = torch.full_like(detector_points[..., 0], -math.inf)
        else:
            directions = torch.nn.functional.normalize(detector_points - source, dim=-1, eps=0)
            starts = (source * directions).sum(-1)
        origins = detector_points - (detector_points * directions).sum(-1, keepdim=True) * directions
        return Rays(origins, directions, starts)

    def get_all_rays(self, view_indices: Tensor | slice, rays_per_cell: int = 1) -> Rays:
        """Return (views, cells * rays_per_cell**(d - 1)) rays. A cell's rays are uniformly spaced and consecutive."""
        subcell_shape = (rays_per_cell,) * len(self.detector_shape)
        subcell_offsets = make_centred_lattice(subcell_shape).to(self.cell_positions) / rays_per_cell
        positions = (self.cell_positions[:, None] + subcell_offsets).flatten(0, 1)
        return self.get_rays(view_indices, positions[None])


def make_centred_lattice(shape: tuple[int, ...]) -> Tensor:
    """Return the (points, axes) indices of an array of this `shape`, relative to its centre."""
    axes = [torch.arange(size, dtype=torch.float64) - (size - 1) / 2 for size in shape]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=-1).view(-1, len(shape))
