"""Fast Monte Carlo estimates of the built-in regularisers, from differences along one random direction per point."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from dynrecon.objective.builtin_terms import AFFINE_WEIGHT
from dynrecon.projection.rendering import Field

_MEAN_ABSOLUTE_COSINE = {2: 2 / math.pi, 3: 1 / 2}  # between a fixed and a uniformly random direction, by ndim
JERK_TIME_STEP = 0.06
_JERK_NORM_EPSILON = 1e-6  # added to the squared norm, so that the norm is differentiable at 0

_IMAGE_SUBSAMPLING_FACTOR = 2  # "tv_image" uses 1 in 2 collocation points
_VELOCITY_SUBSAMPLING_FACTOR = 4  # the velocity's terms use 1 in 4


class Collocation(NamedTuple):
    """Random points in space and time, with their importance weights."""

    points: Tensor  # (n, d + 1)
    importance: Tensor  # (n,): the mean of importance * values estimates the mean over the domain
    edge_importance: Tensor  # (n,): the same for the mean weighted by the image's edge strength
    directions: Tensor  # (n, d): uniformly distributed unit vectors

    @classmethod
    def from_batch(cls, batch: Mapping[str, Tensor]) -> Collocation:
        return cls(*(batch[name] for name in cls._fields))

    def subsample_points(self, subsampling_factor: int) -> Collocation:
        """Return the first 1 / `subsampling_factor` of the points, for a smooth term that needs fewer samples."""
        point_count = math.ceil(len(self.points) / subsampling_factor)
        return Collocation(*(tensor[:point_count] for tensor in self))

    def weight_by_edges(self) -> Collocation:
        """Return the same points with `edge_importance` as their `importance`."""
        return Collocation(self.points, self.edge_importance, self.edge_importance, self.directions)

    def estimate_mean(self, values: Tensor, divisor: float = 1.0) -> Tensor:
        """Estimate the mean of `values` / `divisor` over the domain."""
        return values @ (self.importance / (divisor * len(values)))

    def estimate_mean_gradient_norm(self, absolute_differences: Tensor, spacing: float) -> Tensor:
        """Estimate a gradient's mean norm from `absolute_differences` over `spacing` along `directions`."""
        ndim = self.directions.shape[1]
        return self.estimate_mean(absolute_differences, spacing * _MEAN_ABSOLUTE_COSINE[ndim])

    def get_difference_endpoints(self, spacing: float) -> list[Tensor]:
        """Return the two endpoints of central differences over `spacing` along `directions`."""
        spatial_directions = pad(self.directions, (0, 1))
        return [self.points.add(spatial_directions, alpha=sign * spacing / 2) for sign in (1, -1)]


class Spacing(NamedTuple):
    """The step sizes of finite differences: in space for the image and for the velocity, and in time."""

    image: float
    velocity: float
    time: float


@dataclass(frozen=True)
class Velocity:
    """The sum of a `local` field and an optional time-dependent affine `bulk` motion."""

    local: Field
    bulk: Field | None = None  # maps (..., 1) times to d (d + 1) coefficients

    def compute_affine_matrices(self, points: Tensor) -> Tensor | None:
        """Return the (..., d, d + 1) matrices of `bulk`, whose last column is the translation, or None without it."""
        if self.bulk is None:
            return None
        return self.bulk(points[..., -1:]).unflatten(-1, (-1, points.shape[-1]))

    def __call__(self, points: Tensor) -> Tensor:
        return _add_bulk_velocity(self.local(points), self.compute_affine_matrices(points), points)

    def compute_divergence(self, points: Tensor, spacing: float) -> Tensor:
        """Return the divergence at (n, d + 1) `points`, by central differences over `spacing`."""
        offsets = torch.eye(points.shape[-1], dtype=points.dtype, device=points.device)[:-1] * (spacing / 2)
        forward, backward = self(torch.stack([points[:, None] + offsets, points[:, None] - offsets]))
        return (forward - backward).diagonal(dim1=1, dim2=2).sum(-1) / spacing


def _add_bulk_velocity(local_values: Tensor, affine_matrices: Tensor | None, points: Tensor) -> Tensor:
    if affine_matrices is None:
        return local_values
    homogeneous_positions = pad(points[..., None, :-1], (0, 1), value=1.0)
    return local_values + (affine_matrices * homogeneous_positions).sum(-1)


def _estimate_affine_penalty(affine_matrices: Tensor, collocation: Collocation) -> Tensor:
    return collocation.estimate_mean(affine_matrices.abs().sum((1, 2)), 1 / AFFINE_WEIGHT)


def compute_second_differences(
    velocity: Velocity, points: Tensor, velocity_values: Tensor, local_values: Tensor
) -> Tensor:
    """Return the second difference of `velocity.local` along the trajectories, over `JERK_TIME_STEP`."""
    offsets = pad(velocity_values.detach(), (0, 1), value=1.0) * JERK_TIME_STEP
    endpoint_values = velocity.local(torch.stack([points - offsets, points + offsets]))
    return endpoint_values.sum(0) - 2 * local_values


