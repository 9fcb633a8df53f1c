"""One raw scan from the scans of a series, each with its own flats, angles and time stamps."""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from dynrecon.io import units
from dynrecon.io.angles_and_times import resolve_step_metadata
from dynrecon.io.options import ScanOptions
from dynrecon.io.raw import RawScan, ReferenceGroup
from dynrecon.io.series_times import align_step_times
from dynrecon.io.sources import ScanSource
from dynrecon.io.stack import FrameStack, concatenate_stacks
from dynrecon.io.unit_conversion import convert_length_unit
from dynrecon.scans.geometry import Floats
from dynrecon.utils.errors import InputError, format_option_name

_CACHED_SOURCE_COUNT = 2  # of the files that can only be read whole
_GEOMETRY_TOLERANCE = 2e-3  # relative
_AXIS_TOLERANCE = 0.5  # cells
_BEAM_TOLERANCE = 0.02  # relative
_AXIS_FIELDS = ("axis_column", "detector_offset")

type Steps = dict[str, RawScan]  # by name


def read_series(sources: list[ScanSource], options: ScanOptions) -> RawScan:
    """Return the scans of `sources` as one. The frames of a series stay in their files."""
    names = [source.name for source in sources]
    if len(set(names)) < len(names):
        raise InputError(f"{max(names, key=names.count)} occurs more than once in the series.")

    @functools.lru_cache(_CACHED_SOURCE_COUNT)
    def read_cached_steps(source_index: int) -> list[RawScan]:
        return sources[source_index].read_steps()

    steps: Steps = {}
    for source_index, source in enumerate(sources):
        source_steps = source.read_steps()
        for index, step in enumerate(source_steps):
            if len(sources) > 1:
                _release_frames(step, functools.partial(read_cached_steps, source_index), index)
            steps[f"{source.name}({index + 1})" if len(source_steps) > 1 else source.name] = step
    return _concatenate_steps(steps, options) if len(steps) > 1 else steps[names[0]]


def _release_frames(step: RawScan, read_steps: Callable[[], list[RawScan]], step_index: int) -> None:
    """Replace the stacks of `step` that are held in memory with stacks that call `read_steps` again."""

    def defer_stack(select_stack: Callable[[RawScan], Any]) -> Any:
        stack = select_stack(step)
        if stack is None or stack.paths:
            return stack
        return copy.replace(
            stack, read_frames=lambda indices, rows: select_stack(read_steps()[step_index]).read_frames(indices, rows)
        )

    def defer_group(name: str, index: int) -> ReferenceGroup:
        return getattr(step, name)[index]._replace(frames=defer_stack(lambda raw: getattr(raw, name)[index].frames))

    step.frames = defer_stack(lambda raw: raw.frames)
    step.weights = defer_stack(lambda raw: raw.weights)
    step.flats = [defer_group("flats", index) for index in range(len(step.flats))]
    step.darks = [defer_group("darks", index) for index in range(len(step.darks))]


