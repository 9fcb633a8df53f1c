"""Nikon (X-Tek) scans: a .xtekct file beside a TIFF file for each projection. The signs are those of CIL's reader."""

import math
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from dynrecon.io import units
from dynrecon.io.formats import numbered_frames
from dynrecon.io.formats.scanner_settings import Settings, parse_number, read_image_table
from dynrecon.io.options import ScanOptions
from dynrecon.io.raw import RawScan
from dynrecon.projection.orbits import fit_geometry, to_image_axes
from dynrecon.scans.geometry import ConeBeam, Floats, ViewVectors
from dynrecon.utils.errors import InputError
from dynrecon.utils.validation import validate_choice

FORMAT_NAME = "Nikon .xtekct"
_MAX_CONE_BEAM_ERROR = 0.5  # in cells, at the detector's edge; a larger error selects a VectorBeam


class _RotationAxis(NamedTuple):
    offset: float  # from the central ray, towards higher columns
    roll: float  # radians, about the central ray
    tilt: float  # radians, towards the source


def matches_file(path: Path) -> bool:
    return path.suffix.lower() == ".xtekct"


def find_projection_files(path: Path) -> dict[int, Path]:
    settings = Settings(path)
    subdirectory = PureWindowsPath(settings.get_text("XTekCT/InputFolderName")).as_posix()
    separator = settings.get_text("XTekCT/InputSeparator") or "_"
    prefixes = [name + separator for name in (settings.get_text("XTekCT/Name"), path.stem)]
    return numbered_frames.find_numbered_files(path.parent / subdirectory, prefixes)


def read_scan(path: Path, options: ScanOptions) -> RawScan:
    settings = Settings(path)
    numbers = range(1, settings.get_count("Projections") + 1)
    paths = numbered_frames.select_files(find_projection_files(path), numbers, path)
    shape = (settings.get_count("DetectorPixelsY"), settings.get_count("DetectorPixelsX"))
    frames = numbered_frames.create_projection_stack(paths, shape, path)
    length_unit = units.get_unit_symbol(settings.get_text("XTekCT/Units").lower() or "mm")
    validate_choice(f"Units in {path}", length_unit, units.METRES_PER_UNIT)
    raw = RawScan(
        FORMAT_NAME,
        frames,
        angle_unit="degrees",
        length_unit=length_unit,
        has_raw_counts=True,
        flats=numbered_frames.create_constant_flats(settings.get_number("WhiteLevel", 0), frames),
        file_names=[path.name for path in paths],
        input_paths=[path],
    )
    stage_angles = settings.get_number("InitialAngle", 0) + _read_angles_and_times(settings, raw)
    initial_azimuth = _set_geometry(settings, _read_rotation_axis(settings, raw), raw)
    raw.angles = initial_azimuth - stage_angles
    return raw


def _read_angles_and_times(settings: Settings, raw: RawScan) -> Floats:
    """Return the stage's rotation since the first view, in degrees. Set `raw.times` if the table has them."""
    nominal_step = settings.get_number("AngularStep")
    scan_names = (settings.get_text("XTekCT/Name"), settings.path.stem, "")
    table_paths = (settings.path.parent / (name + suffix) for suffix in ("_ctdata.txt", ".ang") for name in scan_names)
    table_path = next(filter(Path.is_file, table_paths), None)
    if table_path is None:
        return np.arange(len(raw.frames), dtype=np.float64) * nominal_step
    raw.input_paths.append(table_path)
    raw.notes.append(f"The angles are taken from {table_path.name}.")
    names, rows = read_image_table(table_path, len(raw.frames))
    if len(rows[0]) == 2 and "time" in "".join(names).lower():
        raise InputError(f"{table_path} has 2 columns, but its header needs 3: the image, its angle and its time.")
    if table_path.suffix == ".txt" and len(rows[0]) > 2:
        raw.times = np.array([parse_number(row[2], f"The time of image {row[0]}", table_path) for row in rows])
        raw.time_unit = "s"
    angles = np.unwrap([parse_number(row[1], f"The angle of image {row[0]}", table_path) for row in rows], period=360)
    angles -= angles[0]
    return -angles if angles[-1] * nominal_step < 0 else angles  # a .ang file counts in the opposite direction


