"""Steps on a feature grid's network, through its channels on a lattice of material positions."""

from typing import cast

import torch
from torch import Tensor

from dynrecon.models.feature_grid_model import (
    compute_channel_weights,
    evaluate_channels,
    iterate_slabs,
    render_channels,
)
from dynrecon.models.template_model import allocate_voxels
from dynrecon.networks.feature_grid import FeatureGridNetwork
from dynrecon.objective.finite_differences import compute_forward_differences
from dynrecon.scans.geometry import Volume
from dynrecon.solvers.feature_grid.config import FeatureGridConfig
from dynrecon.solvers.mixed_optimiser import MixedOptimiser

_TABLE_RATE = 0.06
_LAYER_RATE_RATIO = 0.17
_WARM_UP_STEP_COUNT = 6
_DECAY_FRACTION = 2 / 3  # of the steps, over which the rates fall to 0
_TV_SMOOTHING = 0.005  # per voxel
_FLOW_TIME_COUNT = 4


class LatticeFit:
    """Holds the network's `channels` on `lattice`, their `gradients`, and the network's optimiser."""

    def __init__(self, network: FeatureGridNetwork, lattice: Volume, config: FeatureGridConfig) -> None:
        self.lattice = lattice
        self._network = network
        self._use_fused_kernels = config.use_fused_kernels
        self._device = network.grid.table.device
        channel_count = network.architecture.output_count
        self.channels = [allocate_voxels(lattice, self._device) for _ in range(channel_count)]
        self.gradients = [allocate_voxels(lattice, self._device) for _ in range(channel_count)]
        rate = config.learning_rate or _TABLE_RATE
        layers = list(network.decoder.parameters())
        rates = [rate] + [_LAYER_RATE_RATIO * rate] * len(layers)
        self._parameters = [network.grid.table, *layers]
        flat_table = network.grid.table.view(-1)  # a vector always takes Adam
        self.optimiser = MixedOptimiser([flat_table, *layers], rates, [0.0] * len(rates), config.use_soap)

    def start_step(self) -> None:
        """Evaluate `channels`, and reset `gradients` to 0."""
        render_channels(self._network, self.lattice, self.channels, self._use_fused_kernels)
        for gradient in self.gradients:
            gradient.zero_()

    def backpropagate(self, tv_weight: float, flow_weight: float, time: float) -> dict[str, Tensor]:
        """Add to the parameters' `grad` from `gradients`, and from the weighted sums of TV and flow over the lattice.

        Return those two sums, unweighted. TV is taken at `time`, and the flow term at times spaced evenly from it.
        """
        times = (time + torch.arange(_FLOW_TIME_COUNT, dtype=torch.float32, device=self._device) / _FLOW_TIME_COUNT) % 1
        weights, rates = compute_channel_weights(times, len(self.channels))
        sums = {"tv_image": times.new_zeros(()), "flow": times.new_zeros(())}
        for planes, positions in iterate_slabs(self.lattice, self._device, overlap=1):
            channels = evaluate_channels(self._network, positions, self._use_fused_kernels)
            gradients = torch.stack([gradient[planes] for gradient in self.gradients])
            plane_count = gradients.shape[1]
            differences = compute_forward_differences(torch.tensordot(weights[0], channels, 1)[None, None])
            slopes = (differences.square().sum(0)[0, 0, :plane_count] + _TV_SMOOTHING**2).sqrt()
            variation = (slopes.sum() - _TV_SMOOTHING * slopes.numel()) / self.lattice.pixel_size
            channels = channels[:, :plane_count]
            flow = torch.tensordot(rates, channels, 1).abs().sum() / _FLOW_TIME_COUNT
            ((channels * gradients).sum() + tv_weight * variation + flow_weight * flow).backward()
            sums["tv_image"] += variation.detach()
            sums["flow"] += flow.detach()
        return sums

    def take_gradients(self) -> list[Tensor]:
        """Return the parameters' `grad`, and reset it."""
        table_gradient, *layer_gradients = (cast(Tensor, parameter.grad) for parameter in self._parameters)
        self._network.zero_grad()
        return [table_gradient.view(-1), *layer_gradients]

    def apply_gradients(self, gradients: list[Tensor], step_index: int, step_count: int) -> None:
        rate_factor = min((step_index + 1) / _WARM_UP_STEP_COUNT, (1 - step_index / step_count) / _DECAY_FRACTION, 1)
        rate_factor *= self.optimiser.compute_bias_correction(step_index)
        self.optimiser.apply_gradients(gradients, gradients[0].new_tensor(rate_factor))
        self.optimiser.finish_step(step_index)

    def fit_voxels(self, voxels: Tensor, step_count: int) -> None:
        """Fit the first channel to `voxels` by least squares, and the others to 0."""
        for index in range(step_count):
            self.start_step()
            for channel, gradient in zip(self.channels, self.gradients, strict=True):
                gradient.copy_(channel)
            self.gradients[0] -= voxels
            self.backpropagate(0, 0, 0)
            self.apply_gradients(self.take_gradients(), index, step_count)
