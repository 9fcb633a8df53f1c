"""The TIFF files of a directory or a pattern, grouped into scans with their flats, darks and table."""

from collections import defaultdict
from pathlib import Path

from dynrecon.io import file_names
from dynrecon.io.formats.tiff import SUFFIXES, ScanFiles
from dynrecon.io.options import ScanOptions
from dynrecon.utils.errors import InputError


def is_tiff_file(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.name.startswith(".") and path.is_file()


def list_files(source: Path) -> list[Path]:
    """Return the TIFF files of a file path, directory or glob pattern, in natural order (frame_2 before frame_10)."""
    if source.is_file():
        return [source.resolve()]
    paths = source.iterdir() if source.is_dir() else file_names.expand_pattern(source)
    return file_names.sort_paths(path.absolute() for path in paths if is_tiff_file(path))


def group_files(paths: list[Path], options: ScanOptions) -> list[ScanFiles]:
    """Return the scans in the sorted `paths`: at least one for each directory that has projections."""
    paths_by_directory = defaultdict(list)
    for path in _drop_option_files(paths, options):
        paths_by_directory[path.parent].append(path)
    directories = list(paths_by_directory)
    directory_types = file_names.infer_reference_types(directories, _get_byte_count) if len(directories) > 1 else [None]
    scans = []
    shared_references: dict[str, list[Path]] = defaultdict(list)
    for directory_paths, directory_type in zip(paths_by_directory.values(), directory_types, strict=False):
        reference_types = file_names.infer_reference_types(directory_paths, _get_byte_count)
        paths_by_type = _group_by_type(directory_paths, reference_types, directory_type)
        if projections := paths_by_type.pop("projection", None):
            scans += _split_scans(projections, paths_by_type)
        else:
            _extend_references(shared_references, paths_by_type)
    if not scans:
        raise InputError(f"Cannot read {paths[0].parent}: the selected files are all flats or darks.")
    return _share_references(scans, shared_references)


def group_directory(directory: Path, options: ScanOptions) -> list[ScanFiles]:
    """Return the scans in `directory` and below it. A scan without flats, darks or a table takes those above it."""
    scans, _ = _walk_directory(directory.absolute(), None, options)
    return scans


def _walk_directory(
    directory: Path, directory_type: str | None, options: ScanOptions
) -> tuple[list[ScanFiles], dict[str, list[Path]]]:
    """Return the scans at or below `directory`, or else its flats and darks."""
    paths = _drop_option_files(list_files(directory), options)
    subdirectories = file_names.sort_paths(
        path
        for path in directory.iterdir()
        if path.is_dir() and not path.name.startswith(".") and not directory.resolve().is_relative_to(path.resolve())
    )
    reference_types = file_names.infer_reference_types(paths + subdirectories, _get_byte_count)
    subdirectory_types = reference_types[len(paths) :]
    references = _group_by_type(paths, reference_types, directory_type)
    projections = references.pop("projection", [])
    templates = sorted({file_names.get_name_template(path.stem) for path in projections})
    if len(templates) > 1:
        raise _create_several_series_error(directory, [directory / template for template in templates])
    nested_scans = []
    for subdirectory, subdirectory_type in zip(subdirectories, subdirectory_types, strict=False):
        scans, nested_references = _walk_directory(subdirectory, subdirectory_type or directory_type, options)
        nested_scans += scans
        _extend_references(references, nested_references)
    if projections and nested_scans:
        nested_pattern = Path(nested_scans[0].get_pattern()).with_suffix("")
        raise _create_several_series_error(directory, [directory / templates[0], nested_pattern])
    _validate_step_directories(directory, nested_scans)
    scans = _split_scans(projections, references) if projections else _share_references(nested_scans, references)
    table_paths = [path for path in directory.glob("angles.*") if path.is_file()]
    for scan in scans:
        scan.table_path = scan.table_path or (table_paths[0] if len(table_paths) == 1 else None)
    return scans, {} if scans else references


def _validate_step_directories(directory: Path, scans: list[ScanFiles]) -> None:
    """Reject subdirectories such as raw and recon, whose files and whose own names have nothing in common."""
    first_paths = [scan.projections[0] for scan in scans]
    file_templates = {file_names.get_name_template(path.stem) for path in first_paths}
    directory_templates = {file_names.get_name_template(path.relative_to(directory).parts[0]) for path in first_paths}
    if len(file_templates) > 1 and len(directory_templates) > 1:
        raise _create_several_series_error(directory, [Path(scan.get_pattern()).with_suffix("") for scan in scans])


def _create_several_series_error(directory: Path, patterns: list[Path]) -> InputError:
    return InputError(
        f"{directory} contains several series. Select one with a pattern, such as '{patterns[0]}.*' or "
        f"'{patterns[-1]}.*', or list those that are the steps of one experiment."
    )


def _drop_option_files(paths: list[Path], options: ScanOptions) -> list[Path]:
    excluded_paths = {path.resolve() for source in options.list_paths() for path in list_files(source)}
    return [path for path in paths if path.resolve() not in excluded_paths] if excluded_paths else paths


def _get_byte_count(path: Path) -> int:
    """Return the size of a file, or of all TIFF files below a directory."""
    paths = filter(is_tiff_file, path.rglob("*")) if path.is_dir() else [path]
    return sum(file_path.stat().st_size for file_path in paths)


def _group_by_type(
    paths: list[Path], reference_types: list[str | None], directory_type: str | None
) -> dict[str, list[Path]]:
    paths_by_type = defaultdict(list)
    for path, reference_type in zip(paths, reference_types, strict=False):
        paths_by_type[reference_type or directory_type or "projection"].append(path)
    return paths_by_type


def _split_scans(projections: list[Path], references: dict[str, list[Path]]) -> list[ScanFiles]:
    """Return a scan for each restart of the counter. Its flats are those with its step number, or else all."""
    scans = [ScanFiles(paths) for paths in file_names.split_restarting_series(projections)]
    for scan in scans if len(scans) > 1 else ():
        step_numbers = file_names.get_step_numbers(scan.projections[0])
        for name, paths in references.items():
            if step_paths := [path for path in paths if file_names.get_step_numbers(path) == step_numbers]:
                scan.references[name] = step_paths
    return _share_references(scans, references)


def _extend_references(references: dict[str, list[Path]], other_references: dict[str, list[Path]]) -> None:
    for name, paths in other_references.items():
        references[name] += paths


def _share_references(scans: list[ScanFiles], references: dict[str, list[Path]]) -> list[ScanFiles]:
    """Give the flats or the darks in `references` to each of `scans` that has none."""
    for scan in scans:
        own_types = {name.removesuffix(" after") for name in scan.references}
        scan.references |= {
            name: paths for name, paths in references.items() if name.removesuffix(" after") not in own_types
        }
    return scans
