"""One optimiser for parameters of any shape: SOAP for small matrices, and Adam for the others."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dynrecon.solvers.stochastic.optimisers import Adam, Soap

_MAX_SOAP_AXIS_SIZE = 1024  # SOAP stores and decomposes a square matrix for each axis


def _view_as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _supports_soap(parameter: Tensor) -> bool:
    return parameter.ndim == 2 and max(parameter.shape) <= _MAX_SOAP_AXIS_SIZE


class MixedOptimiser(Adam):
    """Both parts use SOAP's betas, so that they share one bias correction. Without `use_soap`, all use Adam's."""

    def __init__(
        self,
        parameters: Sequence[Tensor],
        learning_rates: Sequence[float],
        weight_decays: Sequence[float],
        use_soap: bool = True,
    ) -> None:
        self.parameters = [_view_as_real(parameter.detach()) for parameter in parameters]
        defaults = Soap([], []) if use_soap else Adam([], [])
        self.beta1 = defaults.beta1
        self.beta2 = defaults.beta2
        self._optimisers = [
            Soap([parameter], [learning_rate], weight_decay)
            if use_soap and _supports_soap(parameter)
            else Adam([parameter], [learning_rate], (self.beta1, self.beta2))
            for parameter, learning_rate, weight_decay in zip(
                self.parameters, learning_rates, weight_decays, strict=True
            )
        ]

    def apply_gradients(self, gradients: Sequence[Tensor], learning_rate_factor: Tensor) -> None:
        for optimiser, gradient in zip(self._optimisers, gradients, strict=True):
            optimiser.apply_gradients([_view_as_real(gradient.to_dense())], learning_rate_factor)

    def finish_step(self, step_index: int) -> None:
        for optimiser in self._optimisers:
            optimiser.finish_step(step_index)

    def get_state(self) -> dict[str, Tensor]:
        return {
            f"{index}/{key}": tensor
            for index, optimiser in enumerate(self._optimisers)
            for key, tensor in optimiser.get_state().items()
        }
