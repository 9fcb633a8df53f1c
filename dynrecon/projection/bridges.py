"""Conversion of geometries to and from ASTRA's dicts, and from tomosipo's objects. It imports neither package."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dynrecon.projection.orbits import fit_geometry, to_image_axes, to_world_axes
from dynrecon.scans.geometry import ConeBeam, FanBeam, Floats, Geometry, ParallelBeam, VectorBeam, ViewVectors, Volume
from dynrecon.utils.errors import InputError
from dynrecon.utils.validation import (
    validate_choice,
    validate_integer,
    validate_real_array,
    validate_type,
    validate_vector,
)

# Indexed by (is_parallel, ndim).
_ASTRA_TYPES = {(True, 2): "parallel", (False, 2): "fanflat", (True, 3): "parallel3d", (False, 3): "cone"}
_CELL_COUNT_KEYS = {2: ("DetectorCount",), 3: ("DetectorRowCount", "DetectorColCount")}
_CELL_SIZE_KEYS = {2: ("DetectorWidth",), 3: ("DetectorSpacingY", "DetectorSpacingX")}
_DISTANCE_KEYS = "DistanceOriginSource", "DistanceOriginDetector"
_GRID_SIZE_KEYS = {"Z": "GridSliceCount", "Y": "GridRowCount", "X": "GridColCount"}
_PIXEL_SIZE_TOLERANCE = 1e-5  # relative
_CENTRING_TOLERANCE = 1e-3  # in pixels


def from_astra(geometry: Mapping[str, Any]) -> Any:
    """Return `(geometry, angles)` for an ASTRA projection geometry, and a `Volume` for a volume geometry.

    Vectors that describe a circular orbit give a `ParallelBeam`, `FanBeam` or `ConeBeam`, and others a `VectorBeam`.
    """
    validate_type("geometry", geometry, Mapping, "a dict from astra.create_proj_geom or astra.create_vol_geom")
    try:
        return _parse_volume(geometry) if "GridRowCount" in geometry else _parse_projection_geometry(geometry)
    except KeyError as error:
        raise InputError(f"The ASTRA geometry has no key {error.args[0]!r}.") from error


def from_tomosipo(geometry: Any) -> Any:
    """Return `(geometry, angles)` for a tomosipo projection geometry, and a `Volume` for a volume geometry."""
    if not hasattr(geometry, "to_astra"):
        raise InputError(
            f"geometry must be a tomosipo projection geometry or ts.volume(...), not {type(geometry).__name__}."
        )
    return from_astra(geometry.to_astra())


def _parse_projection_geometry(fields: Mapping[str, Any]) -> tuple[Geometry, Floats]:
    beam_by_type = {name + suffix: beam for beam, name in _ASTRA_TYPES.items() for suffix in ("", "_vec")}
    validate_choice("The ASTRA geometry's type", fields["type"], beam_by_type)
    is_parallel, ndim = beam_by_type[fields["type"]]
    cells: Any = tuple(validate_integer(key, fields[key]) for key in _CELL_COUNT_KEYS[ndim])
    if fields["type"].endswith("_vec"):
        vectors = validate_real_array("Vectors", fields["Vectors"]).astype(np.float64)
        column_count = ndim * (ndim + 1)
        if vectors.shape[1:] != (column_count,) or not len(vectors):
            raise InputError(f"Vectors must have shape (views, {column_count}), not {vectors.shape}.")
        poses = to_image_axes(vectors.reshape(-1, ndim + 1, ndim))
        return fit_geometry(cells, ViewVectors(poses[:, 0], poses[:, 1], poses[:, :1:-1], is_parallel))

    cell_sizes = tuple(fields[key] for key in _CELL_SIZE_KEYS[ndim])
    cell_size: Any = cell_sizes[0] if len(set(cell_sizes)) == 1 else cell_sizes
    angles = validate_vector("ProjectionAngles", fields["ProjectionAngles"])
    if is_parallel:
        return _apply_extra_offsets(ParallelBeam(cells, cell_size), angles, fields)
    geometry_class = FanBeam if ndim == 2 else ConeBeam
    source_origin, origin_detector = (fields[key] for key in _DISTANCE_KEYS)
    return _apply_extra_offsets(geometry_class(cells, cell_size, source_origin, origin_detector), angles, fields)


def _get_options(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    return fields.get("option", fields.get("options", {}))


def _apply_extra_offsets(geometry: Geometry, angles: Floats, fields: Mapping[str, Any]) -> tuple[Geometry, Floats]:
    """Apply the option ExtraDetectorOffset: in each view, the cells from the detector's centre to the axis."""
    offsets = validate_vector("ExtraDetectorOffset", _get_options(fields).get("ExtraDetectorOffset", 0))
    if len(offsets) not in (1, len(angles)):
        raise InputError(f"ExtraDetectorOffset has {len(offsets)} values, but ProjectionAngles has {len(angles)}.")
    if not offsets.any():
        return geometry, angles
    if not np.ptp(offsets):
        return geometry.changed(detector_offset=-offsets[0] * geometry.pitch[-1]), angles
    views = geometry.get_view_vectors(angles)
    centres = views.centre - offsets[:, None] * views.steps[:, -1]
    return fit_geometry(geometry.detector_shape, views._replace(centre=centres))


