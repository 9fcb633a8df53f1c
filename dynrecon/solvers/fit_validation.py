"""Checks on the final residual of a run."""

import math
import warnings
from typing import NamedTuple

import numpy as np

from dynrecon.objective.data_terms import Huber, Poisson
from dynrecon.problem.model_protocol import Model
from dynrecon.problem.problem import Problem
from dynrecon.problem.units import Units
from dynrecon.scans.geometry import Floats
from dynrecon.solvers.residual_sample import ResidualSample
from dynrecon.solvers.residual_structure import find_residual_peak
from dynrecon.utils.errors import DivergenceError, FitWarning

# A run has diverged if it exceeds both of these limits.
_MAX_DATA_TERM_RISE = 0.96  # relative to the magnitude of the first record
_MAX_RESIDUAL_TO_PROJECTION_RATIO = 0.95
_MAX_RESIDUAL_TO_NOISE_RATIO = 2.5
_RELATIVE_MODEL_ERROR = 0.008  # the fraction of the projections' RMS that is added to the noise
_INLIER_QUANTILE = 0.85  # with `Huber`, larger residuals are clipped


class FittedModel(NamedTuple):
    problem: Problem
    model: Model


def validate_fit(sample: ResidualSample, data_terms: Floats, problem: Problem) -> None:
    """Raise if the residual has risen to that of a zero image, and warn if it is far above the noise.

    `data_terms` is the history of the solver's own data term, which may have any scale and sign.
    """
    unit = problem.projection_unit
    projection_rms = math.sqrt(sample.compute_mean(sample.measured.square()))
    if projection_rms == 0:
        return
    expects_outliers = isinstance(problem.user_objective.data, Huber)
    residual = sample.compute_rms(_INLIER_QUANTILE if expects_outliers else 1.0)
    has_risen = data_terms[-1] - data_terms[0] > _MAX_DATA_TERM_RISE * abs(data_terms[0])
    if has_risen and residual > _MAX_RESIDUAL_TO_PROJECTION_RATIO * projection_rms:
        raise DivergenceError(
            f"The run diverged: its data term rose from {data_terms[0]:.2g} to {data_terms[-1]:.2g}. Its residual is "
            f"{residual * unit:.2g}, and that of a zero image is {projection_rms * unit:.2g}. "
            "Lower the learning rate or the objective's weights."
        )
    noise = _get_expected_noise(sample, problem)
    if expects_outliers:  # they would dominate the RMS of the measurements
        projection_rms = math.sqrt(sample.compute_mean(sample.predicted.square()))
    if residual > _MAX_RESIDUAL_TO_NOISE_RATIO * math.hypot(noise, _RELATIVE_MODEL_ERROR * projection_rms):
        cause = (
            "that the sample changes faster than the method can follow, or a wrong geometry: check the angles' unit "
            "and direction, detector_offset, the distances and the times."
        )
        if problem.effort < 1:
            hint = f"A preview (effort={problem.effort:g}) can be too short. At effort=1, this usually means {cause}"
        else:
            hint = f"This usually means {cause} If they are correct, increase effort."
        warnings.warn(
            f"The fit misses the projections by {residual * unit:.2g} (RMS), far above their noise of "
            f"about {noise * unit:.2g}. {hint}",
            FitWarning,
            stacklevel=3,
        )


def warn_about_residual_structure(problem: Problem, model: Model, units: Units) -> None:
    """Warn if `model` misses a part of the sample at some times. A preview is expected to."""
    peak = find_residual_peak(problem, model) if problem.effort >= 1 else None
    if peak is None:
        return
    length_unit = problem.projection_unit / units.attenuation  # a region's problem has its own
    coordinates = (peak.position - problem.geometry.axis_position) * length_unit
    position = ", ".join(f"{coordinate:.3g}" for coordinate in coordinates)
    start_time, end_time = units.unscale_times(np.array([peak.start_time, peak.end_time]))
    warnings.warn(
        f"The residual has structure in time: near the position ({position}), between the times {start_time:.12g} and "
        f"{end_time:.12g}, the image is off by about {peak.error:.0%} of its typical peak. The sample moves or changes "
        "there in a way that the result does not follow, or those views are faulty.",
        FitWarning,
        stacklevel=3,
    )


def _get_expected_noise(sample: ResidualSample, problem: Problem) -> float:
    """Return the RMS noise. Photon noise rises with attenuation, and `problem.noise` is that of the quieter rays."""
    data = problem.user_objective.data
    if not isinstance(data, Poisson):
        return problem.noise
    photon_counts = data.photon_count * (-sample.measured * problem.projection_unit).exp()
    return max(problem.noise, math.sqrt(sample.compute_mean(1 / photon_counts.clamp_min(1))) / problem.projection_unit)
