"""Estimation of each view's flux relative to the flats, as an offset of its line integrals."""

from typing import Literal

import numpy as np
from scipy.ndimage import median_filter
from scipy.stats import theilslopes

from dynrecon.io.preprocessing.edge_levels import estimate_edge_levels, fit_trend
from dynrecon.io.preprocessing.flat_field import FlatField
from dynrecon.io.preprocessing.robust_statistics import estimate_deviation
from dynrecon.io.preprocessing.view_statistics import ViewStatistics
from dynrecon.scans.geometry import Floats
from dynrecon.scans.scan_validation import has_open_beam_at_edges
from dynrecon.utils.errors import format_option_name
from dynrecon.utils.lazy_array import Indices

_MIN_JUMP = 0.03
_MIN_JUMP_TO_DEVIATION_RATIO = 8
_MAX_RELATIVE_JUMP_SPREAD = 3  # across the detector, relative to that between other views
_MIN_JUMP_TO_SPREAD_RATIO = 2
_MAX_SCALING_FRACTION = 0.5  # of a jump that a change in the sample's density explains

_ENVELOPE_QUANTILE = 0.1  # over the views; it omits off-centre material
_MARGIN_CONTRAST_FRACTION = 0.1
_MIN_MARGIN_BIN_COUNT = 3
# A cylinder whose radius is r half widths of the detector has a relative slope of 1 / (r**2 - 1) at the edges.
_MIN_BATH_RELATIVE_SLOPE = 0.03
_MIN_BATH_LEVEL = 0.02
_BATH_SLOPE_CONFIDENCE = 0.95
_MIN_BATH_DRIFT = 0.01

_MIN_VARIANCE = 1e-30  # prevents division by zero
_MIN_EDGE_EXCESS = 0.02
_MIN_AIR_BIN_COUNT = 5  # wider than a phase-contrast fringe
_MIN_OFFSET = 1e-4
_MIN_LEVEL_VARIATION = 0.01
_MAX_MASS_CORRELATION = 0.8
_MAX_MASS_SLOPE = 0.1


def estimate_flux_offsets(
    statistics: ViewStatistics, flat_field: FlatField, steps: list[Indices], notes: list[str]
) -> Floats:
    """Return the offset of each view.

    Air at an edge gives the flux itself. A bath gives its changes, and a sample that fills the view only its jumps.
    Those are relative to the view of each of the `steps` that is nearest in time to a group of flats.
    """
    profiles = statistics.profiles
    flat_delays = flat_field.compute_flat_delays()
    is_valid = np.isfinite(profiles).all(1)
    jumps = np.zeros(len(profiles))
    reference_indices = np.arange(len(profiles))
    steps = [step[is_valid[step]] for step in steps if is_valid[step].any()]
    for step in steps:
        jumps[step] = _accumulate_jumps(profiles[step])
        reference_indices[step] = step[flat_delays[step].argmin()]
    jumps -= jumps[reference_indices]

    sides = _find_flat_sides(statistics.mean_profile)
    edges = statistics.edges[:, sides].reshape(len(profiles), -1)
    drift = estimate_edge_levels(edges - jumps[:, None], np.exp(-jumps), flat_field.compute_relative_variance())
    medium = None if drift is None else _identify_medium(profiles - (jumps + drift)[:, None], drift, sides, steps)
    if drift is None or medium is None:
        notes.append("Drift in the flux is not corrected: there is no clear air beside the sample.")
        return _report_offsets(jumps, "from its jumps between views", notes)
    if medium == "air":
        drift -= _estimate_edge_excess((profiles - (jumps + drift)[:, None])[is_valid], drift[is_valid].min())
        _report_possible_tank(drift[reference_indices[is_valid]].min(), notes)
        return _report_offsets(jumps + drift, "from the air beside the sample", notes)
    notes.append("The medium beside the sample attenuates like a bath, so its attenuation is kept.")
    drift -= drift[reference_indices]
    offsets = jumps + drift if np.abs(drift).max() > _MIN_BATH_DRIFT else jumps
    return _report_offsets(offsets, "from its changes beside the sample", notes)


def _identify_medium(
    profiles: Floats, levels: Floats, sides: list[int], steps: list[Indices]
) -> Literal["air", "bath"] | None:
    """Return what gives the edges their `levels`, which are subtracted from `profiles`, or None for the sample."""
    view_indices = np.concatenate(steps)
    is_bath = _is_bath(profiles[view_indices], sides, np.quantile(levels[view_indices], _ENVELOPE_QUANTILE))
    # A change in the flux may coincide with one in the sample: between steps or, beside a sample in air, steadily.
    trend_degree = 0 if is_bath else 1
    level_changes, mass_changes = (
        np.concatenate([values[step] - fit_trend(step, values[step], trend_degree) for step in steps])
        for values in (levels, profiles.mean(1))
    )
    if _are_correlated(level_changes, mass_changes):
        return None
    return "bath" if is_bath else "air"


