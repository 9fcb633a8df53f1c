"""The note on a preview that was fitted below the requested resolution."""

from dynrecon.output.formatting import format_volume
from dynrecon.output.frames import get_unit_names
from dynrecon.result import Result


def format_preview_notes(result: Result) -> list[str]:
    """Return a note if `result` is a finished preview that was fitted below the resolution of its volume."""
    effort = result.settings["effort"]
    domain_size = max(result.domain.shape)
    fitted_size = round(result.settings.get("resolution", domain_size))
    if effort >= 1 or not result.stop_reason.finished or fitted_size >= domain_size:
        return []
    fitted_volume = result.volume.resampled(max(1, round(max(result.volume.shape) * fitted_size / domain_size)))
    length_unit, _ = get_unit_names(result)
    return [
        f"At --effort {effort:g}, the image was fitted on {format_volume(fitted_volume, length_unit)}, "
        f"and is interpolated to {format_volume(result.volume, length_unit)}."
    ]
