"""The motion that a result's images show, but that its displacement lacks."""

import torch
from torch import Tensor

from dynrecon.measurements.information import compute_gradients, sum_blocks
from dynrecon.measurements.lattice import apply_gaussian, interpolate_cubically
from dynrecon.measurements.protocol import MovingImage
from dynrecon.projection.rendering import sample_arrays
from dynrecon.scans.geometry import Volume

_MAX_SUBDIVISION = 2  # samples per node, along each axis
_WINDOW = 6.0  # samples: a Gaussian's deviation
_DAMPING = 0.1  # of the mean squared gradient


def measure_misalignment(
    source: MovingImage, start_time: float, end_time: float, lattice: Volume, displacement: Tensor
) -> Tensor:
    """Return, on `lattice`, the squared length of a Lucas-Kanade step that aligns the images further."""
    factor = min(_MAX_SUBDIVISION, round(lattice.pixel_size / source.volume.pixel_size))
    volume = lattice.resampled(factor * max(lattice.shape))
    first, last = torch.from_numpy(source.image([start_time, end_time], volume))
    points = torch.from_numpy(volume.get_points()).float()
    points += interpolate_cubically(displacement, lattice, volume).movedim(0, -1)
    is_inside = (abs(points - points.new_tensor(volume.centre)) < points.new_tensor(volume.half_extent)).all(-1)
    warped = sample_arrays(last[None], volume, points, padding_mode="border")[..., 0]
    gradients = compute_gradients((first + warped) / 2, volume.pixel_size) * is_inside
    products = torch.cat([gradients * (warped - first), gradients.square()])
    sums = torch.stack([sum_blocks(product, factor) for product in products]).double()
    correlations, energies = apply_gaussian(sums, lattice.shape, _WINDOW / factor).chunk(2)
    return (correlations / (energies + _DAMPING * energies.mean())).nan_to_num().square().sum(0)