def _parse_volume(fields: Mapping[str, Any]) -> Volume:
    size_by_axis = {
        axis: validate_integer(key, fields[key])
        for axis, key in _GRID_SIZE_KEYS.items()
        if axis != "Z" or key in fields
    }
    shape = tuple(size_by_axis.values())
    window = _get_options(fields)
    lower = np.array([window.get(f"WindowMin{axis}", -size / 2) for axis, size in size_by_axis.items()], np.float64)
    upper = np.array([window.get(f"WindowMax{axis}", size / 2) for axis, size in size_by_axis.items()], np.float64)
    pixel_sizes = (upper - lower) / shape
    if not np.allclose(pixel_sizes, pixel_sizes[-1], rtol=_PIXEL_SIZE_TOLERANCE, atol=0):
        raise InputError(
            f"A volume's pixels must be square, but their sides are {pixel_sizes.tolist()}. Change its window."
        )
    centre = to_image_axes((lower + upper)[::-1] / 2)
    is_centred = np.abs(centre).max() <= _CENTRING_TOLERANCE * abs(pixel_sizes[-1])
    return Volume(shape, pixel_sizes[-1], None if is_centred else centre)


def to_astra(geometry: Geometry | Volume, angles: ArrayLike | None = None, *, vectors: bool = False) -> dict[str, Any]:
    """Return ASTRA's dict for a `Volume`, or for a geometry at `angles`.

    It has a `_vec` type if `vectors` is true, or if the standard type cannot describe the geometry.
    """
    if isinstance(geometry, Volume):
        return _serialise_volume(geometry)
    validate_type("geometry", geometry, Geometry, "a geometry or a Volume")
    if angles is None:
        raise InputError("angles is required for a projection geometry. Use to_astra(geometry, angles).")
    views = geometry.get_view_vectors(angles)
    fields: dict[str, Any] = dict(zip(_CELL_COUNT_KEYS[geometry.ndim], geometry.detector_shape, strict=True))
    astra_type = _ASTRA_TYPES[views.parallel, geometry.ndim]
    if vectors or geometry.offset or isinstance(geometry, VectorBeam):
        return {"type": f"{astra_type}_vec", **fields, "Vectors": _serialise_view_vectors(views)}
    fields |= dict(zip(_CELL_SIZE_KEYS[geometry.ndim], geometry.pitch.tolist(), strict=True))
    if isinstance(geometry, FanBeam | ConeBeam):
        fields |= dict(zip(_DISTANCE_KEYS, (geometry.source_origin, geometry.origin_detector), strict=True))
    return {"type": astra_type, **fields, "ProjectionAngles": validate_vector("angles", angles).copy()}


def _serialise_volume(volume: Volume) -> dict[str, Any]:
    axes = list(_GRID_SIZE_KEYS)[-volume.ndim :]
    sizes = {}
    window = {}
    world_centre = to_world_axes(np.array(volume.centre))[::-1].tolist()
    for axis, size, centre, half_extent in zip(
        axes, volume.shape, world_centre, volume.half_extent.tolist(), strict=True
    ):
        sizes[_GRID_SIZE_KEYS[axis]] = size
        window[f"WindowMin{axis}"] = centre - half_extent
        window[f"WindowMax{axis}"] = centre + half_extent
    return {**sizes, "option": window}


def _serialise_view_vectors(views: ViewVectors) -> Floats:
    """Return ASTRA's rows: the source or the ray, the detector's centre, the column step, and in 3D the row step."""
    source = -views.source if views.parallel else views.source
    astra_views = ViewVectors(source, views.centre, views.steps[:, ::-1], views.parallel)
    return to_world_axes(astra_views.to_poses()).reshape(len(source), -1)
