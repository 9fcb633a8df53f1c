"""The gradient of the data term with respect to a template and its motion: warp, project, filter, and the reverse."""

import math

import numpy as np
import torch
from torch import Tensor

from dynrecon.models.frames import resample_array
from dynrecon.problem.problem import Problem
from dynrecon.projection.binning import bin_detector_response
from dynrecon.projection.frame_projector import create_frame_projector
from dynrecon.projection.warp_renderer import WarpRenderer
from dynrecon.scans.geometry import Floats, Geometry, VectorBeam, ViewVectors
from dynrecon.solvers.template.layout import LevelLayout
from dynrecon.solvers.template.level_plan import LevelPlan
from dynrecon.solvers.template.projection_source import ProjectionSource

_RAMP_CUTOFF = 0.17  # cycles per cell
_EPSILON = 1e-15
_WEIGHT_RADIUS = 4  # cells, over which weights are smoothed
_CENTRE_WEIGHT = 1e-3  # of a ray in that mean, which matters only if it has no neighbours
_CHUNK_SIZES = {"cpu": 1 << 22, "cuda": 1 << 28}  # voxels of the frames that are held at a time


def make_ramp_matrix(cell_count: int, exponent: float = 1.0, min_frequency: float = 0.0) -> Tensor:
    """Return a symmetric, positive definite filter that rises like a ramp and levels off at a gain of 1."""
    frequencies = torch.fft.rfftfreq(2 * cell_count, dtype=torch.float64).clamp_min(
        max(0.25 / cell_count, min_frequency)
    )
    kernel = torch.fft.irfft((frequencies / (frequencies**2 + _RAMP_CUTOFF**2).sqrt()) ** exponent)
    indices = torch.arange(cell_count)
    return kernel[(indices[:, None] - indices).abs()].float()


def _crop_geometry(geometry: Geometry, angles: Floats, layout: LevelLayout) -> tuple[Geometry, Floats]:
    """Return the scanner that has only `layout.rows`, and its angles."""
    row_count, *other_sizes = geometry.detector_shape
    if len(layout.rows) == row_count:
        return geometry, angles
    source, centre, steps, is_parallel = geometry.get_view_vectors(angles)
    centre = centre + steps[:, 0] * (layout.rows.start + layout.rows.stop - row_count) / 2
    poses = ViewVectors(source, centre, steps / geometry.pitch[:, None], is_parallel).to_poses()
    cropped = VectorBeam((len(layout.rows), other_sizes[0]), geometry.cell_size, poses, is_parallel)
    return cropped, cropped.angles


