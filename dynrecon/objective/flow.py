"""The optical flow term for arrays: linear operators that give the flow residual between adjacent frames.

`images` is (frames, 1, *shape). `shifts` is (frames - 1, d, *shape): the displacement over each interval, in pixels.
"""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from dynrecon.objective.finite_differences import (
    add_transposed_central_difference,
    add_transposed_difference,
    compute_central_gradient,
    compute_divergence,
    get_chunk_slices,
)


class FlowOperator(Protocol):
    """A linear or affine operator K."""

    def __call__(self, x: Tensor, /) -> Tensor:
        """Return K x."""

    def add_transpose(self, out: Tensor, y: Tensor) -> None:
        """Add K^T y to `out`."""

    def compute_column_sum_bound(self, x: Tensor, /) -> Tensor | float:
        """Return an upper bound on the column sums of |K|, with each row weighted by its row sum."""


class TemporalDifference:
    """u[k + 1] - u[k]: the flow residual at zero velocity."""

    def __call__(self, images: Tensor) -> Tensor:
        return images.diff(dim=0)

    def add_transpose(self, out: Tensor, y: Tensor) -> None:
        add_transposed_difference(out, y, 0)

    def compute_column_sum_bound(self, images: Tensor) -> float:
        return 4.0  # 2 rows per column, each with a row sum of 2


class LinearisedFlowOperator:
    """u[k + 1] - u[k] + shift . grad u[k], as discretised by Burger, Dirks and Schönlieb. Valid for small `shifts`."""

    def __init__(self, shifts: Tensor) -> None:
        self.shifts = shifts

    def __call__(self, images: Tensor) -> Tensor:
        advection = (self.shifts * compute_central_gradient(images[:-1])).sum(1, keepdim=True)
        return images.diff(dim=0) + advection

    def add_transpose(self, out: Tensor, y: Tensor) -> None:
        add_transposed_difference(out, y, 0)
        for axis, shift in enumerate(self.shifts.split(1, dim=1), start=2):
            add_transposed_central_difference(out[:-1], y * shift, axis)

    def compute_column_sum_bound(self, images: Tensor) -> float:
        max_shift_per_axis = self.shifts.abs().amax([0, *range(2, self.shifts.ndim)])
        return (2 + float(max_shift_per_axis.sum())) ** 2

    def compute_shift_derivative(self, images: Tensor) -> Tensor:
        """Return the derivative of the flow residual with respect to `shifts`."""
        return compute_central_gradient(images[:-1])


def warp_images(images: Tensor, shifts: Tensor) -> Tensor:
    """Sample `images` at x + shift by linear interpolation, with border padding."""
    shape = images.shape[2:]
    axis_indices = [torch.arange(size, dtype=shifts.dtype, device=shifts.device) for size in shape]
    pixel_indices = torch.meshgrid(*axis_indices, indexing="ij")
    normalised_positions = [
        (2 * (indices + shift) + 1) / size - 1
        for indices, shift, size in zip(pixel_indices, shifts.unbind(1), shape, strict=True)
    ]
    grid = torch.stack(normalised_positions[::-1], dim=-1)
    return grid_sample(images, grid, padding_mode="border", align_corners=False)


