"""The affine part of velocity arrays, by weighted least squares."""

import torch
from torch import Tensor

_RANK_TOLERANCE = 1e-6  # an axis of size 1 makes the normal equations singular


class AffineFit:
    """The linear map from (intervals, d, *shape) velocities to their (intervals, d, d + 1) affine matrices.

    `weights` is (intervals, *shape). Positions are relative to the volume's centre, and the translation is last.
    """

    def __init__(self, weights: Tensor, pixel_size: float) -> None:
        self._shape = weights.shape[1:]
        axes = [(torch.arange(size) - (size - 1) / 2) * pixel_size for size in self._shape]
        self._basis = torch.nn.functional.pad(torch.cartesian_prod(*axes), (0, 1), value=1.0).T.contiguous().to(weights)
        weighted_basis = weights.flatten(1)[:, None] * self._basis
        normal_matrices = (weighted_basis @ self._basis.T).cpu().double()
        inverses = torch.linalg.pinv(normal_matrices, rtol=_RANK_TOLERANCE, hermitian=True)
        self._dual_basis = inverses.to(weights) @ weighted_basis
        # (intervals,): a bound on the matrices' sum of squares, relative to the velocities' weighted sum of squares.
        self.squared_norms = torch.linalg.matrix_norm(inverses, 2).to(weights)

    def fit_matrices(self, velocities: Tensor) -> Tensor:
        return velocities.flatten(2) @ self._dual_basis.mT

    def transpose_fit(self, matrices: Tensor) -> Tensor:
        return (matrices @ self._dual_basis).unflatten(2, self._shape)

    def render_velocities(self, matrices: Tensor) -> Tensor:
        return (matrices @ self._basis).unflatten(2, self._shape)

    def transpose_rendering(self, velocities: Tensor) -> Tensor:
        return velocities.flatten(2) @ self._basis.T