class DataGradient:
    """Measures the residual in the norm of a ramp filter, so that a gradient step acts like filtered backprojection.

    A view is the mean of some samples of its exposure. `frames_per_group` is 1 if the samples of a group of views share
    one frame, and otherwise their count. `residual_sums` accumulate each cell's weighted residuals and its weights.
    """

    def __init__(
        self,
        problem: Problem,
        plan: LevelPlan,
        layout: LevelLayout,
        source: ProjectionSource,
        group_count: int,
        frames_per_group: int,
        residual_sums: Tensor | None = None,
    ) -> None:
        self._residual_sums = residual_sums
        device = problem.device
        volume = layout.frame_volume
        angles = problem.get_exposure_samples(plan.resolution)[0][problem.views]
        self._source = source
        self._rows = slice(layout.rows.start, layout.rows.stop)
        self._row_padding = layout.rows.start, plan.geometry.detector_shape[0] - layout.rows.stop
        self._fidelity = problem.data_fidelity
        self._response = bin_detector_response(
            problem.detector_response, problem.geometry, plan.geometry.detector_shape
        )
        self._sample_count = angles.shape[1]
        self._frames_per_group = frames_per_group
        geometry, flat_angles = _crop_geometry(plan.geometry, angles.ravel(), layout)
        self._projector = create_frame_projector(geometry, flat_angles, volume, None, device, torch.float32)
        chunk_group_count = _CHUNK_SIZES[device.type] // (math.prod(volume.shape) * frames_per_group)
        self._chunk_group_count = int(np.clip(chunk_group_count, 1, group_count))
        self._frames = self._projector.allocate_frames(self._chunk_group_count * frames_per_group)
        self._ramp = make_ramp_matrix(geometry.detector_shape[-1], min_frequency=plan.min_ramp_frequency).to(device)
        self._neighbourhood = torch.ones_like(self._ramp).triu(-_WEIGHT_RADIUS).tril(_WEIGHT_RADIUS)
        self._neighbourhood.fill_diagonal_(_CENTRE_WEIGHT)
        self._support = None
        if problem.support is not None:
            self._support = resample_array(problem.support, problem.volume, volume) > 0

    def accumulate(self, renderer: WarpRenderer, views: Tensor, view_weights: Tensor) -> tuple[Tensor, Tensor]:
        """Backpropagate through `renderer`. Return its coefficients' gradient, and the weighted sum of the data terms.

        `views` and `view_weights` are (groups, views), and `renderer` has the frames of each group in turn.
        """
        gradients = []
        data_term = view_weights.new_zeros(())
        for first in range(0, len(views), self._chunk_group_count):
            groups = slice(first, first + self._chunk_group_count)
            indices = slice(groups.start * self._frames_per_group, groups.stop * self._frames_per_group)
            frames = self._frames.take_leading(len(renderer.coefficients[indices]))
            pairs = self._pair_frames_and_views(views[groups])
            frames.storage.zero_()
            renderer.render(indices, frames.interior)
            self._apply_support(frames.interior)
            samples = self._projector.project(frames, *pairs)
            sample_gradient, chunk_term = self._differentiate_residual(samples, views[groups], view_weights[groups])
            frames.storage.zero_()
            self._projector.backproject(sample_gradient, *pairs, frames)
            self._apply_support(frames.interior)
            gradients.append(renderer.backpropagate(indices, frames.interior))
            data_term += chunk_term
        return torch.cat(gradients), data_term

    def _apply_support(self, frames: Tensor) -> None:
        if self._support is not None:
            frames *= self._support

    def _pair_frames_and_views(self, views: Tensor) -> tuple[Tensor, Tensor]:
        """Return the frame and the projector's view for each (group, sample, view)."""
        samples = torch.arange(self._sample_count, device=views.device)[:, None]
        view_indices = views[:, None] * self._sample_count + samples
        pair_indices = torch.arange(view_indices.numel(), device=views.device)
        return pair_indices // (view_indices[0].numel() // self._frames_per_group), view_indices.flatten()

    @torch.enable_grad()
    def _differentiate_residual(self, samples: Tensor, views: Tensor, view_weights: Tensor) -> tuple[Tensor, Tensor]:
        measured, ray_weights = self._source.read_views(views.flatten())
        measured = measured[:, self._rows]
        samples = samples.detach().requires_grad_()
        predicted = self._apply_response(
            samples.unflatten(0, (len(views), self._sample_count, -1)).mean(1).flatten(0, 1)
        )
        with torch.no_grad():
            weights = view_weights.view(-1, *[1] * (measured.ndim - 1)) / measured[0].numel()
            metric = weights
            if ray_weights is not None:
                metric = weights * self._smooth_weights(ray_weights[:, self._rows])
                weights = weights * ray_weights[:, self._rows]
            data_term = self._fidelity.evaluate(predicted, measured, weights) * measured.numel()
            if self._fidelity.data is not None:
                metric = metric * self._fidelity.compute_secant_weights(predicted, predicted)
                weights = weights * self._fidelity.compute_secant_weights(predicted, measured)
            if self._residual_sums is not None:
                self._residual_sums[0, self._rows] += ((predicted - measured) * weights).sum(0)
                self._residual_sums[1, self._rows] += weights.sum(0)
            # The filter mixes rays, so it is scaled by an expected weight, which is independent of each ray's noise.
            scale = metric.sqrt()
            gradient = ((predicted - measured) * (weights / scale.clamp_min(_EPSILON))) @ self._ramp * scale
        return torch.autograd.grad(predicted, samples, gradient)[0], data_term

    def _smooth_weights(self, weights: Tensor) -> Tensor:
        """Return the mean of the nonzero weights around each ray of nonzero weight, and 0 for the others."""
        is_used = weights.sign()
        return is_used * (weights @ self._neighbourhood) / (is_used @ self._neighbourhood).clamp_min(_CENTRE_WEIGHT)

    def _apply_response(self, views: Tensor) -> Tensor:
        """The response takes whole views, so a slab's outermost rows are repeated."""
        if self._response is None:
            return views
        if any(self._row_padding):
            views = torch.nn.functional.pad(views[:, None], (0, 0, *self._row_padding), mode="replicate")[:, 0]
        return self._response(views)[:, self._rows]
