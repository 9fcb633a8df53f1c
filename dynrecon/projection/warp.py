"""Frames from a template and a cubic spline of its coordinates.

A template holds the coefficients of a quadratic B-spline. Its blur is the same at every sub-voxel offset, whereas
linear interpolation is sharper at whole offsets and thereby biases a motion towards them.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dynrecon.kernels import warp as cpu_kernels
from dynrecon.kernels.simd import LANE_COUNT
from dynrecon.kernels.warp import BOUNDARY_MARGIN, GUARD_SIZE


class SplineAxis(NamedTuple):
    """A cubic B-spline's basis at the increasing positions of one axis."""

    basis: Tensor  # (nodes, positions)
    first_nodes: Tensor  # (positions,): the first of the four nodes that can be nonzero

    @classmethod
    def from_positions(cls, positions: Tensor, cell_count: int, dtype: torch.dtype = torch.float32) -> SplineAxis:
        """Take `positions` in cells. Beyond the first and last cell, the spline continues linearly."""
        inside = positions.clamp(0, cell_count)
        offsets = inside - (torch.arange(cell_count + 3, device=positions.device) - 1)[:, None]
        outer = (2 - offsets.abs()).clamp_min(0)
        inner = (outer - 1).clamp_min(0)
        slopes = offsets.sign() * (2 * inner**2 - outer**2 / 2)
        basis = (outer**3 - 4 * inner**3) / 6 + slopes * (positions - inside)
        return cls(basis.to(dtype), inside.int().clamp_max(cell_count - 1))

    @classmethod
    def make_singleton(cls, device: torch.device) -> SplineAxis:
        """Return the middle axis of a 2D array, which has one node and one position."""
        basis = torch.ones(1, 1, dtype=torch.float32, device=device)
        return cls(basis, torch.zeros(1, dtype=torch.int32, device=device))


def to_kernel_order(array: Tensor, ndim: int) -> Tensor:
    """View the last `ndim` axes in the kernels' order, which is (y, x, z) in 3D and (y, 1, x) in 2D."""
    return array.movedim(-3, -1) if ndim == 3 else array.unsqueeze(-2)


def _to_image_order(array: Tensor, ndim: int) -> Tensor:
    return array.movedim(-1, -3) if ndim == 3 else array.squeeze(-2)


def allocate_template(shape: Sequence[int], device: torch.device) -> Tensor:
    """Return zeros that are stored in the kernels' order, with guard values around each plane."""
    plane_count, *plane_shape = to_kernel_order(torch.empty(tuple(shape), device="meta"), len(shape)).shape
    storage = torch.zeros(plane_count, math.prod(plane_shape) + 2 * GUARD_SIZE, dtype=torch.float32, device=device)
    return _to_image_order(storage[:, GUARD_SIZE:-GUARD_SIZE].unflatten(1, plane_shape), len(shape))


def get_storage(template: Tensor) -> Tensor:
    """Return a contiguous (planes, values) view of an array from `allocate_template`, with its guard values."""
    plane_size = template.stride(-2)
    return template.as_strided(
        (template.shape[-2], plane_size), (plane_size, 1), template.storage_offset() - GUARD_SIZE
    )


def sample_template(template: Tensor, coordinates: Tensor) -> Tensor:
    """Return the template's spline at (..., d) coordinates, in voxels. This is the kernels' definition."""
    taps_by_axis = []
    for coordinate, size in zip(coordinates.unbind(-1), template.shape, strict=True):
        clamped = coordinate.clamp(BOUNDARY_MARGIN, size - 1 - BOUNDARY_MARGIN)
        nearest = clamped.detach().nan_to_num(1).round().long()
        offset = clamped - nearest
        weights = (0.5 - offset) ** 2 / 2, 0.75 - offset**2, (0.5 + offset) ** 2 / 2
        taps_by_axis.append([(nearest + shift, weight) for shift, weight in enumerate(weights, start=-1)])
    values = torch.zeros_like(coordinates[..., 0])
    for taps in itertools.product(*taps_by_axis):
        indices, weights = zip(*taps, strict=True)
        values = values + template[indices] * math.prod(weights)
    return values


