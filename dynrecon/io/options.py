"""The options of `load_scan`. The CLI derives its options from these, so this module must not import NumPy."""

import dataclasses
import difflib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dynrecon.utils.errors import InputError, format_option_name

_CONFLICTING_OPTIONS = {
    "angles": ("angle_step",),
    "times": ("time_step",),
    "detector_offset": ("axis_column",),
    "static": ("times", "time_step", "views_per_step"),
    "line_integrals": ("counts", "flats", "flats_after", "darks"),
}


def _make_field(cli_type: type, help_text: str) -> Any:
    """Return a field that the CLI parses as `cli_type`. Python callers may also pass arrays, and slices for ranges."""
    default = False if cli_type is bool else None
    return dataclasses.field(default=default, metadata={"kind": cli_type, "help": help_text})


@dataclass(frozen=True, eq=False)
class ScanOptions:
    """Values that complete or override a file's metadata, and the selection of its views and cells."""

    beam: str | None = _make_field(str, "parallel, fan or cone. A source distance implies fan or cone.")
    cell_size: Any = _make_field(float, "The width of a detector cell, before binning.")
    source_origin: float | None = _make_field(float, "The distance from the source to the rotation axis.")
    origin_detector: float | None = _make_field(float, "The distance from the rotation axis to the detector.")
    detector_offset: Any = _make_field(str, "The offset of the detector's centre along its columns, or auto.")
    axis_column: float | None = _make_field(float, "The file's column, from 0, onto which the rotation axis projects.")
    axis_tilt: float | None = _make_field(float, "The angle in degrees between the rotation axis and the columns.")
    centre_row: float | None = _make_field(float, "The file's row, from 0, that a cone's central ray meets.")
    align: str | None = _make_field(str, "auto or off: the alignment of views on a stage that jitters or drifts.")
    length_unit: str | None = _make_field(str, "The unit of lengths, such as mm. The file's are converted to it.")

    angles: Any = _make_field(Path, "A text table of angles, or of angles and times, or a .npy file.")
    angle_step: float | None = _make_field(float, "The angle between views, by default in degrees.")
    angle_unit: str | None = _make_field(str, "degrees or radians.")
    reverse: bool = _make_field(bool, "Negate the angles, for a scanner that rotates in the opposite direction.")
    times: Any = _make_field(Path, "A text table of times, or a .npy file.")
    time_step: float | None = _make_field(float, "The time between views, or between steps.")
    time_unit: str | None = _make_field(str, "The unit of times, such as s. The file's are converted to it.")
    exposure: float | None = _make_field(float, "For a fly scan: the duration of a view, in the unit of the times.")
    sweep: float | None = _make_field(float, "The rotation during a view, in radians. Default: from the angular speed.")
    views_per_step: int | None = _make_field(int, "Assign one time to each group of this many consecutive views.")
    static: bool = _make_field(bool, "Assign one time to all views, for a sample that does not change.")
    conditions: Any = _make_field(Path, "A table of load, temperature or the like against time, for the report.")
    table_columns: str | None = _make_field(str, "The role of each column in the angle table, such as skip,time,angle.")
    table_rows: Any = _make_field(str, "The tables' data rows that belong to projections, such as 10:101.")
    decimal: str | None = _make_field(str, "The tables' decimal mark: point or comma.")

    flats: Any = _make_field(str, "Images of the open beam (a file, directory or pattern), or a constant intensity.")
    flats_after: Any = _make_field(str, "Flats acquired after the scan. The two sets are interpolated in time.")
    darks: Any = _make_field(str, "Images without the beam, or a constant intensity.")
    counts: bool = _make_field(
        bool, "The values are counts. Without flats, the brightest cells estimate the open beam."
    )
    line_integrals: bool = _make_field(bool, "The values are line integrals, even if they resemble counts.")
    keep_drift: bool = _make_field(bool, "Do not correct flux drift, which is measured in the air beside the sample.")
    rings: int | None = _make_field(int, "Remove stripes up to this many cells wide, which cause ring artefacts.")
    beam_hardening: Any = _make_field(str, "auto, or a polynomial's coefficients from the linear one, such as 1,0.2.")
    delta_beta: float | None = _make_field(float, "The ratio delta/beta for Paganin's phase retrieval.")
    energy: float | None = _make_field(float, "The photon energy in keV, for phase retrieval.")
    propagation: float | None = _make_field(float, "The distance from the sample to the detector, for phase retrieval.")

    views: Any = _make_field(str, "The projections to use, as start:stop:step.")
    rows: Any = _make_field(str, "The detector rows to use, as start:stop. One row gives a 2D scan.")
    columns: Any = _make_field(str, "The detector columns to use, as start:stop.")
    binning: int | None = _make_field(int, "Average this many cells along each axis of the detector.")

    axes: str | None = _make_field(str, "The order of the stored axes, from time, theta, y and x, such as y:theta:x.")
    data_path: str | None = _make_field(str, "The path of the frames inside an HDF5, .npz or .mat file.")
    angles_path: str | None = _make_field(str, "The path of the angles inside the file.")
    times_path: str | None = _make_field(str, "The path of the time stamps inside the file.")
    keys_path: str | None = _make_field(str, "The path of image_key (0 projection, 1 flat, 2 dark) inside the file.")
    flats_path: str | None = _make_field(str, "The path of the flats inside the file.")
    darks_path: str | None = _make_field(str, "The path of the darks inside the file.")

    def __post_init__(self) -> None:
        explicit_values = self.get_explicit_values()
        for name, other_names in _CONFLICTING_OPTIONS.items():
            conflicts = [other_name for other_name in other_names if other_name in explicit_values]
            if name in explicit_values and conflicts:
                raise InputError(
                    f"{format_option_name(name)} and {format_option_name(conflicts[0])} contradict each other. "
                    "Set only one."
                )
        for name, value in explicit_values.items():
            if name.endswith(("_path", "_unit")) and not isinstance(value, str):
                raise InputError(f"{format_option_name(name)} must be a string, not {type(value).__name__}.")

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> ScanOptions:
        validate_option_names(values, [field.name for field in dataclasses.fields(cls)], "load_scan")
        return cls(**values)

    def get_explicit_values(self) -> dict[str, Any]:
        """Return the options that the user set."""
        return {name: value for name, value in vars(self).items() if value is not None and value is not False}

    def list_paths(self) -> list[Path]:
        """Return the files, directories and patterns that the options name."""
        values = (self.angles, self.times, self.conditions, self.flats, self.flats_after, self.darks)
        return [Path(value) for value in values if isinstance(value, str | os.PathLike)]

    def serialise_explicit_values(self) -> dict[str, Any]:
        """Return the options that the user set as JSON-compatible values, for a result's settings."""
        return {name: _serialise_value(value) for name, value in self.get_explicit_values().items()}


