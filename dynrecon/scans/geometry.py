"""Scanner geometries and volumes, as validated immutable values in the user's units.

Positions are given along the image's axes: (-y, x) in 2D and (z, -y, x) in 3D.
"""

import copy
import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dynrecon.utils.errors import InputError
from dynrecon.utils.validation import (
    validate_choice,
    validate_float,
    validate_integer,
    validate_real_array,
    validate_vector,
)

type Floats = NDArray[np.float64]
type DetectorOffset = float | Literal["auto"]

_PIXEL_TOLERANCE = 1e-6  # in pixels, for rounding error
_MIN_ANGLE_STEP = 1e-6  # radians; views that are closer have the same azimuth
_MIN_HALF_ACQUISITION_OFFSET = 1 / 6  # of the detector's width
_STORED_GEOMETRY_KEYS = ("cells", "cell_size", "source_origin", "origin_detector", "detector_offset")


def make_grid_points(axes: Sequence[Floats]) -> Floats:
    """Return the (*shape, d) points of the grid that has the positions `axes`."""
    return np.stack(np.meshgrid(*axes, indexing="ij"), -1)


def _convert_to_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if np.iterable(value) else (value,)


@dataclass(frozen=True, init=False, repr=False)
class Volume:
    """A block of square pixels or cubic voxels.

    `centre` is a position along the image's axes. It defaults to the origin, which is on the rotation axis.
    """

    shape: tuple[int, ...]
    pixel_size: float
    centre: tuple[float, ...]

    def __init__(self, shape: tuple[int, ...], pixel_size: float = 1.0, centre: ArrayLike | None = None) -> None:
        sizes = _convert_to_tuple(shape)
        if len(sizes) not in (2, 3):
            raise InputError(f"shape must be (rows, columns) or (slices, rows, columns), not {shape!r}.")
        coordinates = [0.0] * len(sizes) if centre is None else validate_vector("centre", centre).tolist()
        if len(coordinates) != len(sizes):
            raise InputError(f"centre must have one coordinate for each of the {len(sizes)} axes, not {centre!r}.")
        vars(self).update(
            shape=tuple(validate_integer("Each entry of shape", size) for size in sizes),
            pixel_size=validate_float("pixel_size", pixel_size, greater_than=0),
            centre=tuple(coordinate + 0.0 for coordinate in coordinates),  # converts -0.0 to 0.0
        )

    def __repr__(self) -> str:
        return f"Volume({', '.join(f'{name}={value!r}' for name, value in self.to_dict().items())})"

    def __getstate__(self) -> dict[str, Any]:
        return self.to_dict()  # a checkpoint's fingerprint hashes this state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Volume.from_dict(state)))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def half_extent(self) -> Floats:
        """The distance from the centre to the faces, along each axis."""
        return np.array(self.shape) * (self.pixel_size / 2)

    @property
    def bounds(self) -> tuple[Floats, Floats]:
        """The positions of the lower faces and of the upper faces, along each axis."""
        return self.centre - self.half_extent, self.centre + self.half_extent

    def centres(self) -> list[Floats]:
        """Return the positions of the pixels' centres, along each axis."""
        axes = zip(self.shape, self.centre, strict=True)
        return [(np.arange(size) - (size - 1) / 2) * self.pixel_size + centre for size, centre in axes]

    def get_points(self) -> Floats:
        """Return the (*shape, d) positions of the pixels' centres."""
        return make_grid_points(self.centres())

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under their stored keys. A centre at the origin is omitted."""
        fields = {"shape": self.shape, "pixel_size": self.pixel_size}
        return fields | {"centre": self.centre} if any(self.centre) else fields

    @staticmethod
    def from_dict(fields: dict[str, Any]) -> Volume:
        return Volume(fields["shape"], fields["pixel_size"], fields.get("centre"))

    def scale_lengths(self, factor: float) -> Volume:
        """Return a volume of the same shape, with every length multiplied by `factor`."""
        return Volume(self.shape, self.pixel_size * factor, np.multiply(self.centre, factor))

    def translate(self, offset: ArrayLike) -> Volume:
        """Return the volume with `offset` added to its centre."""
        return Volume(self.shape, self.pixel_size, np.add(self.centre, offset))

    def limit_size(self, max_size: int) -> Volume:
        """Return a volume that covers this one with at most `max_size` pixels along each axis."""
        return self.resampled(min(max(self.shape), max_size))

    def resampled(self, pixels: int) -> Volume:
        """Return a volume that covers this one with `pixels` along its longest axis."""
        max_size = max(self.shape)
        shape = tuple(-(-size * pixels // max_size) for size in self.shape)  # ceiling division
        return Volume(shape, self.pixel_size * max_size / pixels, self.centre)

    def match_pixel_size(self, other: Volume) -> Volume:
        """Return this volume resampled to the pixel size of `other`, or slightly less."""
        return self.resampled(math.ceil(max(self.shape) * self.pixel_size / other.pixel_size))

    def crop(self, *slices: slice) -> Volume:
        """Return the volume of `image[slices]`. The slices are for the leading axes, and have a step of 1."""
        axes = zip(self.shape, slices + (slice(None),) * (self.ndim - len(slices)), strict=True)
        starts, stops = np.array([indices.indices(size)[:2] for size, indices in axes]).T
        offset = (starts + stops - self.shape) / 2 * self.pixel_size
        return Volume(tuple(stops - starts), self.pixel_size, self.centre + offset)

    def find_slices(self, lower: Floats, upper: Floats, margin: int = 0) -> list[slice]:
        """Return the pixels whose centres are from `lower` to `upper`, and `margin` more. There is at least one."""
        slices = []
        for centres, first, last in zip(self.centres(), lower, upper, strict=True):
            tolerance = _PIXEL_TOLERANCE * self.pixel_size
            start, stop = np.searchsorted(centres, [first - tolerance, last + tolerance]).tolist()
            start = min(max(start - margin, 0), len(centres) - 1)
            slices.append(slice(start, min(max(stop + margin, start + 1), len(centres))))
        return slices

    def pad(self, pixel_counts: ArrayLike) -> Volume:
        """Return the volume with `pixel_counts` more pixels on both sides of each axis."""
        return Volume(tuple(self.shape + 2 * np.asarray(pixel_counts)), self.pixel_size, self.centre)

    def cover_from_origin(self) -> Volume:
        """Return the smallest volume with this pixel size that is centred on the origin and contains this one."""
        added_counts = np.ceil(2 * np.abs(self.centre) / self.pixel_size - _PIXEL_TOLERANCE)
        return Volume(tuple(self.shape + added_counts), self.pixel_size)


class ViewVectors(NamedTuple):
    """The common representation of all geometries, with one row for each view."""

    source: Floats  # (views, d): the source's position or, for a parallel beam, the rays' direction
    centre: Floats  # (views, d): the detector's centre
    steps: Floats  # (views, d - 1, d): from one cell to the next, along each axis of the detector
    parallel: bool

    def to_poses(self) -> Floats:
        """Return (views, d + 1, d): the source, the centre and the steps."""
        return np.concatenate([self.source[:, None], self.centre[:, None], self.steps], axis=1)

    @classmethod
    def from_poses(cls, poses: Floats, parallel: bool) -> ViewVectors:
        return cls(poses[:, 0].copy(), poses[:, 1].copy(), poses[:, 2:].copy(), parallel)

    def rotate(self, angles: Floats) -> ViewVectors:
        """Return the views rotated about the axis by `angles`, in radians."""
        poses = self.to_poses()
        poses = np.broadcast_to(poses, (len(angles), *poses.shape[1:])).copy()
        rotated = (poses[..., -2] + 1j * poses[..., -1]) * np.exp(1j * angles)[:, None]
        poses[..., -2] = rotated.real
        poses[..., -1] = rotated.imag
        return self.from_poses(poses, self.parallel)

    def translate(self, offset: ArrayLike) -> ViewVectors:
        """Return the views with `offset` added to every position."""
        source = self.source if self.parallel else self.source + np.asarray(offset)
        return ViewVectors(source, self.centre + np.asarray(offset), self.steps, self.parallel)

    @property
    def detector_normals(self) -> Floats:
        """The unit normal of the detector, pointing along the rays."""
        directions = self.source if self.parallel else self.centre - self.source
        in_plane_components = (np.linalg.pinv(self.steps) @ self.steps @ directions[..., None])[..., 0]
        normals = directions - in_plane_components
        return normals / np.linalg.norm(normals, axis=1, keepdims=True)

    @property
    def azimuths(self) -> Floats:
        """The unwrapped angle of each view about the axis."""
        directions = self.source if self.parallel else -self.source
        return np.unwrap(np.arctan2(-directions[:, -1], -directions[:, -2]))


class Geometry:
    """A beam and a flat detector. In `ParallelBeam`, `FanBeam` and `ConeBeam` they have a circular orbit.

    With `detector_offset="auto"`, `reconstruct` estimates the rotation axis from the projections.
    """

    beam: ClassVar[str]
    _supported_detector_ndims: ClassVar[tuple[int, ...]]
    _cells_description: ClassVar[str]
    cells: int | tuple[int, int]
    cell_size: float | tuple[float, float]
    detector_offset: DetectorOffset

    def __post_init__(self) -> None:
        cells = tuple(validate_integer("cells", size) for size in _convert_to_tuple(self.cells))
        if len(cells) not in self._supported_detector_ndims:
            raise InputError(f"{type(self).__name__} takes cells={self._cells_description}, not {self.cells!r}.")
        cell_sizes = tuple(
            validate_float("cell_size", size, greater_than=0) for size in _convert_to_tuple(self.cell_size)
        )
        if len(cell_sizes) not in (1, len(cells)):
            raise InputError(f"cell_size must be one length, or one per detector axis, not {self.cell_size!r}.")
        object.__setattr__(self, "cells", cells if len(cells) > 1 else cells[0])
        object.__setattr__(self, "cell_size", cell_sizes if len(cell_sizes) > 1 else cell_sizes[0])
        if not (isinstance(self.detector_offset, str) and self.detector_offset == "auto"):
            object.__setattr__(self, "detector_offset", validate_float("detector_offset", self.detector_offset))

    @property
    def offset(self) -> float:
        """`detector_offset` as a length. Raises `InputError` if it is "auto"."""
        if self.detector_offset == "auto":
            raise InputError('detector_offset is still "auto". Pass a length, or use find_axis(scan).geometry.')
        return self.detector_offset

    def changed(self, **changes: Any) -> Self:
        """Return a copy with the fields in `changes` replaced."""
        return copy.replace(self, **changes)  # type: ignore[arg-type]

    @property
    def detector_shape(self) -> tuple[int, ...]:
        return _convert_to_tuple(self.cells)

    @property
    def ndim(self) -> int:
        """The number of spatial dimensions."""
        return len(self.detector_shape) + 1

    @property
    def magnification(self) -> float:
        return 1.0

    @property
    def axis_position(self) -> Floats:
        """A point on the rotation axis."""
        return np.zeros(self.ndim)

    @property
    def pitch(self) -> Floats:
        """The size of a cell along each axis of the detector."""
        return np.full(self.ndim - 1, self.cell_size, dtype=np.float64)

    def default_volume(self) -> Volume:
        """Return the volume with one pixel for each cell, of the cell's size at the axis.

        In a half acquisition, whose axis is near an edge of the detector, it covers the view on both sides of the axis.
        """
        *row_counts, column_count = self.detector_shape  # a 2D geometry has no row count
        offset = 0 if self.detector_offset == "auto" else abs(self.offset) / self.pitch[-1]
        if offset > _MIN_HALF_ACQUISITION_OFFSET * column_count:
            column_count += 2 * round(offset)
        slice_counts = [max(1, round(row_count * self.pitch[0] / self.pitch[-1])) for row_count in row_counts]
        return Volume((*slice_counts, column_count, column_count), self.pitch[-1] / self.magnification)

    def get_view_vectors(self, angles: ArrayLike) -> ViewVectors:
        """Return the beam and the detector at each of `angles`, in radians."""
        angles = validate_vector("angles", angles)
        directions = np.zeros((len(angles), self.ndim))
        directions[:, -2] = -np.cos(angles)
        directions[:, -1] = -np.sin(angles)
        detector_axes = np.zeros((len(angles), self.ndim - 1, self.ndim))
        detector_axes[:, -1, -2] = -np.sin(angles)
        detector_axes[:, -1, -1] = np.cos(angles)
        detector_axes[:, :-1, 0] = 1
        offsets = self.offset * detector_axes[:, -1]
        steps = detector_axes * self.pitch[:, None]
        return self._build_view_vectors(directions, offsets, steps)

    def _build_view_vectors(self, directions: Floats, offsets: Floats, steps: Floats) -> ViewVectors:
        return ViewVectors(directions, offsets, steps, parallel=True)

    def validate_volume(self, volume: Volume, angles: ArrayLike) -> None:
        """Raise `InputError` if `volume` has the wrong dimension, or contains the source at any of `angles`."""
        if volume.ndim != self.ndim:
            raise InputError(
                f"The volume is {volume.ndim}D, of shape {volume.shape}, but a detector of {self.cells} cells "
                f"scans in {self.ndim}D. Pass a volume with {self.ndim} axes."
            )
        vectors = self.get_view_vectors(angles)
        if not vectors.parallel and (np.abs(vectors.source - volume.centre) <= volume.half_extent).all(axis=1).any():
            raise InputError(
                f"The source is inside the volume: it is {np.linalg.norm(vectors.source[0]):g} from the axis, and the "
                f"volume is {2 * volume.half_extent[-2:].max():g} wide. Check that source_origin, cell_size and "
                "pixel_size have the same unit, or pass a smaller volume."
            )

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under their stored keys, which are the constructor's parameter names."""
        arguments = {key: getattr(self, key) for key in _STORED_GEOMETRY_KEYS if hasattr(self, key)}
        return {"beam": self.beam} | arguments

    @staticmethod
    def from_dict(fields: dict[str, Any]) -> Geometry:
        classes: dict[str, Any] = {cls.beam: cls for cls in (ParallelBeam, FanBeam, ConeBeam, VectorBeam)}
        validate_choice("beam", fields.get("beam"), classes)
        arguments = {name: value for name, value in fields.items() if name != "beam"}
        return classes[fields["beam"]](**arguments)

    def scale_lengths(self, factor: float) -> Self:
        """Return a copy with every length multiplied by `factor`."""
        lengths = {name: np.multiply(value, factor) for name, value in vars(self).items() if name != "cells"}
        return self.changed(**lengths)


