"""The samples that terms take, for fields that can be evaluated at arbitrary points."""

from collections.abc import Iterable
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from dynrecon.objective.sampled import JERK_TIME_STEP, Collocation, Spacing, Velocity, compute_second_differences
from dynrecon.objective.term import Term
from dynrecon.projection.rendering import Field

_ZERO_VELOCITY = Velocity(lambda points: 0 * points[..., :-1])


class _AutogradDerivatives:
    """The (n, components) `values` of `field` at `points`, and exact derivatives that are differentiable in turn."""

    def __init__(self, field: Field, points: Tensor) -> None:
        self._field = field
        self._points = points.detach().requires_grad_()

    @cached_property
    def values(self) -> Tensor:
        return self._field(self._points)

    @cached_property
    def _jacobian(self) -> Tensor:
        components = self.values.unbind(-1)
        rows = [torch.autograd.grad(component.sum(), self._points, create_graph=True)[0] for component in components]
        return torch.stack(rows, dim=-2)

    @property
    def gradients(self) -> Tensor:
        return self._jacobian[..., :-1]

    @property
    def time_derivatives(self) -> Tensor:
        return self._jacobian[..., -1]


class _DifferenceDerivatives:
    """The same members by central differences, which suit the fused kernels: those have no second derivatives."""

    def __init__(self, field: Field, points: Tensor, space_step: float, time_step: float) -> None:
        self._field = field
        self._points = points
        self._space_step = space_step
        self._time_step = time_step

    def _differentiate(self, axes: slice, step: float) -> Tensor:
        """Return the (n, components, axes) differences over `step`."""
        points = self._points[:, None]
        offsets = torch.eye(points.shape[-1], dtype=points.dtype, device=points.device)[axes] * (step / 2)
        forward, backward = self._field(torch.stack([points + offsets, points - offsets]))
        return (forward - backward).mT / step

    @cached_property
    def values(self) -> Tensor:
        return self._field(self._points)

    @cached_property
    def gradients(self) -> Tensor:
        return self._differentiate(slice(-1), self._space_step)

    @cached_property
    def time_derivatives(self) -> Tensor:
        return self._differentiate(slice(-1, None), self._time_step)[..., 0]


type _Derivatives = _AutogradDerivatives | _DifferenceDerivatives


class _ImageSamples:
    """Implements `ImageSamples`."""

    def __init__(self, derivatives: _Derivatives, collocation: Collocation) -> None:
        self.shape = (len(collocation.points),)
        self._derivatives = derivatives
        self._collocation = collocation

    @property
    def value(self) -> Tensor:
        return self._derivatives.values[:, 0]

    @property
    def gradient(self) -> Tensor:
        return self._derivatives.gradients[:, 0]

    @property
    def time_derivative(self) -> Tensor:
        return self._derivatives.time_derivatives[:, 0]

    @cached_property
    def edge_strength(self) -> Tensor:
        return self._collocation.edge_importance / self._collocation.importance


class _VelocitySamples:
    """Implements `VelocitySamples`. The affine part is the velocity's `bulk` motion."""

    def __init__(self, derivatives: _Derivatives, velocity: Velocity, points: Tensor) -> None:
        self._derivatives = derivatives
        self._velocity = velocity
        self._points = points

    @property
    def value(self) -> Tensor:
        return self._derivatives.values

    @property
    def gradient(self) -> Tensor:
        return self._derivatives.gradients

    @property
    def time_derivative(self) -> Tensor:
        return self._derivatives.time_derivatives

    @cached_property
    def divergence(self) -> Tensor:
        return self.gradient.diagonal(dim1=-2, dim2=-1).sum(-1)

    @cached_property
    def affine_part(self) -> Tensor:
        matrices = self._velocity.compute_affine_matrices(self._points)
        return pad(torch.diag_embed(0 * self._points[:, :-1]), (0, 1)) if matrices is None else matrices

    @cached_property
    def jerk(self) -> Tensor:
        local_values = self._velocity.local(self._points)
        return compute_second_differences(self._velocity, self._points, self.value, local_values) / JERK_TIME_STEP**2


def evaluate_field_terms(
    terms: Iterable[Term], image: Field, velocity: Velocity | None, collocation: Collocation, spacing: Spacing | None
) -> dict[str, Tensor]:
    """Estimate each of `terms`, unweighted, from its definition. A `velocity` of None is 0.

    Derivatives are central differences over `spacing`, or come from autograd if it is None.
    """
    points = collocation.points
    velocity = velocity or _ZERO_VELOCITY
    image_derivatives: _Derivatives
    velocity_derivatives: _Derivatives
    if spacing is None:
        image_derivatives = _AutogradDerivatives(image, points)
        velocity_derivatives = _AutogradDerivatives(velocity, points)
    else:
        image_derivatives = _DifferenceDerivatives(image, points, spacing.image, spacing.time)
        velocity_derivatives = _DifferenceDerivatives(velocity, points, spacing.velocity, spacing.time)
    image_samples = _ImageSamples(image_derivatives, collocation)
    velocity_samples = _VelocitySamples(velocity_derivatives, velocity, points)
    return {
        term.name: collocation.estimate_mean(term.compute_density(image_samples, velocity_samples)) for term in terms
    }
