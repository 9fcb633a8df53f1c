"""The warp of a template by a spline, and its two gradients, in Triton. `projection/warp.py` defines them in torch."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dynrecon.kernels.warp import BOUNDARY_MARGIN

_MARGIN = tl.constexpr(BOUNDARY_MARGIN)
_ROW_TILE_SIZE = 16
_COLUMN_TILE_SIZE = 32
_NODE_TILE_SIZE = 16
_WARP_COUNT = 8


@triton.jit
def _evaluate_channel(lines: tl.tensor, weights: tl.tensor, mask: tl.tensor) -> tl.tensor:
    value = tl.load(lines, mask, 0.0) * weights[0]
    for node in tl.static_range(1, 4):
        value += tl.load(lines + node, mask, 0.0) * weights[node]
    return value


@triton.jit
def _locate_taps(coordinate: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Return the first of three taps, their weights, and the weights' slopes, which are 0 beyond the template."""
    clamped = tl.where(coordinate > _MARGIN, tl.minimum(coordinate, size - 1 - _MARGIN), _MARGIN)
    nearest = (clamped + 0.5).to(tl.int32)
    offset = clamped - nearest
    is_inside = (clamped == coordinate).to(tl.float32)
    weights = 0.5 * (0.5 - offset) * (0.5 - offset), 0.75 - offset * offset, 0.5 * (0.5 + offset) * (0.5 + offset)
    slopes = (offset - 0.5) * is_inside, -2 * offset * is_inside, (offset + 0.5) * is_inside
    return nearest - 1, weights, slopes


@triton.jit
def _add_line_gradient(lines: tl.tensor, gradient: tl.tensor, basis: tl.tensor, mask: tl.tensor) -> None:
    tl.atomic_add(lines, tl.dot(gradient, basis, input_precision="tf32x3"), mask, sem="relaxed")


