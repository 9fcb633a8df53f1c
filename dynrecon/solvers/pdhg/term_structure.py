"""Analysis of a `Term` on small random arrays: which variables it depends on, and whether it is affine in each."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dynrecon.objective.array_samples import ArrayImageSamples, ArrayVelocitySamples, SampleLattice
from dynrecon.objective.term import Term
from dynrecon.utils.errors import InputError

_PROBE_LATTICE = SampleLattice(np.linspace(0, 1, 6), pixel_size=0.4)
_PROBE_SHAPE = 4, 5, 6
_PROBE_SCALES = 0.01, 1.0, 100.0  # a threshold in the residual is crossed at one of them
_RELATIVE_TOLERANCE = 1e-4


@dataclass(frozen=True)
class TermStructure:
    """What PDHG needs to know about `term`. The variables are "image" and "velocity"."""

    term: Term
    variables: frozenset[str]  # those on which the residual depends
    nonaffine_variables: frozenset[str]
    uses_image_time_derivative: bool
    samples_per_interval: int  # 1 if the residual is the same at both frames of an interval
    component_shape: tuple[int, ...]  # (vectors, components)

    def validate_affine(self, variable: str, method_name: str) -> None:
        if variable in self.nonaffine_variables:
            raise InputError(
                f"{method_name} cannot take the term {self.term.name!r}, whose residual is not affine in the "
                f"{variable}. Return the residual before its norm is taken, or use NeuralField or Transport."
            )


@torch.enable_grad()
def _is_affine(function: Callable[[Tensor], Tensor], first: Tensor, second: Tensor) -> bool:
    """Return whether `function` is affine on the line through two points, and autograd gives its transpose."""
    for scale in _PROBE_SCALES:
        start = (scale * first).requires_grad_()
        end = scale * second
        start_values = function(start)
        end_values = function(end)
        increments = (end_values - start_values).detach()
        tolerance = _RELATIVE_TOLERANCE * (start_values.detach().abs().max() + end_values.abs().max())
        if not (function(start.detach().lerp(end, 0.3)) - start_values - 0.3 * increments).abs().max() <= tolerance:
            return False
        (adjoint,) = torch.autograd.grad(start_values, start, increments)
        if ((adjoint * (end - start)).sum() - increments.square().sum()).abs() > tolerance * increments.abs().sum():
            return False
    return True


@torch.enable_grad()
def analyse_term(term: Term, ndim: int, device: torch.device) -> TermStructure:
    """Return the structure of `term`. An `InputError` names it if it fails, or if it depends on neither variable."""
    generator = torch.Generator().manual_seed(0)
    frame_count = len(_PROBE_LATTICE.times)
    shape = _PROBE_SHAPE[:ndim]
    images = torch.randn(2, frame_count, 1, *shape, generator=generator, dtype=torch.float32).to(device)
    velocities = torch.randn(2, frame_count - 1, ndim, *shape, generator=generator, dtype=torch.float32).to(device)
    image_reference = ArrayImageSamples(_PROBE_LATTICE, images[0])
    accessed_image_members: set[str] = set()

    def compute_residual(image: Tensor = images[0], velocity: Tensor = velocities[0]) -> Tensor:
        u = ArrayImageSamples(_PROBE_LATTICE, image, image_reference)
        v = ArrayVelocitySamples(u, velocity, reference=velocities[0])
        try:
            return term.compute_residual(u, v)
        except (RuntimeError, AttributeError, TypeError, IndexError) as error:
            raise InputError(
                f"The residual of the term {term.name!r} failed on samples whose leading axes are {u.shape}: {error}"
            ) from error
        finally:
            accessed_image_members.update(vars(u))

    functions: dict[str, Callable[[Tensor], Tensor]] = {
        "image": lambda image: compute_residual(image=image),
        "velocity": lambda velocity: compute_residual(velocity=velocity),
    }
    probes = {"image": images, "velocity": velocities}
    variables = {name for name in probes if functions[name](probes[name][0].clone().requires_grad_()).requires_grad}
    if not variables:
        raise InputError(
            f"The residual of the term {term.name!r} has no derivative with respect to the image or the velocity. "
            "Compute it from u and v with torch operations."
        )
    residual = compute_residual()
    return TermStructure(
        term,
        frozenset(variables),
        frozenset(name for name in variables if not _is_affine(functions[name], *probes[name])),
        uses_image_time_derivative="time_derivative" in accessed_image_members,
        samples_per_interval=1 if torch.equal(*residual) else 2,
        component_shape=tuple(residual.shape[-2:]),
    )
