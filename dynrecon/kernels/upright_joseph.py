"""Joseph's method in 3D on the CPU, vectorised along z, for detectors whose columns are parallel to the z axis.

All rays of such a column share one path in (y, x). In each slab they sample two voxel columns, at heights that are
linear in the row, and `pitch` apart. `frames` is (frames, y, x, z) with a zero border. Its z axis is a multiple of
`LANE_COUNT` long, of which `LANE_COUNT` or more are border, so a vector that overlaps a voxel column is otherwise 0.
`vectors` is (views, 4, 3), in padded voxel indices along (z, y, x): the first ray's direction, a point on it, the step
to the next column, and the step to the next row, which is along +z. Projections are (pairs, columns, rows).

The kernels check no bounds. They require that `supports_views` is true.
"""

from typing import Any

import numpy as np
from numba import float32, prange

from dynrecon.kernels.compilation import compile_inline, compile_leaf, compile_parallel, compile_serial
from dynrecon.kernels.joseph import PADDING
from dynrecon.kernels.simd import (
    LANE_COUNT,
    broadcast_scalar,
    compute_abs,
    compute_floor,
    compute_maximum,
    compute_minimum,
    compute_sqrt,
    get_lane_indices,
    load_vector,
    permute_lanes,
    prefetch_element,
    store_vector,
)

type Array = Any

_SLAB_BLOCK_SIZE = 8  # slabs traversed at a time, so that adjacent columns read cached voxels
_MIN_PITCH = 0.05  # in voxels; bounds the transpose's tap count and padding
_MAX_PITCH = 1e6  # bounds the fixed-point positions
_MAX_HEIGHT_SLOPE = 1 - 1e-6  # above this, z is the ray's dominant axis
_FRACTION_BIT_COUNT = 32
_FIXED_POINT_ONE = 1 << _FRACTION_BIT_COUNT
_FRACTION_MASK = _FIXED_POINT_ONE - (_FIXED_POINT_ONE >> 20)  # 20 bits, so that adding a lane index is exact in float32
_MAX_SPAN = LANE_COUNT - 1 + 1e-7  # of one vector's samples; the tolerance admits a spacing of 1 with rounding errors
_PREFETCH_DISTANCE = 2  # voxel columns

# One column's rays. Each `*_slope` is the increment per slab of a value that is given at slab 0.
_PATH = np.dtype(
    [
        ("axis", np.int64),  # the dominant axis: 0 for y, and 1 for x
        ("first_slab", np.int64),
        ("stop_slab", np.int64),
        ("side", np.float64),  # the index along the other of those axes
        ("side_slope", np.float64),
        ("side_direction", np.int64),  # the sign of the change in `side` to the next column
        ("height", np.float64),  # of row 0
        ("height_slope", np.float64),
        ("pitch", np.float64),
        ("pitch_slope", np.float64),
        ("min_pitch", np.float64),  # over the slabs that the column intersects
        ("max_pitch", np.float64),
    ]
)


