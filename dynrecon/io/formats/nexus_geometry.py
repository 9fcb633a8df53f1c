"""The geometry and the beam of a NeXus scan, including the conventions of the ESRF's NXtomo files."""

import numpy as np
from numpy.typing import NDArray

from dynrecon.io import hdf, units
from dynrecon.io.options import ScanOptions
from dynrecon.io.raw import RawScan
from dynrecon.utils.errors import InputError, format_option_name

_MAX_PARALLEL_HALF_ANGLE = 0.002  # in radians, from the central ray to the detector's edge
_MAX_RELATIVE_TRANSLATION = 0.1  # of the sample during a scan, relative to the detector's width
_FIRST_MCSTAS_VERSION = 2.0  # of the ESRF's layout; before it, z was vertical and x along the beam
_ENERGY_PATHS = (
    "instrument/beam/incident_energy",
    "beam/incident_energy",
    "sample/beam/incident_energy",
    "instrument/monochromator/energy",
)


def read_geometry(detector: hdf.Group, entry: hdf.Group, options: ScanOptions, raw: RawScan) -> None:
    """Set the geometry, the flips, the energy and the propagation distance in `raw`."""
    raw.energy = units.convert_to_kev(entry.read_quantity(*_ENERGY_PATHS))
    _read_flips(detector, entry, raw)
    _read_axis_column(detector, entry, raw)
    _read_lengths(detector, entry, options, raw)


def _read_flips(detector: hdf.Group, entry: hdf.Group, raw: RawScan) -> None:
    """A flip is a boolean, or a transformation that rotates by 180 degrees about an axis in the detector's plane."""
    flipped_axes: set[str] = set()
    transformations = detector.find_group("transformations")
    for name in transformations.list_names() if transformations else ():
        dataset = detector.find_dataset(f"transformations/{name}")
        angle = detector.read_quantity(f"transformations/{name}")
        if dataset and angle and dataset.read_text_attribute("transformation_type", "") == "rotation":
            half_turn = np.pi if (angle.unit or "").startswith("rad") else 180
            axis_indices = np.flatnonzero(dataset.read_attribute("vector"))
            if np.isclose(abs(angle.value), half_turn) and len(axis_indices) == 1:
                flipped_axes ^= {"xyz"[axis_indices[0] % 3]}
    horizontal_axis, vertical_axis = "xy" if _has_mcstas_axes(entry) else "yz"
    is_inverted = bool(flipped_axes - {horizontal_axis, vertical_axis})  # a half turn about the beam is both flips
    raw.flip_columns = _read_flag(detector, "x_flipped") or (vertical_axis in flipped_axes) != is_inverted
    raw.flip_rows = _read_flag(detector, "y_flipped") or (horizontal_axis in flipped_axes) != is_inverted
    for is_flipped, axis_name in (raw.flip_rows, "rows"), (raw.flip_columns, "columns"):
        if is_flipped:
            raw.notes.append(f"The file marks its detector as flipped, so the order of the {axis_name} is reversed.")


def _read_flag(group: hdf.Group, path: str) -> bool:
    dataset = group.find_dataset(path)
    return dataset is not None and dataset.size == 1 and dataset.dtype.kind in "biu" and bool(dataset[()].any())


def _has_mcstas_axes(entry: hdf.Group) -> bool:
    if coordinate_system := entry.read_text_attribute("NeXus_Coordinate_System", ""):
        return coordinate_system == "McStas"
    version = entry.read_attribute("version")
    return not isinstance(version, float) or version >= _FIRST_MCSTAS_VERSION


