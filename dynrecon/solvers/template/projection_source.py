"""The measured views at one resolution: held on the device if they fit a budget, and otherwise read for each step."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from dynrecon.problem.problem import Problem
from dynrecon.projection.binning import bin_projections

_CHUNK_SIZE = 1 << 26  # values binned at a time from another source


class ProjectionSource:
    """Serves `problem.views` on a detector of `cells`. Indices count from the first of those views."""

    def __init__(
        self, problem: Problem, cells: tuple[int, ...], max_bytes: float, finest: ProjectionSource | None = None
    ) -> None:
        self.problem = problem
        self.cells = cells
        self.offsets: Tensor | None = None  # of each cell, which are subtracted from every view
        is_measured = np.isin(problem.views, problem.measured_views)  # a prior's views have no offsets
        self._is_measured = torch.from_numpy(is_measured).to(problem.device, torch.float32)
        self._finest = finest if finest is not None and finest.is_cached else None
        self._has_weights = problem.measurements.weights is not None
        self._cache: Tensor | None = None
        shape = 1 + self._has_weights, len(problem.views), *cells
        if 4 * math.prod(shape) <= max_bytes:
            cache = torch.empty(shape, dtype=torch.float32, device=problem.device)
            self._cache = self._fill_views(cache, np.arange(len(problem.views)))

    @property
    def is_cached(self) -> bool:
        return self._cache is not None

    def read_views(self, indices: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the values and any weights of these views."""
        values, weights = self._read_stored_views(indices)
        if self.offsets is None:
            return values, weights
        is_measured = self._is_measured[indices].view(-1, *[1] * self.offsets.ndim)
        return torch.addcmul(values, is_measured, self.offsets, value=-1), weights

    def _read_stored_views(self, indices: Tensor) -> tuple[Tensor, Tensor | None]:
        if self._cache is not None:
            arrays = self._cache[:, indices]
        else:
            distinct, inverse = np.unique(indices.cpu().numpy(), return_inverse=True)
            shape = 1 + self._has_weights, len(distinct), *self.cells
            arrays = self._fill_views(torch.empty(shape, dtype=torch.float32, device=indices.device), distinct)[
                :, inverse
            ]
        return arrays[0], arrays[1] if self._has_weights else None

    def _fill_views(self, arrays: Tensor, indices: np.ndarray) -> Tensor:
        geometry = self.problem.geometry
        chunks: Iterable[tuple[Tensor, Tensor | None]]
        if self._finest is None:
            chunks = (chunk[1:] for chunk in self.problem.measurements.iterate_chunks(self.problem.views[indices]))
        else:
            chunk_view_count = max(1, _CHUNK_SIZE // math.prod(self._finest.cells))
            geometry = geometry.changed(cells=self._finest.cells)
            chunks = map(
                self._finest._read_stored_views, torch.from_numpy(indices).to(arrays.device).split(chunk_view_count)
            )
        start = 0
        for values, weights in chunks:
            if values.shape[1:] != self.cells:
                _, values, weights = bin_projections(geometry, values, weights, self.cells)
            arrays[0, start : start + len(values)] = values
            if self._has_weights and weights is not None:
                arrays[1, start : start + len(values)] = weights
            start += len(values)
        return arrays
