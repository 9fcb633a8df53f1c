"""The HTML report of a result: one self-contained file that makes no network requests."""

import html
import math
from pathlib import PurePath

import jinja2
import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from dynrecon.measurements.regions import validate_labels
from dynrecon.output import curves, frames
from dynrecon.output import report_viewer as viewer
from dynrecon.output.arrow_field import ARROWS_PER_WIDTH, sample_arrow_field
from dynrecon.output.colour_scale import OVERLAY_OPACITY, validate_range
from dynrecon.output.conditions import format_condition, interpolate_conditions
from dynrecon.output.encoding import encode_figure_url
from dynrecon.output.overlay import Overlay, format_unit
from dynrecon.output.quantities import FrameRequest, get_quantity
from dynrecon.output.report_viewer import Json, Layout
from dynrecon.output.residual import compute_residual_sinogram, plot_residual
from dynrecon.output.result_summary import summarise_result
from dynrecon.output.summary import plot_convergence
from dynrecon.problem.frame_selection import subsample_values
from dynrecon.result import Result
from dynrecon.scans.geometry import Floats, Volume
from dynrecon.scans.scan import Scan

_MAX_PIXEL_COUNT = 1 << 25  # in all frames together
_TARGET_PIXEL_COUNT = 1 << 22  # it sets the default frame count, within the bounds below, and a notebook's size
_MAX_STEP_COUNT = 300  # each time step has a frame, up to this number
_MAX_NOTEBOOK_FRAME_COUNT = 12
_CONDITION_DIGIT_COUNT = 6
_MAX_CURVE_VOXEL_COUNT = 1 << 29  # at all times together, but _MIN_CURVE_TIME_COUNT takes precedence
_MIN_CURVE_TIME_COUNT = 5
# By ndim. Each time of a strain or a curve has an error estimate, which renders the whole volume.
_FRAME_COUNT_RANGE = {2: (20, 100), 3: (12, 24)}
_MAX_STRAIN_TIME_COUNT = {2: 6, 3: 3}
_MAX_CURVE_TIME_COUNT = {2: 16, 3: 8}
_MAX_SAMPLE_SIZE = {2: 256, 3: 64}  # pixels across, for the curves of the whole sample
_MAX_EVENT_SIZE = {2: 512, 3: 96}


