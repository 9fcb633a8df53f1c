"""Conversion of option values to library objects: the representation, the data term, the volume, times and arrays."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import tifffile

import dynrecon as dr
from dynrecon.problem.frame_selection import validate_frame_count, validate_time_range
from dynrecon.problem.size_estimates import validate_volume_shape
from dynrecon.scans.geometry import Floats, Volume
from dynrecon.utils.decoder_errors import convert_decoder_errors
from dynrecon.utils.errors import InputError
from dynrecon.utils.validation import validate_choice, validate_float, validate_integer, validate_vector


class _MethodSpecification(NamedTuple):
    class_name: str | None  # a lazily imported attribute of `dynrecon`; None selects the default method
    fixed_arguments: dict[str, object]
    option_names: set[str]


_METHODS = {
    "default": _MethodSpecification(None, {}, set()),
    "template": _MethodSpecification("Template", {}, set()),
    "transport": _MethodSpecification("Transport", {}, {"layer"}),
    "field": _MethodSpecification("NeuralField", {}, {"layer"}),
    "grid": _MethodSpecification("Grid", {}, {"projector"}),
    "tv": _MethodSpecification("Grid", {"motion": False}, {"projector"}),
    "fbp": _MethodSpecification("FBP", {}, {"window"}),
    "sirt": _MethodSpecification("SIRT", {}, {"window"}),
}
_AXIS_NAMES = "slices", "rows", "columns"
# The class in `dynrecon` of each data term, and the option that is its argument.
_DATA_TERMS = {"poisson": ("Poisson", "--photon-count"), "huber": ("Huber", "--huber-threshold")}


def create_representation(method_name: str, **options: object) -> dr.Representation | None:
    """Return the representation for --method, or None for the default. --layer alone implies --method field."""
    validate_choice("--method", method_name, _METHODS)
    user_options = {name: value for name, value in options.items() if value is not None}
    method = _METHODS["field" if method_name == "default" and "layer" in user_options else method_name]
    if unsupported_options := user_options.keys() - method.option_names:
        option_name = min(unsupported_options)
        supporting_methods = [name for name, candidate in _METHODS.items() if option_name in candidate.option_names]
        raise InputError(f"--{option_name} goes with --method {' or '.join(supporting_methods)}, not {method_name}.")
    if method.class_name is None:
        return None
    return getattr(dr, method.class_name)(**method.fixed_arguments, **user_options)


def create_data_term(
    term_name: str | None, photon_count: float | None, huber_threshold: float | None
) -> dr.Poisson | dr.Huber | None:
    """Return the data term for --data-term, or None for least squares. A term's parameter alone implies that term."""
    all_parameters = {"poisson": photon_count, "huber": huber_threshold}
    parameters = {name: value for name, value in all_parameters.items() if value is not None}
    if term_name is None:
        term_name = next(iter(parameters), "least-squares")
    validate_choice("--data-term", term_name, ("least-squares", *_DATA_TERMS))
    for name in parameters:
        if name != term_name:
            raise InputError(f"{_DATA_TERMS[name][1]} goes with --data-term {name}, not {term_name}.")
    if term_name not in _DATA_TERMS:
        return None
    class_name, option_name = _DATA_TERMS[term_name]
    if term_name not in parameters:
        raise InputError(f"--data-term {term_name} requires {option_name}.")
    return getattr(dr, class_name)(validate_float(option_name, parameters[term_name], greater_than=0))


def validate_size(size: int | None) -> None:
    """Check --size as far as that is possible before the scan is read."""
    if size is not None:
        validate_volume_shape("--size", [validate_integer("--size", size)])


def parse_numbers(option_name: str, text: str, description: str) -> Floats:
    """Return the comma-separated numbers in `text`. `description` says what the option takes."""
    try:
        return validate_vector(option_name, [float(item) for item in text.removesuffix(",").split(",")])
    except ValueError:
        raise InputError(f"{option_name} is {description}, not {text!r}.") from None


def _parse_axis_values(option_name: str, text: str, ndim: int) -> Floats:
    description = f"{ndim} comma-separated numbers, along the image's {', '.join(_AXIS_NAMES[-ndim:])}"
    values = parse_numbers(option_name, text, description)
    if len(values) != ndim:
        raise InputError(f"{option_name} is {description}, not {text!r}.")
    return values


def resolve_volume(
    default_volume: Volume,
    size: int | None,
    pixel_size: float | None,
    centre: str | None = None,
    shape: str | None = None,
) -> Volume:
    """Return the volume for --size, --pixel-size, --centre and --shape.

    The last two select a region, whose pixels default to those of `default_volume`.
    """
    if centre is None and shape is None:
        return _resample_volume(default_volume, size, pixel_size)
    if (size is None) == (shape is None):
        raise InputError("A region takes either --size or --shape, for its number of pixels.")
    ndim = default_volume.ndim
    if pixel_size is not None:
        default_volume = _resample_volume(default_volume, size or 1, pixel_size)
    if shape is None:
        width = validate_integer("--size", size)
        sizes = [min(width, slice_count) for slice_count in default_volume.shape[:-2]] + [width, width]
    else:
        sizes = [validate_integer("--shape", value) for value in _parse_axis_values("--shape", shape, ndim).tolist()]
    validate_volume_shape("--size" if shape is None else "--shape", sizes)
    position = default_volume.centre if centre is None else _parse_axis_values("--centre", centre, ndim)
    return Volume(tuple(sizes), default_volume.pixel_size, position)


def _resample_volume(default_volume: Volume, size: int | None, pixel_size: float | None) -> Volume:
    """Either `size` or `pixel_size` alone keeps the field of view of `default_volume`."""
    validate_size(size)
    if pixel_size is None:
        width = 2 * default_volume.half_extent[-1]
        pixel_size = default_volume.pixel_size if size is None else width / size
    pixel_size = validate_float("--pixel-size", pixel_size, greater_than=0)
    if size is None and pixel_size != default_volume.pixel_size:
        validate_volume_shape(
            "--pixel-size", [2 * length / pixel_size for length in default_volume.half_extent.tolist()]
        )
    shape = [max(1, round(2 * half_extent / pixel_size)) for half_extent in default_volume.half_extent]
    if size is not None:
        row_count, column_count = shape[-2:]
        shape[-2] = max(1, round(size * row_count / column_count))
        shape[-1] = size
        validate_volume_shape("--size", shape)
    return Volume(tuple(shape), pixel_size, default_volume.centre)


def parse_frame_times(frames: str | None, scan_times: Floats) -> Floats | None:
    """Return the times that --frames selects, or None if it is unset. `scan_times` is sorted and distinct."""
    if frames is None:
        return None
    if frames == "all":
        validate_frame_count("--frames", len(scan_times))
        return scan_times
    start_time = scan_times[0]
    end_time = scan_times[-1]
    if frames.isdecimal():
        frame_count = int(frames)
        validate_frame_count("--frames", frame_count)
        return np.linspace(start_time, end_time, frame_count)
    times = parse_numbers("--frames", frames, "a count, all, or times such as 0,2.5,10")
    validate_time_range("--frames", times, start_time, end_time)
    return times


def read_array(option_name: str, path: Path | None) -> np.ndarray | None:
    """Read a .npy or TIFF file into memory. `option_name` is for the error message."""
    if path is None:
        return None
    with convert_decoder_errors(path, f"a .npy or TIFF file, for {option_name}"):
        return np.load(path) if path.suffix.lower() == ".npy" else tifffile.imread(path)
