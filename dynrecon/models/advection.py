"""Advection of points along a velocity field, to the nearest of a few key times.

The time range [0, 1] is divided into equal intervals, each with one velocity on a lattice, and a point takes one Euler
step across each. A segment is the sequence of intervals on one side of a key time. The CPU uses `kernels.advection`.
Other devices use the torch implementation, which is the kernels' reference.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import grid_sample, pad

from dynrecon.kernels import advection as kernels


class Flow(NamedTuple):
    """A velocity field that is piecewise constant in time, and the key times to which it advects points."""

    rates: Tensor  # (intervals, *nodes, channels): the velocity, then other quantities to integrate along the paths
    spacing: float  # between the nodes, which are centred on 0; the rates are constant beyond the outermost nodes
    key_count: int  # key times, at the midpoints of equal time spans; the interval count is a multiple of twice this

    @classmethod
    def from_velocities(cls, velocities: Tensor, spacing: float, key_count: int, include_divergence: bool) -> Flow:
        """With `include_divergence`, the last channel of `advect_points` is the logarithm of the volume ratio."""
        if not include_divergence:
            return cls(velocities, spacing, key_count)
        components = velocities.unbind(-1)
        derivatives = [torch.gradient(component, dim=axis)[0] for axis, component in enumerate(components, start=1)]
        divergence = torch.stack(derivatives, -1).sum(-1, keepdim=True) / spacing
        return cls(torch.cat([velocities, divergence], -1), spacing, key_count)

    def get_key_times(self, times: Tensor) -> Tensor:
        """Return the key time nearest to each of `times`."""
        key_indices = (times * self.key_count).floor().clamp_(0, self.key_count - 1)
        return (key_indices + 0.5) / self.key_count

    def advect_points(self, points: Tensor, use_fused_kernels: bool = True) -> Tensor:
        """Return (n, channels) for (n, d + 1) `points`: the position at the key time, then the path integrals."""
        if use_fused_kernels and points.device.type == "cpu":
            return _FusedAdvection.apply(self.rates, points, self.spacing, 2 * self.key_count)
        return self._advect_reference(points)

    def _advect_reference(self, points: Tensor) -> Tensor:
        interval_count, *lattice_shape, channel_count = self.rates.shape
        ndim = len(lattice_shape)
        segment_length = interval_count // (2 * self.key_count)
        times = points[:, -1].clamp(0, 1)
        key_times = self.get_key_times(times)
        signs = torch.where(times < key_times, 1, -1).to(points.dtype)
        state = pad(points[:, :-1], (0, channel_count - ndim))
        for remaining_count in range(segment_length - 1, -1, -1):
            interval_indices = (key_times * interval_count - signs * (remaining_count + 0.5)).floor()
            step_fractions = ((key_times - times).abs() * interval_count - remaining_count).clamp(0, 1)
            durations = signs * step_fractions / interval_count
            state = state + durations[:, None] * self._interpolate_rates(interval_indices, state[:, :ndim])
        return state

    def _interpolate_rates(self, interval_indices: Tensor, positions: Tensor) -> Tensor:
        """Return (n, channels) rates. The intervals' lattices are concatenated along their first axis."""
        lattices = self.rates.flatten(0, 1).movedim(-1, 0)
        lattice_shape = self.rates.shape[1:-1]
        ndim = len(lattice_shape)
        indices = [
            (coordinate / self.spacing + (size - 1) / 2).clamp(0, size - 1)
            for coordinate, size in zip(positions.unbind(1), lattice_shape, strict=True)
        ]
        indices[0] = indices[0] + interval_indices * lattice_shape[0]
        coordinates = [2 * index / (size - 1) - 1 for index, size in zip(indices, lattices.shape[1:], strict=True)]
        grid = torch.stack(coordinates[::-1], -1).view(*[1] * ndim, -1, ndim)
        return grid_sample(lattices[None], grid, align_corners=True).view(len(lattices), -1).T


class _FusedAdvection(torch.autograd.Function):
    """`Flow.advect_points` on the CPU, differentiable with respect to the rates."""

    @staticmethod
    def forward(ctx: Any, rates: Tensor, points: Tensor, spacing: float, segment_count: int) -> Tensor:
        interval_count, *lattice_shape, channel_count = rates.shape
        flat_rates = rates.detach().reshape(interval_count, -1).numpy()
        lattice = tuple(lattice_shape), tuple(range(channel_count)), np.float32(1 / spacing)
        point_array = points.detach().contiguous().numpy()
        path = np.empty((interval_count // segment_count, len(points), len(lattice_shape)), np.float32)
        state = np.zeros((len(points), channel_count), np.float32)
        ctx.kernel_arguments = flat_rates, *lattice, point_array, path
        ctx.rates_shape = rates.shape
        kernels.advect_points(*ctx.kernel_arguments, state)
        return torch.from_numpy(state)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_state: Tensor) -> tuple[Tensor | None, ...]:
        d_rates = np.zeros_like(ctx.kernel_arguments[0])
        d_state_copy = np.array(d_state.numpy(), order="C")
        kernels.compute_gradients(*ctx.kernel_arguments, d_state_copy, d_rates)
        return torch.from_numpy(d_rates).view(ctx.rates_shape), None, None, None
