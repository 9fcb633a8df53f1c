"""The rule by which the held-out views select among the fits of one level."""

from collections.abc import Mapping
from typing import NamedTuple

from dynrecon.scans.geometry import Floats
from dynrecon.solvers.template.holdout_evaluator import compute_rms, has_significantly_lower_error

KEYFRAMES = "keyframes"
_MAX_AT_REST_ERROR_RATIO = 1.25  # a slow motion or a change can fit better by turning with the scanner
_MAX_ERROR_RATIO = 1.1  # to the lowest held-out error, of a fit that goes on to the next level
_MAX_SIMPLER_ERROR_RATIO = 1.3  # of a simpler one, since effects also absorb a coarse level's own errors
_MAX_KEYFRAME_ERROR_RATIO = 1.3  # to a template that imitates a flow, which gains less from the last level
_MIN_MOTION = 0.25
_MIN_FLOW_MOTION = 0.5
_MIN_FLOW_CHANGE = 0.1


class Effects(NamedTuple):
    """What a single template has found."""

    motion: float = 0.0  # voxels
    has_cycles: bool = False
    change: float = 0.0  # relative to the sample's mass, and 0 if it is insignificant everywhere

    @property
    def has_motion(self) -> bool:
        return self.motion > _MIN_MOTION

    @property
    def total(self) -> int:
        return self.has_motion + bool(self.has_cycles) + (self.change > 0)

    def is_simpler(self, other: Effects) -> bool:
        return self.total < other.total or self.change < other.change / 2

    @property
    def is_possibly_flow(self) -> bool:
        return self.motion > _MIN_FLOW_MOTION and self.change > _MIN_FLOW_CHANGE


def select_fits(residuals: Mapping[str, Floats], effects: Mapping[str, Effects]) -> list[str]:
    """Return the fits that go on to the next trial. If there is none, the first of them is selected.

    Of the fits that are not significantly worse than the best, that is the single template with the fewest `effects`.
    """
    errors = {name: compute_rms(values) for name, values in residuals.items()}
    best = min(errors, key=errors.__getitem__)
    tied = [name for name in effects if not has_significantly_lower_error(residuals[best], residuals[name])]
    if best == KEYFRAMES:  # they also absorb the level's own errors, so a template that needs no change has a margin
        tied += [
            name for name in effects if not effects[name].change and errors[name] < _MAX_ERROR_RATIO * errors[best]
        ]
    preferred = min(tied, key=lambda name: (effects[name].total, errors[name]), default=best)
    simpler = [name for name in effects if preferred in effects and effects[name].is_simpler(effects[preferred])]
    limits = dict.fromkeys(errors, _MAX_ERROR_RATIO) | dict.fromkeys(simpler, _MAX_SIMPLER_ERROR_RATIO)
    alternatives = [name for name in errors if errors[name] < limits[name] * errors[best]]
    names = [
        preferred,
        *(name for name in alternatives if name == best or not (name in effects and effects[name].has_cycles)),
    ]
    if KEYFRAMES in errors and preferred in effects and effects[preferred].is_possibly_flow:
        names.insert(0 if errors[KEYFRAMES] < _MAX_KEYFRAME_ERROR_RATIO * errors[best] else len(names), KEYFRAMES)
    return list(dict.fromkeys(names))


def is_rest_adequate(residuals: Floats, dynamic_residuals: Floats, dynamic_effects: Effects) -> bool:
    """Return whether a static fit of a single rotation, with `residuals`, explains it as well as a dynamic one does."""
    is_adequate = compute_rms(residuals) < _MAX_AT_REST_ERROR_RATIO * compute_rms(dynamic_residuals)
    return is_adequate and not dynamic_effects.has_cycles
