"""Adam, and SOAP: Adam in the eigenbases of each matrix's gradient covariances (Vyas et al., arXiv 2409.11321)."""

from collections.abc import Sequence

import torch
from torch import Tensor

_EPSILON = 1e-12
_INITIAL_BASIS_UPDATE_STEPS = 2, 5, 10, 20  # in addition to the multiples of `basis_update_interval`


class Adam:
    """Adam with one learning rate per parameter. All state is in tensors, so that a CUDA graph can replay a step."""

    def __init__(
        self, parameters: Sequence[Tensor], learning_rates: Sequence[float], betas: tuple[float, float] = (0.9, 0.999)
    ) -> None:
        self.parameters = [parameter.detach() for parameter in parameters]
        self.learning_rates = list(learning_rates)
        self.beta1, self.beta2 = betas
        self.first_moments = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.second_moments = [torch.zeros_like(parameter) for parameter in self.parameters]

    def compute_bias_correction(self, step_index: int) -> float:
        """Return the factor on the learning rates that corrects for the zero initialisation of the moments."""
        step_count = step_index + 1
        return (1 - self.beta2**step_count) ** 0.5 / (1 - self.beta1**step_count)

    def apply_gradients(self, gradients: Sequence[Tensor], learning_rate_factor: Tensor) -> None:
        """Update the parameters. `learning_rate_factor` multiplies the learning rates, and includes bias correction."""
        directions = self._compute_directions(gradients)
        for parameter, direction, learning_rate in zip(self.parameters, directions, self.learning_rates, strict=True):
            parameter.addcmul_(direction, learning_rate_factor, value=-learning_rate)

    def _compute_directions(self, gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        """Update the moments with `gradients`, and return the preconditioned gradients."""
        gradients = list(gradients)
        torch._foreach_lerp_(self.first_moments, gradients, 1 - self.beta1)
        torch._foreach_lerp_(self.second_moments, torch._foreach_mul(gradients, gradients), 1 - self.beta2)
        denominators = torch._foreach_sqrt(self.second_moments)
        torch._foreach_add_(denominators, _EPSILON)
        return torch._foreach_div(self.first_moments, denominators)

    def finish_step(self, step_index: int) -> None:
        """Run the part of a step that is outside the CUDA graph. Adam has none."""

    def _get_tensor_lists(self) -> dict[str, list[Tensor]]:
        """Return the state under its stored keys."""
        return {"parameters": self.parameters, "means": self.first_moments, "squares": self.second_moments}

    def get_state(self) -> dict[str, Tensor]:
        """Return the state's tensors under their checkpoint keys, without copying."""
        return {
            f"{key}/{index}": tensor
            for key, tensors in self._get_tensor_lists().items()
            for index, tensor in enumerate(tensors)
        }


class Soap(Adam):
    """SOAP with weight decay, for 2D parameters. It recomputes the eigenbases every `basis_update_interval` steps."""

    def __init__(
        self,
        parameters: Sequence[Tensor],
        learning_rates: Sequence[float],
        weight_decay: float = 0.0,
        basis_update_interval: int = 40,
    ) -> None:
        super().__init__(parameters, learning_rates, betas=(0.95, 0.99))
        self.weight_decay = weight_decay
        self.basis_update_interval = basis_update_interval
        self.left_bases = [_create_identity(parameter, axis=0) for parameter in self.parameters]
        self.right_bases = [_create_identity(parameter, axis=1) for parameter in self.parameters]
        self.left_covariances = [torch.zeros_like(basis) for basis in self.left_bases]
        self.right_covariances = [torch.zeros_like(basis) for basis in self.right_bases]

    def _compute_directions(self, gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        for gradient, left, right in zip(gradients, self.left_covariances, self.right_covariances, strict=True):
            left.addmm_(gradient, gradient.T, beta=self.beta2, alpha=1 - self.beta2)
            right.addmm_(gradient.T, gradient, beta=self.beta2, alpha=1 - self.beta2)
        bases = list(zip(self.left_bases, self.right_bases, strict=True))
        rotated_gradients = [
            left.T @ gradient @ right for gradient, (left, right) in zip(gradients, bases, strict=True)
        ]
        rotated_directions = super()._compute_directions(rotated_gradients)
        return [
            torch.addmm(parameter, left @ direction, right.T, beta=self.weight_decay)
            for parameter, direction, (left, right) in zip(self.parameters, rotated_directions, bases, strict=True)
        ]

    def _get_tensor_lists(self) -> dict[str, list[Tensor]]:
        covariances = {"left": self.left_covariances, "right": self.right_covariances}
        bases = {"left_bases": self.left_bases, "right_bases": self.right_bases}
        return super()._get_tensor_lists() | covariances | bases

    def finish_step(self, step_index: int) -> None:
        """If `step_index` is an update step, recompute the eigenbases and transform the moments to them."""
        if step_index % self.basis_update_interval != 0 and step_index not in _INITIAL_BASIS_UPDATE_STEPS:
            return
        for index, (first_moment, second_moment) in enumerate(
            zip(self.first_moments, self.second_moments, strict=True)
        ):
            left_rotation = _update_basis(self.left_bases[index], self.left_covariances[index])
            right_rotation = _update_basis(self.right_bases[index], self.right_covariances[index])
            first_moment.copy_(left_rotation.T @ first_moment @ right_rotation)
            second_moment.copy_(left_rotation.T.square() @ second_moment @ right_rotation.square())


def _create_identity(parameter: Tensor, axis: int) -> Tensor:
    return torch.eye(parameter.shape[axis], dtype=parameter.dtype, device=parameter.device)


def _update_basis(basis: Tensor, covariance: Tensor) -> Tensor:
    """Set `basis` to the eigenvectors of `covariance`, and return their coordinates in the previous basis."""
    finite_covariance = covariance.double().nan_to_num(nan=0, posinf=0, neginf=0)
    eigenvectors = torch.linalg.eigh(finite_covariance).eigenvectors.to(basis.dtype)
    rotation = basis.T @ eigenvectors
    basis.copy_(eigenvectors)
    return rotation
