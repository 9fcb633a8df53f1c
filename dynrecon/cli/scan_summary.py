"""The text summary of a scan, for `dynrecon info`."""

from typing import Any

import numpy as np

from dynrecon.cli import resource_estimates
from dynrecon.output.formatting import format_dimensions, format_geometry, format_volume
from dynrecon.problem import frame_selection, size_estimates
from dynrecon.scans.geometry import Floats, Volume
from dynrecon.scans.scan import Scan
from dynrecon.utils.disk_space import format_byte_count

_SECONDS_PER_DURATION_UNIT = {"days": 86400, "h": 3600, "min": 60}


def summarise_scan(scan: Scan, volume: Volume) -> dict[str, str]:
    """Return a line of text for each label, for a scan from `load_scan` that is to be reconstructed on `volume`."""
    metadata = scan.about
    times = np.unique(scan.times)
    angles_in_degrees = np.degrees(scan.angles)
    summary = {
        "File": f"{metadata['path']} ({metadata['format']})",
        "Stored": _format_stored_data(metadata["stored"]),
        "Steps": _format_steps(metadata.get("steps", [])),
        "Used": f"{len(scan)} views, in {scan.geometry.ndim}D",
        "Geometry": format_geometry(scan.geometry, metadata["length_unit"]),
        "Axis": f"at column {metadata['axis_column']:.2f} of the file" if "axis_column" in metadata else "",
        "Angles": f"{angles_in_degrees.min():.6g} to {angles_in_degrees.max():.6g} degrees",
        "Times": f"{len(times)} distinct, from {times[0]:.15g} to {times[-1]:.15g} {metadata['time_unit'] or ''}",
        "Conditions": ", ".join(metadata.get("conditions", {}).get("columns", ())),
        "Volume": format_volume(volume, metadata["length_unit"]),
        "Memory": _format_memory_estimate(scan, volume),
        "Duration": _format_duration_estimate(scan, volume),
        "Result": _format_result_size(times, volume, len(scan)),
    }
    return {label: text for label, text in summary.items() if text}


def _format_stored_data(stored_data: dict[str, Any]) -> str:
    layout = f"{format_dimensions(stored_data['shape'])} (views, rows, columns), {stored_data['dtype']}"
    if not stored_data["counts"]:
        return f"{layout} line integrals"
    flat_counts = stored_data["flats"]
    dark_count = sum(stored_data["darks"])
    return f"{layout} counts; {sum(flat_counts)} flats in {len(flat_counts)} set(s), {dark_count} darks"


def _format_steps(steps: list[dict[str, Any]]) -> str:
    if not steps:
        return ""
    view_counts = sorted({step["view_count"] for step in steps})
    view_range = str(view_counts[0]) if len(view_counts) == 1 else f"{view_counts[0]} to {view_counts[-1]}"
    return f"{len(steps)} of {view_range} views, from {steps[0]['path']} to {steps[-1]['path']}"


def _format_memory_estimate(scan: Scan, volume: Volume) -> str:
    estimate = resource_estimates.estimate_memory(scan, volume)
    projection_bytes = resource_estimates.get_projection_bytes(scan)
    return (
        f"about {format_byte_count(estimate.template_bytes)} for the default method, "
        f"{format_byte_count(estimate.network_bytes)} for the networks, "
        f"or {format_byte_count(estimate.grid_bytes)} for the grid; "
        f"projections take {format_byte_count(projection_bytes)}"
    )


def _format_duration_estimate(scan: Scan, volume: Volume) -> str:
    thread_count = resource_estimates.get_thread_count()
    seconds = resource_estimates.estimate_template_seconds(scan, volume, thread_count)
    return f"about {_format_duration(seconds)} for the default method, on {thread_count} CPU thread(s)"


def _format_duration(seconds: float) -> str:
    for unit, unit_seconds in _SECONDS_PER_DURATION_UNIT.items():
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return f"{max(1, seconds):.0f} s"


def _format_result_size(times: Floats, volume: Volume, view_count: int) -> str:
    frame_count = len(frame_selection.get_stored_times(times, volume, view_count))
    stored_volume = frame_selection.get_stored_volume(volume, frame_count)
    byte_count = frame_count * size_estimates.get_frame_bytes(stored_volume)
    return f"about {format_byte_count(byte_count)} on disk, with {frame_count} frame(s)"
