"""Terms of arrays agree with their exact values on an analytic field."""

import numpy as np
import pytest
import torch

import dynrecon as dr
from dynrecon.objective.array_samples import (
    ArrayImageSamples,
    ArrayVelocitySamples,
    SampleLattice,
    evaluate_array_terms,
)

PIXEL_COUNT = 96
TIMES = np.linspace(0, 1, 67)
AFFINE_MATRIX = torch.tensor([[0.1, -0.3, 0.2], [0.3, 0.2, -0.1]], dtype=torch.float64)


def compute_image(y, x, t):
    return (1 + t / 2) * torch.exp(-4 * (x**2 + y**2))


def compute_local_velocity(y, x, t):
    """Its symmetries make it orthogonal to each affine field, under any weight with the symmetries of a square."""
    return torch.stack([(2 * y).sin() * (2 * x).sin(), y**2 - x**2], -1) * (0.2 + 0.5 * t**2)[..., None]


def compute_velocity(y, x, t):
    return compute_local_velocity(y, x, t) + torch.stack([y, x, torch.ones_like(x)], -1) @ AFFINE_MATRIX.T


def make_points(times):
    centres = (torch.arange(PIXEL_COUNT, dtype=torch.float64) + 0.5) * 2 / PIXEL_COUNT - 1
    t, y, x = torch.meshgrid(torch.tensor(times), centres, centres, indexing="ij")
    return torch.stack([y, x, t])


def differentiate(function, points):
    steps = 1e-5 * torch.eye(3, dtype=torch.float64)[..., None, None, None]
    return torch.stack([(function(*points + step) - function(*points - step)) / 2e-5 for step in steps], -1)


def compute_exact_terms(points):
    image_jacobian = differentiate(compute_image, points)
    velocity_jacobian = differentiate(compute_velocity, points)
    velocity = compute_velocity(*points)
    gradient_norm = image_jacobian[..., :2].norm(dim=-1)
    edge_strength = gradient_norm / gradient_norm.mean()
    velocity_variation = velocity_jacobian[..., :2].norm(dim=-1).sum(-1)
    local_variation = differentiate(compute_local_velocity, points)[..., :2].norm(dim=-1).sum(-1)
    step = 1e-3 * torch.nn.functional.pad(velocity, (0, 1), value=1.0).movedim(-1, 0)
    before, centre, after = (compute_local_velocity(*points + sign * step) for sign in (-1, 0, 1))
    densities = {
        "tv_image": gradient_norm,
        "tv_velocity": velocity_variation,
        "flow": (image_jacobian[..., 2] + (image_jacobian[..., :2] * velocity).sum(-1)).abs(),
        "edge_tv_velocity": edge_strength * velocity_variation,
        "unsteadiness": velocity_jacobian[..., 2].abs().sum(-1),
        "local_shear": edge_strength * local_variation + 0.25 * AFFINE_MATRIX.abs().sum(),
        "jerk": edge_strength * (before - 2 * centre + after).norm(dim=-1) / 1e-6,
        "divergence": (velocity_jacobian[..., 0, 0] + velocity_jacobian[..., 1, 1]).square(),
    }
    return {name: float(density.mean()) for name, density in densities.items()}


@pytest.mark.parametrize("is_centred", [False, True])
def test_terms_are_within_two_percent_of_exact_values(is_centred):
    lattice = SampleLattice(TIMES, 2 / PIXEL_COUNT, is_centred)
    images = compute_image(*make_points(TIMES))[:, None].float()
    velocities = compute_velocity(*make_points(lattice.midpoints)).movedim(-1, 1).float()
    terms = [*dr.Objective().get_builtin_terms(), dr.Term("divergence", 1, lambda u, v: v.divergence, "l2")]

    actual = evaluate_array_terms(terms, lattice, images, velocities)

    assert actual == pytest.approx(compute_exact_terms(make_points((np.arange(16) + 0.5) / 16)), rel=0.02)


@pytest.mark.parametrize("frame_count", [1, 2, 3, 5])
@pytest.mark.parametrize("shape", [(4, 5), (1, 2, 3)])
def test_samples_have_documented_shapes_and_are_finite(frame_count, shape):
    lattice = SampleLattice(np.linspace(0, 1, frame_count), 0.5)
    ndim = len(shape)
    generator = torch.Generator().manual_seed(0)
    u = ArrayImageSamples(lattice, torch.rand(frame_count, 1, *shape, generator=generator))
    v = ArrayVelocitySamples(u, torch.rand(len(lattice.intervals), ndim, *shape, generator=generator))
    samples_by_trailing_shape = {
        (): [u.value, u.time_derivative, u.edge_strength, v.divergence],
        (ndim,): [u.gradient, v.value, v.time_derivative, v.jerk],
        (ndim, ndim): [v.gradient],
        (ndim, ndim + 1): [v.affine_part],
    }
    for trailing_shape, samples in samples_by_trailing_shape.items():
        for values in samples:
            assert values.shape == u.shape + trailing_shape
            assert values.isfinite().all()
