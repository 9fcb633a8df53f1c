"""The prior on a template's voxels. This definition is what the fused kernels are tested against."""

import itertools
from typing import NamedTuple

from torch import Tensor


class VoxelPrior(NamedTuple):
    """A sum over voxels of smoothed TV and of the Hessian's Frobenius norm, with differences taken per voxel.

    TV grows logarithmically for slopes above `edge_scale`, which preserves the contrast of edges.
    """

    tv_weight: float
    edge_scale: float
    hessian_weight: float
    smoothing: float

    def evaluate(self, voxels: Tensor) -> Tensor:
        """Return the sum over all voxels but the outermost."""

        def shift_voxels(*shifts: tuple[int, int]) -> Tensor:
            offsets = dict.fromkeys(range(voxels.ndim), 0) | dict(shifts)
            return voxels[
                tuple(slice(1 + offsets[axis], size - 1 + offsets[axis]) for axis, size in enumerate(voxels.shape))
            ]

        centre = shift_voxels()
        slope = curvature = centre.new_tensor(self.smoothing**2)
        for axis in range(voxels.ndim):
            slope = slope + (shift_voxels((axis, 1)) - centre) ** 2
            curvature = curvature + (shift_voxels((axis, 1)) + shift_voxels((axis, -1)) - 2 * centre) ** 2
        for first, second in itertools.combinations(range(voxels.ndim), 2):
            signs = itertools.product((1, -1), repeat=2)
            mixed = sum(a * b * shift_voxels((first, a), (second, b)) for a, b in signs) / 4
            curvature = curvature + 2 * mixed**2
        variation = self.edge_scale * (slope.sqrt() / self.edge_scale).log1p()
        return (self.tv_weight * variation + self.hessian_weight * curvature.sqrt()).sum()