def apply_matrices(array: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """Multiply each of the last axes of `array` by its own (old size, new size) matrix."""
    for matrix in matrices:
        array = array.movedim(-len(matrices), -1) @ matrix
    return array


class Warp:
    """Samples a template on a lattice, at whose positions `axes` evaluate the spline.

    A spline's coefficients are (frames, channels, *nodes). The first d channels are coordinates in the template, in
    voxels, and an optional last one multiplies the values. Templates come from `allocate_template`, and frames are
    contiguous along the last axis of the kernels' order.
    """

    def __init__(self, axes: Sequence[SplineAxis]) -> None:
        self.axes = axes
        self.ndim = len(axes)
        self.shape = tuple(axis.basis.shape[1] for axis in axes)
        singleton = SplineAxis.make_singleton(axes[0].basis.device)
        self._kernel_axes = (axes[1], axes[2], axes[0]) if self.ndim == 3 else (axes[0], singleton, axes[1])

    def allocate_frames(self, frame_count: int) -> Tensor:
        sizes = [axis.basis.shape[1] for axis in self._kernel_axes]
        return _to_image_order(self.axes[0].basis.new_empty(frame_count, *sizes), self.ndim)

    def apply_reference(self, template: Tensor, coefficients: Tensor) -> Tensor:
        """Return the frames by plain, differentiable torch."""
        values = apply_matrices(coefficients, [axis.basis for axis in self.axes]).movedim(1, -1)
        return sample_template(template, values[..., : self.ndim]) * values[..., self.ndim :].prod(-1)

    def apply(self, template: Tensor, coefficients: Tensor, frames: Tensor, use_triton: bool = False) -> None:
        """Overwrite (frames, *shape) `frames`. `use_triton` is implied on a GPU, and needs the interpreter on a CPU."""
        self.apply_each([(slice(None), template)], coefficients, frames, use_triton)

    def apply_each(
        self, sources: Iterable[tuple[slice, Tensor]], coefficients: Tensor, frames: Tensor, use_triton: bool = False
    ) -> None:
        """Like `apply`, but each range of frames in `sources` has its own template."""
        planes = self._evaluate_planes(coefficients)
        frames = to_kernel_order(frames, self.ndim)
        for indices, template in sources:
            template = to_kernel_order(template, self.ndim)
            if use_triton or template.is_cuda:
                from dynrecon.kernels.gpu import warp as gpu_kernels

                gpu_kernels.warp_frames(template, planes[indices], self._kernel_axes, frames[indices])
            else:
                flat_planes = planes.flatten(3).numpy()[indices]
                cpu_kernels.warp_frames(template.numpy(), flat_planes, self._cpu_axes, frames.numpy()[indices])

    def backpropagate(
        self, template: Tensor, coefficients: Tensor, frames: Tensor, gradient: Tensor, use_triton: bool = False
    ) -> Tensor:
        """Take the gradient of the frames. Add that of the template to `gradient`, and return the coefficients'."""
        return self.backpropagate_each([(slice(None), template, gradient)], coefficients, frames, use_triton)

    def backpropagate_each(
        self,
        sources: Iterable[tuple[slice, Tensor, Tensor]],
        coefficients: Tensor,
        frames: Tensor,
        use_triton: bool = False,
    ) -> Tensor:
        """Like `backpropagate`, but each range of frames in `sources` has its own template and gradient."""
        planes = self._evaluate_planes(coefficients)
        plane_gradients = torch.zeros_like(planes)
        frames = to_kernel_order(frames, self.ndim)
        for indices, *arrays in sources:
            template, gradient = (to_kernel_order(array, self.ndim) for array in arrays)
            if use_triton or template.is_cuda:
                from dynrecon.kernels.gpu import warp as gpu_kernels

                plane_gradients[indices] = gpu_kernels.add_warp_gradients(
                    template, planes[indices], self._kernel_axes, frames[indices], gradient
                )
            else:
                self._backpropagate_on_cpu(
                    template, planes[indices], frames[indices], gradient, plane_gradients[indices]
                )
        ordered = (self._kernel_axes[0].basis @ plane_gradients.flatten(2)).unflatten(2, planes.shape[2:])
        first, second, third, *gain = _to_image_order(ordered.movedim(3, 1), self.ndim).unbind(1)
        return torch.stack([third, first, second, *gain] if self.ndim == 3 else [first, third, *gain], 1)

    def _evaluate_planes(self, coefficients: Tensor) -> Tensor:
        """Evaluate the spline along the kernels' axis 0 only: (frames, axis 0, nodes, channels, nodes)."""
        channels = to_kernel_order(coefficients, self.ndim).unbind(1)
        first, second, *remaining = channels
        reordered = (second, remaining[0], first) if self.ndim == 3 else (first, torch.zeros_like(first), second)
        ordered = torch.stack([*reordered, *channels[self.ndim :]], 3)
        return (self._kernel_axes[0].basis.T @ ordered.flatten(2)).unflatten(2, ordered.shape[2:]).contiguous()

    @cached_property
    def _cpu_axes(self) -> tuple[np.ndarray, ...]:
        _, rows, columns = self._kernel_axes
        column_count = len(columns.first_nodes)
        indices = torch.arange(math.ceil(column_count / LANE_COUNT) * LANE_COUNT).clamp_max(column_count - 1)
        tensors = *rows, columns.basis[:, indices], columns.first_nodes[indices]
        return tuple(tensor.contiguous().numpy() for tensor in tensors)

    def _backpropagate_on_cpu(
        self, template: Tensor, planes: Tensor, frames: Tensor, gradient: Tensor, plane_gradients: Tensor
    ) -> None:
        thread_count = torch.get_num_threads()
        cpu_kernels.add_warp_gradients(
            template.numpy(),
            planes.flatten(3).numpy(),
            self._cpu_axes,
            frames.numpy(),
            (gradient.numpy(), plane_gradients.flatten(3).numpy()),
            _find_plane_ranges(planes.numpy(), len(template) - 1),
            np.arange(thread_count + 1) * len(template) // thread_count,
        )


def _find_plane_ranges(planes: np.ndarray, last_plane: int) -> np.ndarray:
    """Return the first and last plane of the template that each plane of a frame can access."""
    # Within its cells a spline lies in the range of its coefficients, and a window extends two voxels further.
    coordinates = planes[:, :, :, 0].reshape(*planes.shape[:2], -1)
    ranges = np.empty((*planes.shape[:2], 2), np.int64)
    ranges[..., 0] = np.fmin(np.fmax(coordinates.min(2) - 2, 0), last_plane - 2)
    ranges[..., 1] = np.fmax(np.fmin(coordinates.max(2) + 2, last_plane), 2)
    return ranges
