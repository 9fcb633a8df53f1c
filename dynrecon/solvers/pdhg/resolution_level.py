"""The two convex subproblems of `Grid`, for the image and for the velocity, at one resolution.

PDHG minimises the objective multiplied by the image's element count, so that the term weights are of order 1.
"""

import copy
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from dynrecon.models.frames import resample_array
from dynrecon.objective.affine_fit import AffineFit
from dynrecon.objective.array_samples import evaluate_array_terms
from dynrecon.objective.builtin_terms import AFFINE_WEIGHT
from dynrecon.objective.finite_differences import (
    broadcast_per_frame,
    compute_edge_weights,
    compute_mean_variation,
    compute_quadrature_weights,
    compute_total_change,
    get_chunk_slices,
)
from dynrecon.objective.flow import (
    ContinuityOperator,
    FlowOperator,
    LinearisedFlowOperator,
    MassConservationOperator,
    TemporalDifference,
    WarpedFlowOperator,
)
from dynrecon.objective.terms import Objective
from dynrecon.problem.model_protocol import Model
from dynrecon.problem.problem import MIN_BINNING_FACTOR, Problem
from dynrecon.projection.binning import bin_detector_response, bin_projections
from dynrecon.projection.projector import Projector
from dynrecon.scans.geometry import Floats, Geometry, Volume
from dynrecon.solvers.pdhg.data_term import DataTerm
from dynrecon.solvers.pdhg.graph_cache import GraphCache
from dynrecon.solvers.pdhg.iteration import DualTerm, ProximalMap, compute_column_sums, solve_pdhg
from dynrecon.solvers.pdhg.sampled_terms import SampledTerms
from dynrecon.solvers.pdhg.term_structure import TermStructure
from dynrecon.solvers.pdhg.terms import LinearResidualProx, LocalShearTerm, TemporalHuberTerm, TotalVariationTerm

# Dual step factors, which set the ratio of the dual to the primal step size.
_DATA_STEP_FACTOR = 0.07  # up to 64 pixels per axis
_IMAGE_STEP_FACTOR = 2.0
_VELOCITY_STEP_FACTOR = 3.0

# A sampled term of the velocity may limit the primal step as much as TV does with this multiple of gamma as its weight.
_REFERENCE_BETA_PER_GAMMA = 0.015

_MAX_VELOCITY_PIXEL_COUNT = 256  # along the longest axis
_MAX_MIRRORED_ELEMENT_COUNT = 1 << 24  # a larger image uses only one TV stencil, to save memory


def _resample_frames(frames: Tensor, source_volume: Volume, target_volume: Volume, out: Tensor) -> None:
    for chunk in get_chunk_slices(out):
        out[chunk] = resample_array(frames[chunk], source_volume, target_volume)


def _get_default_batch_count(views_per_frame: float) -> int:
    """Return the count that gives a batch 2 views per frame, up to 16, or 20 views per frame, up to 48, if greater."""
    small_batch_count = np.clip(views_per_frame / 2, 1, 16)
    large_batch_count = min(views_per_frame / 20, 48)
    return int(max(small_batch_count, large_batch_count))


def _apply_identity_prox(x: Tensor, tau: Tensor) -> None:
    """Leave `x` unchanged, which is the proximal map of G = 0."""


def scale_default_alpha(weights: Objective, problem: Problem) -> Objective:
    """Reduce `alpha` if `problem.resolution` exceeds 128, because TV removes contrast from small features first."""
    return copy.replace(weights, alpha=(weights.alpha or 0.0) * min(1, 128 / problem.resolution) ** 0.75)


