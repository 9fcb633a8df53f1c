"""The rays that a stochastic solver samples from. For a large scan, only a strided subset is in memory at a time."""

import math

import torch
from torch import Tensor

from dynrecon.problem.problem import Problem

MAX_RAY_COUNT = 1 << 24
_DRAWS_PER_RAY = 2  # the mean number of times that a ray is sampled before the pool is reloaded


class RayPool:
    """Holds every `stride`-th ray of `problem.views`, from an `offset` that advances over `draw_count` draws."""

    values: Tensor
    weights: Tensor | None

    def __init__(self, problem: Problem, draw_count: int) -> None:
        self.problem = problem
        self.cell_count = math.prod(problem.geometry.detector_shape)
        self.view_indices = torch.from_numpy(problem.views).to(problem.device)
        self.total_ray_count = len(self.view_indices) * self.cell_count
        self.stride = math.ceil(self.total_ray_count / MAX_RAY_COUNT)
        while math.gcd(self.stride, self.cell_count) > 1:  # coprime, so that consecutive views give different cells
            self.stride += 1
        self.load_count = math.ceil(draw_count * self.stride / self.total_ray_count / _DRAWS_PER_RAY)
        self.offset: int | None = None

    def _load_rays(self, offset: int) -> None:
        measurements = self.problem.measurements
        pool_size = len(range(offset, self.total_ray_count, self.stride))
        self.offset = offset
        self.values = torch.empty(pool_size, dtype=torch.float32, device=measurements.device)
        self.weights = None if measurements.weights is None else torch.empty_like(self.values)
        read_count = 0
        stored_count = 0
        for _, values, weights in measurements.iterate_chunks(self.problem.views):
            source_slice = slice((offset - read_count) % self.stride, None, self.stride)
            selected_values = values.flatten()[source_slice]
            target_slice = slice(stored_count, stored_count + len(selected_values))
            self.values[target_slice] = selected_values
            if self.weights is not None and weights is not None:
                self.weights[target_slice] = weights.flatten()[source_slice]
            read_count += values.numel()
            stored_count = target_slice.stop

    def sample_rays(
        self, ray_count: int, progress: float, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Return a stratified sample of `ray_count` rays: view indices, cell indices, and "measured" and any "weights".

        `progress` goes from 0 to 1 during the run, and selects the subset in memory.
        """
        offset = int(progress * self.load_count) % self.stride
        if offset != self.offset:
            self._load_rays(offset)
        pool_size = len(self.values)
        device = self.values.device
        jitter = torch.rand(ray_count, generator=generator, dtype=torch.float64, device=device)
        strata = torch.randperm(ray_count, generator=generator, dtype=torch.int64, device=device)
        pool_indices = ((strata + jitter) * (pool_size / ray_count)).long().clamp_max(pool_size - 1)
        ray_indices = offset + pool_indices * self.stride
        ray_data = {"measured": self.values[pool_indices]}
        if self.weights is not None:
            ray_data["weights"] = self.weights[pool_indices]
        return self.view_indices[ray_indices // self.cell_count], ray_indices % self.cell_count, ray_data
