"""The Monte Carlo and finite-difference estimates of each term equal a reference integral computed by quadrature."""

import numpy as np
import pytest
import torch

import dynrecon as dr
import phantoms
from dynrecon.objective.field_samples import evaluate_field_terms
from dynrecon.objective.finite_differences import (
    broadcast_per_frame,
    compute_mean_variation,
    compute_quadrature_weights,
    compute_total_change,
)
from dynrecon.objective.flow import LinearisedFlowOperator, WarpedFlowOperator
from dynrecon.objective.sampled import Collocation, Spacing, Velocity, estimate_terms_by_differences
from dynrecon.objective.terms import WEIGHT_NAMES
from dynrecon.problem.preparation import prepare_problem
from dynrecon.projection.dynamic_projector import DynamicProjector
from dynrecon.projection.rendering import render_field
from dynrecon.solvers.stochastic.batches import FrameBatchSampler, RayBatchSampler
from dynrecon.solvers.stochastic.edges import EDGE_SAMPLE_FRACTION, EdgeMap
from dynrecon.utils.distributed import Ranks
from tests.helpers import make_problem

CPU = torch.device("cpu")
SPACING = Spacing(image=0.01, velocity=0.01, time=0.01)


def evaluate_image(points):
    """A Gaussian with a standard deviation of 0.3, centred at 0.3 t - 0.1 on every axis."""
    offsets = points[..., :-1] - 0.3 * points[..., -1:] + 0.1
    return torch.exp(-offsets.square().sum(-1, keepdim=True) / 0.18)


def evaluate_velocity(points):
    return torch.cos(np.pi * points[..., :-1].flip(-1)) * (0.2 + 0.4 * points[..., -1:] ** 2)


def integrate_expected_terms(ndim):
    """Return the terms of `evaluate_image` and `evaluate_velocity`, from analytic derivatives and the midpoint rule."""
    axis_positions = (np.arange(40) + 0.5) / 20 - 1
    times = (np.arange(20) + 0.5) / 20
    *coordinates, t = np.meshgrid(*[axis_positions] * ndim, times, indexing="ij")
    x = np.stack(coordinates)
    offsets = x - 0.3 * t + 0.1
    image_gradient = -offsets / 0.09 * np.exp(-(offsets**2).sum(0) / 0.18)
    amplitude = 0.2 + 0.4 * t**2
    velocity = np.cos(np.pi * x[::-1]) * amplitude
    return {
        "tv_image": np.linalg.norm(image_gradient, axis=0).mean(),
        "tv_velocity": (np.pi * np.abs(np.sin(np.pi * x)) * amplitude).sum(0).mean(),
        "flow": np.abs(((velocity - 0.3) * image_gradient).sum(0)).mean(),
        "unsteadiness": np.abs(np.cos(np.pi * x) * 0.8 * t).sum(0).mean(),
    }


def create_generator():
    return torch.Generator().manual_seed(0)


def sample_collocation(edge_map, point_count, edge_fraction=EDGE_SAMPLE_FRACTION):
    block = edge_map.sample_collocation(1, point_count, create_generator(), edge_fraction)
    return Collocation(*(tensor[0] for tensor in block))


def render_frames(field, volume, times):
    return torch.stack([render_field(field, volume, time, 1, CPU) for time in times])


@pytest.mark.parametrize("ndim", [2, 3])
@pytest.mark.parametrize("edge_fraction", [0.0, 0.7])
def test_monte_carlo_terms_match_reference_integrals(ndim, edge_fraction):
    edge_map = EdgeMap(dr.Volume((16,) * ndim, 1 / 8), 8, CPU)
    edge_map.update_from_image(evaluate_image)
    collocation = sample_collocation(edge_map, 200_000, edge_fraction)
    velocity = Velocity(evaluate_velocity)

    difference_terms = estimate_terms_by_differences(
        evaluate_image, velocity, collocation, SPACING, WEIGHT_NAMES, conserves_mass=False
    )
    autograd_terms = evaluate_field_terms(
        dr.Objective().get_builtin_terms(), evaluate_image, velocity, collocation, None
    )

    for name, expected in integrate_expected_terms(ndim).items():
        assert difference_terms[name].item() == pytest.approx(expected, rel=0.02), name
        assert autograd_terms[name].item() == pytest.approx(expected, rel=0.02), name
    expected = autograd_terms["edge_tv_velocity"].item()
    assert difference_terms["edge_tv_velocity"].item() == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("image_conserves_mass", [False, True])
@pytest.mark.parametrize("term_conserves_mass", [False, True])
def test_affine_expansion_has_zero_flow_term_only_for_matching_motion_model(image_conserves_mass, term_conserves_mass):
    def evaluate_expanding_image(points):
        scale = 1 + points[..., -1:]
        values = torch.exp(-10 * (points[..., :-1] / scale).square().sum(-1, keepdim=True))
        return values / scale**2 if image_conserves_mass else values

    def evaluate_affine_coefficients(times):
        return times.new_tensor([1, 0, 0, 0, 1, 0]) / (1 + times)

    velocity = Velocity(lambda points: 0 * points[..., :2], evaluate_affine_coefficients)
    collocation = sample_collocation(EdgeMap(dr.Volume((16, 16), 1 / 8), 8, CPU), 20_000)

    difference_terms = estimate_terms_by_differences(
        evaluate_expanding_image, velocity, collocation, SPACING, WEIGHT_NAMES, term_conserves_mass
    )
    builtin_terms = dr.Objective(motion="mass" if term_conserves_mass else "flow").get_builtin_terms()
    autograd_terms = evaluate_field_terms(builtin_terms, evaluate_expanding_image, velocity, collocation, None)

    for terms in difference_terms, autograd_terms:
        if term_conserves_mass == image_conserves_mass:
            assert terms["flow"] < 1e-4
        else:
            assert terms["flow"] > 0.05
        assert terms["tv_velocity"].item() == pytest.approx(2 * np.log(2), rel=0.02)
        # The local velocity is 0, so only the penalty on the affine coefficients remains.
        assert terms["local_shear"].item() == pytest.approx(0.5 * np.log(2), rel=0.02)


