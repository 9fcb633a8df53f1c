"""The objective's terms that a template has no fused kernel for, by autograd on a lattice of samples."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from dynrecon.models.spline_motion import SplineMotion
from dynrecon.models.template_model import TEMPLATE_BORDER, CoordinateMap, get_interior
from dynrecon.objective.array_samples import ArrayImageSamples, ArrayVelocitySamples, SampleLattice
from dynrecon.objective.term import Term
from dynrecon.objective.terms import Objective
from dynrecon.problem.problem import Problem
from dynrecon.projection.rendering import split_into_slabs
from dynrecon.projection.warp import Warp
from dynrecon.projection.warp_renderer import WarpRenderer
from dynrecon.scans.geometry import Floats, Volume
from dynrecon.solvers.template.layout import LevelLayout

type RendererFactory = Callable[[Warp, Tensor, Tensor], WarpRenderer]  # from a warp, its coefficients and their times

# TV is fused with the voxels' step, and the flow term is the size of the change in place.
_OTHERWISE_HANDLED_NAMES = "tv_image", "flow"
_MAX_VELOCITY_SAMPLE_COUNT = 1 << 16
_IMAGE_TIME_OFFSETS = np.array([0, 1, 2]) / 64
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_MONITORED_PLANE_COUNT = 4


def estimate_total_variation(voxels: Tensor, pixel_size: float) -> Tensor:
    """Return a template's TV for the history. In 3D it is the mean over a few planes."""
    stride = math.ceil(get_interior(voxels).shape[1] / _MONITORED_PLANE_COUNT) if voxels.ndim == 3 else 1
    centre = get_interior(voxels)[:, stride // 2 :: stride]
    squares = torch.zeros_like(centre)
    for axis in range(voxels.ndim):
        starts = [TEMPLATE_BORDER + (other == axis) for other in range(voxels.ndim)]
        neighbours = voxels[tuple(slice(start, start - 2 * TEMPLATE_BORDER) for start in starts)]
        squares += (neighbours[:, stride // 2 :: stride] - centre).square()
    return squares.sqrt().mean() / pixel_size


def select_lattice_terms(objective: Objective) -> list[Term]:
    builtin_terms = [term for term in objective.get_builtin_terms() if term.name not in _OTHERWISE_HANDLED_NAMES]
    return [term for term in builtin_terms if term.weight] + objective.get_user_terms()


def evaluate_terms(terms: list[Term], lattice: SampleLattice, images: Tensor, velocities: Tensor) -> dict[str, Tensor]:
    """Return each term's differentiable mean, for (frames, *shape) `images` and the `velocities` between them."""
    image = ArrayImageSamples(lattice, images[:, None])
    velocity = ArrayVelocitySamples(image, velocities)
    return {term.name: lattice.compute_mean(term.compute_density(image, velocity)) for term in terms}


def _depends_on_image(term: Term, ndim: int, device: torch.device) -> bool:
    images = torch.ones(2, 1, *[3] * ndim, dtype=torch.float32, device=device, requires_grad=True)
    image = ArrayImageSamples(SampleLattice(np.array([0.0, 1.0]), 1.0), images)
    with torch.enable_grad():
        density = term.compute_density(image, ArrayVelocitySamples(image, None))
        return density.requires_grad and torch.autograd.grad(density.sum(), images, allow_unused=True)[0] is not None


class LatticeTerms:
    """Terms of the velocity alone are sampled coarsely at all times, and the others on every voxel at a few times.

    Gradients are those of the weighted terms times `objective_scale`.
    """

    def __init__(self, problem: Problem, objective: Objective, layout: LevelLayout, objective_scale: float) -> None:
        self.terms = select_lattice_terms(objective)
        ndim = problem.volume.ndim
        self._image_terms = [term for term in self.terms if _depends_on_image(term, ndim, problem.device)]
        self._velocity_terms = [term for term in self.terms if term not in self._image_terms]
        self._problem = problem
        self._layout = layout
        self._conserves_mass = objective.conserves_mass
        self._objective_scale = objective_scale
        self._image_times = _IMAGE_TIME_OFFSETS

    def prepare_step(self, index: int) -> None:
        self._image_times = _IMAGE_TIME_OFFSETS + (index * _GOLDEN_RATIO % 1) * (1 - _IMAGE_TIME_OFFSETS[-1])

    def accumulate(self, motion: SplineMotion, create_renderer: RendererFactory) -> tuple[Tensor, dict[str, Tensor]]:
        """Backpropagate through the renderers. Return the motion's coefficients' gradient, and each term's value."""
        coefficients = motion.coefficients.detach().requires_grad_()
        coefficients.grad = torch.zeros_like(coefficients)
        signal = None if motion.signal is None else motion.signal.detach()
        motion = copy.replace(motion, coefficients=coefficients, signal=signal)
        values: dict[str, Tensor] = defaultdict(lambda: coefficients.new_zeros(()))
        if self._velocity_terms:
            times = np.linspace(0, 1, len(coefficients))
            max_size = (_MAX_VELOCITY_SAMPLE_COUNT / len(times) / self._problem.fill_fraction) ** (
                1 / motion.domain.ndim
            )
            volume = motion.domain.resampled(min(round(max_size), 2 * max(motion.cell_counts) + 6))
            values |= self._differentiate(self._velocity_terms, create_renderer, motion, volume, times, 1.0)
        if self._image_terms:
            for _, chunk in split_into_slabs(self._layout.frame_volume):
                fraction = float(np.prod(chunk.half_extent / motion.domain.half_extent))
                arguments = create_renderer, motion, chunk, self._image_times, fraction
                for name, value in self._differentiate(self._image_terms, *arguments).items():
                    values[name] += value
        return coefficients.grad, values

    def _differentiate(
        self,
        terms: list[Term],
        create_renderer: RendererFactory,
        motion: SplineMotion,
        volume: Volume,
        times: Floats,
        fraction: float,
    ) -> dict[str, Tensor]:
        """Backpropagate the terms on `volume`, which is `fraction` of the domain, and return their part of the mean."""
        lattice = SampleLattice(times, volume.pixel_size)
        map_coordinates = CoordinateMap(motion, self._layout.template_volume, self._conserves_mass)
        coordinates = map_coordinates(torch.tensordot(motion.get_time_basis(times), motion.coefficients, 1))
        warp = Warp(motion.get_axes(volume.centres()))
        images = create_renderer(warp, coordinates, torch.from_numpy(times).to(coordinates)).render_differentiably()
        velocities = motion.render_velocities(volume, lattice.midpoints)
        values = {name: fraction * value for name, value in evaluate_terms(terms, lattice, images, velocities).items()}
        loss = self._objective_scale * torch.stack([term.weight * values[term.name] for term in terms]).sum()
        if loss.requires_grad:
            loss.backward(inputs=[motion.coefficients])
        return {name: value.detach() for name, value in values.items()}
