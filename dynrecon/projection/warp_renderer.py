"""The frames of one step, as a function of the spline's coefficients whose backward pass is explicit."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dynrecon.projection.warp import Warp


@dataclass(frozen=True, eq=False)
class WarpRenderer:
    """Warps one `template` to a frame for each row of `coefficients`. Its gradient accumulates in `gradient`."""

    warp: Warp
    coefficients: Tensor
    template: Tensor
    gradient: Tensor

    def render(self, indices: slice, frames: Tensor) -> None:
        """Overwrite `frames` with the frames at `indices`."""
        self.warp.apply(self.template, self.coefficients[indices].detach(), frames)

    def backpropagate(self, indices: slice, frames: Tensor) -> Tensor:
        """Take the gradient of the frames at `indices`, and return that of their coefficients."""
        return self.warp.backpropagate(self.template, self.coefficients[indices].detach(), frames, self.gradient)

    def render_differentiably(self) -> Tensor:
        """Return all frames. Their backward pass reaches `coefficients`, and adds to `gradient`."""
        return _RenderFunction.apply(self.coefficients, self)


class _RenderFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, coefficients: Tensor, renderer: WarpRenderer) -> Tensor:
        ctx.renderer = renderer
        frames = renderer.warp.allocate_frames(len(coefficients))
        renderer.render(slice(None), frames)
        return frames

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, frame_gradient: Tensor) -> tuple[Tensor, None]:
        frames = ctx.renderer.warp.allocate_frames(len(frame_gradient)).copy_(frame_gradient)
        return ctx.renderer.backpropagate(slice(None), frames), None