@pytest.mark.parametrize(("ndim", "pixel_count"), [(2, 48), (2, 128), (3, 40)])
def test_finite_difference_terms_match_reference_integrals_at_nonuniform_times(ndim, pixel_count):
    volume = dr.Volume((pixel_count,) * ndim, 2 / pixel_count)
    times = np.linspace(0, 1, pixel_count) ** 1.3
    intervals = np.diff(times)
    images = render_frames(evaluate_image, volume, times)
    velocities = render_frames(evaluate_velocity, volume, (times[1:] + times[:-1]) / 2)
    shifts = velocities * broadcast_per_frame(intervals / volume.pixel_size, velocities)
    expected = integrate_expected_terms(ndim)

    tv_image = compute_mean_variation(images, compute_quadrature_weights(times), volume.pixel_size)
    assert tv_image == pytest.approx(expected["tv_image"], rel=0.02)
    tv_velocity = compute_mean_variation(velocities, intervals, volume.pixel_size)
    assert tv_velocity == pytest.approx(expected["tv_velocity"], rel=0.02)
    for operator in WarpedFlowOperator(shifts), LinearisedFlowOperator(shifts):
        assert compute_total_change(operator(images)) == pytest.approx(expected["flow"], rel=0.02), operator
    # The velocities are at the intervals' midpoints, so half an interval is omitted at each end.
    unsteadiness = compute_total_change(velocities.diff(dim=0))
    assert unsteadiness == pytest.approx(expected["unsteadiness"], rel=0.02 + 1.3 / pixel_count)


@pytest.mark.parametrize("geometry", [dr.FanBeam(40, 0.09, 3, 2, 0.1), dr.ConeBeam((24, 24), 0.15, 3, 2, 0.1)])
def test_data_term_is_equal_for_ray_batches_frame_batches_and_grid(geometry):
    ndim = geometry.ndim
    times = np.repeat(np.linspace(0, 1, 10), 2)
    # The phantom equals `evaluate_image`.
    motion = phantoms.shift(lambda t: t * np.array([0.3, -0.3, 0.3][:ndim]))
    phantom = phantoms.blob([-0.1, 0.1, -0.1][:ndim], 0.3).moved(motion)
    scan = dr.simulate(phantom, geometry, "golden", times, noise=0)
    weights = np.random.default_rng(0).random(scan.projections.shape)
    weights /= weights.mean()
    volume = dr.Volume((48,) * ndim, 2 / 48)
    problem = make_problem(scan, volume, 0.5 * scan.projections, weights)
    expected = 0.5 * np.mean(weights * (0.5 * scan.projections) ** 2)

    edge_map = EdgeMap(volume.resampled(16), 8, CPU)
    edge_map.update_from_image(evaluate_image)
    ray_sampler = RayBatchSampler(
        problem, edge_map, step_count=1, ray_count=weights.size, sample_count=48, use_schedule=True
    )
    for sampler in ray_sampler, FrameBatchSampler(problem, frame_count=10):
        block = sampler.sample_batches(1, 1.0, create_generator())
        batch = {name: tensor[0] for name, tensor in block.items()}
        assert sampler.estimate_data_term(evaluate_image, batch).item() == pytest.approx(expected, rel=0.02)

    frame_times = np.linspace(0, 1, 14)
    projector = dr.Projector(geometry, scan.angles, volume)
    operator = DynamicProjector(projector, torch.arange(len(times)), times[:, None], frame_times)
    residuals = operator(render_frames(evaluate_image, volume, frame_times)) - problem.projections
    assert 0.5 * (problem.weights * residuals**2).mean().item() == pytest.approx(expected, rel=0.02)


def test_random_samples_are_independent_of_default_dtype(scan):
    def sample_tensors():
        problem = make_problem(scan, dr.Volume((16, 16), 1 / 8), scan.projections, None)
        edge_map = EdgeMap(problem.volume, 8, CPU)
        ray_sampler = RayBatchSampler(problem, edge_map, step_count=2, ray_count=8, sample_count=4, use_schedule=True)
        return [
            ray_sampler.sample_batches(2, 1.0, create_generator()),
            FrameBatchSampler(problem, frame_count=3).sample_batches(2, 1.0, create_generator()),
            sample_collocation(edge_map, 16),
        ]

    expected = sample_tensors()
    original_dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        actual = sample_tensors()
    finally:
        torch.set_default_dtype(original_dtype)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("noise", [0.003, 0.1])
def test_noise_estimate_matches_simulated_noise(squares, noise):
    scan = dr.simulate(phantoms.two_squares(), dr.FanBeam(256, 3.5 / 256, 3, 2), squares.angles, squares.times, noise)
    problem, units, *_ = prepare_problem(scan, scan.geometry.default_volume(), CPU, Ranks())
    assert problem.noise * units.projection == pytest.approx(noise, rel=0.15)
