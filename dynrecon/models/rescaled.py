"""A model of one problem, seen in the scaled units of another."""

import copy
import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dynrecon.problem.model_protocol import Model
from dynrecon.problem.units import Units
from dynrecon.projection.prediction import ImageRenderer, split_image
from dynrecon.projection.rendering import Field
from dynrecon.scans.geometry import Floats, Volume

_TIME_TOLERANCE = 1e-6


@dataclass(frozen=True, eq=False)
class RescaledModel:
    """Renders `model`, which is in `source_units`, in `target_units` on `device`. Beyond its times it is at rest."""

    model: Model
    source_units: Units
    target_units: Units
    device: torch.device
    origin: Floats | float = 0.0  # of the target's positions, in the source's

    @property
    def length_ratio(self) -> float:
        return self.target_units.length / self.source_units.length

    def focus_on(self, volume: Volume) -> RescaledModel:
        """Return the model in lengths in which `volume` is centred and spans [-1, 1]."""
        units = copy.replace(self.target_units, length=self.target_units.length * float(volume.half_extent.max()))
        return copy.replace(self, target_units=units, origin=np.array(self.convert_volume(volume).centre))

    def convert_volume(self, volume: Volume) -> Volume:
        """Return `volume` in the source's lengths."""
        return volume.scale_lengths(self.length_ratio).translate(np.broadcast_to(self.origin, volume.ndim))

    def convert_source_volume(self, volume: Volume) -> Volume:
        """Invert `convert_volume`."""
        return volume.translate(-np.broadcast_to(self.origin, volume.ndim)).scale_lengths(1 / self.length_ratio)

    @property
    def oversampling_factor(self) -> int:
        return getattr(self.model, "oversampling_factor", 1)

    def image(self, volume: Volume, time: float) -> Tensor:
        return self._render_image(self.model.image, volume, time)

    @torch.no_grad()
    def _render_image(self, render_image: ImageRenderer, volume: Volume, time: float) -> Tensor:
        image = render_image(*self._convert_arguments(volume, time))
        return image.to(self.device, torch.float32) * (self.source_units.attenuation / self.target_units.attenuation)

    @torch.no_grad()
    def velocity(self, volume: Volume, time: float) -> Tensor:
        velocity = self.model.velocity(*self._convert_arguments(volume, time))
        user_time = float(self.target_units.unscale_times(np.array([time], float))[0])
        factor = self.source_units.speed * self.target_units.time / self.target_units.length
        factor *= self.source_units.get_clock_rate(user_time) / self.target_units.get_clock_rate(user_time)
        is_in_range = -_TIME_TOLERANCE <= self._convert_time(time) <= 1 + _TIME_TOLERANCE
        return velocity.to(self.device, torch.float32) * (factor if is_in_range else 0.0)

    def split_image(self, volume: Volume) -> list[tuple[ImageRenderer, Volume]]:
        """Return the parts of the source's image, in `target_units`."""
        return [
            (functools.partial(self._render_image, render_image), self.convert_source_volume(part))
            for render_image, part in split_image(self.model, self.convert_volume(volume))
        ]

    def rescale_field(self, image: Field) -> Field:
        """Convert `image`, which gives the values of `model` at points on `device`, to `target_units`."""
        source = self.source_units
        target = self.target_units

        def sample_image(points: Tensor) -> Tensor:
            times = torch.from_numpy(self.convert_times(points[..., -1:].double().cpu().numpy()).clip(0, 1)).to(points)
            source_points = torch.cat(
                [points[..., :-1] * self.length_ratio + points.new_tensor(self.origin), times], -1
            )
            return image(source_points) * (source.attenuation / target.attenuation)

        return sample_image

    def convert_times(self, times: Floats) -> Floats:
        start = self.target_units.start  # times relative to it keep their precision
        source = copy.replace(self.source_units, start=self.source_units.start - start)
        return source.scale_times(copy.replace(self.target_units, start=0.0).unscale_times(times))

    def _convert_time(self, time: float) -> float:
        return float(self.convert_times(np.array([time], float))[0])

    def _convert_arguments(self, volume: Volume, time: float) -> tuple[Volume, float]:
        source_time = min(max(self._convert_time(time), 0.0), 1.0)
        return self.convert_volume(volume), source_time
