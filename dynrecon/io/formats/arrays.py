"""Generic array formats: .npy, .npz, and a sinogram saved as a PNG image."""

import functools
import json
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.npyio import NpzFile
from PIL import Image

from dynrecon.io.options import ScanOptions
from dynrecon.io.raw import RawScan, ReferenceGroup
from dynrecon.io.stack import Axes, FrameStack, infer_reference_axes
from dynrecon.utils.decoder_errors import convert_decoder_errors, create_damaged_file_error
from dynrecon.utils.errors import InputError, format_option_name

_MAX_NPZ_ARRAY_BYTES = 1 << 31  # an array in a .npz file cannot be read partially
_NPZ_FORMAT_NAME = "a .npz file"
_GEOMETRY_FIELDS = ("cell_size", "source_origin", "origin_detector", "detector_offset")


class NamedArrays(NamedTuple):
    """The arrays of a file. Each function takes one of `names`."""

    path: Path
    names: list[str]
    get_shape: Callable[[str], tuple[int, ...]]
    read_array: Callable[[str], np.ndarray]
    create_stack: Callable[[str, Axes], FrameStack]


def map_npy(path: Path) -> np.ndarray:
    """Return the array in a .npy file as a read-only memory map."""
    with convert_decoder_errors(path, "a .npy file"):
        return np.lib.format.open_memmap(path, mode="r")


def create_npy_stack(path: Path, axes: Axes) -> FrameStack:
    absolute_path = path.resolve()
    return FrameStack.from_opener(lambda: nullcontext(map_npy(absolute_path)), axes, absolute_path)


def read_npy(path: Path, options: ScanOptions) -> RawScan:
    return RawScan("NumPy", create_npy_stack(path, options.axes))


def read_png(path: Path, options: ScanOptions) -> RawScan:
    with convert_decoder_errors(path, "an image"), Image.open(path) as image:
        pixels = np.asarray(image)
    if pixels.ndim > 2 or image.mode == "P":
        raise InputError(f"{path} is in colour (mode {image.mode}). A sinogram must have one value per pixel.")
    return RawScan("sinogram picture", FrameStack.from_array("The image", pixels, options.axes))


def read_npz(path: Path, options: ScanOptions) -> RawScan:
    with convert_decoder_errors(path, _NPZ_FORMAT_NAME):
        archive: Any = NpzFile(path)  # type: ignore[arg-type]
    with archive:
        return _read_archive(path, archive, options)


def _read_archive(path: Path, archive: Any, options: ScanOptions) -> RawScan:
    read_array = functools.cache(functools.partial(_read_array, path, archive))
    source = NamedArrays(
        path,
        archive.files,
        lambda name: read_array(name).shape,
        read_array,
        lambda name, axes: FrameStack.from_array(f"The array {name!r}", read_array(name), axes),
    )
    raw = read_named_arrays("NumPy", source, options)
    raw.default_angle_unit = "radians"
    raw.geometry = _read_geometry_fields(path, archive) | raw.geometry
    return raw


def read_named_arrays(format_name: str, source: NamedArrays, options: ScanOptions) -> RawScan:
    """Return the scan in a file of arrays, which are identified by `options` or by their names in any case."""

    def find_name(user_name: str | None, *default_names: str) -> str | None:
        if user_name and user_name not in source.names:
            raise InputError(f"{source.path} has no array {user_name!r}, only {', '.join(source.names)}.")
        names = (name for default_name in default_names for name in source.names if name.lower() == default_name)
        return user_name or next(names, None)

    def read_optional_array(user_name: str | None, *default_names: str) -> np.ndarray | None:
        name = find_name(user_name, *default_names)
        return None if name is None else source.read_array(name)

    def create_references(name: str | None) -> list[ReferenceGroup]:
        if name is None:
            return []
        return [ReferenceGroup(0, source.create_stack(name, infer_reference_axes(source.get_shape(name), frames)))]

    frames_name = find_name(options.data_path, "projections", "sinogram", "data") or _find_only_frames(source)
    frames = source.create_stack(frames_name, options.axes)
    weights_name = find_name(None, "weights")
    return RawScan(
        format_name,
        frames,
        angles=read_optional_array(options.angles_path, "angles", "theta"),
        times=read_optional_array(options.times_path, "times"),
        time_source="array",
        geometry={name: source.read_array(name).tolist() for name in _GEOMETRY_FIELDS if name in source.names},
        weights=source.create_stack(weights_name, options.axes) if weights_name else None,
        flats=create_references(find_name(options.flats_path, "flats", "flat")),
        darks=create_references(find_name(options.darks_path, "darks", "dark")),
    )


def _find_only_frames(source: NamedArrays) -> str:
    """Return the name of the only array that has two or more axes longer than 1."""
    names = [name for name in source.names if np.count_nonzero(np.greater(source.get_shape(name), 1)) >= 2]
    if len(names) != 1:
        raise InputError(
            f"{source.path} has no array named projections, only {', '.join(source.names) or 'none of numbers'}. "
            f"Select the frames with {format_option_name('data_path')}."
        )
    return names[0]


def _read_array(path: Path, archive: Any, name: str) -> np.ndarray:
    with convert_decoder_errors(path, _NPZ_FORMAT_NAME):
        byte_count = archive.zip.getinfo(f"{name}.npy").file_size
    if byte_count > _MAX_NPZ_ARRAY_BYTES:
        raise InputError(f"{name} in {path} has {byte_count / 2**30:.1f} GiB, above the 2 GiB limit of .npz. Use .npy.")
    with convert_decoder_errors(path, _NPZ_FORMAT_NAME):
        return np.asarray(archive[name])


def _read_geometry_fields(path: Path, archive: Any) -> dict[str, Any]:
    """Return the JSON object in the array "geometry"."""
    fields = {}
    if "geometry" in archive.files:
        text = str(_read_array(path, archive, "geometry"))
        with convert_decoder_errors(path, "a .npz file with a JSON geometry"):
            fields = json.loads(text)
        if not isinstance(fields, dict):
            raise create_damaged_file_error(path, _NPZ_FORMAT_NAME, "its geometry is not a JSON object")
    return fields
