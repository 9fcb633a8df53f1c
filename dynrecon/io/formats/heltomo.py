"""HelTomo's structs, in MAT files of version 5 or 7.3. An array of structs has one for each step."""

from pathlib import Path
from typing import Any

import numpy as np

from dynrecon.io import hdf, units
from dynrecon.io.options import ScanOptions
from dynrecon.io.raw import RawScan
from dynrecon.io.stack import FrameStack
from dynrecon.scans.geometry import Floats
from dynrecon.utils.decoder_errors import create_damaged_file_error
from dynrecon.utils.errors import InputError, format_option_name

_AXES_BY_NDIM = {2: ["theta", "x"], 3: ["x", "theta", "y"]}  # in MATLAB's index order
_PARAMETER_NAMES = (
    "angles",
    "distanceSourceOrigin",
    "distanceSourceDetector",
    "pixelSizePost",
    "pixelSize",
    "binningPost",
)


def _create_scan(frames: FrameStack, parameters: dict[str, Floats], options: ScanOptions) -> RawScan:
    raw = RawScan("HelTomo", frames, parameters.get("angles"), "degrees", length_unit="mm", has_line_integrals=True)
    scalars = {name: float(values[0]) for name, values in parameters.items() if len(values) == 1}
    raw.geometry["beam"] = "cone"
    if scalars.get("pixelSizePost"):
        raw.geometry["cell_size"] = scalars["pixelSizePost"]
    elif "pixelSize" in scalars:
        raw.geometry["cell_size"] = scalars["pixelSize"] * scalars.get("binningPost", 1)
    source_origin = scalars.get("distanceSourceOrigin")
    if options.source_origin:
        source_origin = units.convert_length(units.Quantity(options.source_origin, options.length_unit), "mm")
    if source_origin:
        raw.geometry["source_origin"] = source_origin
        if "distanceSourceDetector" in scalars:
            raw.geometry["origin_detector"] = scalars["distanceSourceDetector"] - source_origin
    return raw


def _select_struct(path: Path, struct_names: list[str], options: ScanOptions) -> str | None:
    """Return the name in `struct_names` that `options.data_path` selects, or the only name, or None."""
    if options.data_path:
        selected_name = options.data_path.strip("/").partition("/")[0]
        struct_names = [name for name in struct_names if name == selected_name]
    if len(struct_names) > 1:
        raise InputError(
            f"{path} contains the scans {', '.join(struct_names)}. Select one with {format_option_name('data_path')}."
        )
    return next(iter(struct_names), None)


def _get_axes(options: ScanOptions, ndim: int) -> list[str]:
    return options.axes.split(":") if options.axes else _AXES_BY_NDIM.get(ndim, [])


def read_v5_steps(path: Path, variables: dict[str, Any], options: ScanOptions) -> list[RawScan]:
    """Return a scan for each struct with a sinogram in `variables`, which `scipy.io.loadmat` has simplified."""
    structs_by_name = {name: _list_structs(value) for name, value in variables.items()}
    name = _select_struct(path, [name for name, structs in structs_by_name.items() if structs], options)
    return [_read_v5_struct(path, struct, options) for struct in structs_by_name[name]] if name else []


def _list_structs(value: Any) -> list[dict[str, Any]]:
    if isinstance(value, list):
        return [struct for item in value for struct in _list_structs(item)]
    return [value] if isinstance(value, dict) and "sinogram" in value else []


def _read_v5_struct(path: Path, struct: dict[str, Any], options: ScanOptions) -> RawScan:
    fields = struct.get("parameters", {})
    if not isinstance(fields, dict):
        raise create_damaged_file_error(path, "a HelTomo file", "parameters is not a struct")
    parameters = {name: _convert_parameter(path, name, fields[name]) for name in _PARAMETER_NAMES if name in fields}
    sinogram = struct["sinogram"]
    frames = FrameStack.from_array("The sinogram", sinogram, _get_axes(options, np.ndim(sinogram)))
    return _create_scan(frames, parameters, options)


def _convert_parameter(path: Path, name: str, value: Any) -> Floats:
    try:
        return np.ravel(value).astype(np.float64)
    except (ValueError, TypeError) as error:
        raise InputError(f"In {path}, parameters.{name} must be numeric ({error}).") from error


def read_v73_steps(root: hdf.Group, options: ScanOptions) -> list[RawScan]:
    """Return a scan for each struct with a sinogram. In an array of structs, each field is an array of references."""
    struct_names = [name for name in root.list_names() if root.has_link(f"{name}/sinogram")]
    struct_name = _select_struct(root.file_path, struct_names, options)
    if struct_name is None:
        return []
    sinogram_path = f"{struct_name}/sinogram"
    parameters_path = f"{struct_name}/parameters"
    sinogram_paths = root.dereference_paths(sinogram_path) or [sinogram_path]
    parameters_paths = root.dereference_paths(parameters_path) or [parameters_path] * len(sinogram_paths)
    return [_read_v73_struct(root, *paths, options) for paths in zip(sinogram_paths, parameters_paths, strict=False)]


def _read_v73_struct(root: hdf.Group, sinogram_path: str, parameters_path: str, options: ScanOptions) -> RawScan:
    paths = {name: f"{parameters_path}/{name}" for name in _PARAMETER_NAMES}
    parameters = {name: root.read_vector(path) for name, path in paths.items() if root.has_link(path)}
    axes = _get_axes(options, root.get_dataset(sinogram_path).ndim)[::-1]  # MATLAB arrays are column-major
    return _create_scan(hdf.create_frame_stack(root, sinogram_path, axes), parameters, options)
