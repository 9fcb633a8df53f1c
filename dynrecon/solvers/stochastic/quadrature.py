"""Randomised quadrature along rays: points whose weighted sum estimates a detector cell's line integral."""

from typing import Any

import torch
from torch import Tensor

from dynrecon.problem.problem import Problem
from dynrecon.projection.rays import Beam
from dynrecon.projection.rendering import Field
from dynrecon.solvers.stochastic.edges import EdgeMap
from dynrecon.solvers.stochastic.response_rows import ResponseRows

# The increments of a low-discrepancy (Kronecker) sequence, by dimension count. The dimensions are the detector cell's
# axes, after the source cell if there is a detector response, and before the exposure if there is one.
_SEQUENCE_INCREMENTS = {
    1: (0.6180339887,),
    2: (0.7548776662, 0.5698402910),
    3: (0.8191725134, 0.6710436067, 0.5497004779),
    4: (0.8566748839, 0.7338918566, 0.6287067210, 0.5385972572),
}


def integrate_rays(image: Field, points: Tensor, lengths: Tensor) -> Tensor:
    """Return the line integrals of `image`, from the `points` and segment `lengths` that `Quadrature` returns."""
    return (image(points).squeeze(-1) * lengths).sum(-1)


class Quadrature:
    """Samples each ray over its length, its cell's area and its exposure. `edge_map` sets the density along the ray.

    With a detector response, each point is on the ray of a random cell that contributes to the recorded one, so the
    weighted sum estimates the recorded value. `cell_indices` limits the cells that later calls may request.
    """

    def __init__(self, problem: Problem, edge_map: EdgeMap | None = None, cell_indices: Tensor | None = None) -> None:
        device = problem.device
        self.edge_map = edge_map
        self.beam = Beam(problem.geometry, problem.angles, device)
        self.times = torch.tensor(problem.times, dtype=torch.float32, device=device)
        self.half_extent = torch.tensor(problem.volume.half_extent, dtype=torch.float64, device=device)
        self._axis_row, self._axis_column = problem.geometry.axis_position[-2:].tolist()
        # The duration and the angular range of each view, or an empty list if the views are instantaneous.
        self.exposure = [torch.tensor(values, dtype=torch.float32, device=device) for values in problem.exposure or ()]
        self.response_rows: ResponseRows | None = None
        if problem.detector_response is not None:
            if cell_indices is None:
                cell_indices = torch.arange(len(self.beam.cell_positions), device=device)
            detector_shape = problem.geometry.detector_shape
            self.response_rows = ResponseRows(problem.detector_response, detector_shape, cell_indices.unique())

    def __call__(
        self, view_indices: Tensor, cell_indices: Tensor, sample_count: int, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Return (rays, sample_count, d + 1) points, and the (rays, sample_count) lengths of their ray segments."""
        device = view_indices.device
        tensor_options: dict[str, Any] = {"dtype": torch.float32, "device": device}
        times = self.times[view_indices]

        # Each cell has a central ray, and one ray that is offset by 1 cell along each detector axis.
        detector_ndim = self.beam.cell_positions.shape[1]
        cell_offsets = torch.eye(detector_ndim + 1, dtype=torch.float64, device=device)[:, 1:]
        rays = self.beam.get_rays(view_indices, self.beam.cell_positions[cell_indices, None] + cell_offsets)
        entry_distances, ray_lengths = (values[:, :1, None] for values in rays.intersect_box(self.half_extent))
        entry_points = (rays.origins + entry_distances * rays.directions).float()
        chords = (ray_lengths * rays.directions).float()

        dimension_count = detector_ndim + bool(self.exposure) + (self.response_rows is not None)
        increments = torch.tensor(_SEQUENCE_INCREMENTS[dimension_count], **tensor_options)
        random_shifts = torch.rand(len(view_indices), 1, 1 + len(increments), generator=generator, **tensor_options)
        sample_indices = torch.arange(sample_count, **tensor_options)
        quantiles = (sample_indices + random_shifts[..., 0]) / sample_count
        chord_fractions = self._invert_sampling_cdf(quantiles, entry_points[:, :1], chords[:, :1], times)
        offsets = (sample_indices[:, None] * increments + random_shifts[..., 1:]).frac_().sub_(0.5)

        if self.response_rows is None:  # each point is interpolated between the central ray and the offset rays
            detector_offsets = offsets[..., :detector_ndim]
            interpolation_weights = torch.cat([1 - detector_offsets.sum(-1, keepdim=True), detector_offsets], dim=-1)
            positions = torch.baddbmm(
                interpolation_weights @ entry_points, interpolation_weights * chord_fractions[..., None], chords
            )
            weighted_lengths = ray_lengths[..., 0].float()
        else:
            source_indices, source_weights = self.response_rows.sample_sources(cell_indices, offsets[..., 0] + 0.5)
            detector_positions = self.beam.cell_positions[source_indices] + offsets[..., 1 : 1 + detector_ndim]
            positions, source_lengths = self._locate_points(view_indices, detector_positions, chord_fractions)
            weighted_lengths = source_lengths * source_weights
        points = torch.cat([positions, times[:, None, None].expand(-1, sample_count, 1)], dim=-1)
        if self.exposure:
            self._apply_exposure(points, view_indices, offsets[..., -1])
        return points, _compute_segment_fractions(chord_fractions) * weighted_lengths

    def _locate_points(
        self, view_indices: Tensor, detector_positions: Tensor, chord_fractions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return one point on the ray to each of the (rays, n) `detector_positions`, and the length of its chord."""
        rays = self.beam.get_rays(view_indices, detector_positions)
        entry_distances, ray_lengths = rays.intersect_box(self.half_extent)
        distances = entry_distances + chord_fractions * ray_lengths
        return (rays.origins + distances[..., None] * rays.directions).float(), ray_lengths.float()

    def _apply_exposure(self, points: Tensor, view_indices: Tensor, exposure_offsets: Tensor) -> None:
        """Rotate `points` and shift their times in place, by `exposure_offsets` in [-0.5, 0.5) of the exposure."""
        time_offsets, angle_offsets = (values[view_indices, None] * exposure_offsets for values in self.exposure)
        cosine = angle_offsets.cos()
        sine = angle_offsets.sin()
        row_positions = points[..., -3] - self._axis_row
        column_positions = points[..., -2] - self._axis_column
        rotated_row_positions = cosine * row_positions - sine * column_positions
        rotated_column_positions = cosine * column_positions + sine * row_positions
        points[..., -3] = rotated_row_positions + self._axis_row
        points[..., -2] = rotated_column_positions + self._axis_column
        points[..., -1] += time_offsets

    def _invert_sampling_cdf(self, quantiles: Tensor, entry_points: Tensor, chords: Tensor, times: Tensor) -> Tensor:
        """Map uniform `quantiles` to fractions of each chord that are distributed by the edge map's density."""
        if self.edge_map is None:
            return quantiles
        bin_count = max(self.edge_map.volume.shape)
        bin_centres = (torch.arange(bin_count, dtype=torch.float32, device=times.device)[:, None] + 0.5) / bin_count
        density = self.edge_map.get_ray_sampling_density(torch.addcmul(entry_points, bin_centres, chords), times)
        cumulative_density = density.cumsum(1)
        targets = quantiles * cumulative_density[:, -1:]
        bin_indices = torch.searchsorted(cumulative_density, targets).clamp_max_(bin_count - 1)
        distances_to_bin_end = (cumulative_density.gather(1, bin_indices) - targets) / density.gather(1, bin_indices)
        return (bin_indices + 1 - distances_to_bin_end) / bin_count


def _compute_segment_fractions(chord_fractions: Tensor) -> Tensor:
    """Return the length of the part of [0, 1] that is nearest to each of the sorted (rays, n) `chord_fractions`."""
    midpoints = (chord_fractions[:, 1:] + chord_fractions[:, :-1]) / 2
    first_column = chord_fractions[:, :1]
    return midpoints.diff(dim=1, prepend=torch.zeros_like(first_column), append=torch.ones_like(first_column))
