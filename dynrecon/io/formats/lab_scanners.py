"""The formats of laboratory scanners and ESRF's EDF, in which one file describes a scan and may name its images."""

from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType

from natsort import natsorted

from dynrecon.io.formats import bruker, edf, nikon, tescan, waygate, zeiss
from dynrecon.io.options import ScanOptions
from dynrecon.io.raw import RawScan
from dynrecon.utils.errors import InputError

# Each has FORMAT_NAME, matches_file(path), find_projection_files(path) and read_scan(path, options).
_FORMAT_MODULES = (zeiss, nikon, bruker, waygate, tescan, edf)
FORMAT_NAMES = tuple(module.FORMAT_NAME for module in _FORMAT_MODULES)


def find_reader(path: Path) -> Callable[[Path, ScanOptions], RawScan] | None:
    """Return the reader of a file in one of these formats, or of a directory with exactly one such scan."""
    scan_paths = list_scans(path) if path.is_dir() else [path]
    module = _find_format_module(scan_paths[0]) if len(scan_paths) == 1 else None
    if module is None:
        return None
    return lambda _, options: module.read_scan(scan_paths[0], options)


def list_scans(directory: Path) -> list[Path]:
    """Return the file that describes each scan in `directory`, in natural order."""
    paths = [path for path in directory.iterdir() if not path.name.startswith(".") and _find_format_module(path)]
    scan_paths = natsorted(drop_auxiliary_files(paths), key=lambda path: path.stem)
    if len(scan_paths) > 1 and all(map(bruker.is_connected_scan, scan_paths)):
        raise InputError(
            f"{directory} contains {len(scan_paths)} connected scans, which are at different heights and are not time "
            f"steps. Select one by its file, such as {scan_paths[0].name}."
        )
    return scan_paths


def drop_auxiliary_files(paths: Iterable[Path]) -> list[Path]:
    """Drop the files in these formats that have no projections, or only those of another file in `paths`.

    Reconstruction programs save copies of a scan's settings under longer names, so the shortest name is kept.
    """
    paths = list(paths)
    projection_paths: set[Path] = set()
    auxiliary_paths = set()
    for path in sorted(paths, key=lambda path: (len(path.stem), path)):
        module = _find_format_module(path)
        if module is None:
            continue
        is_known_projection = path.absolute() in projection_paths
        new_paths = set() if is_known_projection else set(module.find_projection_files(path).values())
        if new_paths <= projection_paths:
            auxiliary_paths.add(path)
        projection_paths |= new_paths
    return [path for path in paths if path not in auxiliary_paths]


def _find_format_module(path: Path) -> ModuleType | None:
    if not path.is_file():
        return None
    return next((module for module in _FORMAT_MODULES if module.matches_file(path)), None)
