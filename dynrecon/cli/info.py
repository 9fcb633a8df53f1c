"""`dynrecon info`."""

import textwrap
from typing import Any

import dynrecon as dr
from dynrecon.cli import options
from dynrecon.cli.config import ConfigOption
from dynrecon.cli.console import sanitise_text

_LABEL_WIDTH = 11
_MAX_LINE_WIDTH = 110


@options.add_scan_options
def print_file_info(
    scan_options: dict[str, Any],
    scan: options.ScanArgument,
    config: ConfigOption = None,
    size: options.SizeOption = None,
    pixel_size: options.PixelSizeOption = None,
    centre: options.CentreOption = None,
    shape: options.ShapeOption = None,
) -> None:
    """Print a scan's metadata, the assumptions made and the memory and time required, or a result's settings."""
    from dynrecon.utils import storage

    if len(scan) == 1 and storage.is_file_of_kind(scan[0], "result"):
        from dynrecon.output.result_summary import summarise_result

        result = dr.load_result(scan[0])
        _print_summary(summarise_result(result), result.settings.get("scan", {}).get("notes", []))
    else:
        from dynrecon.cli.option_parsing import resolve_volume
        from dynrecon.cli.scan_summary import summarise_scan

        loaded_scan = dr.load_scan(scan, **scan_options)
        volume = resolve_volume(loaded_scan.geometry.default_volume(), size, pixel_size, centre, shape)
        _print_summary(summarise_scan(loaded_scan, volume), loaded_scan.about["notes"])


def _print_summary(summary: dict[str, str], notes: list[str]) -> None:
    for label, text in summary.items():
        print(f"{label:<{_LABEL_WIDTH}}{sanitise_text(text).strip()}")
    if notes:
        print("\nAssumed or corrected:")
    wrapper = textwrap.TextWrapper(_MAX_LINE_WIDTH, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False)
    for note in notes:
        print(wrapper.fill(sanitise_text(str(note))))
