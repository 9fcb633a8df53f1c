"""A model that is a template of voxels, carried by a spline motion."""

import copy
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, avg_pool3d

from dynrecon.models.change import Change
from dynrecon.models.frames import clear_outside, resample_array
from dynrecon.models.spline_motion import SplineMotion
from dynrecon.projection.warp import Warp, allocate_template
from dynrecon.scans.geometry import Volume

TEMPLATE_BORDER = 2  # voxels around a template's volume, which repeat its faces
_ARRAY_NAMES = "voxels", "change_amounts", "change_start_times", "change_end_times"  # as stored
_MAX_CROP_FRACTION = 0.25  # of a template; a copy of a larger part saves nothing
_RENDER_CHUNK_SIZE = 1 << 24  # samples


def allocate_voxels(volume: Volume, device: torch.device) -> Tensor:
    """Return a template of zeros for `volume`, with its border."""
    return allocate_template([size + 2 * TEMPLATE_BORDER for size in volume.shape], device)


def get_interior(voxels: Tensor) -> Tensor:
    """Return a view of a template without its border."""
    return voxels[(slice(TEMPLATE_BORDER, -TEMPLATE_BORDER),) * voxels.ndim]


def fill_border(voxels: Tensor, ndim: int | None = None) -> None:
    """Repeat the faces of the interior, along the last `ndim` axes or along all."""
    for axis in range(-(ndim or voxels.ndim), 0):
        voxels.narrow(axis, 0, TEMPLATE_BORDER).copy_(voxels.narrow(axis, TEMPLATE_BORDER, 1).clone())
        last_index = voxels.shape[axis] - TEMPLATE_BORDER - 1
        voxels.narrow(axis, last_index + 1, TEMPLATE_BORDER).copy_(voxels.narrow(axis, last_index, 1).clone())


def split_blocks(voxels: Tensor, block_count: int) -> Tensor:
    """View `block_count` templates that lie in a row along axis -2 as (block_count, *shape)."""
    return voxels.unflatten(-2, (block_count, -1)).movedim(-3, 0)


def add_border(interior: Tensor) -> Tensor:
    """Return a new template with these voxels."""
    voxels = allocate_template([size + 2 * TEMPLATE_BORDER for size in interior.shape], interior.device)
    get_interior(voxels).copy_(interior)
    fill_border(voxels)
    return voxels


def _compute_determinants(positions: Tensor, spacings: list[float]) -> Tensor:
    """Return the (frames, 1, *nodes) Jacobian determinants of (frames, d, *nodes) `positions`."""
    columns = torch.gradient(positions, spacing=spacings, dim=list(range(2, positions.ndim)))
    if len(columns) == 2:
        return columns[0][:, :1] * columns[1][:, 1:] - columns[0][:, 1:] * columns[1][:, :1]
    return (torch.linalg.cross(columns[0], columns[1], dim=1) * columns[2]).sum(1, keepdim=True)


class CoordinateMap:
    """Converts the coefficients of offsets to those that a `Warp` takes, for a template that covers `volume`."""

    def __init__(self, motion: SplineMotion, volume: Volume, conserves_mass: bool) -> None:
        self._node_positions = motion.get_node_positions()
        self._node_spacings = (2 * motion.domain.half_extent / motion.cell_counts).tolist()
        self._pixel_size = volume.pixel_size
        self._conserves_mass = conserves_mass
        centre = np.array([TEMPLATE_BORDER - centres[0] / volume.pixel_size for centres in volume.centres()])
        self._centre = torch.from_numpy(centre).to(motion.coefficients).view(-1, *[1] * volume.ndim)

    def __call__(self, offsets: Tensor) -> Tensor:
        positions = self._node_positions + offsets
        coordinates = positions / self._pixel_size + self._centre
        if not self._conserves_mass:
            return coordinates
        return torch.cat([coordinates, _compute_determinants(positions, self._node_spacings).clamp_min(0)], 1)


def resample_voxels(voxels: Tensor, source: Volume, target: Volume) -> Tensor:
    """Return the template that covers `source` on another volume. Beyond its own, its faces continue."""
    at_rest = SplineMotion.create_at_rest(source, voxels.device)
    coefficients = CoordinateMap(at_rest, source, False)(at_rest.coefficients[:1])
    resampled = allocate_voxels(target, voxels.device)
    Warp(at_rest.get_axes(target.centres())).apply(voxels, coefficients, get_interior(resampled)[None])
    fill_border(resampled)
    return resampled


