"""The scanner's geometry from the file and the options, for the full detector and for a window of it."""

from typing import Any, NamedTuple

import numpy as np

from dynrecon.io.options import ScanOptions, parse_index_range
from dynrecon.io.raw import RawScan
from dynrecon.scans.geometry import ConeBeam, FanBeam, Floats, Geometry, ParallelBeam, VectorBeam
from dynrecon.utils.errors import InputError, format_option_name
from dynrecon.utils.validation import validate_choice, validate_float, validate_integer

_DISTANCE_FIELDS = ("source_origin", "origin_detector")
_GEOMETRY_OPTIONS = ("beam", "cell_size", *_DISTANCE_FIELDS)


class DetectorWindow(NamedTuple):
    """The detector cells that are read, and the number of them that are averaged along each axis."""

    rows: slice
    columns: slice
    bin_shape: tuple[int, int]

    @classmethod
    def from_options(cls, detector_shape: tuple[int, ...], options: ScanOptions) -> DetectorWindow:
        rows = parse_index_range("rows", options.rows, detector_shape[0])
        columns = parse_index_range("columns", options.columns, detector_shape[1])
        option = format_option_name("binning")
        binning = 1 if options.binning is None else validate_integer(option, options.binning)
        if binning > len(columns):
            raise InputError(f"{option} is {binning}, but there are only {len(columns)} columns.")
        row_binning = min(binning, len(rows))
        return cls(_trim_to_bins(rows, row_binning), _trim_to_bins(columns, binning), (row_binning, binning))

    @property
    def binned_shape(self) -> tuple[int, int]:
        """The row and column counts after binning."""
        row_count = (self.rows.stop - self.rows.start) // self.bin_shape[0]
        column_count = (self.columns.stop - self.columns.start) // self.bin_shape[1]
        return row_count, column_count

    def compute_centre_offsets(self, detector_shape: tuple[int, ...]) -> Floats:
        """Return the offset of the window's centre from the detector's centre, in rows and columns."""
        bound_sums = np.array([self.rows.start + self.rows.stop, self.columns.start + self.columns.stop])
        return (bound_sums - detector_shape) / 2


def _trim_to_bins(indices: range, bin_size: int) -> slice:
    """Drop the trailing indices that do not fill a bin."""
    return slice(indices.start, indices.stop - len(indices) % bin_size)


def build_full_geometry(raw: RawScan, options: ScanOptions) -> Geometry:
    """Return the geometry of the uncropped detector. Its offset is "auto" unless the file or an option sets it."""
    user_fields = {name: value for name, value in options.get_explicit_values().items() if name in _GEOMETRY_OPTIONS}
    fields = raw.geometry | user_fields
    _, row_count, column_count = raw.frames.shape
    beam = _select_beam(fields, user_fields, raw.notes)
    if beam == "vectors":
        return _build_vector_geometry(fields, options, column_count)
    validate_choice(format_option_name("beam"), beam, ("parallel", "fan", "cone"))
    required_names = () if beam == "parallel" else ("cell_size", *_DISTANCE_FIELDS)
    if missing_options := [format_option_name(name) for name in required_names if name not in fields]:
        raise InputError(f"A fan or cone beam requires {' and '.join(missing_options)}, which the file does not give.")
    if "cell_size" not in fields:
        raw.length_unit = "cell"
        raw.notes.append(
            f"There is no cell size, so lengths are in detector cells. Set {format_option_name('cell_size')}."
        )
    elif user_fields.keys() >= {"cell_size", *required_names}:
        raw.length_unit = None  # no length comes from the file
    if beam == "parallel" and user_fields.keys() & set(_DISTANCE_FIELDS):
        raise InputError(
            f"A parallel beam has no distances. For a point source, also set {format_option_name('source_origin')}."
        )

    axis_count = 2 if row_count > 1 else 1
    cell_sizes = np.ravel(fields.get("cell_size", 1.0)).tolist()
    cell_size = _collapse_equal_sizes(cell_sizes[-axis_count:])
    cells: Any = (row_count, column_count) if row_count > 1 else column_count
    geometry: Geometry = ParallelBeam(cells, cell_size)
    if beam != "parallel":
        geometry_type = ConeBeam if row_count > 1 else FanBeam
        geometry = geometry_type(cells, cell_size, fields["source_origin"], fields["origin_detector"])
    return geometry.changed(detector_offset=_resolve_detector_offset(fields, options, column_count, geometry.pitch[-1]))


def _select_beam(fields: dict[str, Any], user_fields: dict[str, Any], notes: list[str]) -> str:
    """Return the beam type. A source distance implies a point source, unless `beam` is set with equal precedence."""
    beam = fields.get("beam") or ("cone" if "source_origin" in fields else "parallel")
    if "source_origin" in user_fields and "beam" not in user_fields and beam in ("parallel", "vectors"):
        return "cone"
    if "beam" not in fields and beam == "parallel":
        notes.append(f"The beam is taken as parallel. For a point source, set {format_option_name('source_origin')}.")
    return beam


