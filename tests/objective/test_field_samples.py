"""The fast estimators and both kinds of samples give each built-in term's exact value on an analytic field."""

import numpy as np
import pytest
import torch

import dynrecon as dr
from dynrecon.objective.field_samples import evaluate_field_terms
from dynrecon.objective.sampled import Velocity, estimate_terms_by_differences
from dynrecon.objective.terms import WEIGHT_NAMES
from dynrecon.solvers.stochastic.edges import EdgeMap
from tests.objective.test_terms import CPU, SPACING, evaluate_image, sample_collocation

AFFINE_MATRIX = np.array([[0.1, -0.4, 0.2], [0.3, 0.2, -0.1]])


def evaluate_local_velocity(points):
    return torch.cos(np.pi * points[..., :-1].flip(-1)) * (0.3 + points[..., -1:] ** 2)


VELOCITY = Velocity(evaluate_local_velocity, lambda times: times * times.new_tensor(AFFINE_MATRIX.ravel()))


def integrate_expected_terms(edge_map, conserves_mass):
    """Return the terms from analytic derivatives and the midpoint rule. Vectors are along axis 0."""
    positions = (np.arange(64) + 0.5) / 32 - 1
    t, *coordinates = np.meshgrid((np.arange(32) + 0.5) / 32, positions, positions, indexing="ij")
    x = np.stack(coordinates)
    edge_strength = np.kron(edge_map.edge_strength.numpy(), np.ones((4, 4, 4)))
    offsets = x - 0.3 * t + 0.1
    image = np.exp(-(offsets**2).sum(0) / 0.18)
    image_gradient = -offsets / 0.09 * image

    amplitude = 0.3 + t**2
    cosines = np.cos(np.pi * x[::-1])
    slopes = -np.pi * np.sin(np.pi * x[::-1])
    affine_rate = np.tensordot(AFFINE_MATRIX, [*x, np.ones_like(t)], 1)
    velocity = cosines * amplitude + t * affine_rate
    variation = sum(
        np.hypot(t * AFFINE_MATRIX[axis, axis], t * AFFINE_MATRIX[axis, 1 - axis] + amplitude * slopes[axis])
        for axis in range(2)
    )
    flow = ((velocity - 0.3) * image_gradient).sum(0) + conserves_mass * image * t * np.trace(AFFINE_MATRIX)
    jerk = 2 * cosines + 4 * t * slopes * velocity[::-1] - amplitude * cosines * (np.pi * velocity[::-1]) ** 2
    densities = {
        "tv_image": np.linalg.norm(image_gradient, axis=0),
        "tv_velocity": variation,
        "flow": np.abs(flow),
        "edge_tv_velocity": edge_strength * variation,
        "unsteadiness": np.abs(2 * t * cosines + affine_rate).sum(0),
        "local_shear": edge_strength * amplitude * np.abs(slopes).sum(0) + 0.25 * t * np.abs(AFFINE_MATRIX).sum(),
        "jerk": edge_strength * np.linalg.norm(jerk, axis=0),
    }
    return {name: density.mean() for name, density in densities.items()}


@pytest.mark.parametrize("motion", ["flow", "mass"])
@pytest.mark.parametrize("estimator", ["random directions", "differences", "autograd"])
def test_builtin_terms_match_exact_values(estimator, motion):
    objective = dr.Objective(motion=motion)
    edge_map = EdgeMap(dr.Volume((16, 16), 1 / 8), 8, CPU)
    edge_map.update_from_image(evaluate_image)
    arguments = evaluate_image, VELOCITY, sample_collocation(edge_map, 100_000)
    if estimator == "random directions":
        terms = estimate_terms_by_differences(*arguments, SPACING, WEIGHT_NAMES, objective.conserves_mass)
    else:
        spacing = SPACING if estimator == "differences" else None
        terms = evaluate_field_terms(objective.get_builtin_terms(), *arguments, spacing)

    actual = {name: value.item() for name, value in terms.items()}
    assert actual == pytest.approx(integrate_expected_terms(edge_map, objective.conserves_mass), rel=0.02)


@pytest.mark.parametrize("spacing", [SPACING, None])
def test_missing_velocity_has_zero_samples(spacing):
    collocation = sample_collocation(EdgeMap(dr.Volume((4, 4), 0.5), 1, CPU), 64)
    terms = evaluate_field_terms(dr.Objective().get_builtin_terms(), evaluate_image, None, collocation, spacing)
    assert {name for name, value in terms.items() if value != 0} == {"tv_image", "flow"}
