"""A linear map whose gradient is computed by its transpose."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class LinearMap:
    forward: Callable[[Tensor], Tensor]
    transpose: Callable[[Tensor], Tensor]

    def __call__(self, x: Tensor) -> Tensor:
        return _LinearFunction.apply(x, self) if x.requires_grad else self.forward(x)

    @property
    def T(self) -> LinearMap:  # noqa: N802
        return LinearMap(self.transpose, self.forward)


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, operator: LinearMap) -> Tensor:
        ctx.operator = operator
        return operator.forward(x.detach()).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.operator.T(gradient), None
