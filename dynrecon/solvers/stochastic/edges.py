"""A coarse map of the image's edge strength, for importance sampling: the terms vary most near edges."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from dynrecon.objective.finite_differences import smooth_edge_map
from dynrecon.objective.sampled import Collocation
from dynrecon.projection.rendering import Field, render_field
from dynrecon.scans.geometry import Volume

EDGE_SAMPLE_FRACTION = 0.7  # the fraction of samples distributed by edge strength; the rest are uniform


class EdgeMap:
    """Edge strength in the cells of `volume`, for each of `interval_count` equal time intervals.

    `edge_strength` is the spatial gradient's norm. `activity` also includes the change within the interval. Both have
    mean 1.
    """

    def __init__(self, volume: Volume, interval_count: int, device: torch.device) -> None:
        self.volume = volume
        self.interval_count = interval_count
        self.device = device
        self.half_extent = torch.tensor(volume.half_extent, dtype=torch.float32, device=device)
        self.edge_strength = torch.ones(interval_count, *volume.shape, dtype=torch.float32, device=device)
        self.activity = self.edge_strength.clone()

    @torch.no_grad()
    def update_from_image(self, image: Field) -> None:
        times = [index / self.interval_count for index in range(self.interval_count + 1)]
        frames = torch.cat([render_field(image, self.volume, time, 1, self.device) for time in times])
        axes = [axis for axis in range(1, frames.ndim) if frames.shape[axis] > 1]
        squared_derivatives = (derivative.square() for derivative in torch.gradient(frames, dim=axes))
        gradient_norms = sum(squared_derivatives, start=0 * frames).sqrt()
        edge_strength = (gradient_norms[1:] + gradient_norms[:-1]) / 2
        self.edge_strength.copy_(smooth_edge_map(edge_strength))
        self.activity.copy_(smooth_edge_map(edge_strength + frames.diff(dim=0).abs() / 2))

    def get_ray_sampling_density(self, positions: Tensor, times: Tensor) -> Tensor:
        """Return the (rays, n) sampling density at (rays, n, d) `positions` and (rays,) `times`.

        It follows the square root of `activity`, because quadrature needs a flatter density than Monte Carlo does.
        """
        flat_indices = (times * self.interval_count).int().clamp_(0, self.interval_count - 1)[:, None]
        for axis, size in enumerate(self.volume.shape):
            cell_positions = (positions[..., axis] + self.half_extent[axis]).div_(self.volume.pixel_size)
            flat_indices = cell_positions.int().clamp_(0, size - 1).add_(flat_indices, alpha=size)
        root_activity = self.activity.sqrt()
        density = 1 - EDGE_SAMPLE_FRACTION + EDGE_SAMPLE_FRACTION * root_activity / root_activity.mean()
        return density.flatten()[flat_indices]

    def sample_collocation(
        self, step_count: int, point_count: int, generator: torch.Generator, edge_fraction: float = EDGE_SAMPLE_FRACTION
    ) -> Collocation:
        """Sample (step_count, point_count) points, of which the fraction `edge_fraction` is distributed by `activity`.

        The points are stratified and then shuffled, so that any prefix of a step's points is an unbiased sample too.
        """
        ndim = self.volume.ndim
        random_options: dict[str, Any] = {"generator": generator, "dtype": torch.float32, "device": self.device}
        density = (1 - edge_fraction + edge_fraction * self.activity).flatten()
        cumulative_density = density.cumsum(0, dtype=torch.float64)

        strata = torch.arange(point_count, dtype=torch.int64, device=self.device)
        jitter = torch.rand(step_count, point_count, **random_options).double()
        quantiles = (strata + jitter) / point_count
        flat_indices = torch.searchsorted(cumulative_density, quantiles * cumulative_density[-1])
        permutation = torch.randperm(point_count, generator=generator, dtype=torch.int64, device=self.device)
        flat_indices = flat_indices.clamp_max(len(density) - 1)[:, permutation]

        cell_indices = torch.stack(torch.unravel_index(flat_indices, self.activity.shape), dim=-1)
        cell_positions = cell_indices + torch.rand(step_count, point_count, ndim + 1, **random_options)
        positions = cell_positions[..., 1:] * self.volume.pixel_size - self.half_extent
        times = cell_positions[..., :1] / self.interval_count
        directions = normalize(torch.randn(step_count, point_count, ndim, **random_options), dim=-1)
        importance = 1 / density[flat_indices]
        edge_importance = importance * self.edge_strength.flatten()[flat_indices]
        return Collocation(torch.cat([positions, times], dim=-1), importance, edge_importance, directions)
