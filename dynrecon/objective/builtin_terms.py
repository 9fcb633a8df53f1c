"""The definition of each built-in regulariser. The solvers' fused paths are tested against these."""

import torch
from torch import Tensor

from dynrecon.objective.term import ImageSamples, Residual, VelocitySamples

AFFINE_WEIGHT = 0.25  # of the affine motion's coefficients, in "local_shear"


def _compute_flow(u: ImageSamples, v: VelocitySamples) -> Tensor:
    return u.time_derivative + (u.gradient * v.value).sum(-1)


def _compute_continuity(u: ImageSamples, v: VelocitySamples) -> Tensor:
    return _compute_flow(u, v) + u.value * v.divergence


def _compute_local_shear(u: ImageSamples, v: VelocitySamples) -> Tensor:
    """Return the rows of the non-affine gradient at the edges, and then each affine coefficient as its own vector."""
    shear = u.edge_strength[..., None, None] * (v.gradient - v.affine_part[..., :-1])
    coefficients = AFFINE_WEIGHT * v.affine_part.flatten(-2)[..., None]
    return torch.cat([shear, torch.nn.functional.pad(coefficients, (0, shear.shape[-1] - 1))], -2)


def get_builtin_residuals(conserves_mass: bool) -> dict[str, Residual]:
    """Return the residual of each built-in term by its name. All have the norm "l1"."""
    return {
        "tv_image": lambda u, v: u.gradient,
        "tv_velocity": lambda u, v: v.gradient,
        "flow": _compute_continuity if conserves_mass else _compute_flow,
        "edge_tv_velocity": lambda u, v: u.edge_strength[..., None, None] * v.gradient,
        "unsteadiness": lambda u, v: v.time_derivative[..., None],
        "local_shear": _compute_local_shear,
        "jerk": lambda u, v: u.edge_strength[..., None] * v.jerk,
    }