def render_report(
    result: Result,
    scan: Scan | None = None,
    times: Floats | None = None,
    *,
    volume: Volume | None = None,
    labels: ArrayLike | None = None,
    grey_range: ArrayLike | None = None,
    gauge_length: float | None = None,
) -> str:
    """Return the HTML document. It includes the residual sinogram unless `scan` is None.

    The strain starts at `times[0]`. So do the curves, of `labels` on `volume` or else of the whole sample.
    """
    volume = result.resolve_volume(volume)
    grey_limits = validate_range("grey_range", grey_range)
    if labels is not None:
        validate_labels(labels, volume)
    if times is None:
        pixel_count = viewer.plan_layout(volume, 1, _MAX_PIXEL_COUNT).count_pixels()
        frame_count = np.clip(_TARGET_PIXEL_COUNT // pixel_count, *_FRAME_COUNT_RANGE[volume.ndim])
        times = subsample_values(result.select_frame_times(int(frame_count)), _MAX_STEP_COUNT)
    layout = viewer.plan_layout(volume, len(times), _MAX_PIXEL_COUNT)
    context = _describe_result(result, layout, times, grey_limits)
    has_motion = context["arrows"] is not None
    if has_motion:
        context["overlays"] += _describe_strains(result, layout, times, gauge_length)
    if result.findings.has_change and result.findings.is_dynamic:
        overlay, context["histogram_url"] = _describe_events(result, layout, len(times))
        context["overlays"].append(overlay)
    if len(result.times) > 1:
        context["curves"] = _describe_curves(result, volume, times, labels, has_motion)
    if scan is not None:
        measured, residual = compute_residual_sinogram(result, scan)
        context["residual_url"] = encode_figure_url(plot_residual(measured, residual, result.noise))
    return _load_template().render(context)


def render_notebook_view(result: Result) -> str:
    """Return a short report, in an iframe that isolates its script and styles from the notebook."""
    times = subsample_values(result.select_frame_times(_MAX_NOTEBOOK_FRAME_COUNT), _MAX_NOTEBOOK_FRAME_COUNT)
    layout = viewer.plan_layout(result.volume, len(times), _TARGET_PIXEL_COUNT)
    document = html.escape(_load_template().render(_describe_result(result, layout, times)))
    return f'<iframe sandbox="allow-scripts" srcdoc="{document}" style="width:100%;height:720px;border:0"></iframe>'


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(loader=jinja2.PackageLoader("dynrecon", "output"), autoescape=True)
    return environment.get_template("report.html")


def _describe_result(
    result: Result, layout: Layout, times: Floats, grey_limits: tuple[float, float] | None = None
) -> Json:
    """Return the template's variables for the frames, the motion and the run. The last image is at the scan's start."""
    scan_metadata = result.settings.get("scan", {})
    time_labels = [frames.format_time_label(result, time) for time in times]
    conditions = {
        name: [format_condition(value, _CONDITION_DIGIT_COUNT) for value in values]
        for name, values in interpolate_conditions(result, times).items()
    }
    image = viewer.encode_images(result, layout, np.append(times, result.units.start), grey_limits)
    arrow_field = sample_arrow_field(result, times, layout.volume, layout.slice_count)
    speed_unit = format_unit(get_quantity("velocity"), result)
    convergence_figure = Figure(figsize=(11, 3.2), layout="constrained")
    plot_convergence(convergence_figure.subplots(), result)
    return {
        "title": PurePath(scan_metadata.get("path", "Reconstruction")).name,
        "frame_labels": [_append_conditions(label, conditions, index) for index, label in enumerate(time_labels)],
        "planes": viewer.describe_planes(result, layout),
        "image": image,
        "arrows": arrow_field and viewer.encode_arrows(arrow_field),
        "arrows_per_width": ARROWS_PER_WIDTH,
        "reference_speed": arrow_field and f"{arrow_field.reference_speed:.3g} {speed_unit}",
        "overlays": [],
        "overlay_opacity": OVERLAY_OPACITY,
        "convergence_url": encode_figure_url(convergence_figure),
        "time_labels": time_labels,
        "conditions": conditions,
        "summary": summarise_result(result),
        "notes": scan_metadata.get("notes", []),
    }


def _append_conditions(time_label: str, conditions: dict[str, list[str]], frame_index: int) -> str:
    entries = [f"{name} = {values[frame_index]}" for name, values in conditions.items() if values[frame_index]]
    return ", ".join([time_label, *entries])


def _describe_strains(result: Result, layout: Layout, times: Floats, gauge_length: float | None) -> list[Json]:
    """Return the overlays of the strain from `times[0]` to a few of the others. A frame shows the nearest of these."""
    end_times = subsample_values(times, 1 + _MAX_STRAIN_TIME_COUNT[layout.volume.ndim])[1:]
    if not len(end_times):
        return []
    start_time = float(times[0])
    timing = {
        "backgroundIndex": 0,
        "indices": abs(times[:, None] - end_times).argmin(1).tolist(),
        "captions": [
            f"{frames.format_time_label(result, start_time, time)}, over the image at the first of these times."
            for time in end_times
        ],
    }
    return [layer | timing for layer in viewer.encode_strains(result, layout, start_time, end_times, gauge_length)]


def _describe_events(result: Result, layout: Layout, frame_count: int) -> tuple[Json, str]:
    """Return the overlay of the change times, and the URL of their histogram."""
    volume = layout.volume.limit_size(_MAX_EVENT_SIZE[layout.volume.ndim])
    overlay = Overlay.select("change_times", volume.ndim)
    request = FrameRequest(result, result.units.start, result.units.start, volume)
    change_times = overlay.render(request)
    scale = overlay.create_scale([request], [change_times])
    timing = {
        "backgroundIndex": frame_count,
        "indices": [0] * frame_count,
        "captions": ["When the material changes in place, over the image at the start of the scan."],
    }
    histogram = curves.plot_change_histogram(result, change_times, volume.pixel_size, scale)
    layer = viewer.encode_map(layout, change_times, volume, scale, overlay.format_label(request))
    return layer | timing, encode_figure_url(histogram)


def _describe_curves(
    result: Result, volume: Volume, times: Floats, labels: ArrayLike | None, has_motion: bool
) -> Json | None:
    """Return the plot of the curves and what it shows, or None if there is no material to follow."""
    has_labels = labels is not None
    if labels is None:
        volume = volume.limit_size(_MAX_SAMPLE_SIZE[volume.ndim])
        labels = curves.label_sample(result, times[0], volume)
        if not labels.any():
            return None
    _, max_frame_count = _FRAME_COUNT_RANGE[volume.ndim]
    time_count = max_frame_count if result.findings.cycle_rate else _MAX_CURVE_TIME_COUNT[volume.ndim]
    time_count = min(time_count, max(_MIN_CURVE_TIME_COUNT, _MAX_CURVE_VOXEL_COUNT // math.prod(result.volume.shape)))
    region_curves = result.measure_regions(labels, subsample_values(times, time_count), volume)
    return {
        "url": encode_figure_url(curves.plot_curves(result, region_curves, has_motion)),
        "has_labels": has_labels,
        "region_count": len(region_curves.labels),
        "max_region_count": curves.MAX_CURVE_COUNT,
        "is_masked": has_motion and not region_curves.is_valid.all(),
    }
