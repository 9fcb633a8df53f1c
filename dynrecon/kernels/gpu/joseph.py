"""Joseph's method and its exact transpose in Triton, for any geometry. `projection/joseph.py` defines them in torch.

Rays are computed in the kernel from `vectors`, which is (pairs, 4, 3) in padded voxel indices along (z, y, x): the
first ray's direction, a point on it, the step to the next column, and the step to the next row. Frames have a zero
border, into which coordinates are clamped, so the inner loop needs no mask. A 2D frame has no z axis.
"""

import triton
import triton.language as tl
from torch import Tensor

from dynrecon.kernels.joseph import PADDING

_PADDING = tl.constexpr(PADDING)
_TILE_SHAPES = {2: (1, 128), 3: (32, 4)}  # rows and columns; z is the frames' fastest axis, so rows coalesce
_WARP_COUNT = 4


@triton.jit
def _compute_ray(vectors: tl.tensor, row: tl.tensor, column: tl.tensor, is_cone: tl.constexpr) -> tl.tensor:
    """Return one component of a point on the ray, and of its direction."""
    offset = column * tl.load(vectors + 6) + row * tl.load(vectors + 9)
    return tl.load(vectors + 3) + offset, tl.load(vectors) + offset * is_cone


@triton.jit
def _locate_sample(coordinate: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Return the lower index and the upper one's weight, within the border of an axis of `size` voxels."""
    clamped = tl.minimum(tl.maximum(coordinate, 0), size + _PADDING)
    index = clamped.to(tl.int32)
    return index, clamped - index


@triton.jit
def _interpolate_pair(voxel: tl.tensor, stride: tl.tensor, weight: tl.tensor) -> tl.tensor:
    lower = tl.load(voxel)
    return lower + weight * (tl.load(voxel + stride) - lower)


@triton.jit
def _scatter_pair(voxel: tl.tensor, stride: tl.tensor, weight: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    tl.atomic_add(voxel, value - value * weight, mask, sem="relaxed")
    tl.atomic_add(voxel + stride, value * weight, mask, sem="relaxed")


@triton.jit
def _find_slab_range(start: tl.tensor, slope: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Return the slabs between which start + slab * slope is less than one voxel from the unpadded frame."""
    inverse = 1 / tl.where(tl.abs(slope) < 1e-12, 1e-12, slope)
    entry = (_PADDING - 1 - start) * inverse
    exit_ = (size + _PADDING - start) * inverse
    return tl.minimum(entry, exit_), tl.maximum(entry, exit_)


@triton.jit(
    do_not_specialize=[
        "frame_stride",
        "stride_y",
        "stride_x",
        "size_z",
        "size_y",
        "size_x",
        "row_count",
        "column_count",
    ]
)
def joseph_kernel(
    frames: tl.tensor,
    projections: tl.tensor,
    vectors: tl.tensor,
    frame_indices: tl.tensor,
    frame_stride: tl.tensor,
    stride_y: tl.tensor,
    stride_x: tl.tensor,
    size_z: tl.tensor,
    size_y: tl.tensor,
    size_x: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    ndim: tl.constexpr,
    is_cone: tl.constexpr,
    is_transpose: tl.constexpr,
    index_type: tl.constexpr,
    row_tile_size: tl.constexpr,
    column_tile_size: tl.constexpr,
) -> None:
    """`projections` is (pairs, columns, rows). Pairs vary fastest, so that adjacent angles share the L2 cache."""
    pair = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * column_tile_size + tl.arange(0, column_tile_size)[None, :]
    row = tl.program_id(2) * row_tile_size + tl.arange(0, row_tile_size)[:, None]
    mask = (column < column_count) & (row < row_count)
    z, direction_z = _compute_ray(vectors + 12 * pair, row, column, is_cone)
    y, direction_y = _compute_ray(vectors + 12 * pair + 1, row, column, is_cone)
    x, direction_x = _compute_ray(vectors + 12 * pair + 2, row, column, is_cone)

    # A ray steps along its steepest axis. Its "height" is along z, unless z is the steepest, and then along y.
    is_along_z = tl.abs(direction_z) >= tl.maximum(tl.abs(direction_y), tl.abs(direction_x))
    is_along_x = (tl.abs(direction_x) > tl.abs(direction_y)) & ~is_along_z
    slab_stride = tl.where(is_along_z, 1, tl.where(is_along_x, stride_x, stride_y)).to(index_type)
    side_stride = tl.where(is_along_x, stride_y, stride_x).to(index_type)
    height_stride = tl.where(is_along_z, stride_y, 1).to(index_type)
    slab_count = tl.where(is_along_z, size_z, tl.where(is_along_x, size_x, size_y))
    side_size = tl.where(is_along_x, size_y, size_x)
    height_size = tl.where(is_along_z, size_y, size_z)
    origin = tl.where(is_along_z, z, tl.where(is_along_x, x, y))
    inverse = 1 / tl.where(is_along_z, direction_z, tl.where(is_along_x, direction_x, direction_y))
    side_slope = tl.where(is_along_x, direction_y, direction_x) * inverse
    height_slope = tl.where(is_along_z, direction_y, direction_z) * inverse
    side_start = tl.where(is_along_x, y, x) - origin * side_slope
    height_start = tl.where(is_along_z, y, z) - origin * height_slope
    step_length = tl.sqrt(1 + side_slope * side_slope + height_slope * height_slope)

    entry, exit_ = _find_slab_range(side_start, side_slope, side_size)
    if ndim == 3:
        height_entry, height_exit = _find_slab_range(height_start, height_slope, height_size)
        entry = tl.maximum(entry, height_entry)
        exit_ = tl.minimum(exit_, height_exit)
    slab_end = slab_count + _PADDING
    first_slab = tl.minimum(tl.maximum(entry, _PADDING), slab_end).to(tl.int32)
    last_slab = tl.minimum(tl.maximum(exit_ + 1, 0), slab_end).to(tl.int32)
    is_hit = mask & (first_slab < last_slab)
    slab = tl.min(tl.where(is_hit, first_slab, 2**30))
    stop = tl.max(tl.where(is_hit, last_slab, 0))

    frame = frames + tl.load(frame_indices + pair).to(tl.int64) * frame_stride
    cell = projections + (pair * column_count + column) * row_count + row
    total = tl.load(cell, mask, 0.0) * step_length if is_transpose else tl.zeros_like(step_length)
    while slab < stop:
        side, side_weight = _locate_sample(side_start + slab * side_slope, side_size)
        offset = tl.minimum(slab, slab_end) * slab_stride + side * side_stride
        is_inside = is_hit & (slab >= first_slab) & (slab < last_slab)
        if ndim == 3:
            height, height_weight = _locate_sample(height_start + slab * height_slope, height_size)
            voxel = frame + (offset + height * height_stride)
            if is_transpose:
                upper = total * side_weight
                _scatter_pair(voxel, height_stride, height_weight, total - upper, is_inside)
                _scatter_pair(voxel + side_stride, height_stride, height_weight, upper, is_inside)
            else:
                lower = _interpolate_pair(voxel, height_stride, height_weight)
                upper = _interpolate_pair(voxel + side_stride, height_stride, height_weight)
                total += lower + side_weight * (upper - lower)
        elif is_transpose:
            _scatter_pair(frame + offset, side_stride, side_weight, total, is_inside)
        else:
            total += _interpolate_pair(frame + offset, side_stride, side_weight)
        slab += 1
    if not is_transpose:
        tl.store(cell, total * step_length, mask)


def launch_joseph(
    frames: Tensor,
    shape: tuple[int, ...],
    vectors: Tensor,
    is_cone: bool,
    frame_indices: Tensor,
    projections: Tensor,
    is_transpose: bool,
) -> None:
    """Fill (pairs, columns, rows) `projections` in voxels of length, or add their transpose to `frames`.

    `frames` is (frames, y, x, z) or (frames, y, x) with its border, and `shape` is a frame's, along the image's axes.
    """
    pair_count, column_count, row_count = projections.shape
    row_tile_size, column_tile_size = _TILE_SHAPES[len(shape)]
    grid = pair_count, triton.cdiv(column_count, column_tile_size), triton.cdiv(row_count, row_tile_size)
    joseph_kernel[grid](
        frames,
        projections,
        vectors,
        frame_indices,
        *frames.stride()[:3],
        *(1, *shape)[-3:],
        row_count,
        column_count,
        ndim=len(shape),
        is_cone=int(is_cone),
        is_transpose=is_transpose,
        index_type=tl.int64 if frames.stride(0) >= 2**31 else tl.int32,
        row_tile_size=row_tile_size,
        column_tile_size=column_tile_size,
        num_warps=_WARP_COUNT,
    )
