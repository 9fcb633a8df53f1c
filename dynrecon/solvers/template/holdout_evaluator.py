"""The residuals of models on held-out views, and the statistics that compare them."""

import copy
import math
from collections.abc import Sequence

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor

from dynrecon.problem.model_protocol import Model
from dynrecon.projection.binning import bin_detector_response
from dynrecon.scans.geometry import Floats, Volume
from dynrecon.solvers.template.data_gradient import make_ramp_matrix
from dynrecon.solvers.template.level_setup import LevelSetup

_MAX_RAY_COUNT = 1 << 18  # that are kept
_NON_FINITE_RESIDUAL = 1e9  # replaces NaN and infinities
_MIN_RESIDUAL_NORM = 1e-30
_SIGNIFICANCE_THRESHOLD = 2  # in standard deviations


class HoldoutEvaluator:
    """Compares models with the held-out views of `setup`, on its detector.

    The residuals are weighted as in the data term. They are also filtered by the root of the solver's ramp, so that a
    difference between two sums of squares is about proportional to that between the images' squared errors.
    """

    def __init__(self, setup: LevelSetup) -> None:
        problem = setup.problem
        plan = setup.plan
        cells = plan.geometry.detector_shape
        self.views = problem.views[setup.is_held_out]
        indices = np.flatnonzero(setup.is_held_out)
        self._problem = copy.replace(
            problem,
            geometry=plan.geometry,
            detector_response=bin_detector_response(problem.detector_response, problem.geometry, cells),
        )
        self._measured, self._weights = setup.source.read_views(torch.from_numpy(indices).to(problem.device))
        self._filter = make_ramp_matrix(cells[-1], exponent=0.5).to(problem.device)

    @torch.no_grad()
    def compute_residuals(self, model: Model, volume: Volume) -> Floats:
        """Return all ranks' (2, rays) residuals, filtered and plain, of `model` rendered on `volume`."""
        problem = self._problem
        predicted = problem.project_model(model, self.views, volume)
        predicted = problem.apply_detector_response(predicted)
        weights = problem.data_fidelity.compute_secant_weights(predicted, self._measured)
        weights = weights / problem.data_fidelity.compute_secant_weights(self._measured, self._measured).mean()
        if self._weights is not None:
            weights = weights * self._weights
        plain = (predicted - self._measured) * weights.sqrt()
        residuals = self._select_rays(torch.stack([plain @ self._filter, plain]).flatten(1))
        residuals = residuals.nan_to_num(_NON_FINITE_RESIDUAL, _NON_FINITE_RESIDUAL, _NON_FINITE_RESIDUAL)
        return np.concatenate(problem.ranks.all_gather(residuals.double().cpu().numpy()), 1)

    def _select_rays(self, residuals: Tensor) -> Tensor:
        if self._weights is not None:
            residuals = residuals[:, self._weights.flatten() > 0]
        is_kept = np.random.default_rng(0).random(residuals.shape[1]) * residuals.shape[1] < _MAX_RAY_COUNT
        return residuals[:, torch.from_numpy(is_kept)]


def compute_rms(residuals: Floats) -> float:
    return math.sqrt(np.mean(residuals**2)) if residuals.size else 0.0


def fit_ensemble_weights(residuals: Sequence[Floats]) -> Floats:
    """Return the non-negative weights, with a sum of 1, that minimise the error of the models' weighted mean."""
    matrix = np.stack(residuals, axis=1)
    matrix = matrix / max(np.linalg.norm(matrix, axis=0).min(), _MIN_RESIDUAL_NORM)
    # The error is homogeneous in the weights, so a penalty on their sum gives the exact solution up to a factor.
    penalised_matrix = np.vstack([matrix, np.ones(len(residuals))])
    ensemble_weights, _ = nnls(penalised_matrix, np.append(np.zeros(len(matrix)), 1.0))
    return ensemble_weights / ensemble_weights.sum()


def has_significantly_lower_error(residuals: Floats, other_residuals: Floats) -> bool:
    """Return whether the sum of squares of `residuals` is lower than the other by over two standard deviations."""
    standard_deviation = 2 * compute_rms(residuals) * np.linalg.norm(residuals - other_residuals)
    improvement = other_residuals @ other_residuals - residuals @ residuals
    return bool(improvement > _SIGNIFICANCE_THRESHOLD * standard_deviation)
