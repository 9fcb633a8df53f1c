"""Estimation of the rotation axis and the rotation direction, from conjugate rays and centroids."""

import copy
import logging
import warnings
from typing import NamedTuple

import numpy as np

from dynrecon.scans.calibration.centroid import (
    CentroidEstimate,
    can_drift_explain_offset,
    estimate_offset_from_centroids,
)
from dynrecon.scans.calibration.conjugate_rays import ConjugateRays
from dynrecon.scans.calibration.fan_geometry import estimate_focal_length_factor, is_rotation_reversed
from dynrecon.scans.calibration.sinogram import Sinogram
from dynrecon.scans.calibration.symmetry import estimate_axis_tilt, is_axis_horizontal
from dynrecon.scans.calibration.view_sample import Views, ViewSample, sample_views
from dynrecon.scans.geometry import Geometry, VectorBeam
from dynrecon.scans.scan import Scan
from dynrecon.utils.errors import ScanWarning, format_option_name
from dynrecon.utils.validation import validate_type

_MIN_OFFSET = 0.25  # cells; a smaller estimate is replaced by 0
_MAX_OFFSET_ERROR = 1.0  # cells; a larger error in the user's detector_offset gives a warning
_MAX_STEP_DISCREPANCY = 0.5  # cells, between the offsets from one time step and from all views
_MAX_RIGID_MISMATCH = 0.15  # below this, the sample has the same shape in conjugate views
_MIN_MISMATCH_RATIO = 1.3  # of the mismatch at offset 0 to that at the best offset
REVERSED_ROTATION_MESSAGE = (
    "Opposite rays match much better if the scanner turns the other way. A reversed rotation direction doubles edges. "
    f"Negate the angles, or read the file with {format_option_name('reverse')}."
)


class AxisEstimate(NamedTuple):
    offset: float | None  # in cells; None if the data do not determine it
    reason: str  # completes the sentence in `note`
    is_unambiguous: bool = False  # whether no motion of the sample could explain the offset
    best_match_offset: float = 0.0  # of conjugate rays, however weak the evidence
    warning_messages: tuple[str, ...] = ()  # about the rotation direction and the distances

    def apply_to_geometry(self, geometry: Geometry) -> Geometry:
        """Return `geometry` with the estimated `detector_offset`, or with 0 if it is undetermined."""
        return geometry.changed(detector_offset=(self.offset or 0.0) * geometry.pitch[-1])

    @property
    def note(self) -> str:
        if self.offset is None:
            return (
                f"The rotation axis is kept at the detector's centre, because {self.reason}. "
                f"If it is elsewhere, set {format_option_name('detector_offset')}."
            )
        return f"The rotation axis was found {self.reason}."


def estimate_rotation_axis(sinogram: Sinogram) -> AxisEstimate:
    """Estimate the detector offset and the rotation direction. A non-zero offset requires significant evidence.

    A sample that is shifted between time steps can imitate an offset, so the largest step overrules the whole scan.
    """
    estimate = _estimate_from_all_views(sinogram)
    if estimate.offset == 0 or not sinogram.has_sufficient_data:
        return estimate
    step = sinogram.select_largest_step()
    if len(step.times) == len(sinogram.times) or (step_estimate := _estimate_from_all_views(step)).offset is None:
        return estimate
    is_confirmed = estimate.offset is not None and abs(estimate.offset - step_estimate.offset) < _MAX_STEP_DISCREPANCY
    return estimate if is_confirmed else step_estimate


def _estimate_from_all_views(sinogram: Sinogram) -> AxisEstimate:
    if not sinogram.has_sufficient_data:
        return AxisEstimate(None, "the scan has too few angles or columns, or no contrast")
    if not sinogram.has_conjugate_rays:
        degrees = np.degrees(sinogram.angular_range)
        return AxisEstimate(None, f"the views cover only {degrees:.0f} degrees, which does not determine it")
    rays = ConjugateRays(sinogram)
    ray_offset = rays.find_best_offset()
    is_reversed = False
    if not sinogram.is_parallel:
        reversed_rays = ConjugateRays(sinogram, direction=-1)
        reversed_offset = reversed_rays.find_best_offset()
        is_reversed = is_rotation_reversed(rays, ray_offset, reversed_offset)
        if is_reversed:
            rays = reversed_rays
            ray_offset = reversed_offset
    estimate = _combine_estimates(rays, ray_offset, estimate_offset_from_centroids(sinogram))
    directed_sinogram = copy.replace(sinogram, angles=rays.direction * sinogram.angles)
    may_drift = sinogram.is_half_rotation and np.ptp(sinogram.times) > 0
    if estimate.offset and may_drift and can_drift_explain_offset(directed_sinogram, estimate.offset):
        reason = f"the data cannot tell an offset of {estimate.offset:g} cells from a drift of the sample"
        estimate = AxisEstimate(None, reason)
    warning_messages = [REVERSED_ROTATION_MESSAGE] if is_reversed else []
    if not sinogram.is_parallel and (factor := estimate_focal_length_factor(rays, ray_offset)) != 1:
        warning_messages.append(
            f"Opposite rays match much better if the source is about {factor:.2g} times as far from the detector. "
            "Check source_origin and origin_detector, which are both measured from the rotation axis, and that "
            "cell_size is measured at the detector, in the same unit."
        )
    return estimate._replace(best_match_offset=ray_offset, warning_messages=tuple(warning_messages))


