"""An error bar and a validity mask on a lattice, and their values on any volume or at any point."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dynrecon.measurements.lattice import interpolate_linearly
from dynrecon.projection.rendering import sample_arrays
from dynrecon.scans.geometry import Floats, Volume

UNOBSERVED_STRAIN = 0.3  # the growth of the error with the distance from anything whose motion was measured


@dataclass(frozen=True, eq=False)
class ErrorMap:
    """Nothing is measured outside `lattice`, so the error grows with the distance from it."""

    lattice: Volume
    errors: Tensor  # (*lattice.shape), in units of length
    margins: Tensor  # (*lattice.shape): positive where the data support the motion

    def _measure_distances(self, coordinates: Sequence[Floats]) -> NDArray[np.float32]:
        axes = zip(coordinates, self.lattice.centre, self.lattice.half_extent, strict=True)
        excesses = ((abs(values - centre) - half).clip(0).astype(np.float32) for values, centre, half in axes)
        return functools.reduce(np.maximum, excesses)

    def render_values(self, volume: Volume) -> NDArray[np.float32]:
        errors = interpolate_linearly(self.errors, self.lattice, volume).contiguous().numpy()
        return errors + UNOBSERVED_STRAIN * self._measure_distances(np.ix_(*volume.centres()))

    def render_mask(self, volume: Volume) -> NDArray[np.bool_]:
        margins = interpolate_linearly(self.margins, self.lattice, volume).numpy()
        return (margins > 0) & (self._measure_distances(np.ix_(*volume.centres())) == 0)

    def sample_points(self, points: Floats) -> tuple[Floats, NDArray[np.bool_]]:
        """Return the error and the mask at (..., d) `points`."""
        arrays = torch.stack([self.errors, self.margins]).double()
        values = sample_arrays(arrays, self.lattice, torch.from_numpy(points), padding_mode="border").numpy()
        distances = self._measure_distances(list(np.moveaxis(points, -1, 0)))
        return values[..., 0] + UNOBSERVED_STRAIN * distances, (values[..., 1] > 0) & (distances == 0)
