"""ESRF's EDF: a scan's .info file beside its numbered projections, flats and darks, or EDF files on their own."""

import copy
import re
import string
from collections import defaultdict
from pathlib import Path

import numpy as np

from dynrecon.io.formats import edf_frames, numbered_frames
from dynrecon.io.formats.scanner_settings import Settings
from dynrecon.io.options import ScanOptions
from dynrecon.io.raw import RawScan, ReferenceGroup
from dynrecon.io.stack import FrameStack
from dynrecon.utils.lazy_array import Indices

FORMAT_NAME = "ESRF EDF"
_MILLIMETRES_PER_MICROMETRE = 1e-3
_RAW_FLAT_PATTERN = re.compile(r"ref\d+_(\d+)")  # the group captures the index of the next projection
_AVERAGED_FLAT_PATTERN = re.compile(r"refHST(\d+)")
_AVERAGED_DARK_PATTERN = re.compile(r"dark(HST)?\d*")
_SUMMED_DARK_PATTERN = re.compile(r"darkend\d*")


def matches_file(path: Path) -> bool:
    if path.suffix.lower() == ".info":
        return bool(find_projection_files(path))
    return path.suffix.lower() == ".edf"


def find_projection_files(path: Path) -> dict[int, Path]:
    """Return the numbered series that `path` describes, or belongs to."""
    if path.suffix.lower() == ".info":
        return numbered_frames.find_numbered_files(path.parent, [path.stem, f"{path.stem}_"], [".edf"])
    is_reference = re.match(r"ref(HST)?\d|dark", path.stem)
    if is_reference or "_slice_" in path.stem:  # a slice is a reconstruction
        return {}
    if len(edf_frames.list_frames(path)) > 1:
        return {0: path.absolute()}
    return numbered_frames.find_numbered_files(path.parent, [path.stem.rstrip(string.digits)], [".edf"])


def read_scan(path: Path, options: ScanOptions) -> RawScan:
    """Read the scan of a .info file, the numbered series of a single-frame EDF file, or one multi-frame EDF file."""
    path_by_number = find_projection_files(path) or {0: path}
    if path.suffix.lower() == ".info":
        return _read_described_scan(Settings(path), path_by_number)
    numbers = range(min(path_by_number), max(path_by_number) + 1)
    return _read_frames_and_references(numbered_frames.select_files(path_by_number, numbers, path), dark_count=1)


def _read_described_scan(settings: Settings, path_by_number: dict[int, Path]) -> RawScan:
    """The images after the first TOMO_N repeat earlier angles, to check the alignment, and are left out."""
    view_count = settings.get_count("TOMO_N")
    first_number = min(*path_by_number, 1)
    paths = numbered_frames.select_files(path_by_number, range(first_number, first_number + view_count), settings.path)
    raw = _read_frames_and_references(paths, dark_count=max(settings.get_number("DARK_N", 1), 1))
    raw.angles = np.linspace(0, settings.get_number("ScanRange"), view_count, endpoint=False)
    raw.angle_unit = "degrees"
    raw.geometry = {"beam": "parallel"}
    if pixel_size := settings.get_number("PixelSize", 0):
        raw.geometry["cell_size"] = pixel_size * _MILLIMETRES_PER_MICROMETRE
        raw.length_unit = "mm"
        raw.propagation = settings.get_number("Distance", 0) or None
    raw.energy = settings.get_number("Energy", 0) or None
    raw.input_paths.append(settings.path)
    return raw


def _read_frames_and_references(paths: list[Path], dark_count: float) -> RawScan:
    frames = _list_frames(paths)
    times = [frame.time for frame in frames]
    sibling_paths = sorted(path for path in paths[0].parent.iterdir() if path.suffix.lower() == ".edf")
    has_times = None not in times
    return RawScan(
        FORMAT_NAME,
        edf_frames.create_frame_stack(frames),
        times=np.array(times) if has_times else None,
        time_unit="s" if has_times else None,
        flats=_find_flats(sibling_paths, _RAW_FLAT_PATTERN) or _find_flats(sibling_paths, _AVERAGED_FLAT_PATTERN),
        darks=_find_darks(sibling_paths, dark_count),
        file_names=[path.name for path in paths],
    )


def _find_flats(paths: list[Path], pattern: re.Pattern[str]) -> list[ReferenceGroup]:
    paths_by_index = defaultdict(list)
    for path in paths:
        if match := pattern.fullmatch(path.stem):
            paths_by_index[int(match[1])].append(path)
    return [ReferenceGroup(index - 0.5, _create_stack(group)) for index, group in paths_by_index.items()]


def _find_darks(paths: list[Path], dark_count: float) -> list[ReferenceGroup]:
    """Return the averaged darks, or else the raw ones, whose frames are sums of `dark_count` exposures in total."""
    if averaged_paths := [path for path in paths if _AVERAGED_DARK_PATTERN.fullmatch(path.stem)]:
        return [ReferenceGroup(0, _create_stack(averaged_paths))]
    summed_paths = [path for path in paths if _SUMMED_DARK_PATTERN.fullmatch(path.stem)]
    if not summed_paths:
        return []
    sums = _create_stack(summed_paths)

    def read_frames(view_indices: Indices, rows: slice) -> np.ndarray:
        return sums.read_frames(view_indices, rows) * np.float64(min(len(sums) / dark_count, 1))

    return [ReferenceGroup(0, copy.replace(sums, dtype=np.dtype(np.float64), read_frames=read_frames))]


def _list_frames(paths: list[Path]) -> list[edf_frames.Frame]:
    return [frame for path in paths for frame in edf_frames.list_frames(path)]


def _create_stack(paths: list[Path]) -> FrameStack:
    return edf_frames.create_frame_stack(_list_frames(paths))
