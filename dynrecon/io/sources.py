"""From a path, a pattern or a list to the scans that it names, and from each scan to the reader of its format."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from dynrecon.io import file_names, hdf, hdf_links
from dynrecon.io.formats import arrays, cil, exchange, lab_scanners, matlab, native, nexus, tiff, tiff_files
from dynrecon.io.options import ScanOptions
from dynrecon.io.raw import RawScan
from dynrecon.utils import storage
from dynrecon.utils.errors import InputError

_READERS_BY_SUFFIX: dict[str, Callable[[Path, ScanOptions], RawScan]] = {
    **dict.fromkeys(tiff.SUFFIXES, tiff.read_scan),
    ".npy": arrays.read_npy,
    ".npz": arrays.read_npz,
    ".png": arrays.read_png,
}
_HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".nx", ".nxs", ".nex")
# The kinds of file that are the scans of a directory. The first kind that it contains is taken.
_DIRECTORY_SUFFIXES = ((".nx", ".nxs", ".nex"), (".h5", ".hdf5", ".hdf"), (".mat",), (".npz",), (".npy",))
_FORMAT_NAMES = (
    "NXtomo and other NeXus or HDF5",
    "Data Exchange",
    "CIL",
    "TIFF",
    *lab_scanners.FORMAT_NAMES,
    "HelTomo and plain .mat",
    ".npy",
    ".npz",
    "a PNG sinogram",
    "dynrecon's own scans",
)


class ScanSource(NamedTuple):
    """A file, a directory or a set of TIFF files. `read_steps` gives one scan, or several for an array of structs."""

    name: str
    read_steps: Callable[[], list[RawScan]]


def list_sources(paths: list[Path], options: ScanOptions) -> list[ScanSource]:
    """Return the scans at `paths`: in the order given, but in natural order where only their numbers differ."""
    if len(paths) > 1 and all(map(tiff_files.is_tiff_file, paths)):  # such as a pattern that the shell expanded
        return _list_tiff_sources(file_names.sort_paths(path.absolute() for path in paths), options)
    if len(paths) > 1:
        paths = lab_scanners.drop_auxiliary_files(paths) or paths
    has_values_for_steps = options.times is not None or options.conditions is not None
    if not has_values_for_steps or paths == sorted(paths):  # a shell puts step_10 before step_2
        paths = file_names.sort_numbered_paths(paths)
    return [source for path in paths for source in _expand_path(path, options)]


def _expand_path(path: Path, options: ScanOptions) -> list[ScanSource]:
    if path.is_dir():
        sources = _list_directory_sources(path, options)
        if not sources:
            raise InputError(f"Cannot read {path}: it contains no projections. {_describe_formats()}")
        return sources
    if path.exists():
        return [_create_source(path, options)]
    if path.is_symlink():
        raise InputError(f"Cannot read {path}: it is a dangling link.")
    matches = _select_scan_files(file_names.sort_paths(file_names.expand_pattern(path)), options)
    matches = lab_scanners.drop_auxiliary_files(matches)
    tiff_paths = [match.absolute() for match in matches if tiff_files.is_tiff_file(match)]
    if tiff_paths and not any(map(lab_scanners.find_reader, matches)):
        return _list_tiff_sources(tiff_paths, options)
    matches = list(filter(_may_be_step, matches)) or matches
    if not matches:
        raise InputError(f"Cannot read {path}: there is no such file.")
    if all(map(Path.is_dir, matches)):  # some may hold only flats, or results
        sources = [source for match in matches for source in _list_directory_sources(match, options)]
        return sources or _expand_path(matches[0], options)
    return [source for match in matches for source in _expand_path(match, options)]


def _may_be_step(path: Path) -> bool:
    """Return whether `path` may be a scan of a series, unlike the tables and figures that a pattern also matches."""
    is_container = any(path.suffix.lower() in suffixes for suffixes in _DIRECTORY_SUFFIXES)
    return is_container or path.is_dir() or lab_scanners.find_reader(path) is not None


def _create_source(path: Path, options: ScanOptions) -> ScanSource:
    absolute_path = path.absolute()

    def read_steps() -> list[RawScan]:
        steps = _read_steps(absolute_path, options)
        steps[0].input_paths.append(absolute_path)
        return steps

    return ScanSource(str(path), read_steps)


def _list_tiff_sources(paths: list[Path], options: ScanOptions) -> list[ScanSource]:
    return _create_tiff_sources(tiff_files.group_files(paths, options), options)


def _create_tiff_sources(groups: list[tiff.ScanFiles], options: ScanOptions) -> list[ScanSource]:
    def read_steps(files: tiff.ScanFiles) -> list[RawScan]:
        return [tiff.read_files(files, options)]

    return [ScanSource(files.get_pattern(), functools.partial(read_steps, files)) for files in groups]


def _list_directory_sources(directory: Path, options: ScanOptions) -> list[ScanSource]:
    """Return the scans in `directory`, or else those in each of its subdirectories."""
    if lab_scanners.find_reader(directory):
        return [_create_source(directory, options)]
    paths = file_names.sort_paths(path for path in directory.iterdir() if not path.name.startswith("."))
    scan_files = lab_scanners.list_scans(directory)
    subdirectories = [path for path in paths if path.is_dir()]
    if not scan_files and any(map(lab_scanners.find_reader, subdirectories)):
        scan_files = list(filter(lab_scanners.find_reader, subdirectories))
    scan_files = scan_files or _find_container_files(paths, _DIRECTORY_SUFFIXES[:2], options)
    if len(scan_files) < 2 and not any(map(lab_scanners.find_reader, scan_files)):
        groups = tiff_files.group_directory(directory, options)
        if sum(len(files.projections) for files in groups) > len(scan_files):
            return _create_tiff_sources(groups, options)
    scan_files = scan_files or _find_container_files(paths, _DIRECTORY_SUFFIXES[2:], options)
    if scan_files:
        return [_create_source(path, options) for path in scan_files]
    unlinked_subdirectories = [path for path in subdirectories if not path.is_symlink()]
    return [source for path in unlinked_subdirectories for source in _list_directory_sources(path, options)]


def _find_container_files(
    paths: list[Path], suffix_groups: tuple[tuple[str, ...], ...], options: ScanOptions
) -> list[Path]:
    for suffixes in suffix_groups:
        scan_files = _select_scan_files([path for path in paths if path.suffix.lower() in suffixes], options)
        reference_types = file_names.infer_reference_types(scan_files, lambda path: path.stat().st_size)
        if scan_files := [path for path, name in zip(scan_files, reference_types, strict=True) if name is None]:
            return scan_files
    return []


def _select_scan_files(paths: list[Path], options: ScanOptions) -> list[Path]:
    """Drop results, checkpoints, the files that `options` names, and the files that others among `paths` refer to."""
    excluded_paths = {path.resolve() for path in options.list_paths()}
    for path in paths:
        if path.suffix.lower() in (*_HDF5_SUFFIXES, ".ckpt") and path.is_file():
            if _read_file_kind(path) not in (None, "scan"):
                excluded_paths.add(path.resolve())
            excluded_paths.update(map(Path.resolve, hdf_links.list_referenced_files(path)[1:]))
    return [path for path in paths if path.resolve() not in excluded_paths]


def _read_file_kind(path: Path) -> str | None:
    with storage.open_file(path) as file:
        return storage.get_file_kind(file)


def _read_steps(path: Path, options: ScanOptions) -> list[RawScan]:
    """Dispatch to the reader of the format of `path`. A file with an unknown suffix may be HDF5."""
    suffix = path.suffix.lower()
    if read_scan := lab_scanners.find_reader(path) or _READERS_BY_SUFFIX.get(suffix):
        return [read_scan(path, options)]
    if suffix == ".mat":
        return matlab.read_steps(path, options)
    if suffix not in _HDF5_SUFFIXES and not hdf.is_hdf5(path):
        raise InputError(f"Cannot read {path}: its format is not supported. {_describe_formats()}")
    with hdf.open_root_group(path) as root:
        for format_module in native, cil, exchange:
            if format_module.matches_format(root):
                return [format_module.read_scan(root, options)]
        return [nexus.read_scan(root, options)]


def _describe_formats() -> str:
    return f"The supported formats are: {'; '.join(_FORMAT_NAMES)}."
