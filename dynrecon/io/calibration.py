"""The geometry that `load_scan` estimates from the corrected projections."""

import copy
import math
from functools import cached_property
from typing import Any

import numpy as np

from dynrecon.io import scanner
from dynrecon.io.options import ScanOptions, parse_index_range
from dynrecon.io.raw import RawScan
from dynrecon.scans.calibration import angular_range, symmetry
from dynrecon.scans.calibration.alignment import align_views
from dynrecon.scans.calibration.axis import AxisEstimate, estimate_rotation_axis, warn_about_axis
from dynrecon.scans.calibration.resampling import decompose_rotation, map_views, resample_views
from dynrecon.scans.calibration.view_sample import Views as Views
from dynrecon.scans.calibration.view_sample import ViewSample, sample_views
from dynrecon.scans.geometry import ConeBeam, Geometry, VectorBeam
from dynrecon.utils.errors import InputError, format_option_name
from dynrecon.utils.lazy_array import Indices, LazyArray
from dynrecon.utils.validation import validate_choice, validate_float

_MAX_TILT = 45  # degrees
_SAVED_SCAN_FORMAT = "dynrecon scan"


def calibrate_views(
    views: Views,
    raw: RawScan,
    options: ScanOptions,
    full_geometry: Geometry,
    window: scanner.DetectorWindow,
    about: dict[str, Any],
) -> Views:
    """Return `views` with the calibrated geometry, and record the outcome in `raw.notes` and `about`."""
    if isinstance(views.geometry, VectorBeam):
        _reject_calibration_options(options)
        vertical_offset = scanner.compute_vertical_offset(full_geometry, window)
        return views._replace(geometry=scanner.apply_vertical_offset(views.geometry, vertical_offset))
    calibration = _Calibration(views, raw, options, full_geometry, window)
    calibration.orient_frames()
    calibration.resolve_angular_range()
    calibration.align_views()
    calibration.correct_tilt()
    calibration.locate_axis()
    centre_column = (calibration.window.columns.start + calibration.window.columns.stop - 1) / 2
    about["axis_column"] = centre_column - calibration.views.geometry.offset / calibration.full_geometry.pitch[-1]
    calibration.locate_centre_row()
    return calibration.views


def _reject_calibration_options(options: ScanOptions) -> None:
    for name in "axis_tilt", "centre_row":
        if getattr(options, name) is not None:
            raise InputError(f"This scan defines its geometry for each view. Omit {format_option_name(name)}.")
    if options.align not in (None, "off"):
        raise InputError(f"This scan defines its geometry for each view. Omit {format_option_name('align')}.")


