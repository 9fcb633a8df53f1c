"""CSV tables of frames, tracks and region curves, with the experiment's conditions beside each time."""

import csv
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dynrecon.measurements.regions import validate_labels
from dynrecon.output.conditions import format_condition, interpolate_conditions
from dynrecon.output.frames import get_unit_names
from dynrecon.output.quantities import QUANTITIES, format_with_unit, get_axis_names
from dynrecon.result import Result
from dynrecon.scans.geometry import Floats, Volume
from dynrecon.utils import storage
from dynrecon.utils.errors import InputError
from dynrecon.utils.validation import validate_finite_array

type Names = Sequence[str] | Mapping[int, str]

_FORMULA_PREFIXES = ("=", "+", "-", "@")
_MAX_ROW_COUNT = 10_000_000
_CONDITION_DIGIT_COUNT = 12
_MEASUREMENT_DIGIT_COUNT = 7  # the models are float32


def write_frame_table(path: Path, result: Result, times: Floats) -> None:
    """Write each frame's index, time and conditions."""
    time_name, *condition_names = _get_time_header(result)
    rows = ([index, *cells] for index, cells in enumerate(_format_time_cells(result, times)))
    _write_csv(path, ["frame", time_name, *condition_names], rows)


def write_track_table(
    path: Path, result: Result, points: ArrayLike, names: Names | None, times: Floats, reference_time: float
) -> None:
    """Write the position, displacement and error of the material that is at `points` at `reference_time`."""
    points = _validate_points(points, result.domain)
    keys = _create_key_columns("point", list(range(len(points))), names, len(times))
    tracks = result.measure_tracks(points, [reference_time, *times])
    positions = tracks.positions[1:].swapaxes(0, 1)
    length_unit, _ = get_unit_names(result)
    columns = _split_vectors("", positions, length_unit)
    columns |= _split_vectors("displacement ", positions - points[:, None], length_unit)
    error_column = {format_with_unit("displacement error", length_unit): tracks.error[1:].T}
    _write_measurements(path, result, times, keys, columns, error_column, tracks.is_valid[1:].T)


def write_region_table(
    path: Path,
    result: Result,
    labels: ArrayLike,
    volume: Volume,
    names: Names | None,
    times: Floats,
    reference_time: float,
) -> None:
    """Write the curves of the material that has `labels` on `volume` at `reference_time`."""
    _, label_values = validate_labels(labels, volume)
    keys = _create_key_columns("label", label_values.tolist(), names, len(times))
    curves = result.measure_regions(labels, [reference_time, *times], volume)
    length_unit, _ = get_unit_names(result)
    columns = {
        format_with_unit("mean attenuation", QUANTITIES["image"].get_unit(result)): curves.mean_attenuation[:, 1:],
        "volume ratio": curves.volume_ratio[:, 1:],
        **_split_vectors("centroid ", curves.centroid[:, 1:], length_unit),
    }
    error_column = {format_with_unit("centroid error", length_unit): curves.centroid_error[:, 1:]}
    _write_measurements(path, result, times, keys, columns, error_column, curves.is_valid[:, 1:])


def _validate_points(points: ArrayLike, domain: Volume) -> Floats:
    """Return `points` as a (count, d) array. Reject points that are all outside `domain`, as pixel indices are."""
    array = validate_finite_array("points", points).astype(np.float64)
    if array.shape[-1:] != (domain.ndim,) or not array.size:
        raise InputError(f"points must be shaped (..., {domain.ndim}) and not be empty, not {array.shape}.")
    array = array.reshape(-1, domain.ndim)
    if (np.abs(array - domain.centre) > domain.half_extent).any(1).all():
        raise InputError(
            f"Every point is outside the reconstruction, starting with {tuple(array[0].tolist())}. Give lengths from "
            f"the origin on the rotation axis, not pixel indices: the pixel size is {domain.pixel_size:g}."
        )
    return array


def _create_key_columns(key_name: str, keys: list[int], names: Names | None, time_count: int) -> dict[str, list]:
    """Return the columns that identify each point or label: its number and, if `names` is given, its name."""
    if len(keys) * time_count > _MAX_ROW_COUNT:
        raise InputError(
            f"{len(keys):,} {key_name}s at {time_count:,} times are above the limit of {_MAX_ROW_COUNT:,} rows. "
            "Select fewer, or export a volume."
        )
    if names is None:
        return {key_name: keys}
    if not isinstance(names, Mapping):
        if isinstance(names, str) or np.shape(names) != (len(keys),):
            raise InputError(f"names must be a dict, or a list with one name for each of the {len(keys)} {key_name}s.")
        names = dict(zip(keys, names, strict=True))
    if unknown_keys := names.keys() - set(keys):
        raise InputError(f"A name is given for {key_name} {unknown_keys.pop()!r}, which does not exist.")
    return {key_name: keys, "name": [_escape_formula(str(names.get(key, ""))) for key in keys]}


def _split_vectors(prefix: str, vectors: Floats, unit: str | None) -> dict[str, Floats]:
    axis_names = get_axis_names(vectors.shape[-1])
    return {format_with_unit(prefix + name, unit): vectors[..., axis] for axis, name in enumerate(axis_names)}


def _write_measurements(
    path: Path,
    result: Result,
    times: Floats,
    keys: Mapping[str, list],
    columns: Mapping[str, Floats],
    error_column: Mapping[str, Floats],
    is_valid: NDArray[np.bool_],
) -> None:
    """Write a row for each key and time from (keys, times) arrays. `columns` are empty where `is_valid` is false."""
    masked_columns = [np.where(is_valid, column, math.nan) for column in columns.values()]
    values = np.stack([*masked_columns, *error_column.values(), is_valid], -1)
    time_name, *condition_names = _get_time_header(result)
    time_cells = _format_time_cells(result, times)
    rows = (
        [*key_cells, time, *(format_condition(value, _MEASUREMENT_DIGIT_COUNT) for value in row), *conditions]
        for *key_cells, key_values in zip(*keys.values(), values, strict=True)
        for (time, *conditions), row in zip(time_cells, key_values.tolist(), strict=True)
    )
    _write_csv(path, [*keys, time_name, *columns, *error_column, "valid", *condition_names], rows)


def _get_time_header(result: Result) -> list[str]:
    """Return the names of the time and of each condition."""
    _, time_unit = get_unit_names(result)
    return [format_with_unit("time", time_unit), *map(_escape_formula, interpolate_conditions(result, np.empty(0)))]


def _format_time_cells(result: Result, times: Floats) -> list[list[str]]:
    """Return each of `times`, followed by the conditions at that time."""
    conditions = interpolate_conditions(result, times).values()
    return [
        [repr(time), *(format_condition(values[index], _CONDITION_DIGIT_COUNT) for values in conditions)]
        for index, time in enumerate(times.tolist())
    ]


def _write_csv(path: Path, header: list[str], rows: Iterable[list]) -> None:
    # Spreadsheets need the byte order mark to read units such as °C.
    with (
        storage.replace_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows(rows)


def _escape_formula(text: str) -> str:
    """Prefix an apostrophe to `text` if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if text.lstrip().startswith(_FORMULA_PREFIXES) else text