def _combine_estimates(rays: ConjugateRays, ray_offset: float, centroid: CentroidEstimate | None) -> AxisEstimate:
    """Select the offset from conjugate rays, the offset from centroids, or neither."""
    mismatch = rays.compute_mismatch(ray_offset)
    centred_mismatch = rays.compute_mismatch(0)
    is_half_rotation = rays.sinogram.is_half_rotation
    # Blurring reduces a mismatch from noise. It increases one from a static background, if a moving part was matched.
    blurred_mismatch = ConjugateRays(rays.sinogram, rays.direction, blur=3).compute_mismatch(ray_offset)
    max_blurred_mismatch = (0.5 if is_half_rotation else 1) * mismatch + 0.01
    is_rigid = min(mismatch, 3 * blurred_mismatch) < _MAX_RIGID_MISMATCH and blurred_mismatch < max_blurred_mismatch

    ray_reason = "by matching opposite rays"
    if is_half_rotation and centroid is None:
        ray_reason += ". In a half rotation of a sample wider than the detector, a drift would give the same data"
    ray_estimate = AxisEstimate(
        _round_offset(ray_offset) if centred_mismatch > _MIN_MISMATCH_RATIO * mismatch else 0.0,
        ray_reason,
        is_unambiguous=is_rigid and not is_half_rotation,
    )
    if centroid is None:
        has_distinct_minimum = mismatch < 0.4 and centred_mismatch > 2 * mismatch + 0.2
        if is_rigid or (has_distinct_minimum and not is_half_rotation):
            return ray_estimate
        return AxisEstimate(None, "the sample is wider than the detector, and its opposite views do not match")

    offset_difference = abs(ray_offset - centroid.offset)
    are_consistent = offset_difference < centroid.error_bound + 1
    are_rays_preferred = mismatch < 0.05 or centroid.error_bound > 0.3
    is_significant = abs(centroid.offset) > 2 * centroid.error_bound
    is_static = centroid.centroid_residual < 0.04 * abs(ray_offset) and offset_difference < 0.2 + 0.15 * abs(ray_offset)
    is_drift_excluded = is_significant or is_static or not is_half_rotation
    if is_rigid and are_consistent and are_rays_preferred and is_drift_excluded:
        return ray_estimate

    centroid_reason = "as the position that requires the least motion of the sample"
    if is_significant and rays.compute_mismatch(centroid.offset) < centred_mismatch:
        return AxisEstimate(_round_offset(centroid.offset), centroid_reason, is_unambiguous=not is_half_rotation)
    if abs(centroid.offset) + centroid.error_bound < 1 or (is_rigid and abs(ray_offset) < _MIN_OFFSET):
        return AxisEstimate(0.0, centroid_reason)
    return AxisEstimate(None, "the data cannot tell an offset from the sample's motion")


def _round_offset(offset: float) -> float:
    return round(offset, 2) if abs(offset) >= _MIN_OFFSET else 0.0


def _sample_scan(scan: Scan) -> ViewSample:
    return sample_views(Views(scan.projections, scan.angles, scan.times, scan.geometry, scan.weights))


def _warn_about_orientation(sample: ViewSample, offset: float) -> None:
    """Warn if the axis is not along the columns, which only `load_scan` corrects."""
    if is_axis_horizontal(sample):
        message = "The rotation axis is along the rows of the projections. Exchange their last two axes."
        warnings.warn(message, ScanWarning, stacklevel=4)
    elif tilt := estimate_axis_tilt(sample, offset):
        warnings.warn(
            f"The rotation axis is tilted by {np.degrees(tilt):.3g} degrees on the detector. Read the scan with "
            f"load_scan and {format_option_name('axis_tilt')}, which rotates the views.",
            ScanWarning,
            stacklevel=4,
        )


def find_axis(scan: Scan) -> Scan:
    """Return `scan` with `detector_offset` estimated from its projections, or 0 if they do not determine it.

    `about["notes"]` of the new scan records the outcome. A reversed rotation direction gives a `ScanWarning`.
    """
    validate_type("scan", scan, Scan, "a Scan")
    geometry = scan.geometry.changed(detector_offset="auto")  # raises InputError for a VectorBeam
    sample = _sample_scan(scan)
    estimate = estimate_rotation_axis(sample.sinogram)
    warn_about_axis(estimate)
    _warn_about_orientation(sample, estimate.best_match_offset)
    notes = [*scan.about.get("notes", ()), estimate.note]
    return copy.replace(scan, geometry=estimate.apply_to_geometry(geometry), about=scan.about | {"notes": notes})


def warn_about_axis(estimate: AxisEstimate) -> None:
    """Log an undetermined axis, and issue a `ScanWarning` for each of the estimate's warning messages."""
    if estimate.offset is None:
        logging.getLogger("dynrecon").warning(estimate.note)
    for message in estimate.warning_messages:
        warnings.warn(message, ScanWarning, stacklevel=3)


def calibrate_scan(scan: Scan) -> Scan:
    """Estimate `detector_offset` if it is "auto". Otherwise warn if the projections contradict the geometry."""
    geometry = scan.geometry
    if geometry.detector_offset == "auto":
        return find_axis(scan)
    if isinstance(geometry, VectorBeam):
        return scan
    sample = _sample_scan(scan)
    estimate = estimate_rotation_axis(sample.sinogram)
    for message in estimate.warning_messages:
        warnings.warn(message, ScanWarning, stacklevel=3)
    _warn_about_orientation(sample, geometry.offset / geometry.pitch[-1])
    if estimate.is_unambiguous and estimate.offset is not None:
        pitch = geometry.pitch[-1]
        if abs(estimate.offset - geometry.offset / pitch) > _MAX_OFFSET_ERROR:
            warnings.warn(
                f"The projections indicate a detector_offset of {estimate.offset * pitch:.4g}, not "
                f'{geometry.offset:.4g}. An incorrect offset blurs edges and causes spurious motion. Set it to "auto".',
                ScanWarning,
                stacklevel=3,
            )
    return scan
