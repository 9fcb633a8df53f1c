"""A warp of a weighted sum of templates, whose weights differ between the frames."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dynrecon.models.feature_grid_model import compute_channel_weights
from dynrecon.projection.warp import SplineAxis, Warp


class Changes(NamedTuple):
    """The channels after the first, and the arrays that accumulate their gradients."""

    channels: Sequence[Tensor]
    gradients: Sequence[Tensor]

    def append_gains(self, coefficients: Tensor, times: Tensor) -> Tensor:
        """Append a gain for each change to a `Warp`'s `coefficients`: its weight at `times`, times their own gain."""
        ndim = coefficients.ndim - 2
        weights, _ = compute_channel_weights(times, 1 + len(self.channels))
        gain = coefficients[:, ndim:].prod(1, keepdim=True)
        return torch.cat([coefficients, gain * weights[:, 1:, *[None] * ndim]], 1)


class ChannelWarp(Warp):
    """Adds the warps of `changes` to that of the template. The coefficients come from `changes.append_gains`."""

    def __init__(self, axes: Sequence[SplineAxis], changes: Changes) -> None:
        super().__init__(axes)
        self._changes = changes.channels
        self._change_gradients = changes.gradients

    def _split_coefficients(self, coefficients: Tensor) -> tuple[Tensor, list[Tensor]]:
        first_gain = coefficients.shape[1] - len(self._changes)
        coordinates = coefficients[:, : self.ndim]
        gains = coefficients[:, first_gain:].unbind(1)
        return coefficients[:, :first_gain], [torch.cat([coordinates, gain[:, None]], 1) for gain in gains]

    def apply(self, template: Tensor, coefficients: Tensor, frames: Tensor, use_triton: bool = False) -> None:
        template_coefficients, all_change_coefficients = self._split_coefficients(coefficients)
        super().apply(template, template_coefficients, frames, use_triton)
        change_frames = self.allocate_frames(len(frames))
        for change, change_coefficients in zip(self._changes, all_change_coefficients, strict=True):
            super().apply(change, change_coefficients, change_frames, use_triton)
            frames += change_frames

    def backpropagate(
        self, template: Tensor, coefficients: Tensor, frames: Tensor, gradient: Tensor, use_triton: bool = False
    ) -> Tensor:
        template_coefficients, all_change_coefficients = self._split_coefficients(coefficients)
        parts = [super().backpropagate(template, template_coefficients, frames, gradient, use_triton)]
        for change, change_coefficients, change_gradient in zip(
            self._changes, all_change_coefficients, self._change_gradients, strict=True
        ):
            part = super().backpropagate(change, change_coefficients, frames, change_gradient, use_triton)
            parts[0][:, : self.ndim] += part[:, : self.ndim]
            parts.append(part[:, self.ndim :])
        return torch.cat(parts, 1)
