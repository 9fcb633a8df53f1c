"""A model of several templates in time, each linked to the next by a spline displacement."""

import copy
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from dynrecon.models.spline_motion import SplineMotion
from dynrecon.models.template_model import CoordinateMap, add_border, mask_image, render_voxels
from dynrecon.projection.rendering import sample_arrays
from dynrecon.projection.warp import apply_matrices
from dynrecon.scans.geometry import Floats, Volume, make_grid_points
from dynrecon.utils.scratch_array import allocate_scratch_array

_MIDPOINT_ITERATION_COUNT = 3
_LOOKUP_POINTS_PER_CELL = 3


def allocate_keyframes(keyframe_count: int, volume: Volume) -> Tensor:
    return torch.from_numpy(allocate_scratch_array((keyframe_count, *volume.shape)))


def locate_times(keyframe_times: Floats, times: Floats) -> tuple[np.ndarray, Floats]:
    """Return the link of each of `times`, and the fraction of that link. The first and last link extend outwards."""
    links = (np.searchsorted(keyframe_times, times, "right") - 1).clip(0, len(keyframe_times) - 2)
    return links, (times - keyframe_times[links]) / np.diff(keyframe_times)[links]


@dataclass(frozen=True, eq=False)
class KeyframeModel:
    """Link k carries the material at x - D(x) / 2 in keyframe k to x + D(x) / 2 in keyframe k + 1.

    The image between two keyframes blends both, each carried to that time.
    """

    kind: ClassVar[str] = "keyframes"
    oversampling_factor: ClassVar[int] = 2

    volume: Volume  # of a keyframe
    domain: Volume
    times: Floats
    voxels: Tensor  # (keyframes, *volume.shape), without borders. They may be on the host, and backed by a file.
    displacements: Tensor  # (keyframes - 1, d, *(cells + 3)): the spline coefficients of D
    conserves_mass: bool
    support: Tensor | None  # over `domain`; it does not move

    @cached_property
    def lattice(self) -> SplineMotion:
        """The spline's basis in space."""
        return SplineMotion(self.domain, self.times, self.displacements)

    def _locate_time(self, time: float) -> tuple[int, float]:
        links, fractions = locate_times(self.times, np.array([time]))
        return int(links[0]), float(fractions[0])

    def image(self, volume: Volume, time: float) -> Tensor:
        link, fraction = self._locate_time(time)
        image = self.displacements.new_zeros(volume.shape)
        for side in range(2):
            if (weight := 1 - abs(side - min(max(fraction, 0), 1))) > 0:
                offsets = (side - fraction) * self.displacements[link]
                slices = self.lattice.find_source_slices(offsets, self.volume, volume)
                source = self.volume.crop(*slices)
                voxels = add_border(self.voxels[link + side][*slices].to(image.device))
                coefficients = CoordinateMap(self.lattice, source, self.conserves_mass)(offsets[None])
                image.add_(render_voxels(voxels, source, self.lattice, coefficients, volume), alpha=weight)
        return mask_image(image, volume, self.domain, self.support)

    def _render_link(self, volume: Volume, link: int) -> Tensor:
        return apply_matrices(
            self.displacements[link], [axis.basis for axis in self.lattice.get_axes(volume.centres())]
        )

    def velocity(self, volume: Volume, time: float) -> Tensor:
        link, _ = self._locate_time(time)
        return self._render_link(volume, link) / np.diff(self.times)[link]

    def track_points(self, points: Tensor, times: Sequence[float]) -> list[Tensor]:
        """Return, for each of `times`, the position of the material that is at (..., d) `points` at the first."""
        lattice = self.domain.resampled(_LOOKUP_POINTS_PER_CELL * max(*self.lattice.cell_counts, 16))
        trajectory = [points]
        for start_time, end_time in itertools.pairwise(times):
            inner_times = self.times[1:-1].clip(min(start_time, end_time), max(start_time, end_time))
            breaks = sorted({start_time, *inner_times.tolist(), end_time}, reverse=end_time < start_time)
            for first, second in itertools.pairwise(breaks):
                steps = self.velocity(lattice, (first + second) / 2).to(points) * (second - first)
                step = torch.zeros_like(points)
                for _ in range(_MIDPOINT_ITERATION_COUNT):
                    step = sample_arrays(steps, lattice, points + step / 2, "bilinear", "border")
                points = points + step
            trajectory.append(points)
        return trajectory

    def render_displacement(self, volume: Volume, start_time: float, end_time: float) -> Tensor:
        """Return the (d, *volume.shape) displacement of the material that is at each voxel at `start_time`."""
        positions, matrices = self.lattice.plan_interpolation(volume)
        points = torch.from_numpy(make_grid_points(positions)).to(self.displacements)
        _, end_points = self.track_points(points, [start_time, end_time])
        return apply_matrices((end_points - points).movedim(-1, 0), matrices)

    def copy(self) -> KeyframeModel:
        """Return the model with its own copy of the arrays."""
        voxels = allocate_keyframes(len(self.times), self.volume).copy_(self.voxels)
        return copy.replace(self, voxels=voxels, displacements=self.displacements.clone())

    def serialise(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return settings and named arrays, for `deserialise`."""
        settings = {
            "volume": self.volume.to_dict(),
            "domain": self.domain.to_dict(),
            "conserves_mass": self.conserves_mass,
        }
        arrays = {"times": torch.from_numpy(self.times), "voxels": self.voxels, "displacements": self.displacements}
        return settings, arrays if self.support is None else arrays | {"support": self.support}

    @classmethod
    def deserialise(cls, settings: dict[str, Any], arrays: dict[str, Tensor]) -> KeyframeModel:
        return cls(
            Volume.from_dict(settings["volume"]),
            Volume.from_dict(settings["domain"]),
            arrays["times"].numpy(),
            arrays["voxels"],
            arrays["displacements"],
            settings["conserves_mass"],
            arrays.get("support"),
        )
