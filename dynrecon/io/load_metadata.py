"""The entries of `Scan.about` that describe a call of `load_scan`."""

from pathlib import Path
from typing import Any

from dynrecon.io import hdf, hdf_links, units
from dynrecon.io.formats import tiff
from dynrecon.io.options import ScanOptions
from dynrecon.io.raw import RawScan, ReferenceGroup
from dynrecon.utils.input_paths import compact_paths

_LOAD_METADATA_KEYS = ("path", "inputs", "format", "options", "stored", "steps", "axis_column", "still_between")
_OBSOLETE_NOTE_TEXT = "takes the sample as still"  # in scans that 0.1.0 saved


def build_metadata(paths: list[str], raw: RawScan, options: ScanOptions) -> dict[str, Any]:
    """Return the initial `Scan.about`. Its "notes" entry is the list `raw.notes`, so it includes later notes."""
    about: dict[str, Any] = {
        "path": paths[0] if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1} more",
        "inputs": compact_paths(_list_input_paths(raw)),
        "format": raw.format,
        "options": options.serialise_explicit_values(),
        "stored": {
            "shape": list(raw.frames.shape),
            "dtype": str(raw.frames.dtype),
            "counts": raw.has_counts(options),
            "flats": _count_frames(raw.flats),
            "darks": _count_frames(raw.darks),
        },
        "length_unit": _get_unit_label(raw.length_unit, options.length_unit),
        "time_unit": units.get_unit_symbol(options.time_unit or raw.time_unit),
        "notes": raw.notes,
    }
    if raw.step_view_counts:
        about["steps"] = [{"path": name, "view_count": count} for name, count in raw.step_view_counts.items()]
    return about


def _count_frames(groups: list[ReferenceGroup]) -> list[int]:
    """Return the frame count of each distinct group. A series repeats groups."""
    return list(map(len, dict.fromkeys(group.frames for group in groups)))


def _get_unit_label(file_unit: str | None, user_unit: str | None) -> str | None:
    """Return the symbol of the scan's length unit. Lengths that are counted in cells have no other unit."""
    return file_unit if file_unit == "cell" else units.get_unit_symbol(user_unit or file_unit)


def _list_input_paths(raw: RawScan) -> list[Path]:
    """Return every file that was read, or that a file which was read refers to."""
    stacks = [raw.frames, *(group.frames for group in raw.flats + raw.darks)]
    paths = dict.fromkeys([*raw.input_paths, *(path for stack in stacks for path in stack.paths)])
    input_paths = []
    for file_path in filter(Path.is_file, paths):
        is_hdf5 = file_path.suffix.lower() not in tiff.SUFFIXES and hdf.is_hdf5(file_path)
        input_paths += hdf_links.list_referenced_files(file_path) if is_hdf5 else [file_path]
    return input_paths


def merge_saved_metadata(saved_about: dict[str, Any], about: dict[str, Any]) -> dict[str, Any]:
    """Add the entries and notes of a saved scan to `about`. Those of an earlier load move to "previous_loads"."""
    merged_about = {key: value for key, value in saved_about.items() if key not in _LOAD_METADATA_KEYS} | about
    if previous_load := {key: saved_about[key] for key in _LOAD_METADATA_KEYS if key in saved_about}:
        merged_about["previous_loads"] = [*saved_about.get("previous_loads", ()), previous_load]
    saved_notes = [
        note
        for note in saved_about.get("notes", ())
        if note not in about["notes"] and _OBSOLETE_NOTE_TEXT not in str(note)
    ]
    return merged_about | {"notes": saved_notes + about["notes"]}