@compile_leaf
def _trace_columns(vectors: Array, is_cone: bool, frame_shape: Any, paths: Array) -> None:
    """Fill one view's `paths`."""
    direction, point, column_step, row_step = vectors[0], vectors[1], vectors[2], vectors[3]
    for column in range(len(paths)):
        direction_y = direction[1] + is_cone * column * column_step[1]
        direction_x = direction[2] + is_cone * column * column_step[2]
        axis = 0 if abs(direction_y) >= abs(direction_x) else 1
        inverse = 1 / (direction_x if axis else direction_y)
        origin = point[1 + axis] + column * column_step[1 + axis]
        path = paths[column]
        path.axis = axis
        path.side_slope = (direction_y if axis else direction_x) * inverse
        path.side = point[2 - axis] + column * column_step[2 - axis] - origin * path.side_slope
        path.side_direction = 1 if column_step[2 - axis] > column_step[1 + axis] * path.side_slope else -1
        path.height_slope = (direction[0] + is_cone * column * column_step[0]) * inverse
        path.height = point[0] + column * column_step[0] - origin * path.height_slope
        path.pitch_slope = is_cone * row_step[0] * inverse
        path.pitch = row_step[0] - origin * path.pitch_slope

        inverse_slope = 1 / (path.side_slope if abs(path.side_slope) > 1e-12 else 1e-12)
        lower_crossing = (PADDING - 1 - path.side) * inverse_slope
        upper_crossing = (frame_shape[1 - axis] - PADDING - path.side) * inverse_slope
        slab_end = frame_shape[axis] - PADDING
        path.first_slab = int(min(max(min(lower_crossing, upper_crossing) + 1, PADDING), slab_end))
        path.stop_slab = int(min(max(max(lower_crossing, upper_crossing) + 1, PADDING), slab_end))
        first_pitch = path.pitch + path.first_slab * path.pitch_slope
        last_pitch = path.pitch + (path.stop_slab - 1) * path.pitch_slope
        is_hit = path.first_slab < path.stop_slab
        path.min_pitch = min(first_pitch, last_pitch) if is_hit else 1.0
        path.max_pitch = max(first_pitch, last_pitch) if is_hit else 1.0


@compile_serial
def supports_views(vectors: Array, is_cone: bool, frame_shape: Any, column_count: int, row_count: int) -> bool:
    """Return whether every ray's dominant axis is y or x, and every pitch is in the kernels' range."""
    paths = np.empty(column_count, _PATH)
    for view in range(len(vectors)):
        _trace_columns(vectors[view], is_cone, frame_shape, paths)
        for column in range(column_count):
            path = paths[column]
            last_slope = path.height_slope + (row_count - 1) * path.pitch_slope
            is_shallow = abs(path.height_slope) < _MAX_HEIGHT_SLOPE and abs(last_slope) < _MAX_HEIGHT_SLOPE
            if not (is_shallow and path.min_pitch > _MIN_PITCH and path.max_pitch < _MAX_PITCH):
                return False
    return True


@compile_inline
def _compute_step_lengths(path: Any, first_row: int) -> Any:
    """Return the lengths per slab, in voxels, of the rays from `first_row` on."""
    slopes = get_lane_indices() * path.pitch_slope + (path.height_slope + first_row * path.pitch_slope)
    return compute_sqrt(slopes * slopes + (1 + path.side_slope**2))


@compile_inline
def _count_usable_lanes(spacing: float) -> int:
    """Return how many samples, `spacing` apart, have their lower neighbours within one vector."""
    return int(min(LANE_COUNT, 1 + _MAX_SPAN / spacing))


@compile_inline
def _get_lane_offsets(lane_count: int, spacing: float) -> Any:
    """Return the positions of `lane_count` samples relative to the first. The remaining lanes repeat the last."""
    return compute_minimum(compute_minimum(get_lane_indices(), lane_count - 1) * spacing, LANE_COUNT - 1)


@compile_inline
def _get_strides(frame: Array, axis: int) -> tuple[int, int]:
    """Return the strides, in elements, along the dominant axis and along the other one."""
    stride_x = frame.shape[2]
    stride_y = frame.shape[1] * stride_x
    return (stride_x, stride_y) if axis else (stride_y, stride_x)


@compile_inline
def _locate_samples(position: int, lane_offsets: Any) -> tuple[int, Any, Any]:
    """Split the positions `position` + `lane_offsets` into a common index, each lane's index from it, and a fraction.

    `position` is in fixed point, so that the address of a load does not wait for floating-point results.
    """
    fraction = float32(position & _FRACTION_MASK)
    offsets = broadcast_scalar(fraction) * (1 / _FIXED_POINT_ONE) + lane_offsets
    return position >> _FRACTION_BIT_COUNT, offsets, offsets - compute_floor(offsets)


