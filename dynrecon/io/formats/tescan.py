"""Tescan (XRE) scans: "Acquisition settings XRE.txt" beside TIFF files of projections, flats and darks."""

from pathlib import Path

import numpy as np

from dynrecon.io.formats import numbered_frames, tiff
from dynrecon.io.formats.scanner_settings import Settings, describe_cone_beam
from dynrecon.io.options import ScanOptions
from dynrecon.io.raw import RawScan, ReferenceGroup

FORMAT_NAME = "Tescan Acquisition settings XRE.txt"
_FLAT_PREFIX = "io"
_DARK_PREFIX = "di"


def matches_file(path: Path) -> bool:
    return path.name.lower().replace("_", " ") == "acquisition settings xre.txt"


def find_projection_files(path: Path) -> dict[int, Path]:
    basename = Settings(path).get_text("basename")
    return numbered_frames.find_numbered_files(path.parent, [basename, f"{basename}_", "scan_"])


def read_scan(path: Path, options: ScanOptions) -> RawScan:
    settings = Settings(path)
    view_count = settings.get_count("total projections")
    paths = numbered_frames.select_files(find_projection_files(path), range(view_count), path)
    row_count, column_count = (settings.get_count(f"Camera settings/{name}") for name in ("Rows", "Columns"))
    source_origin, source_detector = settings.get_distances("CT-parameters IN/SOD", "CT-parameters IN/SDD")
    stage_angles = np.linspace(settings.get_number("CT start angle"), settings.get_number("CT stop angle"), view_count)
    # COR is not used: it is the value before the scan, which users of these scanners refine from the projections.
    return RawScan(
        FORMAT_NAME,
        numbered_frames.create_projection_stack(paths, (row_count, column_count), path),
        angles=-stage_angles,
        angle_unit="degrees",
        geometry=describe_cone_beam(
            settings.get_positive_number("Binned pixelsize (mm)"), source_origin, source_detector
        ),
        length_unit="mm",
        flip_rows=True,
        centre_row=row_count - 0.5 - settings.get_number("CT-parameters IN/VC", row_count / 2),
        axis_tilt=-settings.get_number("CT-parameters IN/Tilt", 0) or None,
        has_raw_counts=True,
        flats=_find_references(path.parent, _FLAT_PREFIX),
        darks=_find_references(path.parent, _DARK_PREFIX),
        file_names=[path.name for path in paths],
        input_paths=[path],
    )


def _find_references(directory: Path, prefix: str) -> list[ReferenceGroup]:
    paths = list(numbered_frames.find_numbered_files(directory, [prefix]).values())
    return [ReferenceGroup(0, tiff.create_frame_stack(paths))] if paths else []
