"""The check that an output replaces no input. An input is an entry of `input_paths.compact_paths`."""

import glob
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from dynrecon.utils.errors import InputError
from dynrecon.utils.input_paths import expand_paths


def check_not_input(output_path: str | os.PathLike[str], inputs: Sequence[str]) -> None:
    """Raise `InputError` if `output_path` is one of `inputs`, under any name, or a directory that contains one."""
    output_path = Path(output_path)
    if str(output_path.absolute()) in inputs or (output_path.exists() and _contains_input(output_path, inputs)):
        raise InputError(f"{output_path} is also an input of this run, or contains one. Choose another output path.")


def _contains_input(path: Path, inputs: Sequence[str]) -> bool:
    input_paths = set(filter(Path.exists, expand_paths(inputs)))
    if path.is_dir():
        input_paths |= {parent for input_path in input_paths for parent in input_path.resolve().parents}
    return any(map(path.samefile, input_paths))


def get_scan_inputs(about: Mapping[str, Any]) -> list[str]:
    """Return the inputs in a scan's metadata, and those of the scans that it was saved from."""
    inputs: list[str] = []
    for load in about, *about.get("previous_loads", ()):
        inputs += load.get("inputs") or filter(None, [load.get("path")])  # release 0.1.0 recorded only the path
    return inputs


def find_backing_files(*arrays: object) -> list[str]:
    """Return the files of those `arrays` that are memory maps or HDF5 datasets."""
    paths = [array.filename for array in arrays if isinstance(array, np.memmap) and array.filename]
    paths += [array.file.filename for array in arrays if isinstance(array, h5py.Dataset) and array.id.valid]
    return [os.path.abspath(path) for path in paths]


def relocate_inputs(inputs: Iterable[str], old_directory: Path, new_directory: Path) -> list[str]:
    """Return where `inputs` are if they were moved or copied along with a file, between the two directories."""
    relocated_inputs = []
    for entry in inputs:
        if Path(entry).anchor == old_directory.anchor:
            relative_path = os.path.relpath(entry, old_directory)
            # An entry is a path or a pattern, so both spellings of the directory are needed.
            for directory in {str(new_directory), glob.escape(str(new_directory))}:
                relocated_inputs.append(os.path.join(directory, relative_path))
    return relocated_inputs
