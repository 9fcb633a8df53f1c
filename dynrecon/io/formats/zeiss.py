"""Zeiss Xradia scans: one .txrm file with the projections, their reference images and their shifts."""

import copy
import itertools
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from dynrecon.io.formats import ole
from dynrecon.io.formats.view_shifts import shift_views
from dynrecon.io.options import ScanOptions
from dynrecon.io.raw import RawScan, ReferenceGroup
from dynrecon.io.references import apply_reference_options
from dynrecon.io.stack import MAX_VIEW_COUNT, FrameStack
from dynrecon.scans.geometry import Floats
from dynrecon.utils.errors import InputError
from dynrecon.utils.lazy_array import Indices

FORMAT_NAME = "Zeiss .txrm"
_DTYPES_BY_CODE = {3: "u1", 4: "<i2", 5: "<u2", 10: "<f4"}
_CONE_BEAM_CODE = 1
_IMAGES_PER_STORAGE = 100
_MILLIMETRES_PER_MICROMETRE = 1e-3
_KEV_PER_EV = 1e-3
_DATE_PATTERN = re.compile(rb"(\d\d)/(\d\d)/(?:\d\d)?(\d\d) (\d\d):(\d\d):(\d\d(?:\.\d+)?)")  # month first


def matches_file(path: Path) -> bool:
    return path.suffix.lower() == ".txrm"


def find_projection_files(path: Path) -> dict[int, Path]:
    """A file named *_Drift.txrm holds the images from which the scanner computed the shifts, and is not a scan."""
    return {} if path.stem.lower().endswith("_drift") else {0: path.absolute()}


def read_scan(path: Path, options: ScanOptions) -> RawScan:
    with ole.open_file(path, FORMAT_NAME) as file:
        if file.read_integer("ImageInfo/AcquisitionMode", 0):
            raise InputError(f"{path} holds no tomography projections: its ImageInfo/AcquisitionMode is not 0.")
        planned_count = file.read_integer("ImageInfo/NoOfImages")
        view_count = min(planned_count, file.read_integer("ImageInfo/ImagesTaken", planned_count))
        if not 0 < view_count <= MAX_VIEW_COUNT:
            raise InputError(f"{path} has {view_count:,} images, outside the range of 1 to {MAX_VIEW_COUNT:,}.")
        names = [f"ImageData{index // _IMAGES_PER_STORAGE + 1}/Image{index + 1}" for index in range(view_count)]
        frames = _create_stack(file, names, "ImageInfo")
        times = _read_times(file, view_count)
        raw = RawScan(
            FORMAT_NAME,
            frames,
            angles=-file.read_array("ImageInfo/Angles", "<f4", view_count).astype(np.float64),
            angle_unit="degrees",
            times=times,
            time_unit=None if times is None else "s",
            geometry=_read_geometry(file, frames.shape[2]),
            length_unit="mm",
            has_raw_counts=True,
            flats=_find_references(file),
            input_paths=[path],
        )
        if raw.geometry["beam"] == "parallel":  # the optics of these microscopes select one energy
            raw.energy = file.read_float("ImageInfo/Energy", 0) * _KEV_PER_EV or None
        exposures = file.read_array("ImageInfo/ExpTimes", "<f4", view_count, 0)
        flat_exposure = file.read_float("ReferenceData/ExpTime", 0) if options.flats is None else 0
        shifts = np.stack([file.read_array(f"Alignment/{name}-Shifts", "<f4", view_count, 0) for name in "YX"], 1)
    if view_count < planned_count:
        raw.notes.append(f"The scan was interrupted after {view_count} of {planned_count} views.")
    if (exposures > 0).all():
        raw.frames = _scale_frames(frames, (flat_exposure or np.median(exposures)) / exposures)
    if shifts.any():
        apply_reference_options(raw, options)
        raw.frames = shift_views(raw, shifts)
        raw.notes.append(f"The views are aligned by the scanner's shifts, of up to {np.abs(shifts).max():.1f} cells.")
    return raw


def _create_stack(file: ole.OleFile, names: list[str], storage_name: str) -> FrameStack:
    code = file.read_integer(f"{storage_name}/DataType")
    if code not in _DTYPES_BY_CODE:
        raise InputError(f"{storage_name}/DataType in {file.path} is {code}, not one of {list(_DTYPES_BY_CODE)}.")
    frame_shape = (file.read_integer("ImageInfo/ImageHeight"), file.read_integer("ImageInfo/ImageWidth"))
    return file.create_frame_stack(names, frame_shape, np.dtype(_DTYPES_BY_CODE[code]))


def _find_references(file: ole.OleFile) -> list[ReferenceGroup]:
    if file.has_stream("ReferenceData/Image"):
        return [ReferenceGroup(0, _create_stack(file, ["ReferenceData/Image"], "ReferenceData"))]
    candidate_names = (f"MultiReferenceData/Image{number}" for number in itertools.count(1))
    names = list(itertools.takewhile(file.has_stream, candidate_names))
    return [ReferenceGroup(0, _create_stack(file, names, "MultiReferenceData"))] if names else []


def _read_geometry(file: ole.OleFile, column_count: int) -> dict[str, Any]:
    voxel_size = file.read_float("ImageInfo/PixelSize") * _MILLIMETRES_PER_MICROMETRE
    geometry: dict[str, Any] = {"beam": "parallel", "cell_size": voxel_size}
    if file.read_integer("ImageInfo/XrayGeometry", 0) == _CONE_BEAM_CODE:
        source_origin = abs(file.read_float("ImageInfo/StoRADistance"))
        origin_detector = abs(file.read_float("ImageInfo/DtoRADistance"))
        if not source_origin:
            raise file.create_error("ImageInfo/StoRADistance is 0")
        geometry = {
            "beam": "cone",
            "cell_size": voxel_size * (1 + origin_detector / source_origin),
            "source_origin": source_origin,
            "origin_detector": origin_detector,
        }
    centre_shift = file.read_float("AutoRecon/CenterShift", 0) or file.read_float("ReconSettings/CenterShift", 0)
    if centre_shift:  # 0 means that the axis was not calibrated
        geometry["axis_column"] = (column_count - 1) / 2 - centre_shift
    return geometry


def _read_times(file: ole.OleFile, view_count: int) -> Floats | None:
    """Return each view's Unix time, or None if any is missing. The dates are padded with arbitrary bytes."""
    dates = _DATE_PATTERN.findall(file.read_bytes("ImageInfo/Date"))[:view_count]
    if len(dates) < view_count:
        return None
    times = np.empty(view_count)
    for index, (*minute_fields, seconds) in enumerate(dates):
        month, day, year, hour, minute = map(int, minute_fields)
        try:
            times[index] = datetime(2000 + year, month, day, hour, minute, tzinfo=UTC).timestamp() + float(seconds)
        except ValueError as error:
            raise file.create_error(f"ImageInfo/Date of image {index + 1}: {error}") from error
    return times


def _scale_frames(frames: FrameStack, factors: Floats) -> FrameStack:
    """Multiply each frame by its factor, which converts it to the exposure of the flats."""
    if (factors == 1).all():
        return frames

    def read_frames(view_indices: Indices, rows: slice) -> np.ndarray:
        return frames.read_frames(view_indices, rows) * factors[view_indices, None, None].astype(np.float32)

    return copy.replace(frames, dtype=np.dtype(np.float32), read_frames=read_frames)
