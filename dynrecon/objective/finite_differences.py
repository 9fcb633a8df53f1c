"""Finite-difference regularisers for arrays shaped (frames, components, *shape)."""

import numpy as np
import torch
from torch import Tensor

from dynrecon.objective.terms import compute_total_variation
from dynrecon.scans.geometry import Floats
from dynrecon.utils import chunks

_VALUE_CHUNK_SIZE = 2**20  # small enough that a chunk's temporaries use negligible memory
_GPU_VALUE_CHUNK_SIZE = 2**24  # large enough that a chunk's kernels outlast their launches
_STRENGTH_EPSILON = 1e-12  # gives a constant image a uniform edge strength


def get_chunk_slices(frames: Tensor) -> list[slice]:
    """Split axis 0 of `frames` into chunks of a bounded number of values, or of one frame if it is larger."""
    return chunks.get_chunk_slices(frames.shape, _GPU_VALUE_CHUNK_SIZE if frames.is_cuda else _VALUE_CHUNK_SIZE)


def compute_quadrature_weights(times: Floats) -> Floats:
    """Return the trapezoid-rule weight of each of `times` on the interval [0, 1]."""
    midpoints = (times[1:] + times[:-1]) / 2
    return np.diff([0.0, *midpoints, 1.0])


def broadcast_per_frame(values: Floats, like: Tensor) -> Tensor:
    """Return `values`, one per frame, with the dtype and device of `like` and a shape that broadcasts against it."""
    return torch.tensor(values, dtype=like.dtype, device=like.device).view(-1, *[1] * (like.ndim - 1))


def compute_forward_differences(x: Tensor) -> Tensor:
    """Return the (d, *x.shape) forward differences of `x`, which are 0 at the last index of each spatial axis."""
    return torch.stack([x.diff(dim=axis, append=x.narrow(axis, x.shape[axis] - 1, 1)) for axis in range(2, x.ndim)])


def add_transposed_difference(out: Tensor, y: Tensor, axis: int) -> None:
    """Apply the transpose of the forward difference along `axis` to `y`, and add the result to `out`."""
    difference_count = out.shape[axis] - 1
    differences = y.narrow(axis, 0, difference_count)
    out.narrow(axis, 0, difference_count).sub_(differences)
    out.narrow(axis, 1, difference_count).add_(differences)


def compute_central_difference(x: Tensor, axis: int) -> Tensor:
    """Return the central differences of `x` along `axis`, which are 0 at the first and last index."""
    differences = torch.zeros_like(x)
    interior_count = x.shape[axis] - 2
    if interior_count > 0:
        interior = differences.narrow(axis, 1, interior_count)
        torch.sub(x.narrow(axis, 2, interior_count), x.narrow(axis, 0, interior_count), out=interior)
    return differences.mul_(0.5)


def add_transposed_central_difference(out: Tensor, y: Tensor, axis: int) -> None:
    """Apply the transpose of the central difference along `axis` to `y`, and add the result to `out`."""
    interior_count = out.shape[axis] - 2
    if interior_count > 0:
        interior = y.narrow(axis, 1, interior_count)
        out.narrow(axis, 2, interior_count).add_(interior, alpha=0.5)
        out.narrow(axis, 0, interior_count).sub_(interior, alpha=0.5)


def compute_divergence(vectors: Tensor) -> Tensor:
    """Return the (frames, 1, *shape) divergence of (frames, d, *shape) `vectors`, at a pixel size of 1."""
    components = vectors.split(1, dim=1)
    derivatives = [compute_central_difference(component, axis) for axis, component in enumerate(components, start=2)]
    return torch.stack(derivatives).sum(0)


def compute_central_gradient(images: Tensor) -> Tensor:
    """Return the (frames, d, *shape) gradient of (frames, 1, *shape) `images`, at a pixel size of 1."""
    return torch.cat([compute_central_difference(images, axis) for axis in range(2, images.ndim)], dim=1)


def compute_mean_variation(
    x: Tensor, quadrature_weights: Floats, pixel_size: float, pixel_weights: Tensor | None = None
) -> float:
    """Return the mean over space and time of the TV density of `x`, multiplied by `pixel_weights` if not None."""
    total = 0.0
    for chunk in get_chunk_slices(x):
        density = compute_total_variation(compute_forward_differences(x[chunk]), component_axis=2, space_axis=0)
        if pixel_weights is not None:
            density = density * pixel_weights[chunk, 0]
        frame_means = density.flatten(1).mean(1).double().cpu().numpy()
        total += float(frame_means @ quadrature_weights[chunk])
    return total / pixel_size


def compute_total_change(differences: Tensor) -> float:
    """Return the mean absolute time derivative over space and time, from the `differences` between adjacent frames."""
    absolute_sum = sum(differences[chunk].abs().sum() for chunk in get_chunk_slices(differences))
    pixel_count = differences[0, 0].numel()
    return float(absolute_sum) / pixel_count


def smooth_edge_map(strength: Tensor) -> Tensor:
    """Apply a box filter of width 3 to the spatial axes of (times, *shape) `strength`, and normalise it to mean 1."""
    for axis in range(1, strength.ndim):
        size = strength.shape[axis]
        padded = torch.cat([strength.narrow(axis, 0, 1), strength, strength.narrow(axis, size - 1, 1)], dim=axis)
        strength = (padded.narrow(axis, 0, size) + padded.narrow(axis, 2, size)).add_(strength)
    strength = strength.nan_to_num(nan=0, posinf=0, neginf=0) + _STRENGTH_EPSILON
    return strength / strength.mean()


def compute_edge_weights(images: Tensor) -> Tensor:
    """Return the (intervals, 1, *shape) edge strength of `images`, with mean 1. A single frame is one interval."""
    gradient_norms = compute_central_gradient(images).square_().sum(1).sqrt_()
    return smooth_edge_map(gradient_norms[1:] + gradient_norms[:-1] if len(images) > 1 else gradient_norms)[:, None]