@triton.jit(do_not_specialize=["row_count", "node_count", "size_0", "size_1", "size_2", "plane_count", "column_count"])
def warp_kernel(
    template: tl.tensor,
    template_gradient: tl.tensor,
    lines: tl.tensor,
    line_gradients: tl.tensor,
    basis: tl.tensor,
    first_nodes: tl.tensor,
    frames: tl.tensor,
    frame_stride: tl.tensor,
    frame_plane_stride: tl.tensor,
    frame_row_stride: tl.tensor,
    plane_stride: tl.tensor,
    size_0: tl.tensor,
    size_1: tl.tensor,
    size_2: tl.tensor,
    plane_count: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    node_count: tl.tensor,
    channel_count: tl.constexpr,
    row_tap_count: tl.constexpr,
    is_transpose: tl.constexpr,
    row_tile_size: tl.constexpr,
    column_tile_size: tl.constexpr,
    node_tile_size: tl.constexpr,
) -> None:
    """A line is one row of a frame. `lines` is (frames, lines, channels, nodes): the spline's coefficients along it."""
    column_tile_count = tl.cdiv(column_count, column_tile_size)
    first_column = tl.program_id(0) % column_tile_count * column_tile_size
    line = tl.program_id(0) // column_tile_count * row_tile_size + tl.arange(0, row_tile_size)[:, None]
    frame = tl.program_id(1).to(tl.int64)
    column = first_column + tl.arange(0, column_tile_size)[None, :]
    line_mask = line < plane_count * row_count
    mask = line_mask & (column < column_count)
    column = tl.minimum(column, column_count - 1)

    first_node = tl.load(first_nodes + column)
    column_basis = basis + first_node * column_count + column
    weights = (
        tl.load(column_basis),
        tl.load(column_basis + column_count),
        tl.load(column_basis + 2 * column_count),
        tl.load(column_basis + 3 * column_count),
    )
    line_offset = (frame * plane_count * row_count + line) * channel_count * node_count
    nodes = lines + line_offset + first_node
    first_plane, plane_weights, plane_slopes = _locate_taps(_evaluate_channel(nodes, weights, mask), size_0)
    coordinate = _evaluate_channel(nodes + 2 * node_count, weights, mask)
    first_tap, column_weights, column_slopes = _locate_taps(coordinate, size_2)
    offset = first_plane.to(tl.int64) * plane_stride + first_tap
    if row_tap_count == 3:
        coordinate = _evaluate_channel(nodes + node_count, weights, mask)
        first_row, row_weights, row_slopes = _locate_taps(coordinate, size_1)
        offset += first_row * size_2
    else:
        row_weights = (1.0,)
        row_slopes = (0.0,)
    gain = _evaluate_channel(nodes + 3 * node_count, weights, mask) if channel_count == 4 else 1.0
    voxels = frames + frame * frame_stride + (line // row_count).to(tl.int64) * frame_plane_stride
    voxels += (line % row_count).to(tl.int64) * frame_row_stride + column
    if is_transpose:
        incoming = tl.load(voxels, mask, 0.0)
        value = incoming * gain

    sample = tl.zeros((row_tile_size, column_tile_size), tl.float32)
    plane_slope = sample
    row_slope = sample
    column_slope = sample
    for plane in tl.static_range(3):
        for row in tl.static_range(row_tap_count):
            row_offset = offset + (plane * plane_stride + row * size_2)
            left = tl.load(template + row_offset)
            middle = tl.load(template + row_offset + 1)
            right = tl.load(template + row_offset + 2)
            row_sample = left * column_weights[0] + middle * column_weights[1] + right * column_weights[2]
            weight = plane_weights[plane] * row_weights[row]
            sample += weight * row_sample
            if is_transpose:
                plane_slope += plane_slopes[plane] * row_weights[row] * row_sample
                row_slope += plane_weights[plane] * row_slopes[row] * row_sample
                column_slope += weight * (
                    left * column_slopes[0] + middle * column_slopes[1] + right * column_slopes[2]
                )
                for tap in tl.static_range(3):
                    increment = value * weight * column_weights[tap]
                    tl.atomic_add(template_gradient + row_offset + tap, increment, mask, sem="relaxed")
    if is_transpose:
        last_node = tl.max(first_node) + 4
        node = tl.min(first_node)
        while node < last_node:
            tile_nodes = node + tl.arange(0, node_tile_size)[None, :]
            tile_columns = first_column + tl.arange(0, column_tile_size)[:, None]
            is_used = tile_nodes < last_node
            tile = tl.load(
                basis + tile_nodes * column_count + tile_columns, is_used & (tile_columns < column_count), 0.0
            )
            outputs = line_gradients + line_offset + tile_nodes
            _add_line_gradient(outputs, value * plane_slope, tile, line_mask & is_used)
            if row_tap_count == 3:
                _add_line_gradient(outputs + node_count, value * row_slope, tile, line_mask & is_used)
            _add_line_gradient(outputs + 2 * node_count, value * column_slope, tile, line_mask & is_used)
            if channel_count == 4:
                _add_line_gradient(outputs + 3 * node_count, incoming * sample, tile, line_mask & is_used)
            node += node_tile_size
    else:
        tl.store(voxels, sample * gain, mask)


def _launch_kernel(
    template: Tensor, lines: Tensor, columns: Any, frames: Tensor, gradients: tuple[Tensor, Tensor] | None
) -> None:
    frame_count, plane_count, row_count, column_count = frames.shape
    channel_count, node_count = lines.shape[-2:]
    template_gradient, line_gradients = gradients or (template, lines)
    tile_count = triton.cdiv(plane_count * row_count, _ROW_TILE_SIZE) * triton.cdiv(column_count, _COLUMN_TILE_SIZE)
    with torch.cuda.device_of(template):
        warp_kernel[tile_count, frame_count](
            template,
            template_gradient,
            lines,
            line_gradients,
            columns.basis.contiguous(),
            columns.first_nodes,
            frames,
            *frames.stride()[:3],
            template.stride(0),
            *template.shape,
            plane_count,
            row_count,
            column_count,
            node_count,
            channel_count=channel_count,
            row_tap_count=min(template.shape[1], 3),
            is_transpose=gradients is not None,
            row_tile_size=_ROW_TILE_SIZE,
            column_tile_size=_COLUMN_TILE_SIZE,
            node_tile_size=_NODE_TILE_SIZE,
            num_warps=_WARP_COUNT,
        )


def _evaluate_lines(planes: Tensor, rows: Any) -> Tensor:
    """Evaluate the spline along axis 1: (frames, axis 0, axis 1, channels, nodes)."""
    return (rows.basis.T @ planes.flatten(3)).unflatten(3, planes.shape[3:]).contiguous()


def warp_frames(template: Tensor, planes: Tensor, axes: Sequence[Any], frames: Tensor) -> None:
    """Fill `frames`. `planes` is (frames, axis 0, nodes of axis 1, channels, nodes of axis 2)."""
    _launch_kernel(template, _evaluate_lines(planes, axes[1]), axes[2], frames, None)


def add_warp_gradients(
    template: Tensor, planes: Tensor, axes: Sequence[Any], frames: Tensor, template_gradient: Tensor
) -> Tensor:
    """Add the gradient of sum(frames * warp) to `template_gradient`, and return that with respect to `planes`."""
    lines = _evaluate_lines(planes, axes[1])
    line_gradients = torch.zeros_like(lines)
    _launch_kernel(template, lines, axes[2], frames, (template_gradient, line_gradients))
    return (axes[1].basis @ line_gradients.flatten(3)).view(planes.shape)
