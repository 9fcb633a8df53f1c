"""The Fisher information that a scan's views have on the displacement of each part of an image."""

import itertools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dynrecon.measurements.protocol import MovingImage
from dynrecon.scans.geometry import Volume

_MAX_SLAB_VOXEL_COUNT = 1 << 21


class Acquisition(NamedTuple):
    """What determines the precision of a scan."""

    view_count: int
    cell_area: float  # at the rotation axis; a length in 2D
    noise: float  # in the line integrals


def compute_gradients(image: Tensor, pixel_size: float) -> Tensor:
    """Return the (d, *shape) central differences, which are 0 along an axis of one pixel."""
    return torch.stack([
        torch.gradient(image, spacing=pixel_size, dim=axis)[0] if size > 1 else torch.zeros_like(image)
        for axis, size in enumerate(image.shape)
    ])  # fmt: skip


def sum_blocks(values: Tensor, size: int) -> Tensor:
    """Return the sums of `values` in blocks of `size` along every axis."""
    for axis in range(values.ndim):
        values = values.unflatten(axis, (-1, size)).sum(axis + 1)
    return values


def _measure_spectrum(gradients: Tensor) -> Tensor:
    """Return the energy of (..., rows, columns) `gradients`, and that energy weighted by the wavelength."""
    shape = gradients.shape[-2:]
    row_frequencies, column_frequencies = (torch.fft.fftfreq(size) for size in shape)
    frequencies = torch.hypot(row_frequencies[:, None], column_frequencies).clamp_min(1 / max(shape))
    powers = torch.fft.fft2(gradients.double()).abs().square()
    return torch.stack([powers.sum(), (powers / frequencies).sum()])


def measure_information(
    source: MovingImage, time: float, lattice: Volume, acquisition: Acquisition
) -> tuple[Tensor, Tensor]:
    """Return each node's (d, d) information per pixel² on a displacement in all views, and its mean |attenuation|.

    A displacement D changes the image u by D·∇u. By the Fourier slice theorem, the mean energy of that change in a view
    is its own energy times its mean wavelength over π. The image is rendered in slabs at full resolution.
    """
    ndim = lattice.ndim
    pixel_size = source.volume.pixel_size
    factor = round(lattice.pixel_size / pixel_size)
    plane_shape = tuple(size * factor for size in lattice.shape[1:])
    thickness = max(1, _MAX_SLAB_VOXEL_COUNT // (math.prod(plane_shape) * factor))
    structure = torch.empty(ndim, ndim, *lattice.shape, dtype=torch.float64)
    means = torch.empty(lattice.shape, dtype=torch.float64)
    energies = torch.zeros(2, dtype=torch.float64)
    for start in range(0, lattice.shape[0], thickness):
        nodes = lattice.centres()[0][start : start + thickness]
        slab = Volume((len(nodes) * factor, *plane_shape), pixel_size, (nodes.mean(), *lattice.centre[1:]))
        image = torch.from_numpy(source.image(time, slab)[0])
        means[start : start + thickness] = sum_blocks(image.abs(), factor) / factor**ndim
        gradients = compute_gradients(image * pixel_size, 1.0)
        for first, second in itertools.combinations_with_replacement(range(ndim), 2):
            sums = sum_blocks(gradients[first] * gradients[second], factor)
            structure[[first, second], [second, first], start : start + thickness] = sums.double()
        energies += _measure_spectrum(gradients if ndim == 2 else gradients[:, :: 2 * factor])
    wavelength = float((energies[1] / energies[0]).nan_to_num())
    ray_density = acquisition.view_count * pixel_size ** (ndim - 1) / acquisition.cell_area
    return structure * (ray_density * wavelength / (np.pi * acquisition.noise**2)), means