def _estimate_edge_excess(profiles: Floats, level: float) -> float:
    """Return by how much the edges' `level`, which is subtracted from `profiles`, exceeds that of the brightest air."""
    excess = -median_filter(profiles.mean(0), _MIN_AIR_BIN_COUNT, mode="mirror").min()
    return float(excess) if _MIN_EDGE_EXCESS < excess < level else 0.0


def _report_possible_tank(level: float, notes: list[str]) -> None:
    """Note the ambiguity if the edges have a positive `level` even in the views nearest to the flats."""
    if level > _MIN_BATH_LEVEL:
        notes.append(
            f"The beam beside the sample is {-np.expm1(-level):.0%} darker than the flats, which is attributed to "
            "their exposure or flux. A flat-walled tank of liquid that fills the view gives the same data. "
            f"To keep its attenuation, set {format_option_name('keep_drift')}."
        )


def _report_offsets(offsets: Floats, source: str, notes: list[str]) -> Floats:
    if offsets.any():
        max_correction = np.abs(np.expm1(offsets)).max()
        notes.append(
            f"The flux is corrected by up to {max_correction:.1%}, {source}. "
            f"To leave it as it is, set {format_option_name('keep_drift')}."
        )
    return offsets


def _accumulate_jumps(profiles: Floats) -> Floats:
    """Return the running sum of the sudden changes between views that are uniform across the detector."""
    changes = np.diff(profiles, axis=0)
    shifts = np.median(changes, axis=1)
    residuals = changes - shifts[:, None]
    spreads = residuals.std(1)
    is_jump = np.abs(shifts) > max(_MIN_JUMP, _MIN_JUMP_TO_DEVIATION_RATIO * estimate_deviation(shifts))
    if is_jump.any():
        # A change in density is proportional to the profile, whereas a change in flux is independent of it.
        shapes = profiles[:-1] - profiles[:-1].mean(1, keepdims=True)
        scalings = (residuals * shapes).sum(1) / (np.square(shapes).sum(1) + _MIN_VARIANCE)
        is_jump &= scalings * np.median(profiles[:-1], axis=1) * shifts < _MAX_SCALING_FRACTION * shifts**2
        is_jump &= np.abs(shifts) > _MIN_JUMP_TO_SPREAD_RATIO * spreads
        is_jump &= spreads <= _MAX_RELATIVE_JUMP_SPREAD * np.median(spreads) + _MIN_OFFSET
    return np.append(0, np.cumsum(shifts * is_jump))


def _find_flat_sides(mean_profile: Floats) -> list[int]:
    """Return the sides of the detector, 0 for left and 1 for right, on which the sample leaves a margin."""
    if has_open_beam_at_edges(mean_profile):
        return [0, 1]
    side = int(mean_profile[-1] < mean_profile[0])
    profile = mean_profile[::-1] if side else mean_profile
    half_profile = profile[: len(profile) // 2]
    is_other_side_covered = profile[-1] - profile[0] > _MARGIN_CONTRAST_FRACTION * np.ptp(profile)
    return (
        [side] if is_other_side_covered and has_open_beam_at_edges(np.append(half_profile, half_profile[::-1])) else []
    )


def _is_bath(profiles: Floats, sides: list[int], level: float) -> bool:
    """Return whether the margins attenuate more towards the centre, as a container wider than the view does.

    `level` is the line integral at the edges, which has been subtracted from `profiles`.
    """
    if level < _MIN_BATH_LEVEL:
        return False
    half_width = profiles.shape[1] // 2
    half_profiles = np.mean([(profiles[:, ::-1] if side else profiles)[:, :half_width] for side in sides], axis=0)
    margins = np.quantile(half_profiles, _ENVELOPE_QUANTILE, axis=0)
    is_sample = margins > margins[0] + _MARGIN_CONTRAST_FRACTION * np.ptp(profiles.mean(0))
    margin_width = (is_sample.argmax() if is_sample.any() else half_width) - 1
    if margin_width < _MIN_MARGIN_BIN_COUNT:
        return False
    fit = theilslopes(margins[:margin_width], np.arange(margin_width) / half_width, alpha=_BATH_SLOPE_CONFIDENCE)
    return bool(fit.slope > _MIN_BATH_RELATIVE_SLOPE * level and fit.low_slope > 0)


def _are_correlated(level_changes: Floats, mass_changes: Floats) -> bool:
    """Return whether the views' masses still vary with the edges' levels after those are subtracted."""
    if level_changes.std() < _MIN_LEVEL_VARIATION:
        return False
    covariance = abs(np.mean(level_changes * mass_changes))
    is_correlated = covariance > _MAX_MASS_CORRELATION * level_changes.std() * mass_changes.std()
    return bool(is_correlated and covariance > _MAX_MASS_SLOPE * level_changes.var())