def _concatenate_steps(steps: Steps, options: ScanOptions) -> RawScan:
    for name, step in steps.items():
        try:
            step.validate_weights_shape()
            resolve_step_metadata(step, options)
        except InputError as error:
            raise InputError(f"In {name}: {error}") from error
    _validate_frames(steps, options)
    notes: list[str] = []
    steps = align_step_times(steps, options, notes)
    raws = list(steps.values())
    length_unit = next(filter(None, (step.length_unit for step in raws)), None)
    for step in raws:
        convert_length_unit(step, units.select_length_unit(length_unit, options.length_unit))
    _validate_beam(steps, options)
    view_counts = [len(step.frames) for step in raws]
    interpolation_times = [_get_interpolation_times(step) for step in raws]
    # Each step occupies its own interval of `interpolation_times`, from 2 * index to 2 * index + 1.
    scaled_times = [2 * index + _scale_times(times, times) for index, times in enumerate(interpolation_times)]
    step_indices = [step.get_step_indices() for step in raws]
    acquisition_indices = [step.get_acquisition_indices() for step in raws]
    series = copy.replace(
        raws[0],
        format=", ".join(dict.fromkeys(step.format for step in raws)),
        frames=concatenate_stacks([step.frames for step in raws]),
        weights=_concatenate_weights(raws),
        flats=[] if options.flats is not None else _concatenate_references(steps, "flats", notes),
        darks=[] if options.darks is not None else _concatenate_references(steps, "darks", notes),
        has_assumed_angles=all(step.has_assumed_angles for step in raws),
        has_raw_counts=any(step.has_raw_counts for step in raws),
        geometry=_merge_geometries(steps, options),
        length_unit=next(filter(None, (step.length_unit for step in raws)), None),
        interpolation_times=np.concatenate(scaled_times),
        step_indices=_concatenate_indices(step_indices),
        acquisition_indices=_concatenate_indices(acquisition_indices),
        exposure_arrays={
            name: np.concatenate([step.exposure_arrays.get(name, np.zeros(len(step.frames))) for step in raws])
            for name in {name for step in raws for name in step.exposure_arrays}
        },
        table_path=None,
        file_names=[name for step in raws for name in step.file_names],
        file_view_counts=[],
        input_paths=[path for step in raws for path in step.input_paths],
        step_view_counts=dict(zip(steps, view_counts, strict=True)),
        notes=notes + _merge_notes(steps),
        time_source="saved",
    )
    if options.angles is None and options.angle_step is None:
        series.angles = np.concatenate([np.asarray(step.angles) for step in raws])
    if series.times is not None:
        series.times = np.concatenate([np.asarray(step.times) for step in raws])
    return series


def _concatenate_indices(index_arrays: list[np.ndarray]) -> np.ndarray:
    """Concatenate non-decreasing arrays that each start at 0, so that each continues after the one before."""
    offsets = np.cumsum([0, *(indices[-1] + 1 for indices in index_arrays)])
    return np.concatenate([indices + offset for indices, offset in zip(index_arrays, offsets, strict=False)])


def _create_mismatch_error(
    names: tuple[str, str], quantity: str, values: tuple[Any, Any], hint: str = ""
) -> InputError:
    return InputError(
        f"The steps do not fit together: {quantity} is {values[0]} in {names[0]}, but {values[1]} in {names[1]}.{hint}"
    )


def _validate_frames(steps: Steps, options: ScanOptions) -> None:
    """Require one detector shape and orientation, and either counts or line integrals."""
    has_counts = any(step.has_counts(options) for step in steps.values())

    def describe_values(step: RawScan) -> str:
        may_be_counts = not step.has_line_integrals and step.frames.dtype.kind in "iu"
        return "counts" if step.has_counts(options) or (has_counts and may_be_counts) else "line integrals"

    first_name, first_step = next(iter(steps.items()))
    for name, step in steps.items():
        value_pairs = {
            "the frames' shape": (first_step.frames.shape[1:], step.frames.shape[1:]),
            "the type of the values": (describe_values(first_step), describe_values(step)),
            "the flip of (rows, columns)": tuple((raw.flip_rows, raw.flip_columns) for raw in (first_step, step)),
        }
        for quantity, (expected, actual) in value_pairs.items():
            if actual != expected:
                raise _create_mismatch_error((first_name, name), quantity, (expected, actual))


def _validate_beam(steps: Steps, options: ScanOptions) -> None:
    """Require one energy and, for phase retrieval, one propagation distance, unless `options` sets them."""
    for key in ("energy", "propagation") if options.delta_beta else ("energy",):
        values = {name: getattr(step, key) for name, step in steps.items() if getattr(step, key)}
        if getattr(options, key) is not None or not values:
            continue
        names = (min(values, key=values.__getitem__), max(values, key=values.__getitem__))
        if values[names[1]] > (1 + _BEAM_TOLERANCE) * values[names[0]]:
            hint = f" To use one value, set {format_option_name(key)}."
            raise _create_mismatch_error(names, key, (values[names[0]], values[names[1]]), hint)


def _merge_geometries(steps: Steps, options: ScanOptions) -> dict[str, Any]:
    """Return the geometry fields of all `steps`, which must agree unless `options` overrides them."""
    user_fields = set(options.get_explicit_values())
    if user_fields.intersection(_AXIS_FIELDS):
        user_fields.update(_AXIS_FIELDS)
    fields: dict[str, Any] = {}
    defining_names: dict[str, str] = {}
    for name, step in steps.items():
        for key, value in step.geometry.items():
            expected = fields.setdefault(key, value)
            defining_name = defining_names.setdefault(key, name)
            if key in user_fields or _are_values_close(key, expected, value, step):
                continue
            hint = f" To use one value, set {format_option_name(key)}." if hasattr(options, key) else ""
            texts = [np.array2string(np.ravel(item), threshold=4, max_line_width=999) for item in (expected, value)]
            raise _create_mismatch_error((defining_name, name), key, (texts[0].strip("[]"), texts[1].strip("[]")), hint)
    return fields


