"""The terms that have no fused path, in the subproblems of one resolution level."""

import functools
import math
from collections.abc import Sequence

from torch import Tensor

from dynrecon.objective.array_samples import (
    ArrayImageSamples,
    ArrayVelocitySamples,
    SampleLattice,
)
from dynrecon.objective.finite_differences import broadcast_per_frame
from dynrecon.objective.terms import Objective
from dynrecon.problem.problem import Problem
from dynrecon.scans.geometry import Floats, Volume
from dynrecon.solvers.pdhg.autograd_term import AutogradTerm
from dynrecon.solvers.pdhg.iteration import DualTerm
from dynrecon.solvers.pdhg.term_structure import TermStructure, analyse_term

_FLOAT32_BYTES = 4
_TEMPORARY_COUNT = 8  # arrays of the size of the largest residual


def select_sampled_terms(objective: Objective, problem: Problem, has_motion: bool) -> list[TermStructure]:
    """Return the terms of `objective` that have no fused path. An `InputError` names one that `Grid` cannot take."""
    builtin_terms = objective.get_builtin_terms() if has_motion else []
    terms = [term for term in builtin_terms if term.weight and term.name == "jerk"]
    terms += objective.get_user_terms()
    structures = [analyse_term(term, problem.volume.ndim, problem.device) for term in terms]
    for structure in structures:
        structure.validate_affine("image", "Grid")
        if has_motion:
            structure.validate_affine("velocity", "Grid")
    return structures


def estimate_sampled_term_bytes(structures: Sequence[TermStructure], frame_count: int, volume: Volume) -> int:
    """Return the bytes of the dual variables and the temporary arrays."""
    sizes = [structure.samples_per_interval * math.prod(structure.component_shape) for structure in structures]
    dual_size = sum(size * len(structure.variables) for size, structure in zip(sizes, structures, strict=True))
    values_per_pixel = dual_size + _TEMPORARY_COUNT * max(sizes, default=0)
    return _FLOAT32_BYTES * values_per_pixel * frame_count * math.prod(volume.shape)


class SampledTerms:
    """Those of `structures` that depend on `variable`, "image" or "velocity", with their duals on `volume`."""

    def __init__(
        self, structures: Sequence[TermStructure], variable: str, times: Floats, volume: Volume, like: Tensor
    ) -> None:
        self.structures = [structure for structure in structures if variable in structure.variables]
        self.variable = variable
        self.lattice = SampleLattice(times, volume.pixel_size)
        self.duals = {
            f"{variable}_term_{index}": like.new_zeros(
                min(structure.samples_per_interval, len(times)),
                len(self.lattice.intervals),
                *volume.shape,
                *structure.component_shape,
            )
            for index, structure in enumerate(self.structures)
        }

    def create_dual_terms(
        self, images: Tensor, velocities: Tensor | None, reference_column_sum: float, dual_step_factor: float
    ) -> list[DualTerm]:
        """Return the PDHG terms, with the other variable fixed. Both arrays are on this object's volume."""
        is_image = self.variable == "image"
        primal = images if is_image else velocities
        assert primal is not None
        # The copy keeps the edge strength and the trajectories constant while the primal variable changes.
        image_reference = ArrayImageSamples(self.lattice, primal.clone() if is_image else images)
        velocity_reference = None if is_image else primal.clone()

        def compute_residual(structure: TermStructure, x: Tensor) -> Tensor:
            u = ArrayImageSamples(
                self.lattice, x if is_image else images, image_reference, structure.samples_per_interval
            )
            v = ArrayVelocitySamples(u, velocities if is_image else x, velocity_reference)
            return structure.term.compute_residual(u, v)

        terms: list[DualTerm] = []
        for structure, dual in zip(self.structures, self.duals.values(), strict=True):
            term_weight = structure.term.weight * len(images) / len(dual)
            sample_weights = broadcast_per_frame(term_weight * self.lattice.quadrature_weights, dual[0])
            operator = functools.partial(compute_residual, structure)
            norm = structure.term.norm
            terms.append(
                AutogradTerm(dual, operator, primal, sample_weights, norm, dual_step_factor, reference_column_sum)
            )
        return terms