def _read_rotation_axis(settings: Settings, raw: RawScan) -> _RotationAxis:
    """Return the axis that Nikon's reconstruction found and saved in a file of its own, or else the scan's."""
    refined_path = settings.path.with_stem(f"{settings.path.stem}_recon")
    if refined_path.is_file():
        raw.input_paths.append(refined_path)
        if any(axis := _parse_rotation_axis(Settings(refined_path))):
            raw.notes.append(f"The rotation axis is taken from {refined_path.name}.")
            return axis
    return _parse_rotation_axis(settings)


def _parse_rotation_axis(settings: Settings) -> _RotationAxis:
    """Older files give the axis by where it projects onto the top and the bottom of the detector."""
    top = settings.get_number("CentreOfRotationTop", 0)
    bottom = settings.get_number("CentreOfRotationBottom", 0)
    source_origin, source_detector = settings.get_distances("SrcToObject", "SrcToDetector")
    detector_height = settings.get_count("DetectorPixelsY") * settings.get_positive_number("DetectorPixelSizeY")
    offset = settings.get_number("ObjectOffsetX", (top + bottom) / 2 * source_origin / source_detector)
    roll = settings.get_number("ObjectRoll", math.degrees(math.atan2(bottom - top, detector_height)))
    return _RotationAxis(offset, math.radians(roll), math.radians(settings.get_number("ObjectTilt", 0)))


def _set_geometry(settings: Settings, axis: _RotationAxis, raw: RawScan) -> float:
    """Set the geometry fields of `raw`, and return the angle of the view at a stage angle of 0, in degrees."""
    _, row_count, column_count = raw.frames.shape
    source_origin, source_detector = settings.get_distances("SrcToObject", "SrcToDetector")
    height, width = (settings.get_positive_number(f"DetectorPixelSize{name}") for name in "YX")
    offset_y, offset_x = (settings.get_number(f"DetectorOffset{name}", 0) for name in "YX")
    cone = ConeBeam((row_count, column_count), (height, width), source_origin, source_detector - source_origin)

    # A ConeBeam has its axis on the central ray, and parallel to the detector.
    half_width = column_count / 2
    detector_yaw = axis.offset / source_origin
    cone_beam_error = (abs(axis.tilt) + abs(detector_yaw) * half_width * width / source_detector) * half_width
    if cone_beam_error > _MAX_CONE_BEAM_ERROR:
        source = (-axis.offset, -source_origin, 0)
        detector_centre = (offset_x - axis.offset, cone.origin_detector, -offset_y)
        axis_direction = Rotation.from_euler("yx", [axis.roll, axis.tilt]).apply([0, 0, 1])
        to_upright, _ = Rotation.align_vectors([[0, 0, 1]], [axis_direction])
        pose = to_upright.apply([source, detector_centre, (0, 0, height), (width, 0, 0)])
        geometry, azimuths = fit_geometry(cone.detector_shape, ViewVectors.from_poses(to_image_axes(pose)[None], False))
        raw.geometry = geometry.to_dict()
        return math.degrees(azimuths[0])

    raw.geometry = cone.changed(detector_offset="auto").to_dict()
    if axis.offset:  # 0 means that the axis was not calibrated
        raw.geometry["axis_column"] = (column_count - 1) / 2 + (axis.offset * cone.magnification - offset_x) / width
    raw.centre_row = (row_count - 1) / 2 + offset_y / height if offset_y else None
    raw.axis_tilt = math.degrees(axis.roll) or None
    return -math.degrees(detector_yaw)