def _are_values_close(key: str, expected: Any, actual: Any, step: RawScan) -> bool:
    if isinstance(expected, str) or isinstance(actual, str):
        return str(expected) == str(actual)
    if key == "poses" and np.shape(expected) != np.shape(actual):
        return False
    cell_width = np.ravel(step.geometry.get("cell_size", 1))[-1]
    if key == "origin_detector" and "source_origin" not in step.geometry:
        return True  # a parallel beam's rays do not depend on it
    if key in _AXIS_FIELDS:
        return abs(expected - actual) <= _AXIS_TOLERANCE * (1 if key == "axis_column" else cell_width)
    return np.allclose(actual, expected, _GEOMETRY_TOLERANCE, _GEOMETRY_TOLERANCE * cell_width * (key == "poses"))


def _get_interpolation_times(step: RawScan) -> Floats:
    times = step.interpolation_times
    return np.arange(len(step.frames), dtype=np.float64) if times is None else times


def _scale_times(times: Any, view_times: Floats) -> Floats:
    """Map `times` monotonically into (0, 1): linearly within a margin of 10 scan durations around `view_times`."""
    fractions = (np.asarray(times) - view_times.min()) / (np.ptp(view_times) or 1)
    return (np.clip(fractions, -10, 11) + 11) / 23


def _concatenate_references(steps: Steps, frame_type: str, notes: list[str]) -> list[ReferenceGroup]:
    """Return the "flats" or "darks" of all steps. The outer groups of each step are repeated at its interval's ends."""
    step_groups = [sorted(getattr(step, frame_type), key=lambda group: group.time) for step in steps.values()]
    if not any(step_groups):
        return []
    if missing_names := [name for name, groups in zip(steps, step_groups, strict=True) if not groups]:
        notes.append(
            f"{len(missing_names)} step(s), the first of which is {missing_names[0]}, have no {frame_type}, so those "
            "of a neighbouring step are used."
        )
    latest_frames = next(groups for groups in step_groups if groups)[0].frames
    series_groups = []
    for index, (step, groups) in enumerate(zip(steps.values(), step_groups, strict=True)):
        series_groups.append(ReferenceGroup(2.0 * index, groups[0].frames if groups else latest_frames))
        if len(groups) > 1:
            times = 2 * index + _scale_times([group.time for group in groups], _get_interpolation_times(step))
            series_groups += [group._replace(time=float(time)) for group, time in zip(groups, times, strict=True)]
        latest_frames = groups[-1].frames if groups else latest_frames
        series_groups.append(ReferenceGroup(2.0 * index + 1, latest_frames))
    return series_groups


def _concatenate_weights(steps: list[RawScan]) -> FrameStack | None:
    if all(step.weights is None for step in steps):
        return None

    def broadcast_weights(step: RawScan) -> FrameStack:
        _, row_count, column_count = step.frames.shape

        def read_frames(indices: np.ndarray, rows: slice) -> np.ndarray:
            shape = (len(indices), len(range(row_count)[rows]), column_count)
            if step.weights is None:
                return np.ones(shape, np.float32)
            stored_rows = rows if step.weights.shape[1] == row_count else slice(None)
            return np.broadcast_to(step.weights.read_frames(indices, stored_rows), shape)

        return FrameStack(step.frames.shape, np.dtype(np.float32), read_frames)

    return concatenate_stacks([broadcast_weights(step) for step in steps])


def _merge_notes(steps: Steps) -> list[str]:
    """Return each distinct note once. A note that not all steps have names the first step that has it."""
    names_by_note = defaultdict(list)
    for name, step in steps.items():
        for note in step.notes:
            names_by_note[note].append(name)
    notes = []
    for note, names in names_by_note.items():
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        notes.append(note if len(names) == len(steps) else f"In {names[0]}{others}: {note}")
    return notes
