"""Writers of ImageJ hyperstacks and OME-TIFF."""

import copy
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from dynrecon.io.units import METRES_PER_UNIT, SECONDS_PER_UNIT
from dynrecon.output.frame_series import FrameSeries
from dynrecon.output.quantities import FrameRequest, format_with_unit, get_axis_names
from dynrecon.utils import storage

_MICROMETRES_PER_METRE = 1e6
_MAX_PIXEL_SIZE = 1e6  # TIFF stores the resolution as a ratio of 32-bit integers
_MAX_CLASSIC_TIFF_BYTES = 2**31  # larger series are written as BigTIFF
_MAX_PAGED_IMAGEJ_BYTES = 4e9  # ImageJ has no BigTIFF: a larger stack has a directory for only its first plane
_MAX_TIME_ROUNDING_ERROR = 1e-4  # relative to the scan's duration


def write_imagej_tiff(path: Path, series: FrameSeries) -> None:
    series = _subtract_large_time_offset(series)
    pixel_size = series.volume.pixel_size
    length_unit = series.length_unit if series.length_unit in METRES_PER_UNIT else "unit"
    if length_unit == "m":  # ImageJ rounds resolutions to six decimals, and displays small sizes as 0
        pixel_size *= _MICROMETRES_PER_METRE
        length_unit = "um"
    if not 1 / _MAX_PIXEL_SIZE <= pixel_size <= _MAX_PIXEL_SIZE:
        exponent = round(math.log10(pixel_size))
        pixel_size /= 10.0**exponent
        length_unit = f"1e{exponent} {length_unit}"
    metadata: dict[str, Any] = {"axes": "TZCYX", "spacing": pixel_size, "unit": length_unit}
    for axis_name, centres in zip(get_axis_names(series.volume.ndim), series.volume.centres(), strict=True):
        metadata[f"{axis_name}origin"] = float(-centres[0] / series.volume.pixel_size)  # the index of position 0
    if series.frame_interval:
        metadata["finterval"] = series.frame_interval * SECONDS_PER_UNIT.get(series.time_unit or "", 1)
        metadata["tunit"] = "sec" if series.time_unit in SECONDS_PER_UNIT else "unit"
    metadata["Labels"] = _list_plane_labels(series)
    metadata["Info"] = "".join(f"{name} = {value}\n" for name, value in _get_annotations(series).items())
    resolution = (1 / pixel_size, 1 / pixel_size)
    is_large = series.byte_count > _MAX_PAGED_IMAGEJ_BYTES
    _write_tiff(path, series, np.float32, imagej=True, truncate=is_large, resolution=resolution, metadata=metadata)


def write_ome_tiff(path: Path, series: FrameSeries) -> None:
    length_unit = "reference frame"  # OME's name for an unknown length unit
    if series.length_unit in METRES_PER_UNIT:
        length_unit = series.length_unit.replace("u", "\N{MICRO SIGN}")
    frame_count, slice_count, channel_count, *_ = _get_shape(series)
    plane_count = frame_count * slice_count * channel_count
    planes: dict[str, list[Any]] = {}
    metadata: dict[str, Any] = {"axes": "TZCYX", "Channel": {"Name": list(series.channels)}, "Plane": planes}
    for axis_name, centres in zip(get_axis_names(series.volume.ndim).upper(), series.volume.centres(), strict=True):
        metadata[f"PhysicalSize{axis_name}"] = series.volume.pixel_size
        metadata[f"PhysicalSize{axis_name}Unit"] = length_unit
        positions = np.repeat(centres, channel_count) if axis_name == "Z" else centres[:1]
        planes[f"Position{axis_name}"] = np.resize(positions, plane_count).tolist()
        planes[f"Position{axis_name}Unit"] = [length_unit] * plane_count
    if series.time_unit in SECONDS_PER_UNIT:  # OME times are in seconds, and OME has no unit for step indices
        elapsed_seconds = (series.times - series.times[0]) * SECONDS_PER_UNIT[series.time_unit]
        planes["DeltaT"] = np.repeat(elapsed_seconds, slice_count * channel_count).tolist()
        if series.frame_interval:
            metadata["TimeIncrement"] = float(elapsed_seconds[1])
    metadata["Description"] = "times: " + " ".join(f"{time:.15g}" for time in series.times)
    metadata["MapAnnotation"] = _get_annotations(series)
    is_large = series.byte_count > _MAX_CLASSIC_TIFF_BYTES
    _write_tiff(path, series, series.quantity.dtype, ome=True, bigtiff=is_large, metadata=metadata)


def _subtract_large_time_offset(series: FrameSeries) -> FrameSeries:
    """Return a series of change times as times since the scan's start, if ImageJ's float32 cannot resolve them."""
    units = series.result.units
    rounding_error = np.spacing(np.float32(abs(units.start)))
    if series.quantity_name != "change_times" or rounding_error <= _MAX_TIME_ROUNDING_ERROR * units.duration:
        return series

    def render_elapsed_times(request: FrameRequest) -> list[np.ndarray]:
        return [times - units.start for times in series.quantity.render(request)]

    label = f"{series.quantity.label} since {units.start:.15g}"
    field = copy.replace(series.quantity, label=label, render=render_elapsed_times)
    return copy.replace(series, fields={series.quantity_name: field})


def _get_annotations(series: FrameSeries) -> dict[str, str]:
    channel_labels = ", ".join(itertools.starmap(format_with_unit, series.channels.items()))
    return {name: str(value) for name, value in series.metadata.items()} | {"channels": channel_labels}


def _list_plane_labels(series: FrameSeries) -> list[str]:
    """Return each plane's time and, unless the series is the image, its channel."""
    suffixes = [f" {format_with_unit(name, unit)}" for name, unit in series.channels.items()]
    if series.quantity_name == "image":
        suffixes = [""]
    frame_suffixes = suffixes * _get_shape(series)[1]
    return [f"t={time:.15g}{suffix}" for time, suffix in itertools.product(series.times, frame_suffixes)]


def _get_shape(series: FrameSeries) -> tuple[int, ...]:
    """Return the shape, with axes TZCYX."""
    slice_count, row_count, column_count = (1, *series.volume.shape)[-3:]
    return len(series.times), slice_count, len(series.channels), row_count, column_count


def _iterate_planes(series: FrameSeries, time: float, dtype: type[np.number]) -> Iterator[np.ndarray]:
    """Yield copies of one frame's YX planes in ZC order, so that the frame is freed before the next is rendered."""
    channels = [channel.reshape(-1, *series.volume.shape[-2:]) for channel in series.render_channels(time)]
    for slice_planes in zip(*channels, strict=True):
        yield from (plane.astype(dtype) for plane in slice_planes)


def _write_tiff(path: Path, series: FrameSeries, dtype: type[np.number], **options: Any) -> None:
    series.check_resources(path)
    planes = (plane for time in series.times.tolist() for plane in _iterate_planes(series, time, dtype))
    with storage.replace_atomically(path) as temporary_path:
        tifffile.imwrite(
            temporary_path, planes, shape=_get_shape(series), dtype=dtype, photometric="minisblack", **options
        )