@dataclass(frozen=True)
class ParallelBeam(Geometry):
    """Parallel rays, in 2D for a number of `cells` and in 3D for (rows, columns)."""

    beam = "parallel"
    _supported_detector_ndims = (1, 2)
    _cells_description = "a number or (rows, columns)"

    cells: int | tuple[int, int]
    cell_size: float | tuple[float, float] = 1.0
    detector_offset: DetectorOffset = 0.0


@dataclass(frozen=True)
class _PointSourceGeometry(Geometry):
    cells: int | tuple[int, int]
    cell_size: float | tuple[float, float]
    source_origin: float
    origin_detector: float
    detector_offset: DetectorOffset = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "source_origin", validate_float("source_origin", self.source_origin, greater_than=0))
        object.__setattr__(
            self, "origin_detector", validate_float("origin_detector", self.origin_detector, min_value=0)
        )

    @property
    def magnification(self) -> float:
        return 1 + self.origin_detector / self.source_origin

    def _build_view_vectors(self, directions: Floats, offsets: Floats, steps: Floats) -> ViewVectors:
        sources = -self.source_origin * directions
        centres = self.origin_detector * directions + offsets
        return ViewVectors(sources, centres, steps, parallel=False)


@dataclass(frozen=True)
class FanBeam(_PointSourceGeometry):
    """A point source and one row of cells. Both distances are measured from the rotation axis."""

    beam = "fan"
    _supported_detector_ndims = (1,)
    _cells_description = "a number (for rows and columns, use ConeBeam)"