class WarpedFlowOperator:
    """u[k + 1](x + shift / 2) - u[k](x - shift / 2). Both frames get the same interpolation blur, which cancels."""

    def __init__(self, shifts: Tensor) -> None:
        self.shifts = shifts

    def _warp_to_midpoint(self, chunk: slice, next_frames: Tensor, previous_frames: Tensor) -> tuple[Tensor, Tensor]:
        """Warp the two frames of each interval in `chunk` to the midpoint of that interval."""
        shifts = self.shifts[chunk]
        return warp_images(next_frames, shifts / 2), warp_images(previous_frames, shifts / -2)

    def _combine_warped_frames(self, images: Tensor, operation: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Return `operation(next_frame, previous_frame)` for each interval, with both frames warped to its midpoint."""
        combined = torch.empty_like(images[1:])
        for chunk in get_chunk_slices(self.shifts):
            combined[chunk] = operation(*self._warp_to_midpoint(chunk, images[1:][chunk], images[:-1][chunk]))
        return combined

    def __call__(self, images: Tensor) -> Tensor:
        return self._combine_warped_frames(images, torch.sub)

    @torch.enable_grad()
    def add_transpose(self, out: Tensor, y: Tensor, previous_frame_sign: float = -1.0) -> None:
        """Add K^T y to `out`, or |K|^T y if `previous_frame_sign` is 1."""
        for chunk in get_chunk_slices(self.shifts):
            inputs = [torch.zeros_like(y[chunk], requires_grad=True) for _ in range(2)]
            outputs = self._warp_to_midpoint(chunk, *inputs)
            next_adjoint, previous_adjoint = torch.autograd.grad(outputs, inputs, (y[chunk], y[chunk]))
            out[1:][chunk].add_(next_adjoint)
            out[:-1][chunk].add_(previous_adjoint, alpha=previous_frame_sign)

    def compute_column_sum_bound(self, images: Tensor) -> Tensor:
        column_sums = torch.zeros_like(images)
        row_sums = images.new_tensor(2).expand_as(images[1:])
        self.add_transpose(column_sums, row_sums, previous_frame_sign=1.0)
        return column_sums

    def compute_shift_derivative(self, images: Tensor) -> Tensor:
        """Return the derivative of the flow residual with respect to `shifts`."""
        return compute_central_gradient(self._combine_warped_frames(images, torch.add)).mul_(0.5)


class MassConservationOperator:
    """`flow_operator` plus u div(shift): the continuity equation's residual as a function of the images."""

    def __init__(self, flow_operator: FlowOperator, shifts: Tensor) -> None:
        self.flow_operator = flow_operator
        self.half_divergence = compute_divergence(shifts) / 2

    def __call__(self, images: Tensor) -> Tensor:
        return self.flow_operator(images).addcmul_(self.half_divergence, images[1:] + images[:-1])

    def add_transpose(self, out: Tensor, y: Tensor) -> None:
        self.flow_operator.add_transpose(out, y)
        out[1:].addcmul_(self.half_divergence, y)
        out[:-1].addcmul_(self.half_divergence, y)

    def compute_column_sum_bound(self, images: Tensor) -> Tensor | float:
        max_coefficient = float(self.half_divergence.abs().max())
        return (self.flow_operator.compute_column_sum_bound(images) + 4 * max_coefficient) * (1 + max_coefficient)


class ContinuityOperator:
    """offset + slope . v + density div v: the continuity equation's residual as a function of the velocity v."""

    def __init__(self, offset: Tensor, slope: Tensor, density: Tensor) -> None:
        self.offset = offset
        self.slope = slope
        self.density = density

    def __call__(self, velocity: Tensor, /) -> Tensor:
        flow_residual = self.offset + (self.slope * velocity).sum(1, keepdim=True)
        return flow_residual + self.density * compute_divergence(velocity)

    def add_transpose(self, out: Tensor, y: Tensor) -> None:
        out.addcmul_(self.slope, y)
        for axis, component in enumerate(out.split(1, dim=1), start=2):
            add_transposed_central_difference(component, self.density * y, axis)

    def compute_column_sum_bound(self, velocity: Tensor, /) -> Tensor:
        row_sums = self.slope.abs().sum(1, keepdim=True) + velocity.shape[1] * self.density.abs()
        stencil_weights = self.density.abs() * row_sums / 2
        neighbour_sums = torch.cat(
            [stencil_weights.roll(1, axis) + stencil_weights.roll(-1, axis) for axis in range(2, velocity.ndim)], dim=1
        )
        return (self.slope.abs() * row_sums + neighbour_sums).amax(1, keepdim=True)
