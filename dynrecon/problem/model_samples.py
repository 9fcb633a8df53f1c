"""The samples that terms take, for any model: its values on a lattice, and differences between shifted lattices."""

import itertools
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import pad

from dynrecon.objective.term import Term
from dynrecon.problem.model_protocol import Model
from dynrecon.scans.geometry import Floats, Volume

_MAX_LATTICE_SIZE = {2: 64, 3: 16}  # points along one axis, by ndim
_SECOND_DIFFERENCE_STEP = 1 / 32  # a smaller step amplifies the rounding error of float32
_EDGE_STRENGTH_EPSILON = 1e-12  # gives a constant image a uniform edge strength
_AFFINE_FIT_TOLERANCE = 1e-6  # relative to the largest singular value of the normal matrix

# One (times, points) array of positions for each spatial axis, and then the (times, 1) times.
type Coordinates = list[Floats]
type Sampler = Callable[[Coordinates], Tensor]  # returns (times, *lattice, ...)


class _SparseVolume(Volume):
    """Pixels of `pixel_size` whose centres along each axis are arbitrary, sorted `positions`."""

    positions: list[Floats]

    def __init__(self, positions: list[Floats], pixel_size: float) -> None:
        super().__init__(tuple(map(len, positions)), pixel_size)
        vars(self).update(positions=positions)

    def centres(self) -> list[Floats]:
        return list(self.positions)

    def scale_lengths(self, factor: float) -> _SparseVolume:
        return _SparseVolume([axis * factor for axis in self.positions], self.pixel_size * factor)

    def crop(self, *slices: slice) -> _SparseVolume:
        axes = zip(self.positions, slices, strict=True)
        return _SparseVolume([axis[indices] for axis, indices in axes], self.pixel_size)

    def translate(self, offset: ArrayLike) -> _SparseVolume:
        axes = zip(self.positions, np.asarray(offset), strict=True)
        return _SparseVolume([axis + distance for axis, distance in axes], self.pixel_size)


class _Lattice:
    """For each of `times`, a stratified sample of the pixel centres of `volume`, or all of them if they are few."""

    def __init__(self, volume: Volume, times: Floats, is_static: bool, generator: np.random.Generator) -> None:
        self.volume = volume
        self.coordinates: Coordinates = []
        for centres in volume.centres():
            point_count = min(len(centres), _MAX_LATTICE_SIZE[volume.ndim])
            offsets = (generator.permutation(len(times)) + generator.random()) / len(times)
            indices = (np.arange(point_count) + offsets[:, None]) * (len(centres) / point_count)
            self.coordinates.append(centres[indices.astype(int)])
        self.shape = (len(times), *(positions.shape[1] for positions in self.coordinates))
        self.coordinates.append(times[:, None] * (not is_static))
        self.bounds = [(centres[0], centres[-1]) for centres in volume.centres()] + [(0.0, 0.0 if is_static else 1.0)]

    def create_sampler(self, render: Callable[[Volume, float], Tensor]) -> Sampler:
        def sample_values(coordinates: Coordinates) -> Tensor:
            frames = []
            for *positions, time in zip(*coordinates, strict=True):
                volume = _SparseVolume(positions, self.volume.pixel_size)
                frames.append(render(volume, time.item()))
            return torch.stack(frames)

        return sample_values

    def broadcast_along_axis(self, values: Floats, axis: int, like: Tensor) -> Tensor:
        """Return `values`, which are shaped like the coordinates of `axis`, so that they broadcast against `like`."""
        shape = [len(values)] + [1] * (like.ndim - 1)
        if axis < self.volume.ndim:
            shape[1 + axis] = -1
        return torch.from_numpy(values).to(like).reshape(shape)

    def differentiate(self, sample: Sampler, axis: int, step: float) -> Sampler:
        """Return the central difference of `sample` over `step`, which becomes one-sided at the bounds of `axis`."""

        def sample_derivative(coordinates: Coordinates) -> Tensor:
            lower, upper = ((coordinates[axis] + sign * step / 2).clip(*self.bounds[axis]) for sign in (-1, 1))
            lower_values, upper_values = (
                sample([*coordinates[:axis], positions, *coordinates[axis + 1 :]]) for positions in (lower, upper)
            )
            distances = np.where(upper > lower, upper - lower, np.inf)
            return (upper_values - lower_values) / self.broadcast_along_axis(distances, axis, upper_values)

        return sample_derivative

    def compute_gradient(self, sample: Sampler) -> Tensor:
        derivatives = (self.differentiate(sample, axis, self.volume.pixel_size) for axis in range(self.volume.ndim))
        return torch.stack([derivative(self.coordinates) for derivative in derivatives], -1)

    def compute_second_derivative(self, sample: Sampler, *axes: int) -> Tensor:
        """Return the derivative along two `axes`. The stencil is shifted inwards at the bounds."""
        coordinates = list(self.coordinates)
        for axis in axes:
            lower, upper = self.bounds[axis]
            min_step = self.volume.pixel_size if axis < self.volume.ndim else 0.0
            step = min(max(_SECOND_DIFFERENCE_STEP, min_step), (upper - lower) / 2)
            margin = step * axes.count(axis) / 2
            coordinates[axis] = coordinates[axis].clip(lower + margin, upper - margin)
            sample = self.differentiate(sample, axis, step)
        return sample(coordinates)


