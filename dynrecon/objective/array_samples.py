"""The samples that a `Term` takes, by finite differences of arrays.

`images` is (frames, 1, *shape). `velocities` is (intervals, d, *shape), with one velocity between each two frames.
The samples' leading axes are (samples per interval, intervals, *shape). A single frame counts as one interval.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from dynrecon.objective.affine_fit import AffineFit
from dynrecon.objective.finite_differences import broadcast_per_frame, compute_edge_weights
from dynrecon.objective.flow import warp_images
from dynrecon.objective.term import Term
from dynrecon.scans.geometry import Floats

_JERK_TIME_STEP = 0.06  # rounded to a whole number of intervals


def _differentiate(values: Tensor, axis: int, is_centred: bool) -> Tensor:
    """Return central or forward differences along `axis`, which are one-sided where the stencil does not fit."""
    size = values.shape[axis]
    if size == 1:
        return values * 0
    differences = values.diff(dim=axis)
    last = differences.narrow(axis, size - 2, 1)
    if not is_centred:
        return torch.cat([differences, last], axis)
    interior = (differences.narrow(axis, 0, size - 2) + differences.narrow(axis, 1, size - 2)) / 2
    return torch.cat([differences.narrow(axis, 0, 1), interior, last], axis)


@dataclass(frozen=True, eq=False)
class SampleLattice:
    """The frames' `times`, the pixel size, and the choice of stencil.

    By default, each interval is sampled at both of its frames and gradients are forward differences, so that no
    oscillation is in the null space of a term. `is_centred` samples the midpoint, with central differences, which is
    accurate to second order. The divergence always uses central differences.
    """

    times: Floats
    pixel_size: float
    is_centred: bool = False

    @property
    def intervals(self) -> Floats:
        return np.diff(self.times) if len(self.times) > 1 else np.ones(1)

    @property
    def midpoints(self) -> Floats:
        return self.times[: len(self.intervals)] + self.intervals / 2

    @property
    def quadrature_weights(self) -> Floats:
        """The weight of each interval. They sum to 1."""
        weights: Floats = self.intervals / self.intervals.sum()
        return weights

    def compute_gradient(self, values: Tensor) -> Tensor:
        """Return the (frames, components, *shape, d) gradient of (frames, components, *shape) `values`."""
        scaled_values = values / self.pixel_size
        return torch.stack([_differentiate(scaled_values, axis, self.is_centred) for axis in range(2, values.ndim)], -1)

    def compute_mean(self, density: Tensor) -> Tensor:
        """Return the mean over space and time of `density`, which has one value for each sample."""
        interval_means = density.flatten(2).mean((0, 2))
        return interval_means @ broadcast_per_frame(self.quadrature_weights, interval_means)


class ArrayImageSamples:
    """Implements `ImageSamples`. If `reference` is not None, it supplies the constant `edge_strength`.

    A `max_sample_count` of 1 samples each interval at its midpoint, which halves the cost of a term.
    """

    def __init__(
        self,
        lattice: SampleLattice,
        images: Tensor,
        reference: ArrayImageSamples | None = None,
        max_sample_count: int = 2,
    ) -> None:
        self._lattice = lattice
        self._images = images
        self._reference = reference
        sample_count = 1 if lattice.is_centred or len(images) == 1 else max_sample_count
        self.shape = (sample_count, len(lattice.intervals), *images.shape[2:])

    def _sample_frames(self, frames: Tensor) -> Tensor:
        if len(frames) == 1:
            return frames[None]
        if self.shape[0] == 1:
            return frames[:-1].lerp(frames[1:], 0.5)[None]
        return torch.stack([frames[:-1], frames[1:]])

    @cached_property
    def value(self) -> Tensor:
        return self._sample_frames(self._images[:, 0])

    @cached_property
    def gradient(self) -> Tensor:
        return self._sample_frames(self._lattice.compute_gradient(self._images)[:, 0])

    @cached_property
    def time_derivative(self) -> Tensor:
        frames = self._images[:, 0]
        differences = frames.diff(dim=0) if len(frames) > 1 else frames * 0
        return (differences / broadcast_per_frame(self._lattice.intervals, frames)).expand(self.shape)

    @cached_property
    def edge_strength(self) -> Tensor:
        if self._reference is not None:
            return self._reference.edge_strength[0].expand(self.shape)
        return compute_edge_weights(self._images.detach())[:, 0].expand(self.shape)

    @cached_property
    def affine_fit(self) -> AffineFit:
        """The fit that defines a velocity's affine part, weighted by the edge strength."""
        if self._reference is not None:
            return self._reference.affine_fit
        return AffineFit(self.edge_strength[0], self._lattice.pixel_size)


