"""The interface of the format readers: the `RawScan` that they return."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from dynrecon.io.options import ScanOptions
from dynrecon.io.stack import FrameStack
from dynrecon.scans.geometry import Floats
from dynrecon.utils.errors import InputError
from dynrecon.utils.lazy_array import Indices

# A "clock" may have any defect, a "table" of numbers may repeat a time on purpose, an "array" may have any order, and
# "saved" times have been repaired already. Unix times in a table or an array come from a clock.
type TimeSource = Literal["clock", "table", "array", "saved"]


class ReferenceGroup(NamedTuple):
    """Flats or darks that were acquired consecutively."""

    time: float  # on the scale of `RawScan.interpolation_times`
    frames: FrameStack


@dataclass
class RawScan:
    """The contents of a file, before corrections are applied."""

    format: str
    frames: FrameStack  # projections only
    angles: Floats | None = None
    angle_unit: str | None = None  # as the file states it
    default_angle_unit: str | None = None  # the format's convention, used if the unit is neither stated nor inferable
    has_assumed_angles: bool = False  # whether `angles` are the format's default of a half turn, and were not given
    has_validated_angles: bool = False  # whether `angles` are known to be valid, and in radians
    times: Floats | None = None
    time_unit: str | None = None
    time_source: TimeSource = "clock"
    start_time: float | None = None  # the Unix time of the scan's start, from which relative `times` are counted
    geometry: dict[str, Any] = field(default_factory=dict)  # the fields of `Geometry.to_dict` that the file defines
    length_unit: str | None = None
    energy: float | None = None  # keV
    propagation: float | None = None  # from the sample to the detector, in `length_unit`
    centre_row: float | None = None  # the row, from 0, that a cone's central ray meets
    axis_tilt: float | None = None  # degrees, as in `ScanOptions`
    has_line_integrals: bool = False  # whether the format specifies line integrals
    has_raw_counts: bool = False  # whether the format specifies counts, even without flats
    flip_rows: bool = False  # whether all frames, flats and darks are stored upside down
    flip_columns: bool = False
    flats: list[ReferenceGroup] = field(default_factory=list)
    darks: list[ReferenceGroup] = field(default_factory=list)
    interpolation_times: Floats | None = None  # of each projection, for flats and darks; defaults to its index
    step_indices: Indices | None = None  # in a series, the scan that each projection comes from; non-decreasing
    weights: FrameStack | None = None
    exposure_arrays: dict[str, Floats] = field(default_factory=dict)  # "exposure" and "sweep", for each projection
    table_path: Path | None = None  # a table of angles in the frames' directory
    file_names: list[str] = field(default_factory=list)  # of the files that contain the frames
    file_view_counts: list[int] = field(default_factory=list)  # of each of those files
    step_view_counts: dict[str, int] = field(default_factory=dict)  # in a series, by the name of each scan
    acquisition_indices: Indices | None = None  # of each projection, if the files of some are missing
    data_path: str | None = None  # of the frames inside an HDF5 file
    input_paths: list[Path] = field(default_factory=list)  # the files read, other than the `paths` of the frame stacks
    about: dict[str, Any] = field(default_factory=dict)  # the `Scan.about` of a saved scan
    notes: list[str] = field(default_factory=list)

    def has_counts(self, options: ScanOptions) -> bool:
        """Return whether the frames are photon counts, which need flat-field correction."""
        return options.counts or ((bool(self.flats) or self.has_raw_counts) and not options.line_integrals)

    def validate_weights_shape(self) -> None:
        """Require one frame of weights for each view. A detector axis of length 1 is broadcast."""
        if self.weights is None:
            return
        size_pairs = zip(self.weights.shape, self.frames.shape, strict=True)
        if len(self.weights) != len(self.frames) or any(actual not in (1, expected) for actual, expected in size_pairs):
            raise InputError(f"The weights have shape {self.weights.shape}, but the projections {self.frames.shape}.")

    def get_step_indices(self) -> Indices:
        """Return each projection's scan in a series, or its index along the file's time axis."""
        if self.step_indices is not None:
            return self.step_indices
        return np.arange(len(self.frames)) // (len(self.frames) // self.frames.time_step_count)

    def get_acquisition_indices(self) -> Indices:
        """Return each projection's index among all that were acquired, including those whose files are missing."""
        return np.arange(len(self.frames)) if self.acquisition_indices is None else self.acquisition_indices

    def apply_flips(self) -> None:
        """Reverse the detector axes that `flip_rows` and `flip_columns` name, in every frame stack."""
        flips = (self.flip_rows, self.flip_columns)
        self.frames = self.frames.flip_axes(*flips)
        self.weights = self.weights and self.weights.flip_axes(*flips)
        flipped_stacks = {frames: frames.flip_axes(*flips) for _, frames in self.flats + self.darks}  # groups may share
        self.flats = [ReferenceGroup(time, flipped_stacks[frames]) for time, frames in self.flats]
        self.darks = [ReferenceGroup(time, flipped_stacks[frames]) for time, frames in self.darks]
        self.flip_rows = False
        self.flip_columns = False
