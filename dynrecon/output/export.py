"""Export of a result, in the format that the path's suffix selects."""

from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from dynrecon.output import csv_tables, export_formats
from dynrecon.output.encoding import FIGURE_SUFFIXES, encode_figure
from dynrecon.output.figure import plot_result
from dynrecon.output.frame_series import create_frame_series
from dynrecon.output.quantities import resolve_reference_time
from dynrecon.output.report import render_report
from dynrecon.result import Result, list_inputs
from dynrecon.scans.geometry import Floats, Volume
from dynrecon.scans.scan import Scan
from dynrecon.utils import input_protection, storage
from dynrecon.utils.validation import validate_float, validate_type

_TARGET_FRAME_COUNT = 100


def export(
    result: Result,
    path: storage.PathLike,
    *,
    times: ArrayLike | None = None,
    volume: Volume | None = None,
    quantity: str | None = None,
    reference_time: float | None = None,
    gauge_length: float | None = None,
    points: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    names: csv_tables.Names | None = None,
    component: str | int | None = None,
    grey_range: ArrayLike | None = None,
    colour_range: ArrayLike | None = None,
    opacity: float | None = None,
    fps: float = 10.0,
    scan: Scan | None = None,
) -> None:
    """Write `result` in the format of the suffix of `path`, which is overwritten unless it is an input.

    Volumes are .vti or .pvd (ParaView), .zarr, .tif (ImageJ) or .ome.tif. `quantity` is "image" by default, or
    "velocity", "displacement", "displacement_error", "strain", "volumetric_strain", "equivalent_strain",
    "principal_strain" or "change_times". `times` defaults to the scan's, with every time step. Motion is measured from
    `reference_time`, which defaults to the first of several times, and otherwise to the scan's start.

    A .csv table has the tracks of `points`, the curves of `labels`, or else the frames' times and conditions. Points
    and labels are at `reference_time` or else the first time, and `names` is a list or a dict of their names.

    A .png, .pdf or .svg figure takes the arguments of `Result.plot`. Movies are .gif or .mp4. The .html report's
    residual is computed from `scan`.
    """
    validate_type("result", result, Result, "a Result (to read a file, use load_result)")
    path = Path(path)
    suffix = export_formats.validate_export_path(path, quantity)
    input_protection.check_not_input(path, list_inputs(result, scan, points, labels))
    options = {"points": points, "labels": labels, "names": names, "component": component}
    options |= {"grey_range": grey_range, "colour_range": colour_range, "opacity": opacity}
    export_formats.validate_format_options(suffix, [name for name, value in options.items() if value is not None])
    fps = validate_float("fps", fps, greater_than=0)
    frame_times = None if times is None else export_formats.validate_export_times(result, times, suffix)

    if suffix in FIGURE_SUFFIXES:
        figure = plot_result(
            result,
            quantity,
            times=frame_times,
            volume=volume,
            component=component,
            reference_time=reference_time,
            gauge_length=gauge_length,
            grey_range=grey_range,
            colour_range=colour_range,
            opacity=opacity,
        )
        _write_bytes(path, encode_figure(figure, suffix))
        return
    if suffix == ".html":
        if reference_time is not None:  # the report measures motion from its first frame
            frame_times = _resolve_times(result, frame_times, suffix)
            start_time = resolve_reference_time(result, reference_time, frame_times)
            frame_times = np.append(start_time, frame_times[frame_times > start_time])
        document = render_report(
            result, scan, frame_times, volume=volume, labels=labels, grey_range=grey_range, gauge_length=gauge_length
        )
        _write_bytes(path, document.encode(errors="replace"))
        return

    volume = result.resolve_volume(volume)
    frame_times = _resolve_times(result, frame_times, suffix)
    if suffix == ".csv" and reference_time is None:
        reference_time = frame_times[0]
    start_time = resolve_reference_time(result, reference_time, frame_times)
    if suffix in export_formats.MOVIE_WRITERS:
        export_formats.MOVIE_WRITERS[suffix](path, result, frame_times, volume, fps)
    elif suffix in export_formats.ARRAY_WRITERS:
        series = create_frame_series(result, quantity or "image", frame_times, start_time, volume, gauge_length)
        export_formats.ARRAY_WRITERS[suffix](path, series)
    elif points is not None:
        csv_tables.write_track_table(path, result, points, names, frame_times, start_time)
    elif labels is not None:
        csv_tables.write_region_table(path, result, labels, volume, names, frame_times, start_time)
    else:
        csv_tables.write_frame_table(path, result, frame_times)


def _resolve_times(result: Result, times: Floats | None, suffix: str) -> Floats:
    if times is not None:
        return times
    return export_formats.validate_export_times(result, result.select_frame_times(_TARGET_FRAME_COUNT), suffix)


def _write_bytes(path: Path, content: bytes) -> None:
    with storage.replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)