class _Calibration:
    """Steps that each may replace `views`, and append a note if they do."""

    def __init__(
        self, views: Views, raw: RawScan, options: ScanOptions, full_geometry: Geometry, window: scanner.DetectorWindow
    ) -> None:
        self.views = views
        self.raw = raw
        self.options = options
        self.full_geometry = full_geometry
        self.window = window
        self.is_saved_scan = raw.format == _SAVED_SCAN_FORMAT  # it loads as it was saved, unless an option is set
        self.tilt = self._get_stated_value("axis_tilt")
        if abs(self.tilt or 0) > _MAX_TILT:
            raise InputError(
                f"{format_option_name('axis_tilt')} is {self.tilt:g} degrees, above the limit of {_MAX_TILT}. "
                f"For an axis along the rows, exchange x and y in {format_option_name('axes')}."
            )
        self.centre_row = self._get_stated_value("centre_row")
        if options.centre_row is not None and not isinstance(full_geometry, ConeBeam):
            raise InputError(f"{format_option_name('centre_row')} requires a cone beam with several rows.")
        if self.centre_row is not None:
            self._crop_geometry()
        self.vertical_offset = scanner.compute_vertical_offset(full_geometry, window, self.centre_row)

    def _get_stated_value(self, name: str) -> float | None:
        """Return the option `name`, or else the file's value."""
        value = getattr(self.options, name)
        return getattr(self.raw, name) if value is None else validate_float(format_option_name(name), value)

    def _crop_geometry(self) -> None:
        """Derive the geometry from the window again. One row of a cone is 2D only in the central plane."""
        geometry = scanner.crop_geometry(self.full_geometry, self.window, self.centre_row)
        shape = (len(self.views.angles), *geometry.detector_shape)
        projections, weights = (_reshape_views(array, shape) for array in (self.views.projections, self.views.weights))
        self._replace_views(projections=projections, weights=weights, geometry=geometry)

    def _replace_views(self, **changes: Any) -> None:
        self.views = self.views._replace(**changes)
        vars(self).pop("sample", None)
        vars(self).pop("axis_estimate", None)

    @cached_property
    def step_view_indices(self) -> Indices | None:
        """In a series, the views of the largest step, because the sample may be remounted between steps."""
        if self.raw.step_indices is None:
            return None
        selection = parse_index_range("views", self.options.views, len(self.raw.frames), allow_step=True)
        step_indices = self.raw.step_indices[np.array(selection)]
        return np.flatnonzero(step_indices == np.bincount(step_indices).argmax())

    @cached_property
    def sample(self) -> ViewSample:
        return sample_views(self.views, self.step_view_indices)

    @cached_property
    def axis_estimate(self) -> AxisEstimate:
        return estimate_rotation_axis(self.sample.sinogram)

    def orient_frames(self) -> None:
        geometry = self.views.geometry
        is_axis_stated = geometry.detector_offset != "auto" or self.tilt is not None or self.centre_row is not None
        if geometry.ndim == 2 or is_axis_stated or not symmetry.is_axis_horizontal(self.sample):
            return
        projections, weights = (
            None if array is None else map_views(array, lambda views, _: views.mT, geometry.detector_shape[::-1])
            for array in (self.views.projections, self.views.weights)
        )
        self._replace_views(projections=projections, weights=weights)
        self.full_geometry, self.window = scanner.transpose_detector(self.full_geometry, self.window)
        self._crop_geometry()
        self.vertical_offset = scanner.compute_vertical_offset(self.full_geometry, self.window)
        self.raw.notes.append(
            "The rotation axis is along the rows of the frames, so the frames are transposed. "
            f"To keep them as they are, set {format_option_name('axis_tilt')} to 0."
        )

    def resolve_angular_range(self) -> None:
        if not self.raw.has_assumed_angles or not angular_range.is_full_rotation(self.sample.sinogram):
            return
        angles = 2 * self.views.angles
        includes_end_point = angular_range.does_last_view_repeat_first(self.sample.sinogram)
        if not includes_end_point:
            angle_step = np.median(np.abs(np.diff(angles))) / _get_view_stride(self.options, len(self.raw.frames))
            angles *= 2 * np.pi / (2 * np.pi + angle_step)
        self._replace_views(angles=angles)
        self.raw.notes.append(
            "The second half of the views mirrors the first, so the angles are changed to a full turn, from 0 to 360 "
            f"degrees, with 360 {'included' if includes_end_point else 'excluded'}."
        )

    def align_views(self) -> None:
        mode = self.options.align or ("off" if self.is_saved_scan else "auto")
        validate_choice(format_option_name("align"), mode, ("auto", "off"))
        if mode == "off":
            return
        aligned_views, descriptions = align_views(self.views, self.sample, is_series=self.raw.step_indices is not None)
        if descriptions:
            self._replace_views(projections=aligned_views.projections, weights=aligned_views.weights)
            self.raw.notes.append(
                f"The views are aligned, because the stage {' and '.join(descriptions)}. "
                f"To keep them as they are, set {format_option_name('align')} to off."
            )

    def correct_tilt(self) -> None:
        geometry = self.views.geometry
        if self.tilt is not None:
            tilt = math.radians(self.tilt)
        elif geometry.ndim == 3 and not self.is_saved_scan:
            tilt = symmetry.estimate_axis_tilt(self.sample, self._get_approximate_offset())
        else:
            return
        if not tilt:
            return
        self.tilt = math.degrees(tilt)
        if geometry.detector_offset != "auto":
            height = scanner.compute_window_height(self.full_geometry, self.window, self.centre_row)
            geometry = geometry.changed(detector_offset=geometry.offset * math.cos(tilt) - height * math.sin(tilt))
        projections, weights = self.views.projections, self.views.weights
        if geometry.ndim == 3 and geometry.detector_shape[0] > 1:
            shears = decompose_rotation(tilt, geometry.detector_shape, geometry.pitch)
            projections, weights = resample_views(projections, weights, shears)
        self._replace_views(projections=projections, weights=weights, geometry=geometry)
        self.raw.notes.append(
            f"The rotation axis is tilted by {math.degrees(tilt):.3g} degrees, and the views are corrected for that. "
            f"To give another angle, set {format_option_name('axis_tilt')}."
        )

    def _get_approximate_offset(self) -> float:
        """Return the detector offset in cells."""
        geometry = self.views.geometry
        if geometry.detector_offset == "auto":
            return self.axis_estimate.best_match_offset
        return geometry.offset / geometry.pitch[-1]

    def locate_axis(self) -> None:
        if self.views.geometry.detector_offset == "auto":
            warn_about_axis(self.axis_estimate)
            self.raw.notes += [self.axis_estimate.note, *self.axis_estimate.warning_messages]
            self.views = self.views._replace(geometry=self.axis_estimate.apply_to_geometry(self.views.geometry))

    def locate_centre_row(self) -> None:
        geometry = self.views.geometry
        if isinstance(geometry, ConeBeam) and self.centre_row is not None and self.tilt:
            shift = geometry.offset * math.tan(math.radians(self.tilt))  # of the central ray, by the views' rotation
            self.vertical_offset += shift if abs(shift) > geometry.pitch[0] / 2 else 0.0
        if isinstance(geometry, ConeBeam) and self.centre_row is None and not self.is_saved_scan:
            assumed_row_offset = -self.vertical_offset / geometry.pitch[0]
            row_offset = symmetry.estimate_centre_row(self.sample, self._get_approximate_offset(), assumed_row_offset)
            if row_offset is not None:
                self.vertical_offset = -row_offset * geometry.pitch[0]
                rows = self.window.rows
                centre_row = (rows.start + rows.stop - 1) / 2 + row_offset * self.window.bin_shape[0]
                self.raw.notes.append(
                    f"The cone's central ray was found at row {centre_row:.1f}, by matching opposite rays. "
                    f"To give another row, set {format_option_name('centre_row')}."
                )
        self.views = self.views._replace(geometry=scanner.apply_vertical_offset(geometry, self.vertical_offset))


def _get_view_stride(options: ScanOptions, view_count: int) -> int:
    return parse_index_range("views", options.views, view_count, allow_step=True).step


def _reshape_views(array: Any, shape: tuple[int, ...]) -> Any:
    if isinstance(array, LazyArray):
        return copy.replace(array, shape=shape)
    return None if array is None else array.reshape(shape)