class ResolutionLevel:
    """The image, velocity and dual variables at frame `times`, with `pixel_count` pixels along the longest axis.

    `sampled_terms` are the terms without a fused path. They are in addition to the weights that each solve is given.
    """

    def __init__(
        self,
        problem: Problem,
        times: Floats,
        pixel_count: int,
        has_motion: bool,
        is_warped: bool,
        batch_count: int | None,
        create_projector: Callable[..., Projector] = Projector,
        sampled_terms: Sequence[TermStructure] = (),
        data_step_multiplier: float = 1.0,
    ) -> None:
        self.problem = problem
        self.times = times
        self.has_motion = has_motion
        self.is_warped = is_warped
        self.batch_count = batch_count
        self.create_projector = create_projector
        self.sampled_terms = sampled_terms
        self.data_step_multiplier = data_step_multiplier
        self.conserves_mass = has_motion and problem.user_objective.conserves_mass
        self.intervals = np.diff(times)
        self.quadrature_weights = compute_quadrature_weights(times)
        self.volume = problem.volume.resampled(pixel_count)
        velocity_pixel_count = min(pixel_count, _MAX_VELOCITY_PIXEL_COUNT) if is_warped else pixel_count
        self.velocity_volume = self.volume.resampled(velocity_pixel_count)

        ndim = self.volume.ndim
        velocity_frame_count = len(times) - 1 if has_motion else 0
        self.image = problem.projections.new_zeros(len(times), 1, *self.volume.shape)
        self.velocity = self.image.new_zeros(velocity_frame_count, ndim, *self.velocity_volume.shape)
        self.duals = {
            "tv_image": self.image.new_zeros(ndim, *self.image.shape),
            "flow": torch.zeros_like(self.image[1:]),
            "tv_velocity": self.velocity.new_zeros(ndim, *self.velocity.shape),
            "unsteadiness": torch.zeros_like(self.velocity[1:]),
        }
        if self.conserves_mass:
            self.duals["continuity"] = torch.zeros_like(self.velocity[:, :1])
        if has_motion and problem.user_objective.coherence:
            self.duals["local_shear"] = torch.zeros_like(self.duals["tv_velocity"])
            self.duals["affine_part"] = self.velocity.new_zeros(velocity_frame_count, ndim, ndim + 1)
        self.image_terms = SampledTerms(sampled_terms, "image", times, self.volume, self.image)
        moving_terms = sampled_terms if has_motion else ()
        self.velocity_terms = SampledTerms(moving_terms, "velocity", times, self.velocity_volume, self.image)
        self._image_graph_cache = GraphCache()
        self._velocity_graph_cache = GraphCache()
        self.support: Tensor | None = None
        if problem.support is not None:
            self.support = resample_array(problem.support, problem.volume, self.volume).sign()
        self.data_term = self._create_data_term(min_rays_per_cell=1)

    def get_binned_measurements(self, problem: Problem) -> tuple[Geometry, Tensor, Tensor | None]:
        """Return the geometry, projections and weights of `problem`, binned to this level's pixel size."""
        geometry = problem.geometry
        binning_factor = self.volume.pixel_size * problem.resolution / 2
        if binning_factor <= MIN_BINNING_FACTOR:
            return geometry, problem.projections, problem.weights
        detector_shape = tuple(max(1, round(size / binning_factor)) for size in geometry.detector_shape)
        return bin_projections(geometry, problem.projections, problem.weights, detector_shape)

    def _create_data_term(self, min_rays_per_cell: int) -> DataTerm:
        problem = self.problem
        pixel_count = max(self.volume.shape)
        geometry, measured, weights = self.get_binned_measurements(problem)
        local_view_indices = problem.views if problem.ranks.size > 1 else np.arange(len(problem.times))
        min_view_count = min(problem.ranks.all_gather(len(local_view_indices)))
        batch_count = self.batch_count or _get_default_batch_count(min_view_count / len(self.times))
        angles, times = problem.get_exposure_samples(pixel_count)
        projector = self.create_projector(geometry, angles.ravel(), self.volume)
        if projector.rays_per_cell < min_rays_per_cell:
            projector = self.create_projector(geometry, angles.ravel(), self.volume, min_rays_per_cell)
        return DataTerm(
            projector,
            times,
            self.times,
            measured,
            weights,
            fidelity=problem.data_fidelity,
            response=bin_detector_response(problem.detector_response, problem.geometry, geometry.detector_shape),
            term_weight=self.image.numel(),
            dual_step_factor=_DATA_STEP_FACTOR * self.data_step_multiplier * max(1, pixel_count / 64) ** 0.7,
            batch_count=min(min_view_count, batch_count),
            ranks=problem.ranks,
            local_view_indices=local_view_indices,
        )

    def create_finer_level(self, pixel_count: int) -> ResolutionLevel:
        """Return a level of `pixel_count` pixels, initialised with this level's image and velocity."""
        level = ResolutionLevel(
            self.problem,
            self.times,
            pixel_count,
            self.has_motion,
            self.is_warped,
            self.batch_count,
            self.create_projector,
            self.sampled_terms,
            self.data_step_multiplier,
        )
        _resample_frames(self.image, self.volume, level.volume, out=level.image)
        _resample_frames(self.velocity, self.velocity_volume, level.velocity_volume, out=level.velocity)
        return level

    def initialise_from_model(self, model: Model) -> None:
        """Set the image, and the velocity if there is one, to those of `model`."""
        for frame, time in zip(self.image, self.times, strict=True):
            frame.copy_(model.image(self.volume, float(time)))
        for frame, time in zip(self.velocity, self.image_terms.lattice.midpoints, strict=False):
            frame.copy_(model.velocity(self.velocity_volume, float(time)))

    def start_final_stage(self, problem: Problem, is_precise: bool) -> None:
        """Switch to the views of `problem`. `is_precise` adds the mirrored TV stencil and, in 2D, 2 rays per cell."""
        added_view_indices = np.setdiff1d(problem.views, self.problem.views)
        data_dual = self.data_term.dual
        self.problem = problem
        self.data_term = self._create_data_term(min_rays_per_cell=2 if is_precise and self.volume.ndim == 2 else 1)
        self.data_term.dual = data_dual
        self._image_graph_cache = GraphCache()
        self.data_term.reset_view_duals(added_view_indices)
        if is_precise and self.image.numel() <= _MAX_MIRRORED_ELEMENT_COUNT:
            self.duals["mirrored_tv_image"] = torch.zeros_like(self.duals["tv_image"])

    def get_state(self) -> dict[str, Tensor]:
        """Return the primal and dual variables under their checkpoint keys, without copying."""
        duals = self.duals | self.image_terms.duals | self.velocity_terms.duals
        return {"image": self.image, "velocity": self.velocity, "data": self.data_term.dual, **duals}

    def _get_image_velocity(self) -> Tensor | None:
        """Return the velocity on the image's volume, or None without motion."""
        return resample_array(self.velocity, self.velocity_volume, self.volume) if self.has_motion else None

    def _get_shift_per_velocity(self, volume: Volume) -> Tensor:
        """Return the factor that converts each interval's velocity to a shift in pixels of `volume`."""
        return broadcast_per_frame(self.intervals / volume.pixel_size, self.image)

    def _create_flow_operator(self, shifts: Tensor) -> WarpedFlowOperator | LinearisedFlowOperator:
        return WarpedFlowOperator(shifts) if self.is_warped else LinearisedFlowOperator(shifts)

    def _create_image_flow_operator(self) -> FlowOperator:
        """Return the operator from the image to the flow term's residual, at the current velocity."""
        if not self.velocity.any():
            return TemporalDifference()
        shifts = self.image.new_empty(*self.velocity.shape[:2], *self.volume.shape)
        _resample_frames(self.velocity, self.velocity_volume, self.volume, out=shifts)
        shifts *= self._get_shift_per_velocity(self.volume)
        operator = self._create_flow_operator(shifts)
        return MassConservationOperator(operator, shifts) if self.conserves_mass else operator

    def solve_image(
        self, objective: Objective, max_iteration_count: int, huber_threshold: float, tolerance: float, seed: list[int]
    ) -> bool:
        """Update the image at fixed velocity, and return whether PDHG converged to `tolerance`."""
        frame_count = len(self.times)
        self.data_term.reset_sampling(seed)
        terms: list[DualTerm] = [self.data_term]
        if objective.alpha:
            dual_names = [name for name in self.duals if name.endswith("tv_image")]
            frame_weights = objective.alpha * frame_count * self.quadrature_weights / self.volume.pixel_size
            tv_weight = broadcast_per_frame(frame_weights / len(dual_names), self.image)
            terms += [
                TotalVariationTerm(self.duals[name], tv_weight, _IMAGE_STEP_FACTOR, is_mirrored="mirrored" in name)
                for name in dual_names
            ]
        if objective.gamma and frame_count > 1:
            operator = self._create_image_flow_operator()
            flow_weight = objective.gamma * frame_count
            terms.append(
                TemporalHuberTerm(self.duals["flow"], operator, flow_weight, _IMAGE_STEP_FACTOR, huber_threshold)
            )
        if self.image_terms.structures:
            velocity = self._get_image_velocity()
            column_sum = float(compute_column_sums(self.image, terms).mean())
            terms += self.image_terms.create_dual_terms(self.image, velocity, column_sum, _IMAGE_STEP_FACTOR)
        has_converged = solve_pdhg(
            self.image, terms, self._apply_image_constraints, max_iteration_count, tolerance, self._image_graph_cache
        )
        self.data_term.synchronise_duals()
        return has_converged

    def _apply_image_constraints(self, image: Tensor, tau: Tensor) -> None:
        """Project `image` onto the images that are 0 outside the support and, for an unsigned problem, nonnegative."""
        if not self.problem.is_signed:
            image.clamp_min_(0)
        if self.support is not None:
            image *= self.support

    def _create_velocity_regularisers(self, objective: Objective, resampled_image: Tensor) -> list[DualTerm]:
        frame_count = len(self.times)
        beta: Tensor | float = objective.beta or 0.0
        if objective.edge_beta:
            beta = beta + objective.edge_beta * compute_edge_weights(resampled_image)
        pixel_size = self.velocity_volume.pixel_size
        interval_weights = broadcast_per_frame(frame_count * self.intervals / pixel_size, resampled_image)
        tv_weight = interval_weights * beta
        terms: list[DualTerm] = [TotalVariationTerm(self.duals["tv_velocity"], tv_weight, _VELOCITY_STEP_FACTOR)]
        if objective.coherence:
            duals = self.duals["local_shear"], self.duals["affine_part"]
            shear_weight = objective.coherence * interval_weights
            edge_weights = compute_edge_weights(resampled_image)
            terms.append(LocalShearTerm(*duals, shear_weight, edge_weights, pixel_size, _VELOCITY_STEP_FACTOR))
        if objective.inertia and frame_count > 2:
            inertia_weight = objective.inertia * frame_count
            terms.append(
                TemporalHuberTerm(
                    self.duals["unsteadiness"], TemporalDifference(), inertia_weight, _VELOCITY_STEP_FACTOR
                )
            )
        return terms

    def solve_velocity(
        self, objective: Objective, max_iteration_count: int, huber_threshold: float, tolerance: float
    ) -> None:
        """Update the velocity at fixed image, with the flow term linearised about the current velocity."""
        if not objective.gamma and not self.velocity_terms.structures:
            return
        resampled_image = resample_array(self.image, self.volume, self.velocity_volume)
        shift_per_velocity = self._get_shift_per_velocity(self.velocity_volume)
        operator = self._create_flow_operator(self.velocity * shift_per_velocity)
        slope = operator.compute_shift_derivative(resampled_image).mul_(shift_per_velocity)
        offset = operator(resampled_image) - (slope * self.velocity).sum(1, keepdim=True)
        flow_weight = (objective.gamma or 0.0) * len(self.times)

        terms = self._create_velocity_regularisers(objective, resampled_image)
        apply_prox: ProximalMap = _apply_identity_prox
        if (
            flow_weight and self.conserves_mass
        ):  # the divergence couples adjacent pixels, so the proximal map has no closed form
            density = (resampled_image[1:] + resampled_image[:-1]) * shift_per_velocity / 2
            continuity = ContinuityOperator(offset, slope, density)
            terms.append(
                TemporalHuberTerm(
                    self.duals["continuity"], continuity, flow_weight, _IMAGE_STEP_FACTOR, huber_threshold
                )
            )
        elif flow_weight:
            apply_prox = LinearResidualProx(offset, slope, flow_weight, huber_threshold)
        if self.velocity_terms.structures:
            reference_weight = _REFERENCE_BETA_PER_GAMMA * flow_weight * float(shift_per_velocity.mean())
            reference_column_sum = 4 * self.volume.ndim * _VELOCITY_STEP_FACTOR * reference_weight
            column_sum = max(float(compute_column_sums(self.velocity, terms).mean()), reference_column_sum)
            terms += self.velocity_terms.create_dual_terms(
                resampled_image, self.velocity, column_sum, _VELOCITY_STEP_FACTOR
            )

        initial_velocity = self.velocity.clone()
        solve_pdhg(self.velocity, terms, apply_prox, max_iteration_count, tolerance, self._velocity_graph_cache)
        if self.is_warped:  # the linearisation is valid for about 1 pixel
            max_increment = 1 / shift_per_velocity
            self.velocity.sub_(initial_velocity).clamp_(-max_increment, max_increment).add_(initial_velocity)

    def compute_terms(self) -> dict[str, float]:
        """Return the unweighted value of each term of the objective, by name."""
        frame_count = len(self.times)
        terms = {
            "data": self.data_term.compute_value(self.image, self.data_term.weights),
            "tv_image": compute_mean_variation(self.image, self.quadrature_weights, self.volume.pixel_size),
        }
        if frame_count > 1:
            terms["flow"] = compute_total_change(self._create_image_flow_operator()(self.image))
        if self.has_motion:
            pixel_size = self.velocity_volume.pixel_size
            edge_weights = compute_edge_weights(resample_array(self.image, self.volume, self.velocity_volume))
            terms["tv_velocity"] = compute_mean_variation(self.velocity, self.intervals, pixel_size)
            terms["edge_tv_velocity"] = compute_mean_variation(self.velocity, self.intervals, pixel_size, edge_weights)
            terms["unsteadiness"] = compute_total_change(self.velocity.diff(dim=0)) if frame_count > 2 else 0.0
            if "local_shear" in self.duals:
                fit = AffineFit(edge_weights[:, 0], pixel_size)
                matrices = fit.fit_matrices(self.velocity)
                local_velocity = self.velocity - fit.render_velocities(matrices)
                matrix_norm = float(matrices.abs().sum((1, 2)).cpu().numpy() @ self.intervals)
                local_variation = compute_mean_variation(local_velocity, self.intervals, pixel_size, edge_weights)
                terms["local_shear"] = local_variation + AFFINE_WEIGHT * matrix_norm
        if self.sampled_terms:
            definitions = [structure.term for structure in self.sampled_terms]
            terms |= evaluate_array_terms(definitions, self.image_terms.lattice, self.image, self._get_image_velocity())
        return terms
