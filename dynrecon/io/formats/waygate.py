"""Waygate (GE phoenix) scans: a .pca file beside a TIFF file for each projection, and a .pcp table of the views."""

from pathlib import Path

import numpy as np

from dynrecon.io import units
from dynrecon.io.formats import numbered_frames
from dynrecon.io.formats.scanner_settings import Settings, describe_cone_beam, parse_number, read_image_table
from dynrecon.io.options import ScanOptions
from dynrecon.io.raw import RawScan
from dynrecon.utils.errors import InputError

FORMAT_NAME = "Waygate .pca"


def matches_file(path: Path) -> bool:
    return path.suffix.lower() == ".pca"


def find_projection_files(path: Path) -> dict[int, Path]:
    return numbered_frames.find_numbered_files(path.parent, [path.stem, f"{path.stem}_"])


def read_scan(path: Path, options: ScanOptions) -> RawScan:
    settings = Settings(path)
    if settings.get_number("Helixscan/Active", 0):
        raise InputError(f"{path} is a helical scan (Helixscan/Active). Only circular Waygate scans are supported.")
    view_count = settings.get_count("CT/NumberImages")
    paths = numbered_frames.select_files(find_projection_files(path), range(1, view_count + 1), path)
    row_count, column_count = (settings.get_count(f"Image/Dim{name}") for name in "YX")
    frames = numbered_frames.create_projection_stack(paths, (row_count, column_count), path)
    source_origin, source_detector = settings.get_distances("Geometry/FOD", "Geometry/FDD")
    # Unlike Detector/PixelsizeX, the voxel size includes the binning.
    voxel_sizes = np.array([settings.get_positive_number(f"Geometry/VoxelSize{name}") for name in "YX"])
    raw = RawScan(
        FORMAT_NAME,
        frames,
        angles=np.linspace(0, settings.get_number("CT/RotationSector"), view_count, endpoint=False),
        angle_unit="degrees",
        geometry=describe_cone_beam(voxel_sizes * source_detector / source_origin, source_origin, source_detector),
        length_unit="mm",
        flip_rows=True,
        centre_row=row_count - 1 - settings.get_number("Geometry/cy", (row_count - 1) / 2),
        has_raw_counts=True,
        flats=numbered_frames.create_constant_flats(settings.get_number("Image/FreeRay", 0), frames),
        file_names=[path.name for path in paths],
        input_paths=[path],
    )
    if axis_offset := settings.get_number("Geometry/CalibValue", 0):  # 0 means that the axis was not calibrated
        raw.geometry["axis_column"] = settings.get_number("Geometry/cx", (column_count - 1) / 2) + axis_offset
    for key in "Geometry/DetectorRot", "Geometry/Tilt":
        if value := settings.get_number(key, 0):
            raw.notes.append(f"{key} is {value:g} in {path.name}. It is not applied, because its sign is unknown.")
    if path.with_suffix(".pcp").is_file():
        _apply_view_table(path.with_suffix(".pcp"), raw)
    return raw


def _apply_view_table(path: Path, raw: RawScan) -> None:
    """Replace the nominal angles in `raw` with the recorded ones, and add the times."""
    raw.input_paths.append(path)
    names, rows = read_image_table(path, len(raw.frames))
    if "RotPos" not in names or len(names) != len(rows[0]):
        raise InputError(f"{path} has no header that names its {len(rows[0])} columns, including RotPos.")
    columns = dict(zip(names, zip(*rows, strict=True), strict=True))
    raw.angles = np.unwrap([parse_number(cell, "RotPos", path) for cell in columns["RotPos"]], period=360)
    if "Time" not in columns:
        return
    times = [units.parse_timestamp(cell) for cell in columns["Time"]]
    if None in times:
        raise InputError(
            f"Time in {path} must be like 2024-05-13 10:00:00, not {columns['Time'][times.index(None)]!r}."
        )
    raw.times = np.array(times)
    raw.time_unit = "s"
