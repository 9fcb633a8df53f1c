"""Frames for display: the central slice of a result, its greyscale mapping and its labels."""

import math

import numpy as np
from PIL import Image

from dynrecon.result import Result
from dynrecon.scans.geometry import Floats, Volume

MIN_DISPLAY_RANGE = 1e-30  # prevents division by zero when all displayed values are 0
_WHITE_LEVEL_QUANTILE = 0.999
_MAX_SCALE_BAR_FRACTION = 0.3  # of the image's width
_MAX_TIME_TO_DURATION_RATIO = 1e3  # larger times, such as Unix timestamps, need more than five significant digits


def get_central_slice_volume(volume: Volume, max_size: int) -> Volume:
    """Return the slice through the centre of `volume`, with at most `max_size` pixels along each axis."""
    plane = Volume(volume.shape[-2:], volume.pixel_size)
    plane = plane.limit_size(max_size)
    return Volume((1, *plane.shape)[-volume.ndim :], plane.pixel_size, volume.centre)


def render_slices(result: Result, times: Floats, volume: Volume) -> np.ndarray:
    """Return the (times, rows, columns) images on a `volume` from `get_central_slice_volume`."""
    return result.image(times, volume).reshape(len(times), *volume.shape[-2:])


def compute_white_level(frames: np.ndarray) -> float:
    """Return the attenuation to display as white."""
    return max(float(np.quantile(frames, _WHITE_LEVEL_QUANTILE)), MIN_DISPLAY_RANGE)


def convert_to_greyscale(frame: np.ndarray, white_level: float) -> Image.Image:
    """Return an 8-bit image in which 0 is black and `white_level` is white."""
    grey_levels = (frame / white_level * 255).round().clip(0, 255)
    return Image.fromarray(grey_levels.astype(np.uint8))


def get_unit_names(result: Result) -> tuple[str | None, str | None]:
    """Return the scan's length unit and time unit. Each is None if it is unknown."""
    scan_metadata = result.settings.get("scan", {})
    return scan_metadata.get("length_unit"), scan_metadata.get("time_unit")


def format_length(result: Result, length: float) -> str:
    length_unit, _ = get_unit_names(result)
    return f"{length:.4g} {length_unit or 'units'}"


def choose_scale_bar_length(image_width: float) -> float:
    """Return the longest bar that fits, of 1, 2 or 5 times a power of ten."""
    max_length = _MAX_SCALE_BAR_FRACTION * image_width
    power = 10.0 ** math.floor(math.log10(max_length))
    return max((factor * power for factor in (2, 5) if factor * power <= max_length), default=power)


def format_time_label(result: Result, time: float, end_time: float | None = None) -> str:
    """Return a label such as "t = 2 s", or "t = 2 to 5 s" if there is another `end_time`."""
    times = [time] if end_time is None or end_time == time else [time, end_time]
    has_large_offset = abs(time) > _MAX_TIME_TO_DURATION_RATIO * np.ptp(result.times)
    texts = [f"{round(value, 6):.15g}" if has_large_offset else f"{value:.5g}" for value in times]
    _, time_unit = get_unit_names(result)
    return f"t = {' to '.join(texts)} {time_unit or ''}".strip()