def _serialise_value(value: Any) -> Any:
    if getattr(value, "shape", None) == ():
        return value.item()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, slice):
        return ":".join("" if bound is None else str(bound) for bound in (value.start, value.stop, value.step))
    return value if isinstance(value, str | int | float) else f"<{type(value).__name__} given in Python>"


def validate_option_names(values: dict[str, Any], valid_names: list[str], source_name: str) -> None:
    """Raise `InputError` if a key of `values` is not in `valid_names`. The message suggests the closest name."""
    unknown_names = values.keys() - set(valid_names)
    if not unknown_names:
        return
    name = min(unknown_names)
    close_matches = difflib.get_close_matches(name, valid_names, n=1)
    error_hint = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
    raise InputError(f"{source_name} has no option {name!r}.{error_hint}")


def parse_index_range(option_name: str, value: Any, size: int, *, allow_step: bool = False) -> range:
    """Return the indices of `range(size)` that `value` selects: a slice, an index, a string such as "10:20" or None."""
    option = format_option_name(option_name)
    syntax_message = f"{option} must be an index or start:stop, such as 10:20, not {value!r}."
    fields = [value.start, value.stop, value.step] if isinstance(value, slice) else str(value).split(":")
    try:
        bounds = [None if field in (None, "", "None") else int(field) for field in fields]
    except (ValueError, TypeError) as error:
        raise InputError(syntax_message) from error
    if len(bounds) > 3 or bounds[2:] == [0]:
        raise InputError(syntax_message)
    if len(bounds) == 1 and bounds[0] is not None:
        bounds = [bounds[0], bounds[0] + 1 or None]  # the index -1 has no stop
    indices = range(size)[slice(*bounds)]
    if not indices or any(bound is not None and abs(bound) > size for bound in bounds[:2]):
        raise InputError(f"{option} is {value}, but there are {size} to select from, indexed from 0.")
    if indices.step < 0 or (indices.step > 1 and not allow_step):
        raise InputError(f"{option} cannot have a step of {indices.step}.")
    return indices
