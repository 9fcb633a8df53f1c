"""The strain of a displacement over a gauge length, and its invariants."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dynrecon.measurements.lattice import create_basis
from dynrecon.projection.warp import apply_matrices
from dynrecon.scans.geometry import Floats, Volume
from dynrecon.utils.errors import InputError
from dynrecon.utils.validation import validate_float

_MIN_GAUGE = 0.01  # pixels
_MIN_DEFAULT_GAUGE = 4
_MAX_GAUGE_COUNT = {2: 64, 3: 32}  # along the longest axis, by ndim: as many as a spline motion has cells
_CHUNK_SIZE = 1 << 15  # voxels


@dataclass(frozen=True, eq=False)
class Strain:
    """The Green-Lagrange strain E of the material at each pixel at the first of two times. Extension is positive."""

    tensor: NDArray[np.float32] = field(repr=False)  # (d, d, *shape), along the image's axes
    gauge_length: float  # the side of the square or cube over which the deformation gradient F is averaged

    @cached_property
    def volumetric(self) -> NDArray[np.float32]:
        """The (*shape) relative change of volume, or of area in 2D: det F - 1."""
        return self._map_tensors(_compute_volume_change)

    @cached_property
    def deviatoric(self) -> NDArray[np.float32]:
        """The (d, d, *shape) tensor less its isotropic part: E' = E - I tr E / d."""
        return self._map_tensors(_compute_deviator)

    @cached_property
    def equivalent(self) -> NDArray[np.float32]:
        """The (*shape) von Mises strain: the square root of 2/3 E':E'."""
        return self._map_tensors(lambda tensors: (2 / 3 * _compute_deviator(tensors).square().sum((0, 1))).sqrt())

    @cached_property
    def principal(self) -> NDArray[np.float32]:
        """The (d, *shape) eigenvalues, from the largest to the smallest."""
        return self._map_tensors(_compute_eigenvalues)

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> NDArray[np.float32]:
        """Apply `function` to (d, d, voxels) chunks, in double precision."""
        tensors = torch.from_numpy(self.tensor).flatten(2)
        component_shape = function(tensors[..., :1]).shape[:-1]
        values = tensors.new_empty(*component_shape, tensors.shape[-1])
        for chunk, output in zip(tensors.split(_CHUNK_SIZE, -1), values.split(_CHUNK_SIZE, -1), strict=True):
            output.copy_(function(chunk.double()))
        return values.view(*component_shape, *self.tensor.shape[2:]).numpy()


def _create_identity(tensors: Tensor) -> Tensor:
    return torch.eye(len(tensors), dtype=tensors.dtype)[..., None]


def _compute_mean_eigenvalue(tensors: Tensor) -> Tensor:
    return torch.stack([tensors[axis, axis] for axis in range(len(tensors))]).mean(0)


def _compute_deviator(tensors: Tensor) -> Tensor:
    return tensors - _create_identity(tensors) * _compute_mean_eigenvalue(tensors)


def compute_determinants(matrices: Tensor) -> Tensor:
    """Return the determinants of (d, d, ...) `matrices`, many times faster than a factorisation of each."""
    if len(matrices) == 2:
        return matrices[0, 0] * matrices[1, 1] - matrices[0, 1] * matrices[1, 0]
    return (torch.linalg.cross(matrices[0], matrices[1], dim=0) * matrices[2]).sum(0)


def _compute_volume_change(tensors: Tensor) -> Tensor:
    return compute_determinants(2 * tensors + _create_identity(tensors)).clamp_min(0).sqrt() - 1


def _compute_eigenvalues(tensors: Tensor) -> Tensor:
    """Solve the characteristic polynomial in closed form, which in 3D has roots a third of a turn apart."""
    deviator = _compute_deviator(tensors)
    squared_norm = deviator.square().sum((0, 1))
    if len(tensors) == 2:
        offsets = (squared_norm / 2).sqrt() * tensors.new_tensor([[1], [-1]])
    else:
        radius = (squared_norm / 6).sqrt()
        cosine = (compute_determinants(deviator) / (2 * radius**3)).nan_to_num().clamp(-1, 1)
        offsets = 2 * radius * ((cosine.acos() + 2 * math.pi * tensors.new_tensor([[0], [2], [1]])) / 3).cos()
    return _compute_mean_eigenvalue(tensors) + offsets


def resolve_gauge_length(gauge_length: float | None, volume: Volume) -> float:
    """Return `gauge_length`, or else the default for a result on `volume`."""
    if gauge_length is None:
        return volume.pixel_size * max(_MIN_DEFAULT_GAUGE, max(volume.shape) / _MAX_GAUGE_COUNT[volume.ndim])
    gauge_length = validate_float("gauge_length", gauge_length, greater_than=0)
    if gauge_length < _MIN_GAUGE * volume.pixel_size:
        raise InputError(
            f"gauge_length={gauge_length:g} is far below the pixel size of {volume.pixel_size:g}. "
            "It is a length in the scan's units."
        )
    return gauge_length


def _create_gauge_matrices(nodes: Floats, centres: Floats, gauge_length: float) -> tuple[Tensor, Tensor]:
    """Return the (nodes, centres) weights of the mean and the mean slope in each gauge, which ends at the faces."""
    if len(nodes) == 1:
        return torch.ones(1, len(centres), dtype=torch.float32), torch.zeros(1, len(centres), dtype=torch.float32)
    half_spacing = (nodes[1] - nodes[0]) / 2
    ends = centres + gauge_length / 2 * np.array([[-1], [1]])
    lower, upper = ends.clip(nodes[0] - half_spacing, nodes[-1] + half_spacing)
    basis = create_basis(nodes)
    mean, slope = ((spline(upper) - spline(lower)).T / (upper - lower) for spline in (basis.antiderivative(), basis))
    return torch.from_numpy(mean).float(), torch.from_numpy(slope).float()


def compute_strain(displacement: Tensor, lattice: Volume, volume: Volume, gauge_length: float) -> Strain:
    """Return the strain on `volume` of a (d, *lattice.shape) `displacement`, whose lattice covers it."""
    ndim = volume.ndim
    matrices = [
        _create_gauge_matrices(nodes, centres, gauge_length)
        for nodes, centres in zip(lattice.centres(), volume.centres(), strict=True)
    ]
    tensor = displacement.new_empty(ndim, ndim, *volume.shape)
    for component, axis in itertools.product(range(ndim), repeat=2):
        axis_matrices = [slope if index == axis else mean for index, (mean, slope) in enumerate(matrices)]
        tensor[component, axis] = apply_matrices(displacement[component], axis_matrices)
    for gradients in tensor.flatten(2).split(_CHUNK_SIZE, -1):
        products = (gradients[:, :, None] * gradients[:, None]).sum(0)
        gradients.copy_((gradients + gradients.transpose(0, 1) + products) / 2)
    return Strain(tensor.numpy(), gauge_length)