class _Samples:
    """The values and the first derivatives of what `render` returns, which has any components on its last axis."""

    time_step: ClassVar[float]

    def __init__(self, render: Callable[[Volume, float], Tensor], lattice: _Lattice) -> None:
        self.shape = lattice.shape
        self._lattice = lattice
        self._sample = lattice.create_sampler(render)

    @cached_property
    def value(self) -> Tensor:
        return self._sample(self._lattice.coordinates)

    @cached_property
    def gradient(self) -> Tensor:
        return self._lattice.compute_gradient(self._sample)

    @cached_property
    def time_derivative(self) -> Tensor:
        lattice = self._lattice
        return lattice.differentiate(self._sample, lattice.volume.ndim, self.time_step)(lattice.coordinates)


class _ImageSamples(_Samples):
    """Implements `ImageSamples`."""

    time_step = 1 / 256

    @cached_property
    def edge_strength(self) -> Tensor:
        strength = self.gradient.detach().norm(dim=-1) + _EDGE_STRENGTH_EPSILON
        return strength / strength.mean()


class _VelocitySamples(_Samples):
    """Implements `VelocitySamples`. The affine part is the least-squares fit, weighted by the edge strength."""

    time_step = 1 / 32  # wide enough to include the jumps of a velocity that is piecewise constant in time

    def __init__(self, model: Model, lattice: _Lattice, image: _ImageSamples) -> None:
        super().__init__(lambda volume, time: model.velocity(volume, time).movedim(0, -1), lattice)
        self._image = image

    @cached_property
    def divergence(self) -> Tensor:
        return self.gradient.diagonal(dim1=-2, dim2=-1).sum(-1)

    @cached_property
    def _homogeneous_positions(self) -> Tensor:
        """(times, *lattice, d + 1): each point's position, and then 1."""
        like = self._image.edge_strength
        positions = [
            self._lattice.broadcast_along_axis(values, axis, like).expand_as(like)
            for axis, values in enumerate(self._lattice.coordinates[:-1])
        ]
        return pad(torch.stack(positions, -1), (0, 1), value=1.0)

    def _fit_affine(self, vectors: Tensor) -> Tensor:
        """Return the (times, *lattice, d, d + 1) coefficients of each time's fit to (times, *lattice, d) `vectors`."""
        positions = self._homogeneous_positions.flatten(1, -2).double()
        weighted_positions = self._image.edge_strength.flatten(1)[..., None] * positions
        inverses = torch.linalg.pinv(positions.mT @ weighted_positions, rtol=_AFFINE_FIT_TOLERANCE, hermitian=True)
        matrices = (vectors.flatten(1, -2).mT.double() @ weighted_positions @ inverses).to(vectors)
        return matrices[:, *[None] * self._lattice.volume.ndim].expand(*self._image.shape, -1, -1)

    @cached_property
    def affine_part(self) -> Tensor:
        return self._fit_affine(self.value)

    @cached_property
    def jerk(self) -> Tensor:
        """The Hessian in space and time applied to (v, 1). The affine fit's weights are held constant in time."""
        time_axis = self._lattice.volume.ndim
        tangents = pad(self.value.detach(), (0, 1), value=1.0)[..., None]
        jerk = -2 * (self._fit_affine(self.time_derivative) @ pad(tangents[..., :-1, :], (0, 0, 0, 1)))[..., 0]
        for first, second in itertools.combinations_with_replacement(range(time_axis + 1), 2):
            derivative = self._lattice.compute_second_derivative(self._sample, first, second)
            if first == time_axis:
                derivative = (
                    derivative - (self._fit_affine(derivative) @ self._homogeneous_positions[..., None])[..., 0]
                )
            multiplicity = 1 if first == second else 2
            jerk = jerk + multiplicity * tangents[..., first, :] * tangents[..., second, :] * derivative
        return jerk


def evaluate_model_terms(
    terms: Iterable[Term], model: Model, volume: Volume, times: Floats, is_static: bool, generator: np.random.Generator
) -> dict[str, Tensor]:
    """Return the unweighted mean of each of `terms` over `volume` and `times`, differentiable through `model`.

    The number of points is bounded, whatever the size of `volume`.
    """
    lattice = _Lattice(volume, times, is_static, generator)
    image = _ImageSamples(model.image, lattice)
    velocity = _VelocitySamples(model, lattice, image)
    return {term.name: term.compute_density(image, velocity).mean() for term in terms}