@dataclass(frozen=True)
class ConeBeam(_PointSourceGeometry):
    """A point source and (rows, columns) of cells. Both distances are measured from the rotation axis."""

    beam = "cone"
    _supported_detector_ndims = (2,)
    _cells_description = "(rows, columns) (for one row, use FanBeam)"


@dataclass(frozen=True, eq=False, repr=False)
class VectorBeam(Geometry):
    """A geometry with an explicit pose for each view. `from_astra` creates one from vectors in ASTRA's layout.

    `poses` is (views, d + 1, d): the source or the rays' direction, the detector's centre, and a step along each of
    its axes in units of `cell_size`. Each view is identified by its entry in `angles`. Any other angle gets the view
    with the nearest entry, rotated about the axis by the difference.
    """

    beam = "vectors"
    _supported_detector_ndims = (1, 2)
    _cells_description = "a number or (rows, columns)"

    cells: int | tuple[int, int]
    cell_size: float | tuple[float, float]
    poses: Floats
    parallel: bool
    detector_offset: DetectorOffset = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        poses = np.array(validate_real_array("poses", self.poses), np.float64)
        ndim = self.ndim
        if poses.shape[1:] != (ndim + 1, ndim) or not len(poses) or not np.isfinite(poses).all():
            raise InputError(f"poses must be finite, and shaped (views, {ndim + 1}, {ndim}), not {poses.shape}.")
        directions = poses[:, :1] if self.parallel else poses[:, 1:2] - poses[:, :1]
        determinants = np.linalg.det(np.concatenate([directions, poses[:, 2:]], axis=1))
        degenerate_indices = np.flatnonzero(determinants == 0)
        if degenerate_indices.size:
            raise InputError(
                f"In view {degenerate_indices[0]} the rays do not cross the detector, or its cells have zero size."
            )
        if self.detector_offset == "auto":
            raise InputError('detector_offset cannot be "auto" in a VectorBeam: its poses define the rotation axis.')
        poses.flags.writeable = False
        object.__setattr__(self, "poses", poses)

    @cached_property
    def angles(self) -> Floats:
        """The angle of each view. If the orbit is not strictly monotonic, multiples of 2 pi make them distinct."""
        angles = ViewVectors.from_poses(self.poses, self.parallel).azimuths
        angle_steps = np.diff(angles)
        is_monotonic = (angle_steps > _MIN_ANGLE_STEP).all() or (angle_steps < -_MIN_ANGLE_STEP).all()
        if not is_monotonic:
            angles = angles + 2 * np.pi * np.arange(len(angles))
        return validate_vector("angles", angles)

    def find_nearest_views(self, angles: Floats) -> NDArray[np.intp]:
        """Return the index of the view that is nearest to each of `angles`."""
        order = np.argsort(self.angles)
        sorted_indices = np.interp(angles, self.angles[order], np.arange(len(order)))
        return order[sorted_indices.round().astype(int)]

    @cached_property
    def magnification(self) -> float:
        if self.parallel:
            return 1.0
        vectors = ViewVectors.from_poses(self.poses, self.parallel)
        normals = vectors.detector_normals
        detector_distances = (normals * (vectors.centre - vectors.source)).sum(1)
        axis_distances = np.abs((normals * vectors.source).sum(1))
        return float(np.median(detector_distances) / np.median(axis_distances))

    def get_view_vectors(self, angles: ArrayLike) -> ViewVectors:
        angles = validate_vector("angles", angles)
        view_indices = self.find_nearest_views(angles)
        source, centre, detector_axes, _ = ViewVectors.from_poses(self.poses[view_indices], self.parallel)
        if self.parallel:
            source /= np.linalg.norm(source, axis=1, keepdims=True)
        centre = centre + self.offset * detector_axes[:, -1]
        steps = detector_axes * self.pitch[:, None]
        return ViewVectors(source, centre, steps, self.parallel).rotate(angles - self.angles[view_indices])

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"poses": self.poses.tolist(), "parallel": self.parallel}

    def scale_lengths(self, factor: float) -> Self:
        poses = self.poses.copy()
        first_position_index = 1 if self.parallel else 0  # a direction is not a length
        poses[:, first_position_index:2] *= factor
        return self.changed(cell_size=self.pitch * factor, poses=poses, detector_offset=self.offset * factor)

    def __repr__(self) -> str:
        digest = hashlib.sha256(self.poses.tobytes()).hexdigest()[:12]
        return (
            f"VectorBeam(cells={self.cells}, cell_size={self.cell_size}, parallel={self.parallel}, "
            f"detector_offset={self.detector_offset}, "
            f"poses=<{len(self.poses)} views, {digest}>)"
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, VectorBeam) and self.to_dict() == other.to_dict()

    def __hash__(self) -> int:
        return hash((self.cells, self.poses.shape))
