"""Bruker SkyScan scans: a .log file beside a TIFF file for each projection. The signs are those of TIGRE's reader."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from dynrecon.io.formats import numbered_frames
from dynrecon.io.formats.scanner_settings import Settings, describe_cone_beam
from dynrecon.io.options import ScanOptions
from dynrecon.io.raw import RawScan
from dynrecon.scans.geometry import Floats
from dynrecon.utils.decoder_errors import convert_decoder_errors
from dynrecon.utils.errors import InputError

FORMAT_NAME = "Bruker SkyScan .log"
_SIGNATURE = b"object to source (mm)"
_SIGNATURE_SEARCH_BYTES = 1 << 16
_MILLIMETRES_PER_MICROMETRE = 1e-3
_DURATION_PATTERN = re.compile(r"(\d+)h?:(\d+)m?:(\d+)s?")
_DATE_FORMATS = ("%d %b %Y %Hh:%Mm:%Ss", "%b %d, %Y %H:%M:%S")


def matches_file(path: Path) -> bool:
    if path.suffix.lower() != ".log":
        return False
    with convert_decoder_errors(path, FORMAT_NAME), path.open("rb") as file:
        return _SIGNATURE in file.read(_SIGNATURE_SEARCH_BYTES).lower()


def find_projection_files(path: Path) -> dict[int, Path]:
    prefix = Settings(path).get_text("Acquisition/Filename Prefix") or path.stem
    return numbered_frames.find_numbered_files(path.parent, [prefix, path.stem])


def is_connected_scan(path: Path) -> bool:
    """Return whether `path` is the log of one of several scans at different heights of a tall sample."""
    return matches_file(path) and Settings(path).get_number("Acquisition/Number of connected scans", 1) > 1


def read_scan(path: Path, options: ScanOptions) -> RawScan:
    settings = Settings(path)
    trajectory = settings.get_text("Acquisition/Scanning Trajectory")
    if trajectory.upper() not in ("", "ROUND"):
        raise InputError(f"Scanning Trajectory in {path} is {trajectory!r}. Only ROUND is supported.")
    if settings.get_number("Acquisition/Number Of Horizontal Offset Positions", 1) > 1:
        raise InputError(f"Number Of Horizontal Offset Positions in {path} is above 1, which is not supported.")
    path_by_number = find_projection_files(path)
    file_count = settings.get_count("Acquisition/Number of Files")
    has_last_file = file_count == 1 or file_count - 1 in path_by_number  # some models count one file more
    view_count = file_count if has_last_file else file_count - 1
    paths = numbered_frames.select_files(path_by_number, range(view_count), path)
    row_count, column_count = (settings.get_count(f"Acquisition/Number of {name}") for name in ("Rows", "Columns"))
    frames = numbered_frames.create_projection_stack(paths, (row_count, column_count), path)
    source_origin, source_detector = settings.get_distances("Object to Source (mm)", "Camera to Source (mm)")
    # The cone angles in NRecon's logs follow from this calibrated size, and not from the camera's nominal one.
    voxel_size = settings.get_positive_number("Acquisition/Image Pixel Size (um)") * _MILLIMETRES_PER_MICROMETRE
    direction = -1 if settings.get_text("Acquisition/Rotation Direction").upper() == "CW" else 1
    raw = RawScan(
        FORMAT_NAME,
        frames,
        angles=np.arange(view_count) * settings.get_number("Acquisition/Rotation Step (deg)") * direction,
        angle_unit="degrees",
        times=_interpolate_times(settings, view_count),
        geometry=describe_cone_beam(voxel_size * source_detector / source_origin, source_origin, source_detector),
        length_unit="mm",
        centre_row=row_count - 0.5 - settings.get_number("Acquisition/Optical Axis (line)", row_count / 2),
        has_raw_counts=True,
        flats=numbered_frames.create_constant_flats(settings.get_number("Acquisition/Reference Intensity", 0), frames),
        file_names=[path.name for path in paths],
        input_paths=[path],
    )
    if raw.times is not None:
        raw.time_unit = "s"
        raw.notes.append(f"The views have no time stamps, and are spaced evenly over Scan duration in {path.name}.")
    return raw


def _interpolate_times(settings: Settings, view_count: int) -> Floats | None:
    """Return evenly spaced times in seconds, from the study's date if it has one. Return None without a duration."""
    duration_match = _DURATION_PATTERN.fullmatch(settings.get_text("Acquisition/Scan duration"))
    duration = np.dot(np.array(duration_match.groups(), float), (3600, 60, 1)) if duration_match else 0
    if not duration:
        return None
    start_time = 0.0
    for date_format in _DATE_FORMATS:
        with suppress(ValueError):
            date = datetime.strptime(settings.get_text("Acquisition/Study Date and Time"), date_format)
            start_time = date.replace(tzinfo=UTC).timestamp()
    return start_time + np.linspace(0, duration, view_count, endpoint=False)
