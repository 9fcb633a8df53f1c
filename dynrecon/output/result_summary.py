"""The text summary of a result, for the report and for `dynrecon info`."""

from pathlib import PurePath

from dynrecon.objective.terms import Objective
from dynrecon.output.formatting import format_geometry, format_volume
from dynrecon.output.frames import get_unit_names
from dynrecon.result import Result


def summarise_result(result: Result) -> dict[str, str]:
    """Return a line of text for each label. The scan's directory is omitted, because reports are sent to others."""
    settings = result.settings
    times = result.times
    length_unit, time_unit = get_unit_names(result)
    summary = {
        "Scan": _format_scan_file(result),
        "Geometry": format_geometry(result.geometry, length_unit),
        "Volume": format_volume(result.volume, length_unit),
        "Times": f"{len(times)}, from {times[0]:.12g} to {times[-1]:.12g} {time_unit or ''}",
        "Method": str(settings.get("representation", "")),
        "Weights": format_weights(result.objective),
        "Chosen": ", ".join(f"{name} {ensemble_weight:.0%}" for name, ensemble_weight in result.choices.items()),
        **result.findings.to_sentences(),
        "Held-out error": f"{result.held_out_error:.3g}" if result.held_out_error else "",
        "Run": _format_run(result),
    }
    return {label: text.strip() for label, text in summary.items() if text}


def format_weights(objective: Objective) -> str:
    """Return the nonzero weights, including those of the user's terms, and the data term unless it is the default."""
    weights = [*objective.get_explicit_weights().items(), *((term.name, term.weight) for term in objective.terms)]
    entries = [f"{name} {weight:.3g}" for name, weight in weights if weight]
    return ", ".join(entries if objective.data is None else [*entries, repr(objective.data)])


def format_stop_status(result: Result) -> str:
    return f"{result.stop_reason} after {result.history['seconds'][-1]:.0f} s"


def _format_scan_file(result: Result) -> str:
    scan_metadata = result.settings.get("scan", {})
    if "path" not in scan_metadata:
        return ""
    return f"{PurePath(scan_metadata['path']).name} ({scan_metadata.get('format')})"


def _format_run(result: Result) -> str:
    settings = result.settings
    run_settings = ", ".join(f"{name} {settings[name]}" for name in ("effort", "seed", "dynrecon") if name in settings)
    return f"{format_stop_status(result)}; {run_settings}"