def render_voxels(voxels: Tensor, source: Volume, motion: SplineMotion, coefficients: Tensor, volume: Volume) -> Tensor:
    """Return the template that covers `source` on `volume`, warped by one frame's `coefficients`."""
    # A template's own blur matches the mean over a voxel of the domain, so only coarser voxels take more samples.
    sample_spacing = max(motion.domain.pixel_size, source.pixel_size)
    sample_count = max(1, round(volume.pixel_size / sample_spacing))
    offsets = (np.arange(sample_count) - (sample_count - 1) / 2) * (volume.pixel_size / sample_count)
    positions = [(centres[:, None] + offsets).ravel() for centres in volume.centres()]
    pool = avg_pool2d if volume.ndim == 2 else avg_pool3d
    image = voxels.new_empty(volume.shape)
    samples_per_row = math.prod(volume.shape) // volume.shape[-2] * sample_count**volume.ndim
    row_count = max(1, _RENDER_CHUNK_SIZE // samples_per_row)
    for first_row in range(0, volume.shape[-2], row_count):
        rows = positions[-2][first_row * sample_count : (first_row + row_count) * sample_count]
        warp = Warp(motion.get_axes([*positions[:-2], rows, positions[-1]]))
        frames = warp.allocate_frames(1)
        warp.apply(voxels, coefficients, frames)
        image[..., first_row : first_row + row_count, :] = (pool(frames, sample_count) if sample_count > 1 else frames)[
            0
        ]
    return image


def mask_image(image: Tensor, volume: Volume, domain: Volume, support: Tensor | None) -> Tensor:
    """Clear `image` on `volume`, in place, outside `domain` and its `support`."""
    if support is not None:
        image *= resample_array(support, domain, volume).to(image)
    return clear_outside(image, volume, domain)


@dataclass(frozen=True, eq=False)
class TemplateModel:
    """u(x, t) = T(x + offset(x, t), t), times that map's Jacobian determinant if it `conserves_mass`."""

    kind: ClassVar[str] = "template"
    oversampling_factor: ClassVar[int] = 2

    volume: Volume  # of the template, at the reference time
    voxels: Tensor  # from `allocate_voxels`
    motion: SplineMotion
    conserves_mass: bool
    support: Tensor | None  # over the motion's domain; it does not move
    change: Change | None = None  # None if T is constant in time

    @property
    def arrays(self) -> tuple[Tensor, ...]:
        """The voxels, and any arrays of the change."""
        return self.voxels, *(self.change or ())

    def replace_arrays(self, arrays: Iterable[Tensor], volume: Volume | None = None) -> TemplateModel:
        """Return the model with other `arrays`, which cover `volume` if that is given."""
        voxels, *others = arrays
        change = Change(*others) if others else None
        return copy.replace(self, volume=volume or self.volume, voxels=voxels, change=change)

    def image(self, volume: Volume, time: float) -> Tensor:
        if self.change is None:
            return self.mask_image(self.render_array(self.voxels, volume, time), volume)
        part = self.crop_to_view(volume, time)
        assert part.change is not None
        voxels = allocate_voxels(part.volume, part.voxels.device)
        part.change.apply(part.voxels, voxels.new_tensor(time), voxels)
        return self.mask_image(part.render_array(voxels, volume, time), volume)

    def crop_to_view(self, volume: Volume, time: float) -> TemplateModel:
        """Return a model with the same image on `volume` at `time`, and with arrays not much larger than that."""
        slices = self.motion.find_source_slices(self.motion.get_offset_coefficients(time), self.volume, volume)
        window = self.volume.crop(*slices)
        if math.prod(window.shape) > _MAX_CROP_FRACTION * math.prod(self.volume.shape):
            return self
        return self.replace_arrays((add_border(get_interior(array)[*slices]) for array in self.arrays), window)

    def mask_image(self, image: Tensor, volume: Volume) -> Tensor:
        return mask_image(image, volume, self.motion.domain, self.support)

    def render_array(self, array: Tensor, volume: Volume, time: float) -> Tensor:
        """Return an `array` like the voxels on `volume`, carried to `time`."""
        offsets = self.motion.get_offset_coefficients(time)[None]
        coefficients = CoordinateMap(self.motion, self.volume, self.conserves_mass)(offsets)
        return render_voxels(array, self.volume, self.motion, coefficients, volume)

    def velocity(self, volume: Volume, time: float) -> Tensor:
        return self.motion.render_velocities(volume, np.array([time]))[0]

    def resample(self, volume: Volume) -> TemplateModel:
        """Return the model with its template on another volume."""
        return self.replace_arrays((resample_voxels(array, self.volume, volume) for array in self.arrays), volume)

    def copy(self) -> TemplateModel:
        return self.copy_to(self.voxels.device)

    def copy_to(self, device: torch.device) -> TemplateModel:
        """Return the model on `device`, with its own copy of the arrays."""
        model = self.replace_arrays(allocate_voxels(self.volume, device).copy_(array) for array in self.arrays)
        return copy.replace(model, motion=self.motion.copy_to(device))

    def serialise(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return settings and named arrays, for `deserialise`."""
        settings = {
            "volume": self.volume.to_dict(),
            "domain": self.motion.domain.to_dict(),
            "conserves_mass": self.conserves_mass,
        }
        arrays = {name: get_interior(array) for name, array in zip(_ARRAY_NAMES, self.arrays, strict=False)}
        arrays |= {"knot_times": torch.from_numpy(self.motion.knot_times), "motion": self.motion.coefficients}
        optional_arrays = {"support": self.support, "signal": self.motion.signal}
        return settings, arrays | {name: array for name, array in optional_arrays.items() if array is not None}

    @classmethod
    def deserialise(cls, settings: dict[str, Any], arrays: dict[str, Tensor]) -> TemplateModel:
        domain = Volume.from_dict(settings["domain"])
        motion = SplineMotion(domain, arrays["knot_times"].numpy(), arrays["motion"], arrays.get("signal"))
        voxels, *others = (add_border(arrays[name]) for name in _ARRAY_NAMES if name in arrays)
        change = Change(*others) if others else None
        volume = Volume.from_dict(settings["volume"])
        return cls(volume, voxels, motion, settings["conserves_mass"], arrays.get("support"), change)
