"""A scan: line integrals, with an angle and a time for each view."""

import copy
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dynrecon.scans.exposure import Exposure
from dynrecon.scans.geometry import Floats, Geometry, VectorBeam
from dynrecon.scans.metadata import validate_about
from dynrecon.scans.scan_validation import validate_angles, validate_line_integrals, validate_rotation, validate_times
from dynrecon.utils import storage
from dynrecon.utils.errors import InputError
from dynrecon.utils.input_protection import check_not_input, find_backing_files, get_scan_inputs
from dynrecon.utils.lazy_array import LazyArray
from dynrecon.utils.validation import validate_real_array, validate_type, validate_vector

_UNSTORED_RESPONSE_NOTE = "The scan had a detector_response, which is a function and is not stored in its file."


def _validate_sliceable(name: str, values: Any) -> Any:
    """Return `values` unchanged if it has a real NumPy dtype, as on-disk arrays do, and otherwise as a NumPy array."""
    if isinstance(values, np.ma.MaskedArray):
        raise InputError(f"{name} is a masked array. Pass projections.filled(0), with weights=~projections.mask.")
    has_real_dtype = isinstance(getattr(values, "dtype", None), np.dtype) and values.dtype.kind in "biuf"
    return values if has_real_dtype else validate_real_array(name, values)


def iterate_validated_chunks(name: str, values: Any, view_indices: np.ndarray) -> Iterator[np.ndarray]:
    """Yield `values[view_indices]` in chunks. Raise `InputError` for non-finite values and negative weights."""
    for chunk_view_indices in storage.split_indices(view_indices, values.shape):
        chunk = storage.read_rows(values, chunk_view_indices)
        is_finite = np.isfinite(chunk)
        if not is_finite.all():
            row_index, *cell_index = np.argwhere(~is_finite)[0].tolist()
            raise InputError(
                f"{name} contain NaN or infinite values, first in view {chunk_view_indices[row_index]} at cell "
                f"{cell_index}. Replace them with 0, and set the weights of those rays to 0."
            )
        if name == "weights" and chunk.min() < 0:
            raise InputError(f"weights must not be negative, but contain {chunk.min():g}.")
        yield chunk


def _validate_values_in_memory(name: str, values: Any) -> None:
    """Validate an in-memory array. An on-disk array is validated when `reconstruct` first reads it."""
    if type(values) is not np.ndarray:
        return
    chunks = iterate_validated_chunks(name, values, np.arange(len(values)))
    nonzero_chunk_count = sum(chunk.any() for chunk in chunks)
    if name == "weights" and not nonzero_chunk_count:
        raise InputError("The scan is empty: all its weights are 0.")


def _validate_projection_shape(shape: tuple[int, ...], geometry: Geometry) -> None:
    if 0 in shape:
        raise InputError(f"The scan is empty: projections have shape {shape}.")
    if shape[1:] != geometry.detector_shape:
        raise InputError(
            f"projections have shape {shape}, but geometry.cells requires "
            f"(views, {', '.join(map(str, geometry.detector_shape))}). Put the view axis first, or correct cells."
        )


def _validate_weights(weights: Any, expected_shape: tuple[int, ...]) -> Any:
    weights = _validate_sliceable("weights", weights)
    if tuple(weights.shape) != expected_shape:
        raise InputError(
            f"weights have shape {tuple(weights.shape)}, but projections have shape {expected_shape}. "
            "Pass one weight per ray."
        )
    _validate_values_in_memory("weights", weights)
    return weights


def validate_views(angles: Any, times: Any) -> tuple[Floats, Floats]:
    """Return `angles` and `times` as non-empty vectors of equal length."""
    angles = validate_vector("angles", angles)
    times = validate_vector("times", times)
    if len(angles) != len(times):
        raise InputError(f"There are {len(angles)} angles but {len(times)} times. Pass one of each per view.")
    if not len(angles):
        raise InputError("The scan is empty: it has no views.")
    return angles, times


