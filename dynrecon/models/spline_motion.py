"""A motion as a cubic B-spline in space and time, in scaled units."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.interpolate import make_interp_spline
from torch import Tensor

from dynrecon.projection.rendering import sample_arrays
from dynrecon.projection.warp import SplineAxis, apply_matrices
from dynrecon.scans.geometry import Floats, Volume, make_grid_points

_DIFFERENCE_STEP = 1e-3  # cells, for the slopes of a basis
_LOOKUP_POINTS_PER_CELL = 4  # on the lattice that is interpolated linearly at arbitrary points
_SOLVED_POINTS_PER_CELL = 2  # on the lattice that is interpolated cubically to a volume's voxels
_INTERPOLATION_MARGIN = 6  # points of that lattice, beyond which one has no effect
_SOURCE_MARGIN = 3  # voxels, for a template's interpolation
_MAX_NEWTON_ITERATIONS = 20
_MAX_NEWTON_STEP = 0.25
_NEWTON_TOLERANCE = 1e-6
_DAMPING = 1e-4  # keeps the inverse Jacobian finite where the spline folds, as it may in air
_POINT_CHUNK_SIZE = 1 << 18


def compute_basis_slopes(positions: Tensor, cell_count: int) -> Tensor:
    """Return the (nodes, positions) derivatives of the basis, per cell."""
    upper, lower = (
        SplineAxis.from_positions(positions + step, cell_count, positions.dtype).basis
        for step in (_DIFFERENCE_STEP, -_DIFFERENCE_STEP)
    )
    return ((upper - lower) / (2 * _DIFFERENCE_STEP)).float()


def evaluate_signal(coefficients: Tensor, times: Tensor) -> Tensor:
    """Return the cubic B-spline with uniform intervals on [0, 1] at `times`, in a time independent of its length."""
    interval_count = len(coefficients) - 3
    positions = times.flatten() * interval_count
    first_nodes = positions.long().clamp(0, interval_count - 1)
    basis = SplineAxis.from_positions(positions - first_nodes, 1, times.dtype).basis
    values = coefficients[first_nodes + torch.arange(4, device=times.device)[:, None]]
    return (basis * values).sum(0).view(times.shape)


def solve_jacobians(gradients: Tensor, vectors: Tensor) -> Tensor:
    """Solve (I + gradients) x = vectors, for (..., d, d) `gradients` and (..., d) `vectors`."""
    identity = torch.eye(vectors.shape[-1], dtype=vectors.dtype, device=vectors.device)
    jacobians = gradients + identity
    normal = jacobians.mT @ jacobians + _DAMPING * identity
    return torch.linalg.solve_ex(normal, jacobians.mT @ vectors[..., None]).result[..., 0]


@dataclass(frozen=True, eq=False)
class SplineMotion:
    """The offset from a point at a time to the position of its material at the reference time.

    The spline's cells cover `domain`, and its intervals in time lie between `knot_times`. A repeated motion adds one
    more field, whose factor is the spline with the coefficients `signal` on uniform intervals.
    """

    domain: Volume
    knot_times: Floats
    coefficients: Tensor  # (intervals + 3, d, *(cells + 3)), and then the repeated motion's field
    signal: Tensor | None = None

    @classmethod
    def create_at_rest(cls, domain: Volume, device: torch.device) -> SplineMotion:
        coefficients = torch.zeros(4, domain.ndim, *[4] * domain.ndim, dtype=torch.float32, device=device)
        return cls(domain, np.array([0.0, 1.0]), coefficients)

    def copy_to(self, device: torch.device) -> SplineMotion:
        signal = None if self.signal is None else self.signal.to(device, copy=True)
        return SplineMotion(self.domain, self.knot_times, self.coefficients.to(device, copy=True), signal)

    @property
    def cell_counts(self) -> tuple[int, ...]:
        return tuple(size - 3 for size in self.coefficients.shape[2:])

    def get_time_basis(self, times: Floats) -> Tensor:
        """Return the (times, len(coefficients)) weights of the coefficients."""
        return self.append_signal(self.get_spline_basis(times), torch.from_numpy(times).to(self.coefficients))

    def get_offset_coefficients(self, time: float) -> Tensor:
        """Return the (d, *nodes) coefficients of the offsets at `time`."""
        return torch.tensordot(self.get_time_basis(np.array([time])), self.coefficients, 1)[0]

    def get_spline_basis(self, times: Floats) -> Tensor:
        """Return the (times, intervals + 3) weights of the coefficients, without the repeated motion's."""
        basis = SplineAxis.from_positions(self._locate_times(times), len(self.knot_times) - 1).basis
        return basis.T.to(self.coefficients.device)

    def append_signal(self, spline_basis: Tensor, times: Tensor) -> Tensor:
        if self.signal is None:
            return spline_basis
        return torch.cat([spline_basis, evaluate_signal(self.signal, times)[:, None]], 1)

    def _locate_times(self, times: Floats) -> Tensor:
        return torch.from_numpy(np.interp(times, self.knot_times, np.arange(len(self.knot_times))))

    def _get_time_slopes(self, times: Floats) -> Tensor:
        positions = self._locate_times(times)
        interval_count = len(self.knot_times) - 1
        durations = torch.from_numpy(np.diff(self.knot_times))[positions.long().clamp_max(interval_count - 1)]
        slopes = (compute_basis_slopes(positions, interval_count) / durations).T.to(self.coefficients)
        if self.signal is None:
            return slopes
        step = _DIFFERENCE_STEP / len(self.signal)
        shifted_times = torch.from_numpy(times[:, None] + [-step, step]).to(slopes.device)
        return torch.cat([slopes, (evaluate_signal(self.signal, shifted_times).diff() / (2 * step)).float()], 1)

    def _locate_positions(self, positions: Sequence[Floats]) -> list[tuple[Tensor, int]]:
        """Return the positions along each axis in cells, with that axis's cell count."""
        axes = zip(positions, self.domain.half_extent, self.cell_counts, strict=True)
        device = self.coefficients.device
        return [(torch.from_numpy((axis / half + 1) * (count / 2)).to(device), count) for axis, half, count in axes]

    def get_axes(self, positions: Sequence[Floats]) -> list[SplineAxis]:
        """Return the basis along each axis, at that axis's `positions`."""
        return [SplineAxis.from_positions(*located) for located in self._locate_positions(positions)]

    def get_node_positions(self) -> Tensor:
        """Return the (d, *nodes) coefficients of the identity map."""
        axes = zip(self.domain.half_extent, self.cell_counts, strict=True)
        positions = [
            ((torch.arange(count + 3, dtype=torch.float64) - 1) * 2 / count - 1) * half for half, count in axes
        ]
        return torch.stack(torch.meshgrid(*positions, indexing="ij")).to(self.coefficients)

    def evaluate_offsets(self, positions: Sequence[Floats], times: Floats) -> tuple[Tensor, Tensor]:
        """Return the (times, *lattice, d) offsets and their (times, *lattice, d, d) gradients, on a lattice."""
        coefficients = torch.tensordot(self.get_time_basis(times), self.coefficients, 1)
        bases = [axis.basis for axis in self.get_axes(positions)]
        gradients = []
        for axis, (located, cell_count) in enumerate(self._locate_positions(positions)):
            slopes = compute_basis_slopes(located, cell_count) * (cell_count / 2 / self.domain.half_extent[axis])
            gradients.append(apply_matrices(coefficients, [*bases[:axis], slopes, *bases[axis + 1 :]]).movedim(1, -1))
        return apply_matrices(coefficients, bases).movedim(1, -1), torch.stack(gradients, -1)

    def evaluate_velocities(self, positions: Sequence[Floats], times: Floats) -> Tensor:
        """Return the (times, *lattice, d) velocities. They are differentiable with respect to the coefficients."""
        rates = torch.tensordot(self._get_time_slopes(times), self.coefficients, 1)
        rates = apply_matrices(rates, [axis.basis for axis in self.get_axes(positions)]).movedim(1, -1)
        return -solve_jacobians(self.evaluate_offsets(positions, times)[1], rates)

    def render_velocities(self, volume: Volume, times: Floats) -> Tensor:
        """Return the (times, d, *volume.shape) velocities."""
        positions, matrices = self.plan_interpolation(volume)
        return apply_matrices(self.evaluate_velocities(positions, times).movedim(-1, 1), matrices)

    def render_displacement(self, volume: Volume, start_time: float, end_time: float) -> Tensor:
        """Return the (d, *volume.shape) displacement of the material that is at each voxel at `start_time`."""
        positions, matrices = self.plan_interpolation(volume)
        points = torch.from_numpy(make_grid_points(positions)).to(self.coefficients)
        offsets = self.evaluate_offsets(positions, np.array([start_time]))[0][0]
        end_points = self._invert_map(points + offsets, points, end_time)
        return apply_matrices((end_points - points).movedim(-1, 0), matrices)

    def track_points(self, points: Tensor, times: Sequence[float]) -> list[Tensor]:
        """Return, for each of `times`, the position of the material that is at (..., d) `points` at the first."""
        start_points = points.to(self.coefficients)
        targets = start_points + self._interpolate_table(self._tabulate_offsets(times[0]), start_points)[0]
        return [points + (self._invert_map(targets, start_points, time) - start_points).to(points) for time in times]

    def plan_interpolation(self, volume: Volume) -> tuple[list[Floats], list[Tensor]]:
        """Return a lattice that resolves the spline, and the matrices that interpolate from it to the voxels.

        The lattice is part of one that is fixed in the domain, so a crop of `volume` gets the same values.
        """
        positions = []
        matrices = []
        for centres, half, cell_count in zip(volume.centres(), self.domain.half_extent, self.cell_counts, strict=True):
            interval_count = cell_count * _SOLVED_POINTS_PER_CELL + 3
            spacing = 2 * half / interval_count
            if np.diff(centres).max(initial=volume.pixel_size) >= spacing:
                lattice = centres
                matrix = np.eye(len(centres))
            else:
                first, last = (centres[[0, -1]] + half) / spacing
                start = max(first - _INTERPOLATION_MARGIN, min(first, 0))
                stop = min(last + _INTERPOLATION_MARGIN, max(last, interval_count))
                lattice = np.arange(math.floor(start), math.ceil(stop) + 1) * spacing - half
                matrix = make_interp_spline(lattice, np.eye(len(lattice)))(centres).T
            positions.append(lattice)
            matrices.append(torch.from_numpy(matrix).to(self.coefficients))
        return positions, matrices

    def find_source_slices(self, offsets: Tensor, source: Volume, volume: Volume) -> list[slice]:
        """Return the part of a template on `source` that `volume` shows, for the (d, *nodes) `offsets` of one time."""
        faces = [centres[[0, -1]] + np.array([-0.5, 0.5]) * volume.pixel_size for centres in volume.centres()]
        node_ranges = (axis.first_nodes.tolist() for axis in self.get_axes(faces))
        local_offsets = offsets[:, *(slice(first, last + 4) for first, last in node_ranges)].flatten(1).nan_to_num()
        lower, upper = np.transpose(faces) + torch.stack(local_offsets.aminmax(dim=1)).numpy(force=True)
        return source.find_slices(lower, upper, _SOURCE_MARGIN)

    def _tabulate_offsets(self, time: float) -> tuple[Tensor, Volume]:
        """Return the (d + d * d, *shape) offsets and gradients on a lattice, and that lattice."""
        cell_size = min(2 * self.domain.half_extent.max() / max(self.cell_counts), 2.0 / 16)
        spacing = cell_size / _LOOKUP_POINTS_PER_CELL
        lattice = Volume(tuple(np.ceil(2 * self.domain.half_extent / spacing).astype(int) + 1), spacing)
        offsets, gradients = self.evaluate_offsets(lattice.centres(), np.array([time]))
        return torch.cat([offsets[0], gradients[0].flatten(-2)], -1).movedim(-1, 0), lattice

    def _interpolate_table(self, table: tuple[Tensor, Volume], points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the offsets and their gradients. Beyond the table they continue linearly, as the spline does."""
        ndim = points.shape[-1]
        values = sample_arrays(*table, points, "bilinear", "border")
        gradients = values[..., ndim:].unflatten(-1, (ndim, ndim))
        limits = points.new_tensor([centres[-1] for centres in table[1].centres()])
        excesses = points - points.clamp(-limits, limits)
        return values[..., :ndim] + (gradients * excesses[..., None, :]).sum(-1), gradients

    def _invert_map(self, targets: Tensor, guesses: Tensor, time: float) -> Tensor:
        """Return the points at `time` whose material is at `targets` at the reference time, by Newton's method."""
        table = self._tabulate_offsets(time)
        points = guesses.reshape(-1, guesses.shape[-1]).clone()
        flat_targets = targets.reshape(points.shape)
        for indices in torch.arange(len(points), device=points.device).split(_POINT_CHUNK_SIZE):
            for _ in range(_MAX_NEWTON_ITERATIONS):
                if not len(indices):
                    break
                offsets, gradients = self._interpolate_table(table, points[indices])
                errors = points[indices] + offsets - flat_targets[indices]
                is_active = errors.abs().amax(1) > _NEWTON_TOLERANCE
                indices = indices[is_active]
                steps = solve_jacobians(gradients[is_active], errors[is_active])
                points[indices] -= steps.clamp(-_MAX_NEWTON_STEP, _MAX_NEWTON_STEP)
        return points.view(guesses.shape)
