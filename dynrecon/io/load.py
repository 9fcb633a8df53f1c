"""`load_scan`: the assembly of a `Scan` from its files and the options."""

import copy
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from dynrecon.io import scanner
from dynrecon.io.angles_and_times import resolve_angles_and_times
from dynrecon.io.calibration import Views, calibrate_views
from dynrecon.io.conditions import read_conditions
from dynrecon.io.corrections import correct_projections
from dynrecon.io.load_metadata import build_metadata, merge_saved_metadata
from dynrecon.io.options import ScanOptions, parse_index_range
from dynrecon.io.preprocessing.beam_hardening import correct_beam_hardening
from dynrecon.io.raw import RawScan
from dynrecon.io.references import apply_reference_options
from dynrecon.io.series import read_series
from dynrecon.io.sources import list_sources
from dynrecon.io.unit_conversion import convert_length_unit
from dynrecon.scans.exposure import Exposure
from dynrecon.scans.geometry import Floats, Geometry
from dynrecon.scans.scan import Scan
from dynrecon.scans.scan_validation import create_raw_counts_error, is_brightest_at_edges
from dynrecon.utils import storage
from dynrecon.utils.errors import InputError, format_option_name
from dynrecon.utils.lazy_array import Indices, LazyArray
from dynrecon.utils.validation import validate_type


def load_scan(
    path: storage.PathLike | Iterable[storage.PathLike], geometry: Geometry | None = None, **options: Any
) -> Scan:
    """Read a scan as line integrals, from any format in docs/formats.md.

    A list, a pattern or a directory of several scans gives one scan, with a time step for each.
    `options` are the fields of `ScanOptions`. They override the file, as does a `geometry` of the uncropped detector.
    The scan's `about["notes"]` lists the assumptions made. A large scan stays in its file, and is read in chunks.
    """
    paths = _validate_paths(path)
    user_options = ScanOptions.from_dict(options)
    raw = read_series(list_sources(list(map(Path, paths)), user_options), user_options)
    raw.validate_weights_shape()
    convert_length_unit(raw, user_options.length_unit)
    if geometry is not None:
        _override_geometry(raw, geometry)
    apply_reference_options(raw, user_options)
    raw.apply_flips()
    all_angles, all_times = resolve_angles_and_times(raw, user_options)
    if user_options.conditions is not None:
        raw.about = raw.about | {"conditions": read_conditions(raw, all_times, user_options)}
    full_geometry = scanner.build_full_geometry(raw, user_options)
    window = scanner.DetectorWindow.from_options(raw.frames.shape[1:], user_options)
    view_indices = np.array(parse_index_range("views", user_options.views, len(raw.frames), allow_step=True))
    angles = all_angles[view_indices]
    times = all_times[view_indices]
    geometry = scanner.crop_geometry(full_geometry, window)

    corrected = correct_projections(raw, view_indices, window, user_options, angles, full_geometry)
    is_value_type_known = raw.has_counts(user_options) or user_options.line_integrals or raw.has_line_integrals
    if not is_value_type_known and is_brightest_at_edges(corrected.mean_profile):
        raise InputError(
            f"{create_raw_counts_error()} If the views are not along the first axis, set {format_option_name('axes')}."
        )
    projections = _drop_row_axis_if_2d(corrected.projections, geometry)
    weights = _drop_row_axis_if_2d(corrected.weights, geometry)

    about = build_metadata(paths, raw, user_options)
    views = Views(projections, angles, times, geometry, weights)
    scan = Scan(
        *calibrate_views(views, raw, user_options, full_geometry, window, about),
        **_resolve_exposure_arguments(raw, user_options, all_angles, all_times, view_indices),
        angle_unit="radians",
        line_integrals=True,
        about=merge_saved_metadata(raw.about, about),
    )
    return correct_beam_hardening(scan, user_options.beam_hardening)


def _validate_paths(path: Any) -> list[str]:
    paths = [path] if isinstance(path, str | os.PathLike) or not isinstance(path, Iterable) else list(path)
    if not paths:
        raise InputError("path is an empty list. Pass at least one scan.")
    for item in paths:
        validate_type("path", item, str | os.PathLike, "a file, a directory, a pattern or a list of those")  # type: ignore[arg-type]
    return [os.fspath(item) for item in paths]


def _override_geometry(raw: RawScan, geometry: Geometry) -> None:
    validate_type("geometry", geometry, Geometry, "a ParallelBeam, FanBeam or ConeBeam")
    if (1, *geometry.detector_shape)[-2:] != raw.frames.shape[1:]:
        raise InputError(f"The frames have shape {raw.frames.shape[1:]}, but geometry.cells is {geometry.cells}.")
    raw.geometry = geometry.to_dict()
    raw.length_unit = None


def _drop_row_axis_if_2d(array: Any, geometry: Geometry) -> Any:
    if array is None or geometry.ndim == 3:
        return array
    if isinstance(array, LazyArray):
        view_count, _, column_count = array.shape
        return copy.replace(array, shape=(view_count, column_count))
    return array[:, 0]


def _resolve_exposure_arguments(
    raw: RawScan, options: ScanOptions, all_angles: Floats, all_times: Floats, view_indices: Indices
) -> dict[str, Any]:
    """Return the `exposure` and `sweep` arguments of `Scan`. The options take precedence over the file."""
    arguments: dict[str, Any] = {name: values[view_indices] for name, values in raw.exposure_arrays.items()}
    arguments |= {name: value for name, value in options.get_explicit_values().items() if name in ("exposure", "sweep")}
    if options.exposure is not None and options.sweep is None:
        # The angular speed is estimated from all views, because a strided subset would alias it.
        exposure = Exposure.from_arguments(options.exposure, None, all_angles, all_times)
        sweeps = None if exposure is None else exposure.sweeps
        arguments["sweep"] = None if sweeps is None else sweeps[view_indices]
    return arguments
