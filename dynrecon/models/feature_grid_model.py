"""A model whose image is a feature grid in material coordinates, which a spline motion carries."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from dynrecon.models.spline_motion import SplineMotion
from dynrecon.models.template_model import TEMPLATE_BORDER, TemplateModel, allocate_voxels
from dynrecon.networks.feature_grid import FeatureGridArchitecture, FeatureGridNetwork
from dynrecon.scans.geometry import Volume
from dynrecon.utils.storage import add_key_prefix, select_by_prefix

_SOFTPLUS_BETA = 20.0
_CHANGE_GAIN = 0.3
_MIN_SLAB_SIZE = 1 << 16  # points
_MAX_SLAB_COUNT = 64  # each slab's backward pass fills a gradient as large as the table


def evaluate_channels(network: FeatureGridNetwork, positions: Tensor, use_fused_kernels: bool = True) -> Tensor:
    """Return the (channels, ...) values at (..., d) material `positions`: the mean over time, and then each change."""
    outputs = network(positions.reshape(-1, positions.shape[-1]), use_fused_kernels).T.contiguous()
    mean, changes = outputs.split([1, len(outputs) - 1])
    channels = torch.cat([torch.nn.functional.softplus(mean, _SOFTPLUS_BETA), _CHANGE_GAIN * changes])
    return channels.view(-1, *positions.shape[:-1])


def compute_channel_weights(times: Tensor, channel_count: int) -> tuple[Tensor, Tensor]:
    """Return the (..., channels) weights cos(pi m t) at `times`, and their derivatives in time."""
    frequencies = math.pi * torch.arange(channel_count, dtype=times.dtype, device=times.device)
    phases = frequencies * times[..., None]
    return phases.cos(), -frequencies * phases.sin()


def iterate_slabs(lattice: Volume, device: torch.device, overlap: int = 0) -> Iterator[tuple[slice, Tensor]]:
    """Yield ranges along axis 0 of `lattice` with its border, and their (*shape, d) positions.

    The positions extend `overlap` planes beyond the range, where the lattice has them.
    """
    bordered = Volume(tuple(size + 2 * TEMPLATE_BORDER for size in lattice.shape), lattice.pixel_size)
    first_axis, *other_axes = (torch.from_numpy(axis).float().to(device) for axis in bordered.centres())
    thickness = math.ceil(max(_MIN_SLAB_SIZE / math.prod(bordered.shape[1:]), len(first_axis) / _MAX_SLAB_COUNT))
    for start in range(0, len(first_axis), thickness):
        coordinates = torch.meshgrid(first_axis[start : start + thickness + overlap], *other_axes, indexing="ij")
        yield slice(start, start + thickness), torch.stack(coordinates, -1)


@torch.no_grad()
def render_channels(
    network: FeatureGridNetwork, lattice: Volume, channels: list[Tensor], use_fused_kernels: bool = True
) -> None:
    """Overwrite `channels`, each from `allocate_voxels(lattice)`, with the network's values."""
    for planes, positions in iterate_slabs(lattice, channels[0].device):
        for channel, values in zip(channels, evaluate_channels(network, positions, use_fused_kernels), strict=True):
            channel[planes] = values


@dataclass(frozen=True, eq=False)
class FeatureGridModel:
    """u(x, t) = the sum over m of cos(pi m t) T_m(x + offset(x, t)), times the Jacobian if it `conserves_mass`.

    T_m is the network's channel m on `lattice`, interpolated as a template's voxels are.
    """

    kind: ClassVar[str] = "feature_grid"
    oversampling_factor: ClassVar[int] = 2

    network: FeatureGridNetwork
    lattice: Volume
    motion: SplineMotion
    conserves_mass: bool
    support: Tensor | None  # over the motion's domain; it does not move

    @cached_property
    def _channels(self) -> list[Tensor]:
        device = self.motion.coefficients.device
        channels = [allocate_voxels(self.lattice, device) for _ in range(self.network.architecture.output_count)]
        render_channels(self.network, self.lattice, channels)
        return channels

    def render_template(self, time: float, volume: Volume | None = None) -> TemplateModel:
        """Return the template that has this model's motion, and its image at `time`, in `volume` or everywhere."""
        weights, _ = compute_channel_weights(torch.tensor(time, dtype=torch.float64), len(self._channels))
        slices = [slice(0, size) for size in self.lattice.shape]
        if volume is not None:
            slices = self.motion.find_source_slices(self.motion.get_offset_coefficients(time), self.lattice, volume)
        source = self.lattice.crop(*slices)
        bordered_slices = [slice(indices.start, indices.stop + 2 * TEMPLATE_BORDER) for indices in slices]
        voxels = allocate_voxels(source, self.motion.coefficients.device)
        for channel, weight in zip(self._channels, weights.tolist(), strict=True):
            voxels.add_(channel[*bordered_slices], alpha=weight)
        return TemplateModel(source, voxels, self.motion, self.conserves_mass, self.support)

    def image(self, volume: Volume, time: float) -> Tensor:
        return self.render_template(time, volume).image(volume, time).clamp_min_(0)

    def velocity(self, volume: Volume, time: float) -> Tensor:
        return self.motion.render_velocities(volume, np.array([time]))[0]

    def serialise(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the settings and named arrays that `deserialise` takes."""
        settings = {
            "architecture": dataclasses.asdict(self.network.architecture),
            "level_count": self.network.grid.level_count,
            "lattice": self.lattice.to_dict(),
            "domain": self.motion.domain.to_dict(),
            "conserves_mass": self.conserves_mass,
        }
        arrays = add_key_prefix("network", self.network.state_dict())
        arrays |= {"knot_times": torch.from_numpy(self.motion.knot_times), "motion": self.motion.coefficients}
        return settings, arrays if self.support is None else arrays | {"support": self.support}

    @classmethod
    def deserialise(cls, settings: dict[str, Any], arrays: dict[str, Tensor]) -> FeatureGridModel:
        network = FeatureGridNetwork(FeatureGridArchitecture(**settings["architecture"]), torch.Generator())
        network.grid.extend_levels(settings["level_count"])
        network.load_state_dict(select_by_prefix("network", arrays))
        motion = SplineMotion(Volume.from_dict(settings["domain"]), arrays["knot_times"].numpy(), arrays["motion"])
        lattice = Volume.from_dict(settings["lattice"])
        return cls(network.requires_grad_(False), lattice, motion, settings["conserves_mass"], arrays.get("support"))
