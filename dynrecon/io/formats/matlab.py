"""MAT files of version 5 or 7.3, with HelTomo's structs or with plain arrays."""

from pathlib import Path
from typing import Any

import numpy as np
import scipy.io

from dynrecon.io import hdf
from dynrecon.io.formats import arrays, heltomo
from dynrecon.io.options import ScanOptions
from dynrecon.io.raw import RawScan
from dynrecon.io.stack import Axes, FrameStack, parse_axes
from dynrecon.utils.decoder_errors import convert_decoder_errors

_FORMAT_NAME = "MATLAB"


def read_steps(path: Path, options: ScanOptions) -> list[RawScan]:
    """Return the file's scan, or one scan for each element of an array of structs."""
    if hdf.is_hdf5(path):
        with hdf.open_root_group(path) as root:
            return heltomo.read_v73_steps(root, options) or [_read_v73_arrays(root, options)]
    with convert_decoder_errors(path, "a MAT file"):
        variables = scipy.io.loadmat(path, simplify_cells=True)
    return heltomo.read_v5_steps(path, variables, options) or [_read_v5_arrays(path, variables, options)]


def _read_v5_arrays(path: Path, variables: dict[str, Any], options: ScanOptions) -> RawScan:
    values = dict(variables)
    for name, value in variables.items():
        if isinstance(value, dict):
            values |= {f"{name}/{field_name}": field_value for field_name, field_value in value.items()}
    numeric_values = {name: np.asarray(value) for name, value in values.items() if _is_numeric(value)}
    source = arrays.NamedArrays(
        path,
        list(numeric_values),
        lambda name: numeric_values[name].shape,
        numeric_values.__getitem__,
        lambda name, axes: FrameStack.from_array(name, numeric_values[name], axes),
    )
    return arrays.read_named_arrays(_FORMAT_NAME, source, options)


def _is_numeric(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf")


def _read_v73_arrays(root: hdf.Group, options: ScanOptions) -> RawScan:
    """MATLAB's arrays are column-major, so HDF5 has their axes in reverse order."""
    datasets = {
        group.join_path(name).lstrip("/"): dataset
        for group in root.list_groups()
        for name in group.list_names()
        if (dataset := group.find_dataset(name)) and not group.name.startswith("/#")
        if dataset.dtype.kind in "biuf" and dataset.read_text_attribute("MATLAB_class", "") != "char"
    }

    def create_stack(name: str, axes: Axes) -> FrameStack:
        return hdf.create_frame_stack(root, name, parse_axes(axes, datasets[name].shape[::-1])[::-1])

    source = arrays.NamedArrays(
        root.file_path,
        list(datasets),
        lambda name: datasets[name].shape[::-1],
        lambda name: root.read_vector(name).squeeze(),
        create_stack,
    )
    return arrays.read_named_arrays(_FORMAT_NAME, source, options)