def _estimate_jerk(
    velocity: Velocity, collocation: Collocation, velocity_values: Tensor, local_values: Tensor
) -> Tensor:
    second_differences = compute_second_differences(velocity, collocation.points, velocity_values, local_values)
    norms = second_differences.square().sum(-1).add(_JERK_NORM_EPSILON).sqrt()
    return collocation.weight_by_edges().estimate_mean(norms, JERK_TIME_STEP**2)


def estimate_velocity_terms(
    velocity: Velocity, collocation: Collocation, subset: Collocation, spacing: Spacing, enabled_terms: Collection[str]
) -> tuple[dict[str, Tensor], Tensor]:
    """Return the velocity's terms, and its values at all points of `collocation`.

    The terms are estimated on `subset`, which must be a prefix of `collocation`. "tv_velocity" and "local_shear" are
    always returned, and the others only if they are in `enabled_terms`.
    """
    subset_size = len(subset.points)
    edge_subset = subset.weight_by_edges()
    shifted_points = subset.points.add(pad(subset.directions, (0, 1)), alpha=spacing.velocity)
    all_points = torch.cat([collocation.points, shifted_points])
    local_values, shifted_values = velocity.local(all_points).split([len(collocation.points), subset_size])
    affine_matrices = velocity.compute_affine_matrices(collocation.points)

    differences = shifted_values - local_values[:subset_size]
    terms = {"local_shear": edge_subset.estimate_mean_gradient_norm(differences.abs().sum(-1), spacing.velocity)}
    if affine_matrices is not None:
        terms["local_shear"] = terms["local_shear"] + _estimate_affine_penalty(affine_matrices, collocation)
        offsets = pad(subset.directions * spacing.velocity, (0, 1))
        differences = differences + (affine_matrices[:subset_size] * offsets[:, None]).sum(-1)
    difference_norms = differences.abs().sum(-1)
    velocity_values = _add_bulk_velocity(local_values, affine_matrices, collocation.points)

    terms["tv_velocity"] = subset.estimate_mean_gradient_norm(difference_norms, spacing.velocity)
    if "edge_tv_velocity" in enabled_terms:
        terms["edge_tv_velocity"] = edge_subset.estimate_mean_gradient_norm(difference_norms, spacing.velocity)
    if "jerk" in enabled_terms:
        terms["jerk"] = _estimate_jerk(velocity, subset, velocity_values[:subset_size], local_values[:subset_size])
    if "unsteadiness" in enabled_terms:
        next_points = torch.cat([subset.points[:, :-1], subset.points[:, -1:] + spacing.time], dim=1)
        time_differences = velocity(next_points) - velocity_values[:subset_size]
        terms["unsteadiness"] = subset.estimate_mean(time_differences.abs().sum(-1), spacing.time)
    return terms, velocity_values


def estimate_image_variation(collocation: Collocation, endpoint_values: Sequence[Tensor], spacing: float) -> Tensor:
    """Estimate "tv_image" from the image's values at `collocation.get_difference_endpoints(spacing)`."""
    forward_values, backward_values = endpoint_values
    return collocation.estimate_mean_gradient_norm((forward_values - backward_values).abs(), spacing)


def estimate_terms_by_differences(
    image: Field,
    velocity: Velocity | None,
    collocation: Collocation,
    spacing: Spacing,
    enabled_terms: Collection[str],
    conserves_mass: bool,
) -> dict[str, Tensor]:
    """Estimate the regularisers by finite differences, in random directions and along the trajectories.

    "flow" is the residual of the continuity equation if `conserves_mass`, and otherwise of brightness constancy.
    """
    terms: dict[str, Tensor] = {}
    image_subset = collocation.subsample_points(_IMAGE_SUBSAMPLING_FACTOR)
    endpoints = image_subset.get_difference_endpoints(spacing.image)
    if velocity is not None:
        velocity_subset = collocation.subsample_points(_VELOCITY_SUBSAMPLING_FACTOR)
        terms, velocity_values = estimate_velocity_terms(velocity, collocation, velocity_subset, spacing, enabled_terms)
        tangents = pad(velocity_values, (0, 1), value=1.0)
        endpoints += [collocation.points.add(tangents, alpha=sign * spacing.time / 2) for sign in (1, -1)]

    image_values = image(torch.cat(endpoints)).squeeze(-1).split([len(points) for points in endpoints])
    terms["tv_image"] = estimate_image_variation(image_subset, image_values[:2], spacing.image)
    if velocity is None:
        return terms

    next_values, previous_values = image_values[2:]
    flow_residual = next_values - previous_values
    if conserves_mass:
        value_sums = next_values + previous_values
        divergence = velocity.compute_divergence(collocation.points, spacing.velocity)
        flow_residual = flow_residual + value_sums * divergence * spacing.time / 2
    terms["flow"] = collocation.estimate_mean(flow_residual.abs(), spacing.time)
    return terms
