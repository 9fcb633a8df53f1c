"""A phantom is a sum of parts, each a unit shape transformed by affine motions."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from phantoms.motions import Floats, Motion

_TIME_STEP = 1e-6  # of the central differences for velocities, which are accurate to about ten digits
_MIN_PROFILE_VALUE = 0.01  # a part defines the velocity where its profile exceeds this


class PixelGrid(Protocol):
    """Pixels around `centre`, such as a `dynrecon.Volume`."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def pixel_size(self) -> float: ...
    @property
    def centre(self) -> tuple[float, ...]: ...


class UnitShape(NamedTuple):
    evaluate_profile: Callable[[Floats], Floats]  # at (..., d) points
    integrate_profile: Callable[[Floats, Floats], Floats]  # at origin + s * direction, over all s
    half_extent: float  # the profile is negligible where any coordinate exceeds this


@dataclass(frozen=True)
class Part:
    shape: UnitShape
    ndim: int
    value: Callable[[float], float]
    motions: tuple[Motion, ...]

    def compute_transform(self, time: float) -> Floats:
        """Return the homogeneous matrix from the unit shape's coordinates to world coordinates."""
        matrix = np.eye(self.ndim + 1)
        for motion in self.motions:
            matrix = motion(time, self.ndim) @ matrix
        return matrix

    def compute_local_points(self, points: Floats, time: float) -> Floats:
        """Return (..., d) world `points` in the unit shape's coordinates."""
        return _transform_points(np.linalg.inv(self.compute_transform(time)), points)

    def compute_bounding_slices(self, time: float, axes: list[Floats]) -> tuple[slice, ...]:
        """Return the slices of the grid with coordinates `axes` that contain the part."""
        transform = convert_to_world_axes(np.eye(self.ndim)) @ self.compute_transform(time)[:-1]
        centres = transform[:, -1]
        half_extents = self.shape.half_extent * np.abs(transform[:, :-1]).sum(1)
        return tuple(
            slice(*np.searchsorted(axis, [centre - half_extent, centre + half_extent]))
            for axis, centre, half_extent in zip(axes, centres, half_extents, strict=True)
        )


def _transform_points(matrix: Floats, points: Floats) -> Floats:
    return points @ matrix[:-1, :-1].T + matrix[:-1, -1]


def convert_to_world_axes(vectors: Floats) -> Floats:
    """Convert components along an image's axes, (-y, x) or (z, -y, x), to (x, y) or (x, y, z)."""
    return vectors[..., ::-1] * [1, -1, 1][: vectors.shape[-1]]


def _compute_sample_axes(volume: PixelGrid, samples_per_pixel: int) -> list[Floats]:
    sample_counts = [size * samples_per_pixel for size in volume.shape]
    return [
        (np.arange(count) + 0.5 - count / 2) * volume.pixel_size / samples_per_pixel + centre
        for count, centre in zip(sample_counts, volume.centre, strict=True)
    ]


def _compute_world_points(axes: list[Floats]) -> Floats:
    return convert_to_world_axes(np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1))


@dataclass(frozen=True)
class Phantom:
    """A moving object. Values add where parts overlap."""

    parts: tuple[Part, ...]

    def __post_init__(self) -> None:
        ndims = sorted({part.ndim for part in self.parts})
        if len(ndims) != 1:
            raise ValueError(f"parts must be non-empty, and must all be 2D or all be 3D. Their dimensions are {ndims}.")

    @property
    def ndim(self) -> int:
        return self.parts[0].ndim

    def __add__(self, other: Phantom) -> Phantom:
        return Phantom(self.parts + other.parts)

    def moved(self, *motions: Motion) -> Phantom:
        """Return the phantom with `motions` applied in order, after its existing motions."""
        return Phantom(tuple(copy.replace(part, motions=part.motions + motions) for part in self.parts))

    def compute_line_integrals(self, origins: ArrayLike, directions: ArrayLike, time: float) -> Floats:
        """Return the exact integrals along infinite lines with (..., d) `origins` and `directions`."""
        origins, directions = np.broadcast_arrays(np.asarray(origins, float), np.asarray(directions, float))
        total = np.zeros(origins.shape[:-1])
        for part in self.parts:
            inverse = np.linalg.inv(part.compute_transform(time))
            local_origins = _transform_points(inverse, origins)
            local_directions = directions @ inverse[:-1, :-1].T
            total += part.value(time) * part.shape.integrate_profile(local_origins, local_directions)
        return total * np.linalg.norm(directions, axis=-1)

    def compute_values(self, points: ArrayLike, time: float) -> Floats:
        """Return the exact values at (..., d) `points`."""
        points = np.asarray(points, float)
        total = np.zeros(points.shape[:-1])
        for part in self.parts:
            total += part.value(time) * part.shape.evaluate_profile(part.compute_local_points(points, time))
        return total

    def compute_velocities(self, points: ArrayLike, time: float) -> Floats:
        """Return the velocity of the last part that covers each of the (..., d) `points`, or 0 if none does."""
        points = np.asarray(points, float)
        velocities = np.zeros_like(points)
        for part in self.parts:
            local_points = part.compute_local_points(points, time)
            is_covered = part.shape.evaluate_profile(local_points) > _MIN_PROFILE_VALUE
            difference = part.compute_transform(time + _TIME_STEP) - part.compute_transform(time - _TIME_STEP)
            velocities[is_covered] = _transform_points(difference / (2 * _TIME_STEP), local_points[is_covered])
        return velocities

    def image(self, times: ArrayLike, volume: PixelGrid, samples: int | None = None) -> Floats:
        """Return (len(times), *shape) frames. Each pixel is the mean over `samples` points along every axis."""
        samples = samples or (8 if self.ndim == 2 else 4)
        axes = _compute_sample_axes(volume, samples)
        block_shape = [length for size in volume.shape for length in (size, samples)]
        sample_axes = tuple(range(1, 2 * self.ndim, 2))
        frames = []
        for time in np.atleast_1d(times):
            oversampled_frame = np.zeros([len(axis) for axis in axes])
            for part in self.parts:
                slices = part.compute_bounding_slices(time, axes)
                points = _compute_world_points([axis[span] for axis, span in zip(axes, slices, strict=True)])
                oversampled_frame[slices] += Phantom((part,)).compute_values(points, time)
            frames.append(oversampled_frame.reshape(block_shape).mean(axis=sample_axes))
        return np.stack(frames)

    def velocity(self, times: ArrayLike, volume: PixelGrid) -> Floats:
        """Return (len(times), d, *shape) velocities at the pixels' centres, with component i along image axis i."""
        points = _compute_world_points(_compute_sample_axes(volume, 1))
        world_to_image = convert_to_world_axes(np.eye(self.ndim)).T
        frames = [self.compute_velocities(points, time) @ world_to_image for time in np.atleast_1d(times)]
        return np.stack([np.moveaxis(frame, -1, 0) for frame in frames])
