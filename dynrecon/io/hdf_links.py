"""The files that an HDF5 file refers to: external links, the sources of virtual datasets, and external storage."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py


def _get_candidate_files(containing_file: Path, file_name: str, prefix_variable: str) -> list[Path]:
    """Return the paths at which HDF5 looks for `file_name`, in order. `prefix_variable` names its search path."""
    if file_name == ".":
        return [containing_file]
    path = Path(file_name)
    relative_path = Path(path.name) if path.is_absolute() else path
    prefixes = [prefix for prefix in os.environ.get(prefix_variable, "").split(os.pathsep) if prefix]
    directories = [*map(Path, prefixes), containing_file.parent, Path(), containing_file.resolve().parent]
    candidate_files = [directory.absolute() / relative_path for directory in directories]
    return [path, *candidate_files] if path.is_absolute() else candidate_files


def find_file(containing_file: Path, file_name: str, prefix_variable: str = "HDF5_VDS_PREFIX") -> Path | None:
    """Return the file that HDF5 opens for a reference to `file_name`, or None if there is none."""
    return next(filter(Path.is_file, _get_candidate_files(containing_file, file_name, prefix_variable)), None)


def list_referenced_files(path: Path) -> list[Path]:
    """Return `path` and the existing files that it refers to, recursively. An unreadable object is skipped."""
    objects = [(path.absolute(), "/")]
    visited_objects = {(path.resolve(), "/")}
    for file_path, object_path in objects:  # the list grows during the iteration
        with suppress(OSError, KeyError, RuntimeError, ValueError), h5py.File(file_path, "r") as file:
            for target_file, target_path in _iterate_references(file, object_path):
                if target_file and (target_file.resolve(), target_path) not in visited_objects:
                    visited_objects.add((target_file.resolve(), target_path))
                    objects.append((target_file, target_path))
    return list(dict.fromkeys(file_path for file_path, _ in objects))


def _iterate_references(file: h5py.File, object_path: str) -> Iterator[tuple[Path | None, str]]:
    """Yield the file and the object path of each reference at or below `object_path`."""
    file_path = Path(file.filename)
    links: list[tuple[str, Any]] = [("", file.get(object_path, getlink=True) if object_path != "/" else None)]
    if isinstance(group := file.get(object_path), h5py.Group):
        group.visititems_links(lambda name, link: links.append((name, link)))
    for name, link in links:
        if isinstance(link, h5py.ExternalLink):
            yield find_file(file_path, link.filename, "HDF5_EXT_PREFIX"), link.path
        elif isinstance(dataset := file.get(f"{object_path}/{name}".rstrip("/") or "/"), h5py.Dataset):
            containing_file = Path(dataset.file.filename)
            yield containing_file, object_path  # a soft link may lead out of the file
            for source in dataset.virtual_sources() if dataset.is_virtual else ():
                yield find_file(containing_file, source.file_name), source.dset_name
            for file_name, _, _ in dataset.external or ():
                yield find_file(containing_file, file_name, "HDF5_EXTFILE_PREFIX"), "/"