def _build_vector_geometry(fields: dict[str, Any], options: ScanOptions, column_count: int) -> Geometry:
    row_count = (1, *np.atleast_1d(fields["cells"]))[-2]
    detector_ndim = np.shape(fields["poses"])[-1] - 1
    cells = (row_count, column_count)[-detector_ndim:]
    geometry = Geometry.from_dict(fields | {"cells": cells})
    return geometry.changed(detector_offset=_resolve_detector_offset(fields, options, column_count=1, pitch=1))


def _collapse_equal_sizes(sizes: list[float]) -> Any:
    """Return one number if all `sizes` are equal, and otherwise the list."""
    return sizes if len(set(sizes)) > 1 else sizes[-1]


def _resolve_detector_offset(fields: dict[str, Any], options: ScanOptions, column_count: int, pitch: float) -> Any:
    """Return a length or "auto". The options take precedence over the file's `fields`."""
    offset = options.detector_offset
    option = format_option_name("detector_offset")
    if isinstance(offset, str) and offset != "auto":
        try:
            return float(offset)
        except ValueError:
            raise InputError(f"{option} must be a length or auto, not {offset!r}.") from None
    if offset is not None:
        return offset
    axis_column = fields.get("axis_column") if options.axis_column is None else options.axis_column
    if axis_column is None:
        return fields.get("detector_offset", "auto")
    if fields.get("beam") == "vectors":
        raise InputError(f"This file defines its geometry for each view, so it has no axis column. Set {option}.")
    centre_column = (column_count - 1) / 2
    return (centre_column - validate_float(format_option_name("axis_column"), axis_column)) * pitch


def crop_geometry(full_geometry: Geometry, window: DetectorWindow, centre_row: float | None = None) -> Geometry:
    """Return the geometry of `window`. Off a cone's central plane, `apply_vertical_offset` must follow."""
    detector_shape = (1, *full_geometry.detector_shape)[-2:]
    has_3d_vectors = isinstance(full_geometry, VectorBeam) and full_geometry.ndim == 3
    is_in_central_plane = not compute_vertical_offset(full_geometry, window, centre_row)
    is_2d = window.binned_shape[0] == 1 and not has_3d_vectors and is_in_central_plane
    if window.binned_shape == detector_shape and not (is_2d and full_geometry.ndim == 3):
        return full_geometry
    detector_axes = slice(-1 if is_2d else -2, None)
    binned_pitch = full_geometry.pitch[[0, -1]] * window.bin_shape
    horizontal_offset = window.compute_centre_offsets(detector_shape)[1] * full_geometry.pitch[-1]
    has_unknown_offset = full_geometry.detector_offset == "auto"
    fields = full_geometry.to_dict() | {
        "cells": window.binned_shape[detector_axes],
        "cell_size": _collapse_equal_sizes(binned_pitch[detector_axes].tolist()),
        "detector_offset": "auto" if has_unknown_offset else full_geometry.offset + horizontal_offset,
    }
    if is_2d and isinstance(full_geometry, ConeBeam):
        fields["beam"] = "fan"
    return Geometry.from_dict(fields)


def transpose_detector(full_geometry: Geometry, window: DetectorWindow) -> tuple[Geometry, DetectorWindow]:
    """Return both with the rows and the columns exchanged."""
    cell_size = _collapse_equal_sizes(full_geometry.pitch[::-1].tolist())
    transposed_geometry = full_geometry.changed(cells=full_geometry.detector_shape[::-1], cell_size=cell_size)
    return transposed_geometry, DetectorWindow(window.columns, window.rows, window.bin_shape[::-1])


def compute_window_height(full_geometry: Geometry, window: DetectorWindow, centre_row: float | None) -> float:
    """Return the length from `centre_row`, by default the detector's middle row, to the window's centre."""
    if full_geometry.ndim == 2:
        return 0.0
    if centre_row is None:
        centre_row = (full_geometry.detector_shape[0] - 1) / 2
    return ((window.rows.start + window.rows.stop - 1) / 2 - centre_row) * full_geometry.pitch[0]


def compute_vertical_offset(full_geometry: Geometry, window: DetectorWindow, centre_row: float | None = None) -> float:
    """Return the window's height on the detector, or 0 if it does not affect the rays."""
    if isinstance(full_geometry, ParallelBeam):
        return 0.0
    height = compute_window_height(full_geometry, window, centre_row)
    half_bin_height = window.bin_shape[0] / 2 * full_geometry.pitch[0]
    return 0.0 if isinstance(full_geometry, ConeBeam) and abs(height) <= half_bin_height else height


def apply_vertical_offset(geometry: Geometry, vertical_offset: float) -> Geometry:
    """Tilt the rays to rows off a cone's central plane, and centre the volume where they cross the rotation axis."""
    if not vertical_offset:
        return geometry
    if not isinstance(geometry, VectorBeam):
        initial_vectors = geometry.changed(cell_size=1.0).get_view_vectors([0])
        geometry = VectorBeam(geometry.cells, geometry.cell_size, initial_vectors.to_poses(), parallel=False)
    # Axis 1 of the poses is: source (a direction if parallel), detector centre, row step, column step.
    poses = geometry.poses.copy()
    poses[:, 1] += vertical_offset * poses[:, 2]
    poses[:, int(geometry.parallel) : 2, 0] -= vertical_offset / geometry.magnification
    return geometry.changed(poses=poses)
