"""A coarse lattice that resolves any model's motion, so that a measurement's cost hardly depends on the voxel count."""

import math

import numpy as np
import torch
from scipy.interpolate import BSpline, make_interp_spline
from torch import Tensor

from dynrecon.projection.warp import apply_matrices
from dynrecon.scans.geometry import Floats, Volume

_MAX_NODE_COUNT = {2: 256**2, 3: 64**3}  # by ndim
_MAX_AXIS_NODE_COUNT = 512
_MIN_SPACING = {2: 1, 3: 2}  # voxels
_MIN_AXIS_NODE_COUNT = 4  # for which a thin volume gets a finer lattice


def plan_lattice(volume: Volume, other: Volume | None = None) -> Volume:
    """Return a lattice that covers `volume` and `other`. A node spans a whole number of the voxels of `volume`."""
    volumes = [volume] if other is None else [volume, other]
    lower = np.min([each.bounds[0] for each in volumes], 0)
    upper = np.max([each.bounds[1] for each in volumes], 0)
    voxel_counts = np.ceil(np.round((upper - lower) / volume.pixel_size, 3))
    factor = min(_MIN_SPACING[volume.ndim], math.ceil(voxel_counts.min() / _MIN_AXIS_NODE_COUNT))
    factor = max(factor, math.ceil(voxel_counts.max() / _MAX_AXIS_NODE_COUNT))
    min_shape = voxel_counts.clip(max=2)  # a slope needs two nodes
    while (shape := np.maximum(np.ceil(voxel_counts / factor), min_shape)).prod() > _MAX_NODE_COUNT[volume.ndim]:
        factor += 1
    return Volume(tuple(shape), factor * volume.pixel_size, (lower + upper) / 2)


def create_basis(nodes: Floats, degree: int = 3) -> BSpline:
    """Return the spline that maps positions to their (positions, nodes) interpolation weights."""
    return make_interp_spline(nodes, np.eye(len(nodes)), min(degree, len(nodes) - 1))


def _interpolate_axes(values: Tensor, lattice: Volume, positions: list[Floats], degree: int) -> Tensor:
    axes = zip(lattice.centres(), positions, strict=True)
    return apply_matrices(values, [torch.from_numpy(create_basis(nodes, degree)(x).T).to(values) for nodes, x in axes])


def interpolate_cubically(values: Tensor, lattice: Volume, volume: Volume) -> Tensor:
    """Interpolate (..., *lattice.shape) `values` to a `volume` that the lattice covers."""
    return _interpolate_axes(values, lattice, volume.centres(), 3)


def interpolate_linearly(values: Tensor, lattice: Volume, volume: Volume) -> Tensor:
    """Interpolate (..., *lattice.shape) `values` to `volume`. Beyond the lattice, its faces continue."""
    axes = zip(lattice.centres(), volume.centres(), strict=True)
    return _interpolate_axes(values, lattice, [centres.clip(nodes[0], nodes[-1]) for nodes, centres in axes], 1)


def apply_gaussian(values: Tensor, shape: tuple[int, ...], deviation: float) -> Tensor:
    """Return the sums of (..., *shape) `values` in Gaussian windows with a peak of 1. `deviation` is in nodes."""
    indices = (torch.arange(size, dtype=values.dtype) for size in shape)
    exponents = (((index[:, None] - index) / deviation).square() / 2 for index in indices)
    return apply_matrices(values, [(-exponent).exp() * (exponent < 20) for exponent in exponents])  # no denormals
