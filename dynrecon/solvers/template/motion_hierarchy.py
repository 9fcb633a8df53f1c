"""The motion's parameters: a sum of splines on nested lattices, whose coefficients are increments in time.

The redundancy is a preconditioner. A step on a coarse lattice moves a large region at once, and a step on an early
increment carries outwards to all later times.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from dynrecon.models.spline_motion import SplineMotion
from dynrecon.projection.warp import SplineAxis, apply_matrices
from dynrecon.scans.geometry import Floats, Volume

MIN_CELL_SIZE = 4.0  # voxels
_MAX_CELL_COUNT = {2: 64**2, 3: 32**3}  # in the whole lattice
_REFERENCE_INTERVAL_COUNT = 6
_CYCLE_GAIN = 2.0  # of the repeated motion's field
_LINEAR_GAIN = 1.1  # of the constant velocity's parameter, relative to a change in every increment


def _round_cell_count(cell_count: float) -> int:
    """Return the nearest count that halves down to 1 or 3, so that the lattices nest."""
    candidates = [factor * 2**power for factor in (1, 3) for power in range(12)]
    return min(candidates, key=lambda candidate: abs(math.log(candidate / max(cell_count, 1))))


def _plan_cell_counts(domain: Volume) -> list[tuple[int, ...]]:
    """Return the cell counts along each axis, from the coarsest lattice to the finest."""
    cell_size = max(MIN_CELL_SIZE, (math.prod(domain.shape) / _MAX_CELL_COUNT[domain.ndim]) ** (1 / domain.ndim))
    levels = [tuple(_round_cell_count(size / cell_size) for size in domain.shape)]
    while max(levels[0]) > 1:
        levels.insert(0, tuple(max(1, count // 2) for count in levels[0]))
    return levels


def _make_refinement(coarse_count: int, fine_count: int) -> Tensor:
    """Return the matrix that expresses a spline exactly on a finer lattice."""
    positions = torch.linspace(0, 1, 4 * fine_count + 4, dtype=torch.float64)
    coarse, fine = (
        SplineAxis.from_positions(positions * count, count, torch.float64).basis for count in (coarse_count, fine_count)
    )
    matrix = torch.linalg.solve(fine @ fine.T, fine @ coarse.T).T
    return torch.where(matrix.abs() > 1e-9, matrix, 0).float()


def _make_time_matrix(interval_count: int) -> Tensor:
    """Return the matrix from a constant velocity and increments to B-spline coefficients that vanish at the middle."""
    nodes = torch.arange(interval_count + 3, dtype=torch.float32)
    matrix = (nodes[:, None] >= nodes).float()
    matrix[:, 0] = _LINEAR_GAIN * nodes
    middle = SplineAxis.from_positions(torch.tensor([interval_count / 2], dtype=torch.float64), interval_count).basis
    # A step on every parameter then moves the scan's ends equally far for any number of intervals.
    return (matrix - middle.T @ matrix) * (_REFERENCE_INTERVAL_COUNT / max(interval_count, _REFERENCE_INTERVAL_COUNT))


class NestedLattices:
    """Cubic splines over `domain`, each with about twice the cells of the one before it."""

    def __init__(self, domain: Volume, device: torch.device) -> None:
        self.domain = domain
        self.device = device
        self.cell_counts = _plan_cell_counts(domain)
        self._refinements = [
            [_make_refinement(*counts).to(device) for counts in zip(coarse, fine, strict=True)]
            for coarse, fine in itertools.pairwise(self.cell_counts)
        ]

    def allocate_parameters(self, row_count: int) -> list[Tensor]:
        """Return (row_count, d, *nodes) zeros for each lattice."""
        shapes = [(row_count, self.domain.ndim, *np.add(counts, 3)) for counts in self.cell_counts]
        return [torch.zeros(shape, dtype=torch.float32, device=self.device, requires_grad=True) for shape in shapes]

    def count_levels(self, volume: Volume) -> int:
        """Return how many lattices have cells of about `MIN_CELL_SIZE` of these voxels, or more."""
        return max(1, sum(max(counts) * MIN_CELL_SIZE <= 1.25 * max(volume.shape) for counts in self.cell_counts))

    def sum_parameters(self, parameters: Sequence[Tensor]) -> Tensor:
        """Return the sum of the coarsest lattices' `parameters`, on the finest of them."""
        total = parameters[0]
        for matrices, addend in zip(self._refinements, parameters[1:], strict=False):
            total = apply_matrices(total, matrices) + addend
        return total


class MotionHierarchy(NestedLattices):
    """With the spline coefficients `signal`, the parameters' last row is the field of a repeated motion."""

    def __init__(self, domain: Volume, knot_times: Floats, device: torch.device, signal: Floats | None = None) -> None:
        super().__init__(domain, device)
        self.knot_times = knot_times
        blocks = [_make_time_matrix(len(knot_times) - 1)]
        self.signal = None
        if signal is not None:
            blocks.append(torch.full((1, 1), _CYCLE_GAIN, dtype=torch.float32))
            self.signal = torch.tensor(signal, dtype=torch.float32, device=device, requires_grad=True)
        self._time_matrix = torch.block_diag(*blocks).to(device)
        self._block_means = torch.block_diag(*(torch.ones_like(block) / len(block) for block in blocks)).to(device)
        self.parameters = self.allocate_parameters(len(self._time_matrix))

    def compose_motion(self, level_count: int) -> SplineMotion:
        """Return the sum of the coarsest `level_count` lattices."""
        coefficients = torch.tensordot(self._time_matrix, self.sum_parameters(self.parameters[:level_count]), 1)
        return SplineMotion(self.domain, self.knot_times, coefficients, self.signal)

    def compute_mean_squares(self, parameters: Tensor) -> Tensor:
        """Return the (rows, 1, *nodes) mean over time of the squared offset of the slow or the repeated motion."""
        squares = torch.tensordot(self._time_matrix, parameters, 1).square().sum(1, keepdim=True)
        return torch.tensordot(self._block_means, squares, 1)

    @torch.no_grad()
    def set_coefficients(self, level_count: int, coefficients: Tensor) -> None:
        """Make `compose_motion(level_count)` approximate `coefficients`, with the coarsest lattices that can."""
        remainder = torch.tensordot(torch.linalg.pinv(self._time_matrix, rtol=1e-5), coefficients, 1)
        for parameters in self.parameters[level_count:]:
            parameters.zero_()
        for index in range(level_count - 1, 0, -1):
            matrices = self._refinements[index - 1]
            coarse = apply_matrices(remainder, [torch.linalg.pinv(matrix) for matrix in matrices])
            self.parameters[index].copy_(remainder - apply_matrices(coarse, matrices))
            remainder = coarse
        self.parameters[0].copy_(remainder)

    def get_state(self) -> dict[str, Tensor]:
        state = {f"parameters/{index}": parameters.detach() for index, parameters in enumerate(self.parameters)}
        return state if self.signal is None else state | {"signal": self.signal.detach()}
