"""A model whose image is a template, advected by the flow of a velocity."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from dynrecon.models.advection import Flow
from dynrecon.models.field_model import FieldModel, apply_softplus
from dynrecon.objective.sampled import Velocity
from dynrecon.projection.rays import make_centred_lattice
from dynrecon.projection.rendering import Field
from dynrecon.scans.geometry import Volume


@lru_cache(4)
@torch.inference_mode(False)
def _get_lattice_points(volume: Volume, interval_count: int, device: torch.device) -> Tensor:
    """Return (interval_count, *nodes, d + 1) points: the pixel corners of `volume`, at each interval's midpoint."""
    node_shape = tuple(size + 1 for size in volume.shape)
    positions = make_centred_lattice(node_shape) * volume.pixel_size
    points = pad(positions, (0, 1)).repeat(interval_count, 1, 1)
    points[..., -1] = (torch.arange(interval_count, dtype=torch.float64)[:, None] + 0.5) / interval_count
    return points.unflatten(1, node_shape).float().to(device)


def sample_flow(velocity: Velocity, model: FieldModel, cells: int, intervals: int, keys: int, mass: bool) -> Flow:
    """Sample `velocity` on a lattice over `model.domain`.

    The other parameters are the stored keys of `TransportModel.layout`: the number of `cells` along the longest axis,
    of time `intervals` and of key times (`keys`), and whether the flow conserves `mass`.
    """
    volume = model.domain.resampled(cells)
    points = _get_lattice_points(volume, intervals, model.device)
    velocities = velocity.local(points)
    flat_points = points.flatten(1, -2)
    affine_matrices = velocity.compute_affine_matrices(flat_points[:, 0])
    if affine_matrices is not None:
        homogeneous_positions = pad(flat_points[..., :-1], (0, 1), value=1.0)
        velocities = velocities + (homogeneous_positions @ affine_matrices.mT).view_as(velocities)
    return Flow.from_velocities(velocities, volume.pixel_size, keys, mass)


class TransportFunctions(NamedTuple):
    """The two stages of the image, and the velocity. The first stage dominates the cost, so callers reuse it."""

    sample_template: Callable[
        [Tensor], tuple[Tensor, Tensor | None]
    ]  # points -> (template channels, density ratio or None)
    mix_channels: Callable[
        [Tensor, Tensor | None, Tensor], Tensor
    ]  # (template channels, density ratio, times) -> image
    velocity: Velocity | None

    def sample_image(self, points: Tensor) -> Tensor:
        """Return the (..., 1) image values at (..., d + 1) `points`."""
        flat_points = points.reshape(-1, points.shape[-1])
        channels, density_ratio = self.sample_template(flat_points)
        return self.mix_channels(channels, density_ratio, flat_points[:, -1:]).view(*points.shape[:-1], 1)


class TransportModel(FieldModel):
    """u(x, t) = softplus(sum over m of b_m(t) T_m(phi(x, t))), where phi advects x to the nearest key time.

    The "image" network is T, whose last input is the key time. b_m(t) is cos(pi m t), plus the output of the
    "change" network for m > 0. `layout` holds the arguments of `sample_flow`.
    """

    kind: ClassVar[str] = "transport"

    def compute_flow(self, velocity: Velocity) -> Flow:
        return sample_flow(velocity, self, **self.layout)

    def get_functions(self, use_fused_kernels: bool = True) -> TransportFunctions:
        """Return functions that are valid until the next optimiser step."""
        functions, velocity = self._get_network_functions(use_fused_kernels)
        flow = None if velocity is None else self.compute_flow(velocity)
        ndim = self.domain.ndim

        def sample_template(points: Tensor) -> tuple[Tensor, Tensor | None]:
            if flow is None:
                return functions["image"](pad(points[:, :-1], (0, 1))), None
            end_states = flow.advect_points(points, use_fused_kernels)
            template_points = torch.cat([end_states[:, :ndim], flow.get_key_times(points[:, -1:]) - 0.5], 1)
            channels = functions["image"](template_points)
            density_ratio = end_states[:, ndim:].exp() if self.layout["mass"] else None
            return channels, density_ratio

        def mix_channels(channels: Tensor, density_ratio: Tensor | None, times: Tensor) -> Tensor:
            if "change" in functions:
                frequencies = math.pi * torch.arange(channels.shape[1], dtype=times.dtype, device=times.device)
                basis = (frequencies * times).cos() + pad(functions["change"](times), (1, 0))
                channels = (channels * basis).sum(1, keepdim=True)
            values = apply_softplus(channels)
            return values if density_ratio is None else values * density_ratio

        return TransportFunctions(sample_template, mix_channels, velocity)

    def get_fields(self, use_fused_kernels: bool = True) -> tuple[Field, Velocity | None]:
        functions = self.get_functions(use_fused_kernels)
        return functions.sample_image, functions.velocity
