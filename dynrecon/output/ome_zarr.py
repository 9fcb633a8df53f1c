"""The writer of OME-Zarr 0.4 with a multiscale pyramid, which napari reads."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from dynrecon.output.frame_series import FrameSeries
from dynrecon.output.quantities import format_with_unit, get_axis_names
from dynrecon.output.staging import create_staging_directory
from dynrecon.scans.geometry import Floats
from dynrecon.utils import storage
from dynrecon.utils.errors import InputError

_NGFF_UNIT_NAMES = {
    "m": "meter",
    "cm": "centimeter",
    "mm": "millimeter",
    "um": "micrometer",
    "nm": "nanometer",
    "h": "hour",
    "min": "minute",
    "s": "second",
    "ms": "millisecond",
    "us": "microsecond",
    "ns": "nanosecond",
}
_SPATIAL_CHUNK_SIZE = {2: 1024, 3: 128}  # pixels along each axis, keyed by the volume's `ndim`
_MAX_COARSEST_SIZE = 16  # pixels along the longest axis of the pyramid's last level


def check_store_writable(path: Path) -> None:
    """Raise `InputError` if `path` exists and is not a Zarr store, or if its parent directory is not writable."""
    if path.exists() and not any((path / name).is_file() for name in (".zgroup", "zarr.json")):
        raise InputError(f"Cannot write {path}: it exists, and is not a Zarr store.")
    storage.check_writable(path.with_name(f".{path.name}"))


def write_ome_zarr(path: Path, series: FrameSeries) -> None:
    """Write `series` with time, channel and spatial axes. An existing store is replaced after the last frame."""
    series.check_resources(path)
    store_path = path.resolve()
    level_factors = _plan_pyramid(series.volume.shape)
    with create_staging_directory(store_path) as staging_directory:
        new_store_path = staging_directory / "new"
        group = zarr.create_group(new_store_path, zarr_format=2)
        levels = [_create_level(group, str(index), series, factors) for index, factors in enumerate(level_factors)]
        frame_ranges = np.array([_write_frame(levels, series, index) for index in range(len(series.times))])
        group.update_attributes(_build_ngff_metadata(series, level_factors, frame_ranges))
        if store_path.exists():
            shutil.move(store_path, staging_directory / "old")
        new_store_path.replace(store_path)


def _plan_pyramid(shape: tuple[int, ...]) -> list[np.ndarray]:
    """Return each level's downsampling factor along each axis. An axis is halved until it has one pixel."""
    level_factors = [np.ones(len(shape), int)]
    while (level_shape := shape // level_factors[-1]).max() > _MAX_COARSEST_SIZE:
        level_factors.append(level_factors[-1] * level_shape.clip(max=2))
    return level_factors


def _create_level(group: zarr.Group, name: str, series: FrameSeries, factors: np.ndarray) -> zarr.Array:
    shape = (series.volume.shape // factors).tolist()
    return group.create_array(
        name,
        shape=(len(series.times), len(series.channels), *shape),
        chunks=(1, 1, *(min(size, _SPATIAL_CHUNK_SIZE[len(shape)]) for size in shape)),
        dtype=series.quantity.dtype,
        chunk_key_encoding={"name": "v2", "separator": "/"},
    )


def _write_frame(levels: list[zarr.Array], series: FrameSeries, frame_index: int) -> list[tuple[float, float]]:
    """Write one frame to every level, and return the minimum and maximum of each channel."""
    ranges = []
    for channel_index, values in enumerate(series.render_channels(float(series.times[frame_index]))):
        ranges.append((np.fmin.reduce(values, None), np.fmax.reduce(values, None)))
        levels[0][frame_index, channel_index] = values
        for level in levels[1:]:
            values = _halve_resolution(values)
            level[frame_index, channel_index] = values
    return ranges


def _halve_resolution(values: np.ndarray) -> np.ndarray:
    """Average pairs of pixels along each axis, ignoring NaN. An odd last pixel is dropped."""
    for axis, size in enumerate(values.shape):
        if size > 1:
            first, second = (values[(slice(None),) * axis + (slice(start, size - 1 + start, 2),)] for start in (0, 1))
            values = (np.fmin(first, second) + np.fmax(first, second)) / 2
    return values


def _build_ngff_metadata(series: FrameSeries, level_factors: list[np.ndarray], frame_ranges: Floats) -> dict[str, Any]:
    """Return the group's attributes. `frame_ranges` is the (times, channels, 2) range of the values."""
    axes = [
        _build_axis_metadata("t", "time", series.time_unit if series.frame_interval else None),
        _build_axis_metadata("c", "channel", None),
        *(_build_axis_metadata(name, "space", series.length_unit) for name in get_axis_names(series.volume.ndim)),
    ]
    datasets = [
        {"path": str(index), "coordinateTransformations": _build_transformations(series, factors)}
        for index, factors in enumerate(level_factors)
    ]
    channels = [
        _build_channel_metadata(format_with_unit(name, unit), frame_ranges[:, index], is_visible=index == 0)
        for index, (name, unit) in enumerate(series.channels.items())
    ]
    series_metadata = {"times": series.times.tolist(), "channels": list(series.channels)}
    return {
        "multiscales": [
            {"version": "0.4", "name": series.quantity_name, "type": "mean", "axes": axes, "datasets": datasets}
        ],
        "omero": {"version": "0.4", "channels": channels, "rdefs": {"model": "greyscale"}},
        "dynrecon": series.metadata | series_metadata | {"units": list(series.channels.values())},
    }


def _build_transformations(series: FrameSeries, factors: np.ndarray) -> list[dict[str, Any]]:
    """Return the map from a level's indices to times, or frame indices, and to positions of pixel centres."""
    volume = series.volume
    first_centres = [centres[:factor].mean() for centres, factor in zip(volume.centres(), factors, strict=True)]
    scale = [series.frame_interval or 1.0, 1.0, *(volume.pixel_size * factors)]
    translation = [series.times[0] if series.frame_interval else 0.0, 0.0, *first_centres]
    return [
        {"type": "scale", "scale": list(map(float, scale))},
        {"type": "translation", "translation": list(map(float, translation))},
    ]


def _build_axis_metadata(name: str, axis_type: str, unit: str | None) -> dict[str, str]:
    metadata = {"name": name, "type": axis_type}
    if unit in _NGFF_UNIT_NAMES:
        metadata["unit"] = _NGFF_UNIT_NAMES[unit]
    return metadata


def _build_channel_metadata(label: str, extrema: Floats, is_visible: bool) -> dict[str, Any]:
    finite_extrema = extrema[np.isfinite(extrema)].tolist()
    min_value = min(finite_extrema, default=0.0)
    max_value = max(finite_extrema, default=0.0)
    end = max_value if max_value > min_value else min_value + 1  # napari rejects an empty window
    window = {"min": min_value, "max": end, "start": min_value, "end": end}
    return {"label": label, "color": "FFFFFF", "active": is_visible, "window": window}
