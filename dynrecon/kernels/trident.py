"""TRIDENT's forward and backward passes on the CPU, one cache-sized tile of points at a time.

Arrays are C-contiguous float32, with the feature count and the width padded to a multiple of `LANE_COUNT`:

    encoding        (axes + 2, features): frequencies, then phases, then 1 for a sine feature and 0 for a linear one
    weights         (depth, rows + 1, width): each layer's matrix, with its bias in the last row
    head            (outputs, width + LANE_COUNT): the weights, then the bias
    preactivations  (tiles, depth, TILE_SIZE, width): each layer's output before its activation

`d_name` is the gradient of the loss with respect to `name`. A stripe is the set of tiles that one task processes.
"""

import math
from typing import Any

import numpy as np
from numba import prange

from dynrecon.kernels.compilation import compile_inline, compile_parallel, compile_serial
from dynrecon.kernels.simd import (
    LANE_COUNT,
    broadcast_element,
    broadcast_scalar,
    compute_exp2,
    compute_sine,
    load_vector,
    store_vector,
    sum_lanes,
)

type Array = Any

TILE_SIZE = 64
MAX_STRIPE_COUNT = 16  # independent of the thread count, so that the gradients' sums are reproducible
_CACHE_LINE_ELEMENT_COUNT = 16
_LOG2_E = math.log2(math.e)


