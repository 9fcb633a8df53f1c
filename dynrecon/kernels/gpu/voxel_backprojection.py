"""Voxel-driven backprojection in Triton. `projection/voxel_backprojection.py` defines it in torch."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from dynrecon.kernels.voxel_backprojection import MIN_DEPTH

_MIN_DEPTH = tl.constexpr(MIN_DEPTH)
_TILE_SHAPES = {2: (4, 32), 3: (16, 32)}  # lines, and pixels along x
_WARP_COUNT = 4


@triton.jit
def _apply_matrix_row(row: tl.tensor, z: tl.tensor, y: tl.tensor, x: tl.tensor, ndim: tl.constexpr) -> tl.tensor:
    value = tl.load(row + ndim) + tl.load(row + (ndim - 2)) * y
    if ndim == 3:
        value += tl.load(row) * z
    return value + tl.load(row + (ndim - 1)) * x


@triton.jit
def _locate_cells(coordinate: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Return the indices of the two cells around `coordinate`, clamped to the detector, and the second's weight."""
    clamped = tl.minimum(tl.where(coordinate > 0, coordinate, 0.0), size - 1)
    index = clamped.to(tl.int32)
    return index, tl.minimum(index + 1, size - 1), clamped - index


@triton.jit
def _interpolate_row(row: tl.tensor, left: tl.tensor, right: tl.tensor, weight: tl.tensor) -> tl.tensor:
    value = tl.load(row + left)
    return value + weight * (tl.load(row + right) - value)


@triton.jit(do_not_specialize=["view_count", "row_count", "column_count", "line_count", "size_y", "size_x"])
def backprojection_kernel(
    views: tl.tensor,
    matrices: tl.tensor,
    z_positions: tl.tensor,
    y_positions: tl.tensor,
    x_positions: tl.tensor,
    output: tl.tensor,
    view_count: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    line_count: tl.tensor,
    size_y: tl.tensor,
    size_x: tl.tensor,
    ndim: tl.constexpr,
    line_tile_size: tl.constexpr,
    pixel_tile_size: tl.constexpr,
) -> None:
    """A line is a row of `output` along x. Offsets are 64-bit, except within one view."""
    tiles_per_line = tl.cdiv(size_x, pixel_tile_size)
    line = tl.program_id(0) // tiles_per_line * line_tile_size + tl.arange(0, line_tile_size)[:, None]
    pixel = tl.program_id(0) % tiles_per_line * pixel_tile_size + tl.arange(0, pixel_tile_size)[None, :]
    mask = (line < line_count) & (pixel < size_x)
    z = tl.load(z_positions + line // size_y, line < line_count, 0.0)
    y = tl.load(y_positions + line % size_y)
    x = tl.load(x_positions + pixel, pixel < size_x, 0.0)
    voxels = output + (line.to(tl.int64) * size_x + pixel)
    total = tl.load(voxels, mask, 0.0)
    view = tl.zeros((), tl.int64)
    while view < view_count:
        matrix = matrices + view * (3 * (ndim + 1))
        values = views + view * row_count * column_count
        inverse_depth = 1 / tl.maximum(_apply_matrix_row(matrix + 2 * (ndim + 1), z, y, x, ndim), _MIN_DEPTH)
        column = _apply_matrix_row(matrix, z, y, x, ndim) * inverse_depth
        left, right, column_weight = _locate_cells(column, column_count)
        if ndim == 3:
            row = _apply_matrix_row(matrix + (ndim + 1), z, y, x, ndim) * inverse_depth
            top, bottom, row_weight = _locate_cells(row, row_count)
            sample = _interpolate_row(values + top * column_count, left, right, column_weight)
            bottom_sample = _interpolate_row(values + bottom * column_count, left, right, column_weight)
            sample += row_weight * (bottom_sample - sample)
        else:
            sample = _interpolate_row(values, left, right, column_weight)
        total += sample * inverse_depth * inverse_depth
        view += 1
    tl.store(voxels, total, mask)


def launch_backprojection(views: Tensor, matrices: Tensor, axes: Sequence[Tensor], output: Tensor) -> None:
    """Add the backprojection of (views, rows, columns) `views` to `output`, whose pixels are at the positions `axes`.

    `matrices` map (pixel, 1) to (column, row, 1) times the depth, in cells. All tensors are contiguous.
    """
    size_y, size_x = output.shape[-2:]
    line_count = output.numel() // size_x
    line_tile_size, pixel_tile_size = _TILE_SHAPES[output.ndim]
    tile_count = triton.cdiv(line_count, line_tile_size) * triton.cdiv(size_x, pixel_tile_size)
    with torch.cuda.device_of(output):  # Triton launches on the current device
        backprojection_kernel[(tile_count,)](
            views,
            matrices,
            axes[0],  # unused in 2D
            *axes[-2:],
            output,
            *views.shape,
            line_count,
            size_y,
            size_x,
            ndim=output.ndim,
            line_tile_size=line_tile_size,
            pixel_tile_size=pixel_tile_size,
            num_warps=_WARP_COUNT,
        )
