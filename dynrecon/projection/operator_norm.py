"""Estimation of an operator's norm, from which solvers derive their step sizes."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

EIGENVALUE_SAFETY_FACTOR = 1.5
# Each Lanczos step amplifies an eigenvector by this much, if its eigenvalue is that factor above all the others.
_AMPLIFICATION_PER_STEP = 3.7
_MIN_RELATIVE_REMAINDER = 1e-5  # below it, the Krylov space is invariant


def sample_random_signs(like: Tensor, seed: int) -> Tensor:
    """Return reproducible values of -1 and 1, with the shape, dtype and device of `like`."""
    generator = torch.Generator(like.device).manual_seed(seed)
    return torch.empty_like(like, memory_format=torch.contiguous_format).random_(2, generator=generator).mul_(2).sub_(1)


def estimate_max_eigenvalue(apply_operator: Callable[[Tensor], Tensor], like: Tensor) -> float:
    """Return the Lanczos estimate for a positive semidefinite operator on tensors such as `like`.

    It is a lower bound, and with high probability within `EIGENVALUE_SAFETY_FACTOR` of the largest eigenvalue.
    """
    initial_norm = math.sqrt(like.numel())
    vector = sample_random_signs(like, seed=0) / initial_norm
    previous_vector = torch.zeros_like(vector)
    diagonal: list[float] = []
    off_diagonal = [0.0]
    for _ in range(2 + math.ceil(math.log(2 * initial_norm, _AMPLIFICATION_PER_STEP))):
        product = apply_operator(vector)
        diagonal.append(float((product * vector).sum()))
        remainder = product - diagonal[-1] * vector - off_diagonal[-1] * previous_vector
        off_diagonal.append(float(torch.linalg.vector_norm(remainder)))
        if not off_diagonal[-1] > _MIN_RELATIVE_REMAINDER * max(diagonal):
            break
        previous_vector = vector
        vector = remainder / off_diagonal[-1]
    lower_triangle = np.diag(diagonal) + np.diag(off_diagonal[1:-1], -1)
    return float(np.linalg.eigvalsh(lower_triangle)[-1]) if np.isfinite(lower_triangle).all() else math.nan