@compile_leaf
def _project_slabs(frame: Array, height: int, path: Any, block: int, row_count: int, sums: Array) -> None:
    """Add one block of slabs to a column's `sums`, whose vectors hold `lane_count` rows each."""
    slab_stride, side_stride = _get_strides(frame, path.axis)
    lane_count = _count_usable_lanes(path.max_pitch)
    prefetch_offset = _PREFETCH_DISTANCE * path.side_direction * side_stride
    vector_count = np.ceil(row_count / lane_count)
    first_slab = PADDING + block * _SLAB_BLOCK_SIZE
    for slab in range(max(first_slab, path.first_slab), min(first_slab + _SLAB_BLOCK_SIZE, path.stop_slab)):
        side = path.side + slab * path.side_slope
        lower_column = slab * slab_stride + int(side) * side_stride
        upper_column = lower_column + side_stride
        upper_weight = float32(side - int(side))
        pitch = path.pitch + slab * path.pitch_slope
        first_height = path.height + slab * path.height_slope
        vector_pitch = lane_count * pitch

        # Only the vectors with a sample within one voxel of the unpadded column.
        inverse = 1 / vector_pitch
        start = int(min(max((PADDING - 1 + pitch - first_height) * inverse, 0.0), vector_count))
        stop = int(min(max((PADDING + height - first_height) * inverse + 1, 0.0), vector_count))
        position = int((first_height + start * vector_pitch) * _FIXED_POINT_ONE)
        position_step = int(vector_pitch * _FIXED_POINT_ONE)
        lane_offsets = _get_lane_offsets(lane_count, pitch)
        for offset in range(start * LANE_COUNT, stop * LANE_COUNT, LANE_COUNT):
            base, lanes, weights = _locate_samples(position, lane_offsets)
            prefetch_element(frame, lower_column + prefetch_offset + base)
            prefetch_element(frame, upper_column + prefetch_offset + base)
            below = load_vector(frame, lower_column + base)
            below = below + (load_vector(frame, upper_column + base) - below) * upper_weight
            above = load_vector(frame, lower_column + base + 1)
            above = above + (load_vector(frame, upper_column + base + 1) - above) * upper_weight
            total = load_vector(sums, offset) + permute_lanes(below, lanes)
            store_vector(sums, offset, total + weights * permute_lanes(above - below, lanes))
            position += position_step


