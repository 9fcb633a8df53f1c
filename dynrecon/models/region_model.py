"""A model of a region at full resolution, within a coarse model of the entire sample."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from dynrecon.models.frames import resample_array
from dynrecon.problem.model_protocol import Model
from dynrecon.projection.prediction import ImageRenderer, get_projection_volume
from dynrecon.scans.geometry import Floats, Volume

_MIN_RAMP_WIDTH = 1e-9


def render_interpolated(model: Model, source: Volume, volume: Volume, time: float) -> Tensor:
    """Return on `volume` the image on `source`, interpolated as a projector interpolates it."""
    window = source.crop(*source.find_slices(*volume.bounds, margin=2))
    return resample_array(model.image(window, time), window, volume)


@dataclass(frozen=True, eq=False)
class RegionModel:
    """The inner member replaces the outer one in `inner_domain`, with a linear transition within that volume's faces.

    The inner member has its own scaled lengths, in which `inner_domain` is centred and spans [-1, 1].
    """

    kind: ClassVar[str] = "region"

    members: tuple[Any, Any]  # the outer model and the inner one
    outer_domain: Volume
    inner_domain: Volume
    ramps: Floats  # (4, d): along each axis, the inner weight rises between the first two and falls between the others

    @property
    def outer(self) -> Any:
        return self.members[0]

    @property
    def inner(self) -> Any:
        return self.members[1]

    @property
    def oversampling_factor(self) -> int:
        return getattr(self.inner, "oversampling_factor", 1)

    @property
    def inner_length(self) -> float:
        """The inner member's unit of length."""
        return float(self.inner_domain.half_extent.max())

    def convert_to_inner(self, volume: Volume) -> Volume:
        return volume.translate(np.negative(self.inner_domain.centre)).scale_lengths(1 / self.inner_length)

    def find_inner_slices(self, volume: Volume) -> list[slice]:
        """Return the pixels of `volume` in which the inner member may have a weight."""
        return volume.find_slices(self.ramps[0], self.ramps[-1])

    def compute_weights(self, coordinates: Sequence[Tensor]) -> Tensor:
        """Return the inner member's weight. `coordinates` has one tensor for each axis, and they broadcast."""
        factors = []
        for values, (start, first, last, stop) in zip(coordinates, self.ramps.T.tolist(), strict=True):
            rising = (values - start) / max(first - start, _MIN_RAMP_WIDTH)
            falling = (stop - values) / max(stop - last, _MIN_RAMP_WIDTH)
            factors.append(torch.minimum(rising, falling).clamp(0, 1))
        return functools.reduce(torch.mul, factors)

    def blend_members(
        self,
        volume: Volume,
        render_outer: Callable[[Volume], Tensor],
        render_inner: Callable[[Volume], tuple[Tensor, Tensor]],
    ) -> Tensor:
        """Return (..., *volume.shape) values. `render_inner` returns values and their weights, for a part of `volume`.

        Each member is rendered only if it contributes.
        """
        slices = self.find_inner_slices(volume)
        window = volume.crop(*slices)
        inner_values, weights = render_inner(window)
        if window.shape == volume.shape and bool((weights == 1).all()):
            return inner_values
        values = render_outer(volume).to(inner_values, copy=True)
        index: tuple[Any, ...] = ..., *slices
        values[index] = values[index].lerp(inner_values, weights.to(inner_values))
        return values

    def compute_pixel_weights(self, volume: Volume) -> Tensor:
        return self.compute_weights(list(map(torch.from_numpy, np.ix_(*volume.centres()))))

    def image(self, volume: Volume, time: float) -> Tensor:
        def render_inner(window: Volume) -> tuple[Tensor, Tensor]:
            return self.inner.image(self.convert_to_inner(window), time), self.compute_pixel_weights(window)

        return self.blend_members(volume, lambda window: self.outer.image(window, time), render_inner)

    def velocity(self, volume: Volume, time: float) -> Tensor:
        def render_inner(window: Volume) -> tuple[Tensor, Tensor]:
            velocity = self.inner.velocity(self.convert_to_inner(window), time)
            return velocity * self.inner_length, self.compute_pixel_weights(window)

        return self.blend_members(volume, lambda window: self.outer.velocity(window, time), render_inner)

    def split_image(self, volume: Volume) -> list[tuple[ImageRenderer, Volume]]:
        """Return a coarse image and a correction in the region, whose projections sum to that of `volume`."""
        outer_pixel_size = get_projection_volume(self.outer, self.outer_domain).pixel_size
        window = volume.crop(*self.find_inner_slices(volume))
        if window.shape == volume.shape or outer_pixel_size <= volume.pixel_size:
            return [(self.image, volume)]
        source = volume.resampled(round(max(volume.shape) * volume.pixel_size / outer_pixel_size))

        def render_correction(part: Volume, time: float) -> Tensor:
            image = self.image(part, time)
            return image - render_interpolated(self.outer, source, part, time).to(image)

        return [(self.outer.image, source), (render_correction, window)]

    def serialise(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the settings and named arrays that `deserialise` takes, without those of the members."""
        settings = {"outer_domain": self.outer_domain.to_dict(), "inner_domain": self.inner_domain.to_dict()}
        return settings | {"ramps": self.ramps.tolist()}, {}

    @classmethod
    def deserialise(cls, settings: dict[str, Any], arrays: dict[str, Tensor]) -> RegionModel:
        outer_domain, inner_domain = (Volume.from_dict(settings[key]) for key in ("outer_domain", "inner_domain"))
        return cls(settings["members"], outer_domain, inner_domain, np.array(settings["ramps"]))
