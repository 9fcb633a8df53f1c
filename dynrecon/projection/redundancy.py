"""The weights of FBP's integral over the angle, such that each line through the object counts once.

A line may be measured twice, by conjugate rays. Each ray has a window value that falls smoothly to 0 towards a gap in
the angles and towards the near edge of an offset detector, and conjugate rays divide the weight in that proportion.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dynrecon.scans.geometry import Floats

_ANGLE_DECIMALS = 7  # angles that agree to this precision are repeats
_MIN_MISSING_ARC_RATIO = 3  # to the largest regular gap
_MIN_COVERED_FRACTION = 0.25  # of the period, between several missing arcs
_MAX_BRIDGED_ANGLE = np.radians(30)  # the adjacent views replace unmeasured lines in a gap up to this size
_MIN_TAPER_ANGLE = 0.1  # in radians
_MAX_TAPER_ANGLE = np.pi / 2
_MIN_OFFSET = 2  # in cells; a detector with a smaller offset is treated as centred
_MIN_TAPER_CELL_COUNT = 8
_MIN_WINDOW_VALUE = 1e-12


class _AngularSampling(NamedTuple):
    """A set of angles modulo a period."""

    period: float
    quadrature_weights: Floats  # for each view
    arc_starts: Floats  # of the arcs that the views cover; empty if no arc is missing
    arc_lengths: Floats

    @classmethod
    def from_angles(cls, angles: Floats, period: float) -> _AngularSampling:
        wrapped_angles = (angles % period).round(_ANGLE_DECIMALS)
        unique_angles, indices, repeat_counts = np.unique(wrapped_angles, return_inverse=True, return_counts=True)
        gaps = np.diff(unique_angles, append=unique_angles[0] + period)
        missing_indices = _find_missing_arcs(gaps)
        opposite_centres = (unique_angles + gaps / 2 + np.pi)[missing_indices] % period
        opposite_indices = (np.searchsorted(unique_angles, opposite_centres) - 1) % len(gaps)
        is_bridged = np.isin(opposite_indices, missing_indices) & (gaps[missing_indices] <= _MAX_BRIDGED_ANGLE)
        missing_indices = missing_indices[~is_bridged]
        gaps[missing_indices] = np.median(gaps)
        quadrature_weights = (gaps + np.roll(gaps, 1)) / 2 / repeat_counts
        arc_starts = np.roll(unique_angles, -1)[missing_indices] - gaps[missing_indices] / 2
        arc_stops = np.roll(unique_angles[missing_indices] + gaps[missing_indices] / 2, -1)
        return cls(period, quadrature_weights[indices], arc_starts, (arc_stops - arc_starts) % period)

    def compute_window(self, angles: Floats) -> Floats:
        """Return 0 in the missing arcs, and a smooth rise to 1 within each covered arc."""
        if not len(self.arc_starts):
            return np.ones_like(angles)
        window = np.zeros_like(angles)
        max_taper = np.clip(self.arc_lengths.sum() - np.pi, _MIN_TAPER_ANGLE, _MAX_TAPER_ANGLE)
        for start, length in zip(self.arc_starts, self.arc_lengths, strict=True):
            positions = (angles - start) % self.period
            window += _compute_smooth_step(np.minimum(positions, length - positions) / min(length / 2, max_taper))
        return window


def _find_missing_arcs(gaps: Floats) -> NDArray[np.intp]:
    """Return the sorted indices of the `gaps` that are far larger than the rest, and are not just sparse sampling."""
    order = np.argsort(-gaps, kind="stable")
    sorted_gaps = gaps[order]
    candidate_counts = 1 + np.flatnonzero(sorted_gaps[:-2] > _MIN_MISSING_ARC_RATIO * sorted_gaps[1:-1])
    for missing_count in candidate_counts[::-1]:
        indices = np.sort(order[:missing_count])
        has_isolated_view = np.diff(indices, append=indices[0] + len(gaps)).min() == 1
        covered_fraction = sorted_gaps[missing_count:].sum() / gaps.sum()
        if missing_count == 1 or (covered_fraction > _MIN_COVERED_FRACTION and not has_isolated_view):
            return indices
    return np.zeros(0, np.intp)


def _compute_smooth_step(positions: Floats) -> Floats:
    return np.sin(np.pi / 2 * positions.clip(0, 1)) ** 2


def _compute_detector_window(positions: Floats, column_count: int, offset: float) -> Floats:
    """Return a smooth rise from 0 at the detector's edge that is nearer to the axis. All lengths are in cells."""
    if abs(offset) < _MIN_OFFSET:
        return np.ones_like(positions)
    half_overlap = column_count / 2 - abs(offset)
    taper_width = max(1.0, min(2 * half_overlap, max(2 * abs(offset), _MIN_TAPER_CELL_COUNT)))
    return _compute_smooth_step((np.sign(offset) * positions + half_overlap) / taper_width)


def compute_angular_weights(angles: Floats, fan_angles: Floats, is_parallel: bool, offset: float) -> Floats:
    """Return (views, columns) quadrature weights in radians, for a detector `offset` in cells."""
    column_count = len(fan_angles)
    positions = np.arange(column_count) - (column_count - 1) / 2 + offset
    sampling = _AngularSampling.from_angles(angles, 2 * np.pi)
    detector_window = _compute_detector_window(positions, column_count, offset).clip(_MIN_WINDOW_VALUE)
    conjugate_detector_window = _compute_detector_window(-positions, column_count, offset)
    window = sampling.compute_window(angles[:, None]) * detector_window
    conjugate_window = sampling.compute_window(angles[:, None] + np.pi - 2 * fan_angles) * conjugate_detector_window
    fractions = window / (window + conjugate_window).clip(_MIN_WINDOW_VALUE**2)
    full_turn_weights = sampling.quadrature_weights[:, None] * fractions
    if not is_parallel:
        return full_turn_weights

    # Conjugate parallel rays interleave into one finer set of angles, to the extent that both are on the detector.
    half_turn_weights = _AngularSampling.from_angles(angles, np.pi).quadrature_weights[:, None]
    overlap = np.minimum(detector_window, conjugate_detector_window) ** 2
    return overlap * half_turn_weights + (1 - overlap) * full_turn_weights