@compile_serial
def allocate_aligned_matrix(row_count: int, column_count: int) -> Array:
    """Return an uninitialised matrix aligned to a cache line. A vector that spans two lines loads at half speed."""
    buffer = np.empty(row_count * column_count + _CACHE_LINE_ELEMENT_COUNT, np.float32)
    start = -(np.intp(buffer.ctypes.data) // buffer.itemsize) % _CACHE_LINE_ELEMENT_COUNT
    return buffer[start : start + row_count * column_count].reshape(row_count, column_count)


@compile_serial
def _multiply_matrices(
    output: Array, addend: Array, addend_stride: int, left: Array, left_strides: Any, right: Array, sizes: Any
) -> None:
    """Compute `output = addend + left @ right`, with the accumulators of eight rows in registers."""
    row_count, inner_size, column_count = sizes
    row_stride, inner_stride = left_strides
    output_stride = output.shape[1]
    right_stride = right.shape[1]
    for row in range(0, row_count, 8):
        for column in range(0, column_count, LANE_COUNT):
            offset = row * addend_stride + column
            sum0 = load_vector(addend, offset)
            sum1 = load_vector(addend, offset + addend_stride)
            sum2 = load_vector(addend, offset + 2 * addend_stride)
            sum3 = load_vector(addend, offset + 3 * addend_stride)
            sum4 = load_vector(addend, offset + 4 * addend_stride)
            sum5 = load_vector(addend, offset + 5 * addend_stride)
            sum6 = load_vector(addend, offset + 6 * addend_stride)
            sum7 = load_vector(addend, offset + 7 * addend_stride)
            for inner in range(inner_size):
                right_vector = load_vector(right, inner * right_stride + column)
                offset = row * row_stride + inner * inner_stride
                sum0 = sum0 + right_vector * broadcast_element(left, offset)
                sum1 = sum1 + right_vector * broadcast_element(left, offset + row_stride)
                sum2 = sum2 + right_vector * broadcast_element(left, offset + 2 * row_stride)
                sum3 = sum3 + right_vector * broadcast_element(left, offset + 3 * row_stride)
                sum4 = sum4 + right_vector * broadcast_element(left, offset + 4 * row_stride)
                sum5 = sum5 + right_vector * broadcast_element(left, offset + 5 * row_stride)
                sum6 = sum6 + right_vector * broadcast_element(left, offset + 6 * row_stride)
                sum7 = sum7 + right_vector * broadcast_element(left, offset + 7 * row_stride)
            for row_offset, row_sum in enumerate((sum0, sum1, sum2, sum3, sum4, sum5, sum6, sum7)):
                store_vector(output, (row + row_offset) * output_stride + column, row_sum)


@compile_serial
def _encode_tile(features: Array, angles: Array, points: Array, tile_start: int, encoding: Array) -> None:
    """Fill a tile's `features`, and their `angles` in turns. Rows after the last point repeat that point."""
    axis_count = points.shape[1]
    feature_count = encoding.shape[1]
    for row in range(TILE_SIZE):
        point_offset = min(tile_start + row, len(points) - 1) * axis_count
        for column in range(0, feature_count, LANE_COUNT):
            turns = load_vector(encoding, axis_count * feature_count + column)
            for axis in range(axis_count):
                coordinate = broadcast_element(points, point_offset + axis)
                turns = turns + coordinate * load_vector(encoding, axis * feature_count + column)
            store_vector(angles, row * feature_count + column, turns)
    for column in range(0, feature_count, LANE_COUNT):
        is_sine = load_vector(encoding, (axis_count + 1) * feature_count + column)
        for offset in range(column, TILE_SIZE * feature_count, feature_count):
            turns = load_vector(angles, offset)
            store_vector(features, offset, turns + is_sine * (compute_sine(turns) - turns))


@compile_serial
def _apply_activation(output: Array, preactivation: Array, s0: float) -> None:
    exponent_factor = broadcast_scalar(-s0 * _LOG2_E)
    for offset in range(0, preactivation.size, LANE_COUNT):
        value = load_vector(preactivation, offset)
        store_vector(output, offset, compute_exp2(exponent_factor * value * value))


@compile_inline
def _compute_dot_product(left: Array, left_start: int, right: Array, right_start: int, length: int) -> Any:
    lane_sums = broadcast_scalar(0)
    for offset in range(0, length, LANE_COUNT):
        lane_sums = lane_sums + load_vector(left, left_start + offset) * load_vector(right, right_start + offset)
    return sum_lanes(lane_sums)


@compile_serial
def _evaluate_stripe(
    stripe: int,
    points: Array,
    encoding: Array,
    weights: Array,
    head: Array,
    s0: float,
    output: Array,
    preactivations: Array,
) -> None:
    depth, _, width = weights.shape
    feature_count = encoding.shape[1]
    features = allocate_aligned_matrix(TILE_SIZE, feature_count)
    angles = allocate_aligned_matrix(TILE_SIZE, feature_count)
    hidden = allocate_aligned_matrix(TILE_SIZE, width)
    scratch = allocate_aligned_matrix(TILE_SIZE, width)
    tile_count = -(-len(points) // TILE_SIZE)
    for tile in range(stripe, tile_count, MAX_STRIPE_COUNT):
        tile_start = tile * TILE_SIZE
        _encode_tile(features, angles, points, tile_start, encoding)
        for layer in range(depth):
            inputs = hidden if layer else features
            preactivation = preactivations[tile, layer] if len(preactivations) else scratch
            fan_in = inputs.shape[1]
            bias = weights[layer, -1:]
            _multiply_matrices(preactivation, bias, 0, inputs, (fan_in, 1), weights[layer], (TILE_SIZE, fan_in, width))
            _apply_activation(hidden, preactivation, s0)
        for row in range(min(TILE_SIZE, len(points) - tile_start)):
            for channel in range(len(head)):
                product = _compute_dot_product(hidden, row * width, head, channel * head.shape[1], width)
                output[tile_start + row, channel] = product + head[channel, width]


@compile_serial
def _backpropagate_head(d_hidden: Array, d_head: Array, d_output: Array, hidden: Array, head: Array) -> None:
    """Overwrite `d_hidden` with the gradient of the last hidden layer, and accumulate `d_head`."""
    width = hidden.shape[1]
    d_hidden[:] = 0
    for channel in range(len(head)):
        d_head[channel, width] += d_output[:, channel].sum()
        for column in range(0, width, LANE_COUNT):
            head_offset = channel * head.shape[1] + column
            weight = load_vector(head, head_offset)
            d_weight = load_vector(d_head, head_offset)
            for row in range(len(d_output)):
                d_value = broadcast_element(d_output, row * len(head) + channel)
                offset = row * width + column
                store_vector(d_hidden, offset, load_vector(d_hidden, offset) + d_value * weight)
                d_weight = d_weight + d_value * load_vector(hidden, offset)
            store_vector(d_head, head_offset, d_weight)


@compile_serial
def _backpropagate_activation(d_hidden: Array, d_bias: Array, hidden: Array, preactivation: Array, s0: float) -> None:
    """Overwrite `d_hidden` with the gradient of `preactivation`, and accumulate `d_bias`."""
    factor = broadcast_scalar(-2 * s0)
    width = hidden.shape[1]
    for column in range(0, width, LANE_COUNT):
        bias_sum = load_vector(d_bias, column)
        for offset in range(column, TILE_SIZE * width, width):
            derivative = factor * load_vector(preactivation, offset) * load_vector(hidden, offset)
            d_value = derivative * load_vector(d_hidden, offset)
            store_vector(d_hidden, offset, d_value)
            bias_sum = bias_sum + d_value
        store_vector(d_bias, column, bias_sum)


@compile_serial
def _backpropagate_encoding(d_points: Array, d_features: Array, angles: Array, encoding: Array) -> None:
    """Fill `d_points`, and overwrite `d_features` with the gradient of `angles`."""
    axis_count = d_points.shape[1]
    feature_count = encoding.shape[1]
    for column in range(0, feature_count, LANE_COUNT):
        is_sine = load_vector(encoding, (axis_count + 1) * feature_count + column)
        for offset in range(column, TILE_SIZE * feature_count, feature_count):
            cosine = compute_sine(load_vector(angles, offset) + 0.25)
            derivative = 1 + is_sine * (2 * math.pi * cosine - 1)
            store_vector(d_features, offset, load_vector(d_features, offset) * derivative)
    for row in range(len(d_points)):
        for axis in range(axis_count):
            d_points[row, axis] = _compute_dot_product(
                d_features, row * feature_count, encoding, axis * feature_count, feature_count
            )


@compile_serial
def _backpropagate_stripe(
    stripe: int, network: Any, points: Array, preactivations: Array, d_output: Array, gradients: Any
) -> None:
    encoding, weights, transposed_weights, head, s0 = network
    stripe_count = len(gradients[0])
    d_weights = gradients[0][stripe]
    d_head = gradients[1][stripe]
    d_points = gradients[2]
    depth, _, width = weights.shape
    feature_count = encoding.shape[1]
    features = allocate_aligned_matrix(TILE_SIZE, feature_count)
    angles = allocate_aligned_matrix(TILE_SIZE, feature_count)
    d_features = allocate_aligned_matrix(TILE_SIZE, feature_count)
    hidden = allocate_aligned_matrix(TILE_SIZE, width)
    d_hidden = allocate_aligned_matrix(TILE_SIZE, width)
    d_previous_hidden = allocate_aligned_matrix(TILE_SIZE, width)
    zeros = np.zeros((1, max(feature_count, width)), np.float32)
    d_weights[:] = 0
    d_head[:] = 0
    for tile in range(stripe, len(preactivations), stripe_count):
        tile_start = tile * TILE_SIZE
        _apply_activation(hidden, preactivations[tile, depth - 1], s0)
        _backpropagate_head(d_hidden, d_head, d_output[tile_start : tile_start + TILE_SIZE], hidden, head)
        for layer in range(depth - 1, -1, -1):
            _backpropagate_activation(d_hidden, d_weights[layer, -1], hidden, preactivations[tile, layer], s0)
            if layer:
                _apply_activation(hidden, preactivations[tile, layer - 1], s0)
            else:
                _encode_tile(features, angles, points, tile_start, encoding)
            inputs = hidden if layer else features
            fan_in = inputs.shape[1]
            d_layer = d_weights[layer]
            _multiply_matrices(d_layer, d_layer, width, inputs, (1, fan_in), d_hidden, (fan_in, TILE_SIZE, width))
            if layer or len(d_points):
                d_inputs = d_previous_hidden if layer else d_features
                sizes = TILE_SIZE, width, fan_in
                _multiply_matrices(d_inputs, zeros, 0, d_hidden, (width, 1), transposed_weights[layer], sizes)
                d_hidden, d_previous_hidden = d_previous_hidden, d_hidden
        if len(d_points):
            _backpropagate_encoding(d_points[tile_start : tile_start + TILE_SIZE], d_features, angles, encoding)


@compile_parallel
def evaluate_network(
    points: Array, encoding: Array, weights: Array, head: Array, s0: float, output: Array, preactivations: Array
) -> None:
    """Fill `output`, and `preactivations` unless it is empty."""
    for stripe in prange(MAX_STRIPE_COUNT):
        _evaluate_stripe(np.intp(stripe), points, encoding, weights, head, s0, output, preactivations)


@compile_parallel
def compute_gradients(
    points: Array,
    encoding: Array,
    weights: Array,
    transposed_weights: Array,
    head: Array,
    s0: float,
    preactivations: Array,
    d_output: Array,
    d_weights: Array,
    d_head: Array,
    d_points: Array,
) -> None:
    """Fill each stripe's partial sums in `d_weights` and `d_head`, and `d_points` unless it is empty."""
    for stripe in prange(len(d_weights)):
        network = encoding, weights, transposed_weights, head, s0
        gradients = d_weights, d_head, d_points
        _backpropagate_stripe(np.intp(stripe), network, points, preactivations, d_output, gradients)
