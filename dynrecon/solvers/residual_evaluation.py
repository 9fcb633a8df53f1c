"""Residuals of models on a fixed sample of rays."""

import math

import numpy as np
import torch
from torch import Tensor

from dynrecon.problem.problem import Problem
from dynrecon.projection.rendering import Field
from dynrecon.scans.geometry import Floats
from dynrecon.solvers.stochastic.quadrature import Quadrature, integrate_rays
from dynrecon.solvers.stochastic.ray_pool import RayPool

_MAX_RAY_COUNT = 8192  # over all ranks
_RAY_CHUNK_SIZE = 256
_MIN_SAMPLES_PER_RAY = 256
_MAX_SAMPLES_PER_RAY = 1024
_NON_FINITE_RESIDUAL = 1e9  # replaces NaN and infinities


class ResidualEvaluator:
    """Integrates fields along a uniform sample of a problem's rays, at the same quadrature points in every call."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        pool = RayPool(problem, 1)
        ray_count = min(pool.total_ray_count, math.ceil(_MAX_RAY_COUNT / problem.ranks.size))
        self.view_indices, self.cell_indices, batch = pool.sample_rays(ray_count, 0.0, self._create_generator())
        self.quadrature = Quadrature(problem, cell_indices=self.cell_indices)
        self.measured = batch["measured"]
        self.weights = batch.get("weights", torch.ones_like(self.measured))

    def _create_generator(self) -> torch.Generator:
        return torch.Generator(self.problem.device).manual_seed(0)

    @torch.no_grad()
    def compute_residuals(self, image: Field) -> Floats:
        """Return the weighted residuals of all ranks' rays that have a positive weight."""
        generator = self._create_generator()
        sample_count = int(np.clip(2 * self.problem.resolution, _MIN_SAMPLES_PER_RAY, _MAX_SAMPLES_PER_RAY))
        chunks = zip(self.view_indices.split(_RAY_CHUNK_SIZE), self.cell_indices.split(_RAY_CHUNK_SIZE), strict=True)
        predicted = torch.cat(
            [integrate_rays(image, *self.quadrature(*chunk, sample_count, generator)) for chunk in chunks]
        )
        weighted_residuals = (predicted - self.measured) * self.weights.sqrt()
        return self._gather_rays(
            weighted_residuals.nan_to_num(_NON_FINITE_RESIDUAL, _NON_FINITE_RESIDUAL, _NON_FINITE_RESIDUAL)
        )

    def _gather_rays(self, values: Tensor) -> Floats:
        """Return the `values` of all ranks' rays that have a positive weight."""
        return np.concatenate(self.problem.ranks.all_gather(values[self.weights > 0].double().cpu().numpy()))
