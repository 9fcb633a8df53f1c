"""A model that stores one array for each frame."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from dynrecon.problem.model_protocol import Model
from dynrecon.projection.dynamic_projector import find_interpolation_knots
from dynrecon.projection.rendering import sample_arrays
from dynrecon.scans.geometry import Floats, Volume

_MIN_OVERLAP_SUM = 1e-300  # avoids 0 / 0 for target pixels outside the source
_SENTINEL_TIME = 1e9  # knots at plus and minus this time extend the first and last frames as constants


def _crop_source(array: Tensor, source: Volume, target: Volume) -> tuple[Tensor, Volume]:
    """Return the part of (..., *source.shape) values that `target` needs, and its volume."""
    lower, upper = np.transpose([centres[[0, -1]] for centres in target.centres()])
    slices = source.find_slices(lower - target.pixel_size / 2, upper + target.pixel_size / 2, margin=1)
    index: tuple[Any, ...] = ..., *slices
    return array[index], source.crop(*slices)


def resample_array(array: Tensor, source: Volume, target: Volume) -> Tensor:
    """Resample (..., *source.shape) values to `target`: by linear interpolation if it is finer, by area if coarser."""
    if source == target:
        return array
    array, source = _crop_source(array, source, target)
    window_width = max(source.pixel_size, target.pixel_size)
    for source_centres, target_centres, lower, upper in zip(
        source.centres(), target.centres(), *source.bounds, strict=True
    ):
        distances = np.abs(target_centres[:, None] - source_centres)
        overlaps = ((window_width + source.pixel_size) / 2 - distances).clip(0, source.pixel_size)
        is_inside_source = (lower <= target_centres) & (target_centres <= upper)
        overlaps *= is_inside_source[:, None]
        matrix = torch.from_numpy(overlaps / overlaps.sum(1, keepdims=True).clip(_MIN_OVERLAP_SUM)).to(array)
        array = array.movedim(-source.ndim, -1) @ matrix.T
    return array


def clear_outside(values: Tensor, volume: Volume, domain: Volume) -> Tensor:
    """Scale `values` on `volume`, in place, by the fraction of each voxel that is inside `domain`."""
    for axis, (centres, lower, upper) in enumerate(zip(volume.centres(), *domain.bounds, strict=True)):
        fractions = (np.minimum(centres - lower, upper - centres) / volume.pixel_size + 0.5).clip(0, 1)
        values *= torch.from_numpy(fractions).to(values).view(-1, *[1] * (volume.ndim - 1 - axis))
    return values


def _render_frames(frames: Tensor, frame_times: Floats, source: Volume, target: Volume, time: float) -> Tensor:
    frames, source = _crop_source(frames, source, target)
    previous_indices, next_indices, interpolation_weights = find_interpolation_knots(frame_times, np.array([time]))
    frame = frames[int(previous_indices[0])].lerp(frames[int(next_indices[0])], float(interpolation_weights[0]))
    return resample_array(frame, source, target)


@dataclass(frozen=True, eq=False)
class Frames:
    """Images, and optionally velocities, at sorted `times`, with linear interpolation between them."""

    kind: ClassVar[str] = "frames"

    volume: Volume
    times: Floats
    images: Tensor  # (len(times), *shape)
    # (len(times), d, *shape). They may instead be at the midpoints of the intervals, and on a coarser volume.
    velocities: Tensor | None = None

    @classmethod
    def from_model(cls, model: Model, volume: Volume, times: Floats) -> Frames:
        """Render `model` on `volume` at `times`."""
        images = torch.stack([model.image(volume, time) for time in times])
        velocities = torch.stack([model.velocity(volume, time) for time in times])
        return cls(volume, times, images, velocities)

    def image(self, volume: Volume, time: float) -> Tensor:
        return _render_frames(self.images, self.times, self.volume, volume, time)

    def sample_image(self, points: Tensor) -> Tensor:
        """Return the (..., 1) image values at (..., d + 1) `points`."""
        flat_points = points.reshape(-1, points.shape[-1])
        positions = flat_points[:, :-1]
        point_times = flat_points[:, -1]
        values = flat_points.new_zeros(len(flat_points), 1)
        knots = np.concatenate([[-_SENTINEL_TIME], self.times, [_SENTINEL_TIME]]).tolist()
        for image, previous_time, time, next_time in zip(self.images, knots, knots[1:], knots[2:], strict=False):
            interpolation_weights = torch.minimum(
                (point_times - previous_time) / (time - previous_time), (next_time - point_times) / (next_time - time)
            )
            has_weight = interpolation_weights > 0
            samples = sample_arrays(image[None], self.volume, positions[has_weight], padding_mode="border")
            values[has_weight] += interpolation_weights[has_weight, None] * samples
        distances = (positions - positions.new_tensor(self.volume.centre)).abs()
        is_inside = (distances <= positions.new_tensor(self.volume.half_extent)).all(1, keepdim=True)
        values *= is_inside
        return values.view(*points.shape[:-1], 1)

    def velocity(self, volume: Volume, time: float) -> Tensor:
        if self.velocities is None:
            return self.images.new_zeros(volume.ndim, *volume.shape)
        is_staggered = len(self.velocities) != len(self.times)
        velocity_times = (self.times[1:] + self.times[:-1]) / 2 if is_staggered else self.times
        velocity_volume = self.volume.resampled(max(self.velocities.shape[2:]))
        return _render_frames(self.velocities, velocity_times, velocity_volume, volume, time)

    def serialise(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the settings and named arrays that `deserialise` takes."""
        arrays = {"times": torch.tensor(self.times), "images": self.images}
        if self.velocities is not None:
            arrays["velocities"] = self.velocities
        return {"volume": self.volume.to_dict()}, arrays

    @classmethod
    def deserialise(cls, settings: dict[str, Any], arrays: dict[str, Tensor]) -> Frames:
        volume = Volume.from_dict(settings["volume"])
        return cls(volume, arrays["times"].numpy(), arrays["images"], arrays.get("velocities"))