@dataclass(frozen=True, eq=False)
class Scan:
    """Line integrals shaped (views, cells) or (views, rows, columns), with `angles` in radians.

    `times` may have any unit and order, and may repeat. `weights` has one weight per ray; 0 excludes the ray.
    In a fly scan, `exposure` is a view's duration and `sweep` its angular range, by default from the angular speed.
    Apparent degrees and raw counts raise `InputError`, unless `angle_unit` or `line_integrals` is set.
    `about` is metadata: what `load_scan` read and assumed, the unit names, and the user's entries. It is copied and
    converted to JSON types, and an entry that cannot be stored raises `InputError`.
    `detector_response` is a linear torch function, such as a blur, from a tensor of views to the views as recorded.
    """

    projections: Any = field(repr=False)
    angles: Floats = field(repr=False)
    times: Floats = field(repr=False)
    geometry: Geometry
    weights: Any = field(default=None, repr=False)
    exposure: Any = field(default=None, repr=False)
    sweep: Any = field(default=None, repr=False)
    angle_unit: str | None = field(default=None, repr=False, kw_only=True)
    line_integrals: bool = field(default=False, repr=False, kw_only=True)
    about: dict[str, Any] = field(default_factory=dict, repr=False, kw_only=True)
    detector_response: Callable[[Any], Any] | None = field(default=None, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        validate_type("geometry", self.geometry, Geometry, "a ParallelBeam, FanBeam or ConeBeam")
        about = validate_about(self.about)
        projections = _validate_sliceable("projections", self.projections)
        shape = tuple(projections.shape)
        _validate_projection_shape(shape, self.geometry)
        angles, times = validate_views(self.angles, self.times)
        if len(angles) != shape[0]:
            raise InputError(
                f"There are {shape[0]} views in projections, but {len(angles)} angles and times. "
                "Pass one of each per view."
            )
        _validate_values_in_memory("projections", projections)
        weights = None if self.weights is None else _validate_weights(self.weights, shape)
        stated_angles = angles
        angles = validate_angles(stated_angles, times, self.angle_unit, self.geometry)
        if not isinstance(self.geometry, VectorBeam):
            validate_rotation(projections, stated_angles, times, self.angle_unit)
        validate_times(times)
        if not self.line_integrals:
            validate_line_integrals(projections, weights)
        # The angles are now in radians, so a copy of this scan must not convert them again.
        angle_unit = self.angle_unit and "radians"
        vars(self).update(
            projections=projections, angles=angles, times=times, weights=weights, angle_unit=angle_unit, about=about
        )
        self.get_exposure()  # validates exposure and sweep
        if self.detector_response is not None:
            from dynrecon.scans.detector_response import validate_detector_response  # it imports torch

            validate_detector_response(self.detector_response, self.geometry.detector_shape)

    def get_exposure(self) -> Exposure | None:
        """Return the duration and the angular range of each view, or None if the views are instantaneous."""
        return Exposure.from_arguments(self.exposure, self.sweep, self.angles, self.times)

    def select_views(self, view_indices: np.ndarray) -> Scan:
        """Return a scan of the views at the sorted `view_indices`, which are read when needed."""

        def select_rows(array: Any) -> LazyArray:
            shape = (len(view_indices), *array.shape[1:])
            return LazyArray(shape, array.dtype, lambda indices: storage.read_rows(array, view_indices[indices]))

        exposure = self.get_exposure()
        return copy.replace(
            self,
            projections=select_rows(self.projections),
            angles=self.angles[view_indices],
            times=self.times[view_indices],
            weights=None if self.weights is None else select_rows(self.weights),
            exposure=None if exposure is None else exposure.durations[view_indices],
            sweep=None if exposure is None else exposure.sweeps[view_indices],
            angle_unit="radians",
            line_integrals=True,
        )

    def __len__(self) -> int:
        return len(self.angles)

    def save(self, path: storage.PathLike) -> None:
        """Write the scan as HDF5, for `load_scan`. A `detector_response` is not stored, and gives a warning."""
        check_not_input(path, get_scan_inputs(self.about) + find_backing_files(self.projections, self.weights))
        about = self.about
        if self.detector_response is not None:
            warnings.warn(
                f"detector_response is a function, so it is not stored in {path}. "
                "After loading, use copy.replace(scan, detector_response=...).",
                stacklevel=2,
            )
            if _UNSTORED_RESPONSE_NOTE not in (notes := about.get("notes", [])):
                about = about | {"notes": [*notes, _UNSTORED_RESPONSE_NOTE]}
        arrays = {"projections": self.projections, "angles": self.angles, "times": self.times}
        if self.weights is not None:
            arrays["weights"] = self.weights
        if (exposure := self.get_exposure()) is not None:
            arrays["exposure"] = exposure.durations
            arrays["sweep"] = exposure.sweeps
        storage.write_file(path, "scan", {"geometry": self.geometry.to_dict(), "about": about}, arrays)