@compile_serial
def _project_view(frame: Array, height: int, vectors: Array, is_cone: bool, output: Array) -> None:
    column_count, row_count = output.shape
    paths = np.empty(column_count, _PATH)
    _trace_columns(vectors, is_cone, frame.shape[:2], paths)
    vector_count = -(-row_count // _count_usable_lanes(paths["max_pitch"].max()))
    sums = np.zeros((column_count, vector_count * LANE_COUNT), np.float32)
    for block in range(_count_blocks(max(frame.shape[0], frame.shape[1]))):
        for column in range(column_count):
            _project_slabs(frame, height, paths[column], block, row_count, sums[column])
    rows = np.empty(row_count + LANE_COUNT, np.float32)
    for column in range(column_count):
        path = paths[column]
        for index, row in enumerate(range(0, row_count, _count_usable_lanes(path.max_pitch))):
            totals = load_vector(sums, (column * vector_count + index) * LANE_COUNT)
            store_vector(rows, row, totals * _compute_step_lengths(path, row))
        for row in range(row_count):
            output[column, row] = rows[row]


@compile_inline
def _count_blocks(padded_size: int) -> int:
    return -(-(padded_size - 2 * PADDING) // _SLAB_BLOCK_SIZE)


@compile_parallel
def project_pairs(
    frames: Array, height: int, vectors: Array, is_cone: bool, frame_indices: Array, projections: Array
) -> None:
    """Fill `projections`, in voxels of length. `height` is the unpadded size along z, and `vectors` is per pair."""
    for pair in prange(len(projections)):
        _project_view(frames[frame_indices[pair]], height, vectors[pair], is_cone, projections[pair])


@compile_inline
def _gather_sparse_rows(values: Array, position: int, lane_offsets: Any, pitch: float) -> Any:
    """Return the transpose of the interpolation along z, for `pitch` >= 1.

    Each voxel's position is in rows, and its floor is the first row that can contribute to the voxel.
    """
    base, lanes, fractions = _locate_samples(position, lane_offsets)
    distances = (pitch - float32(1)) - fractions * pitch  # from the voxel to its first row
    first_weights = compute_maximum(1.0 - compute_abs(distances), 0.0)
    last_weights = compute_maximum((float32(1) - pitch) - distances, 0.0)
    total = first_weights * permute_lanes(load_vector(values, base), lanes)
    return total + last_weights * permute_lanes(load_vector(values, base + 1), lanes)


@compile_inline
def _gather_dense_rows(values: Array, position: int, lane_offsets: Any, pitch: float, tap_count: int) -> Any:
    """The same for `pitch` < 1. The first row is then below the voxel, and only the last can have no weight."""
    base, lanes, fractions = _locate_samples(position, lane_offsets)
    first_weights = pitch - fractions * pitch
    total = first_weights * permute_lanes(load_vector(values, base), lanes)
    for tap in range(1, tap_count - 1):
        weights = 1.0 - compute_abs(first_weights + (float32(tap) * pitch - float32(1)))
        total = total + weights * permute_lanes(load_vector(values, base + tap), lanes)
    last_weights = compute_maximum((float32(2) - float32(tap_count - 1) * pitch) - first_weights, 0.0)
    return total + last_weights * permute_lanes(load_vector(values, base + tap_count - 1), lanes)


@compile_inline
def _add_to_columns(
    frame: Array, offset: int, side_stride: int, prefetch_offset: int, weight: float, total: Any
) -> None:
    """Add `total` to two adjacent voxel columns, with `weight` for the upper one."""
    prefetch_element(frame, offset + prefetch_offset)
    prefetch_element(frame, offset + prefetch_offset + side_stride)
    store_vector(frame, offset, load_vector(frame, offset) + total * (float32(1) - weight))
    store_vector(frame, offset + side_stride, load_vector(frame, offset + side_stride) + total * weight)


@compile_leaf
def _backproject_slabs(
    frame: Array, height: int, path: Any, block: int, values: Array, row_count: int, padding: int, voxels: Array
) -> None:
    """Add one column's `values`, which follow `padding` zeros. `voxels` is a buffer for one voxel column."""
    slab_stride, side_stride = _get_strides(frame, path.axis)
    prefetch_offset = _PREFETCH_DISTANCE * path.side_direction * side_stride
    first_slab = PADDING + block * _SLAB_BLOCK_SIZE
    for slab in range(max(first_slab, path.first_slab), min(first_slab + _SLAB_BLOCK_SIZE, path.stop_slab)):
        side = path.side + slab * path.side_slope
        lower_column = slab * slab_stride + int(side) * side_stride
        upper_weight = float32(side - int(side))
        pitch = path.pitch + slab * path.pitch_slope
        first_height = path.height + slab * path.height_slope
        last_height = first_height + (row_count - 1) * pitch
        if first_height >= PADDING + height or last_height <= PADDING - 1:
            continue

        # Only the aligned vectors with a voxel within one voxel of a row.
        start = int(max(first_height, 0.0)) & -LANE_COUNT
        stop = (int(min(last_height + 2, PADDING + height)) + LANE_COUNT - 1) & -LANE_COUNT
        rows_per_voxel = 1 / pitch
        lane_count = _count_usable_lanes(rows_per_voxel)
        lane_offsets = _get_lane_offsets(lane_count, rows_per_voxel)
        position = int((padding + 1 + (start - 1 - first_height) * rows_per_voxel) * _FIXED_POINT_ONE)
        position_step = int(lane_count * rows_per_voxel * _FIXED_POINT_ONE)
        if lane_count == LANE_COUNT:
            for index in range(start, stop, LANE_COUNT):
                total = _gather_sparse_rows(values, position, lane_offsets, float32(pitch))
                _add_to_columns(frame, lower_column + index, side_stride, prefetch_offset, upper_weight, total)
                position += position_step
            continue
        tap_count = int(np.ceil(2 * rows_per_voxel))
        index = start
        while index < stop:
            if tap_count == 3:  # a constant count unrolls the loop
                total = _gather_dense_rows(values, position, lane_offsets, float32(pitch), 3)
            else:
                total = _gather_dense_rows(values, position, lane_offsets, float32(pitch), tap_count)
            store_vector(voxels, index, total)
            position += position_step
            index += lane_count
        for index in range(start, stop, LANE_COUNT):
            total = load_vector(voxels, index)
            _add_to_columns(frame, lower_column + index, side_stride, prefetch_offset, upper_weight, total)


@compile_serial
def _weight_rows(projection: Array, paths: Array, padding: int, values: Array) -> None:
    """Copy one view into `values`, after `padding` zeros in each column, and multiply it by the rays' step lengths."""
    column_count, row_count = projection.shape
    for column in range(column_count):
        rows = values[column, padding:]
        for row in range(row_count):
            rows[row] = projection[column, row]
        for row in range(0, row_count, LANE_COUNT):
            store_vector(rows, row, load_vector(rows, row) * _compute_step_lengths(paths[column], row))


@compile_serial
def _backproject_block(
    frame: Array, height: int, axis: int, block: int, paths: Array, values: Array, row_count: int, padding: int
) -> None:
    voxels = np.empty(frame.shape[2] + LANE_COUNT, np.float32)
    for pair in range(len(paths)):
        for column in range(paths.shape[1]):
            path = paths[pair, column]
            if path.axis == axis:
                _backproject_slabs(frame, height, path, block, values[pair, column], row_count, padding, voxels)


@compile_serial
def _trace_views(vectors: Array, is_cone: bool, frame_shape: Any, column_count: int) -> tuple[Array, int]:
    """Return the (views, columns) paths, and a bound on the rows that the transpose reads beyond either end."""
    paths = np.empty((len(vectors), column_count), _PATH)
    min_pitch = 1.0
    for view in range(len(vectors)):
        _trace_columns(vectors[view], is_cone, frame_shape, paths[view])
        min_pitch = min(min_pitch, paths[view]["min_pitch"].min())
    return paths, int((LANE_COUNT + 4) / min_pitch) + 2


@compile_parallel
def backproject_pairs(
    frames: Array, height: int, vectors: Array, is_cone: bool, pair_bounds: Array, projections: Array
) -> None:
    """Add the transpose of `project_pairs`. Frame i has the pairs between `pair_bounds[i]` and `pair_bounds[i + 1]`.

    The border receives meaningless values.
    """
    pair_count, column_count, row_count = projections.shape
    paths, padding = _trace_views(vectors, is_cone, (frames.shape[1], frames.shape[2]), column_count)
    values = np.zeros((pair_count, column_count, row_count + 2 * padding + LANE_COUNT), np.float32)
    for pair in prange(pair_count):
        _weight_rows(projections[pair], paths[pair], padding, values[pair])
    for axis in range(2):
        block_count = _count_blocks(frames.shape[1 + axis])
        for task in prange(len(frames) * block_count):  # tasks write to disjoint voxels, so sums are reproducible
            frame, block = divmod(np.intp(task), block_count)
            pairs = slice(pair_bounds[frame], pair_bounds[frame + 1])
            _backproject_block(frames[frame], height, axis, block, paths[pairs], values[pairs], row_count, padding)
