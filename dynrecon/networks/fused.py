"""Fast evaluation of networks on the CPU: TRIDENT as one fused operation, and the others in cache-sized chunks."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

from dynrecon.kernels import trident as kernels
from dynrecon.kernels.simd import LANE_COUNT
from dynrecon.networks.layers import Network, Trident

type Array = NDArray[np.float32]

_POINT_CHUNK_SIZE = 4096  # the activations of one chunk fit in a core's cache
_TILES_PER_STRIPE_PAIR = 16  # each stripe costs a copy of the gradients, so small batches use fewer


def accelerate_network(network: Any) -> Callable[[Tensor], Tensor]:
    """Return a function with the same values and first derivatives as `network`."""
    if not isinstance(network, Network) or network.head.weight.device.type != "cpu":
        return network
    if type(network) is Trident:
        return FusedTrident(network)

    def evaluate_in_chunks(x: Tensor) -> Tensor:
        chunks = x.flatten(0, -2).split(_POINT_CHUNK_SIZE)
        return torch.cat([network(chunk) for chunk in chunks]).view(*x.shape[:-1], -1)

    return evaluate_in_chunks


def _round_up_to_lanes(size: int) -> int:
    return -(-size // LANE_COUNT) * LANE_COUNT


def _allocate_array(*shape: int) -> Array:
    return kernels.allocate_aligned_matrix(math.prod(shape[:-1]), shape[-1]).reshape(shape)


def _allocate_zeros(*shape: int) -> Array:
    array = _allocate_array(*shape)
    array.fill(0)
    return array


class FusedTrident:
    """Computes the values and first derivatives of `network` several times faster, for float32 on the CPU."""

    def __init__(self, network: Trident) -> None:
        self.network = network
        self.matrices = [layer.weight for layer in (*network.layers, network.head)]
        axis_count = len(network.encoding.frequencies)
        feature_count = network.encoding.feature_count
        sine_columns = slice(axis_count, feature_count)
        self.encoding = _allocate_zeros(axis_count + 2, _round_up_to_lanes(feature_count))
        self.encoding[:axis_count, :axis_count] = np.eye(axis_count)
        self.encoding[:axis_count, sine_columns] = network.encoding.frequencies.numpy()
        self.encoding[axis_count, sine_columns] = network.encoding.phases.numpy()
        self.encoding[axis_count + 1, sine_columns] = 1

    def __call__(self, x: Tensor) -> Tensor:
        points = x.reshape(-1, x.shape[-1])
        s0 = float(self.network.s0)
        output = _TridentFunction.apply(points, self.encoding, s0, torch.is_grad_enabled(), *self.matrices)
        return output.view(*x.shape[:-1], output.shape[-1])


class _TridentFunction(torch.autograd.Function):
    """Converts between the module's parameters and the padded arrays of `kernels.trident`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, encoding: Array, s0: float, is_training: bool, *matrices: Tensor) -> Tensor:
        *layer_matrices, head_matrix = (matrix.detach().numpy() for matrix in matrices)
        depth = len(layer_matrices)
        width = len(head_matrix) - 1
        output_count = head_matrix.shape[1]
        padded_width = _round_up_to_lanes(width)

        weights = _allocate_zeros(depth, max(padded_width, encoding.shape[1]) + 1, padded_width)
        for padded_matrix, matrix in zip(weights, layer_matrices, strict=True):
            padded_matrix[: len(matrix) - 1, :width] = matrix[:-1]
            padded_matrix[-1, :width] = matrix[-1]
        head = _allocate_zeros(output_count, padded_width + LANE_COUNT)
        head[:, :width] = head_matrix[:-1].T
        head[:, padded_width] = head_matrix[-1]

        points = np.ascontiguousarray(x.detach().numpy(), np.float32)
        output = np.empty((len(points), output_count), np.float32)
        saved_tile_count = -(-len(points) // kernels.TILE_SIZE) if is_training else 0
        preactivations = _allocate_array(saved_tile_count, depth, kernels.TILE_SIZE, padded_width)
        kernels.evaluate_network(points, encoding, weights, head, s0, output, preactivations)

        ctx.kernel_arguments = points, encoding, weights, head, s0, preactivations
        ctx.fan_ins = [len(matrix) - 1 for matrix in layer_matrices]
        ctx.width = width
        return torch.from_numpy(output)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        points, encoding, weights, head, s0, preactivations = ctx.kernel_arguments
        depth, row_count, padded_width = weights.shape
        transposed_weights = _allocate_array(depth, padded_width, row_count - 1)
        transposed_weights[:] = weights[:, :-1].transpose(0, 2, 1)

        stripe_count = min(kernels.MAX_STRIPE_COUNT, 2 * max(1, len(preactivations) // _TILES_PER_STRIPE_PAIR))
        d_weights = _allocate_array(stripe_count, *weights.shape)
        d_head = _allocate_array(stripe_count, *head.shape)
        needs_point_gradient = ctx.needs_input_grad[0]
        d_points = np.empty((len(points) if needs_point_gradient else 0, points.shape[1]), np.float32)
        network = encoding, weights, transposed_weights, head, s0
        d_output_array = np.ascontiguousarray(d_output.numpy())
        kernels.compute_gradients(points, *network, preactivations, d_output_array, d_weights, d_head, d_points)

        d_matrices = [
            np.concatenate([d_padded[:fan_in, : ctx.width], d_padded[-1:, : ctx.width]])
            for d_padded, fan_in in zip(d_weights.sum(0), ctx.fan_ins, strict=True)
        ]
        d_padded_head = d_head.sum(0).T
        d_matrices.append(np.concatenate([d_padded_head[: ctx.width], d_padded_head[padded_width : padded_width + 1]]))
        d_x = torch.from_numpy(d_points) if needs_point_gradient else None
        return d_x, None, None, None, *map(torch.from_numpy, d_matrices)