class ArrayVelocitySamples:
    """Implements `VelocitySamples`, at the points of `image`. `velocities` of None are 0.

    `reference`, which defaults to `velocities`, gives the constant trajectories along which `jerk` is taken.
    """

    def __init__(self, image: ArrayImageSamples, velocities: Tensor | None, reference: Tensor | None = None) -> None:
        if velocities is None:
            _, interval_count, *shape = image.shape
            velocities = image._images.new_zeros(()).expand(interval_count, len(shape), *shape)
        self._image = image
        self._lattice = image._lattice
        self._velocities = velocities
        self._reference = (velocities if reference is None else reference).detach()

    def _expand_to_samples(self, values: Tensor) -> Tensor:
        return values.expand(self._image.shape[0], *values.shape)

    @cached_property
    def value(self) -> Tensor:
        return self._expand_to_samples(self._velocities.movedim(1, -1))

    @cached_property
    def gradient(self) -> Tensor:
        return self._expand_to_samples(self._lattice.compute_gradient(self._velocities).movedim(1, -2))

    @cached_property
    def time_derivative(self) -> Tensor:
        differences = _differentiate(self._velocities, 0, self._lattice.is_centred)
        time_steps = _differentiate(torch.from_numpy(self._lattice.midpoints), 0, self._lattice.is_centred).numpy()
        derivatives = differences / broadcast_per_frame(np.where(time_steps > 0, time_steps, 1), differences)
        return self._expand_to_samples(derivatives.movedim(1, -1))

    @cached_property
    def divergence(self) -> Tensor:
        components = enumerate(self._velocities.unbind(1), start=1)
        differences = torch.stack([_differentiate(component, axis, is_centred=True) for axis, component in components])
        return self._expand_to_samples(differences.sum(0) / self._lattice.pixel_size)

    @cached_property
    def _affine_matrices(self) -> Tensor:
        return self._image.affine_fit.fit_matrices(self._velocities)

    @cached_property
    def affine_part(self) -> Tensor:
        matrices = self._affine_matrices
        return matrices[:, *[None] * matrices.shape[1]].expand(*self._image.shape, -1, -1)

    @cached_property
    def jerk(self) -> Tensor:
        local_velocities = self._velocities - self._image.affine_fit.render_velocities(self._affine_matrices)
        times = self._lattice.midpoints
        stride = min(max(1, round(_JERK_TIME_STEP * len(times))), (len(times) - 1) // 2)
        if stride == 0:
            return self._expand_to_samples(local_velocities.movedim(1, -1) * 0)

        centre = slice(stride, -stride)
        slopes = []
        for neighbour in slice(-2 * stride), slice(2 * stride, None):
            time_steps = broadcast_per_frame(times[neighbour] - times[centre], local_velocities)
            shifts = self._reference[centre] * (time_steps / self._lattice.pixel_size)
            slopes.append((warp_images(local_velocities[neighbour], shifts) - local_velocities[centre]) / time_steps)
        mean_time_steps = broadcast_per_frame((times[2 * stride :] - times[: -2 * stride]) / 2, local_velocities)
        jerks = (slopes[1] - slopes[0]) / mean_time_steps
        nearest_indices = (np.arange(len(times)) - stride).clip(0, len(jerks) - 1)
        return self._expand_to_samples(jerks[nearest_indices].movedim(1, -1))


@torch.no_grad()
def evaluate_array_terms(
    terms: Iterable[Term], lattice: SampleLattice, images: Tensor, velocities: Tensor | None
) -> dict[str, float]:
    """Return the unweighted value of each of `terms`, by name."""
    image = ArrayImageSamples(lattice, images)
    velocity = ArrayVelocitySamples(image, velocities)
    return {term.name: float(lattice.compute_mean(term.compute_density(image, velocity))) for term in terms}