def _read_axis_column(detector: hdf.Group, entry: hdf.Group, raw: RawScan) -> None:
    """NeXus defines the axis's position as a column, but the ESRF writes its offset from the central column."""
    position = detector.read_quantity("x_rotation_axis_pixel_position")
    if position is None:
        return
    column_count = raw.frames.shape[2]
    is_from_esrf = detector.has_link("image_key_control") or entry.read_attribute("version") is not None
    is_offset = position.value < column_count * (0.5 if is_from_esrf else 0.25)
    column = position.value + (column_count - 1) / 2 if is_offset else position.value
    raw.geometry["axis_column"] = column_count - 1 - column if raw.flip_columns else column
    meaning = "an offset from the central column" if is_offset else "a column"
    raw.notes.append(
        f"x_rotation_axis_pixel_position, {position.value:g}, is taken as {meaning}. To estimate the axis from the "
        f"data instead, set {format_option_name('detector_offset')} to auto."
    )


def _read_lengths(detector: hdf.Group, entry: hdf.Group, options: ScanOptions, raw: RawScan) -> None:
    def read_cell_size(group: hdf.Group, path_template: str) -> tuple[units.Quantity, units.Quantity] | None:
        width = group.read_quantity(path_template.format("x"))
        return width and (group.read_quantity(path_template.format("y")) or width, width)

    def read_length(group: hdf.Group, path: str) -> float | None:
        length = group.read_quantity(path)
        return length and abs(units.convert_length(units.Quantity(length.value, length.unit or file_unit), unit))

    effective_size = read_cell_size(entry, "sample/{}_pixel_size") or read_cell_size(
        detector, "{}_magnified_pixel_size"
    )
    stored_size = effective_size or read_cell_size(detector, "{}_pixel_size")
    file_unit = stored_size[1].unit if stored_size else None
    unit = units.select_length_unit(file_unit, options.length_unit)
    origin_detector = read_length(detector, "distance")
    propagation = read_length(entry, "sample/propagation_distance") or origin_detector
    raw.propagation = propagation if unit else None
    if stored_size is None:
        return
    raw.length_unit = unit
    cell_size = np.array([units.convert_length(length, unit) for length in stored_size])
    raw.geometry["cell_size"] = cell_size
    if origin_detector is None:
        return
    raw.geometry["origin_detector"] = origin_detector
    source_origin = options.source_origin or read_length(entry, "instrument/source/distance")
    if source_origin is None or options.beam == "parallel":
        return
    half_width = raw.frames.shape[2] * cell_size[1] / 2
    if options.beam or options.source_origin or half_width > _MAX_PARALLEL_HALF_ANGLE * source_origin:
        raw.geometry["source_origin"] = source_origin
        raw.propagation = origin_detector  # the sample's propagation_distance is divided by the magnification
        if effective_size:
            magnification = 1 + (options.origin_detector or origin_detector) / source_origin
            raw.geometry["cell_size"] = cell_size * magnification


def validate_translations(
    entry: hdf.Group, is_projection: NDArray[np.bool_], options: ScanOptions, raw: RawScan
) -> None:
    """Reject a scan in which the stage carries the sample across the view, and note smaller translations."""
    if "cell_size" not in raw.geometry or options.views is not None or options.align is not None:
        return
    for axis_name in "xyz":
        dataset = entry.find_dataset(f"sample/{axis_name}_translation")
        if dataset is None or dataset.size != len(is_projection) or dataset.dtype.kind not in "iuf":
            continue
        span = np.ptp(dataset.read_vector()[is_projection])
        length = units.convert_length(units.Quantity(span, dataset.read_unit()), raw.length_unit)
        cell_count = length / raw.geometry["cell_size"][1]
        cause = f"{dataset.name} changes by {cell_count:.1f} cells during the scan"
        if cell_count > _MAX_RELATIVE_TRANSLATION * raw.frames.shape[2]:
            raise InputError(
                f"In {entry.file_path}, {cause}, as in a helical or stitched scan. Select one position with "
                f"{format_option_name('views')}, or set {format_option_name('align')} to read it regardless."
            )
        if cell_count > 0.5:
            raw.notes.append(f"{cause}. It is not applied: the views are aligned from the data.")
