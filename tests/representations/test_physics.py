"""Mass conservation, supports, prior images, exposures and tracking: their accuracy, and validation of their inputs."""

import copy

import numpy as np
import pytest
import torch
from scipy.linalg import expm

import dynrecon as dr
from phantoms import box, ellipse, shift, stretch
from tests.helpers import (
    TIMES,
    VOLUME,
    compute_disc_psnr,
    compute_psnr,
    compute_relative_error,
    make_drifting_disc,
    run_reconstruction,
)

GEOMETRY = dr.ParallelBeam(32, 0.07)
FIELD_CASE = pytest.param(dr.NeuralField(steps=400), id="field", marks=pytest.mark.slow)
TRANSPORT_CASE = pytest.param(dr.Transport(steps=300), id="transport", marks=pytest.mark.slow)
GRID_CASE = pytest.param(dr.Grid(alternations=10), id="grid")
DYNAMIC_METHOD_CASES = [FIELD_CASE, TRANSPORT_CASE, GRID_CASE]


@pytest.mark.parametrize("method", DYNAMIC_METHOD_CASES)
def test_mass_conservation_increases_psnr_and_recovers_strain_under_compression(method):
    def compute_scale(time):
        return 1 - 0.4 * time

    matrix = ellipse((0, 0), 0.8, lambda t: 0.4 / compute_scale(t))
    inclusion = box((0.2, 0.2), 0.4, lambda t: 0.2 / compute_scale(t))
    phantom = (matrix + inclusion).moved(stretch(lambda t: (1, compute_scale(t))))
    scan = dr.simulate(phantom, GEOMETRY, "golden", TIMES)
    ground_truth = phantom.image(TIMES, VOLUME)

    flow_result = run_reconstruction(scan, method, objective=dr.Objective(motion="flow"))
    mass_result = run_reconstruction(scan, method, objective=dr.Objective(motion="mass"))

    assert (
        compute_psnr(mass_result.image(TIMES), ground_truth)
        > compute_psnr(flow_result.image(TIMES), ground_truth) + 0.5
    )
    sample_mask = ground_truth[0] > 0.3
    actual_strain = mass_result.strain(0, 1)[0, 0][sample_mask].mean()
    expected_strain = (compute_scale(1) ** 2 - 1) / 2
    assert actual_strain == pytest.approx(expected_strain, abs=0.08)


@pytest.mark.parametrize(
    "method", [*DYNAMIC_METHOD_CASES, pytest.param(dr.SIRT(), id="sirt"), pytest.param(dr.FBP(), id="fbp")]
)
def test_loaded_image_is_zero_outside_support(scan, method, tmp_path):
    support = make_drifting_disc().image(TIMES, VOLUME).max(0) > 0
    result_path = tmp_path / "result.h5"
    run_reconstruction(scan, method, support=support).save(result_path, times=[0])

    result = dr.load_result(result_path)

    assert not result.image(TIMES)[:, ~support].any()
    is_static_method = isinstance(method, dr.SIRT | dr.FBP)
    assert compute_disc_psnr(result) > (18 if is_static_method else 30)


@pytest.mark.slow
@pytest.mark.parametrize("method", DYNAMIC_METHOD_CASES)
def test_prior_image_increases_psnr_on_noisy_scan(method):
    phantom = make_drifting_disc() + box((0.3, -0.35), (0.4, 0.12), 0.5)
    scan = dr.simulate(phantom, GEOMETRY, "golden", TIMES, noise=0.08)
    times = TIMES[:10]
    ground_truth = phantom.image(times, VOLUME)
    prior = ground_truth[0]
    if isinstance(method, dr.NeuralField):  # also covers a `Prior` with its own volume
        prior_volume = VOLUME.resampled(64)
        prior = dr.Prior(phantom.image([0], prior_volume)[0], volume=prior_volume)

    psnr_without_prior = compute_psnr(run_reconstruction(scan, method).image(times), ground_truth)
    psnr_with_prior = compute_psnr(run_reconstruction(scan, method, prior=prior).image(times), ground_truth)

    assert psnr_with_prior > psnr_without_prior + 1.5


@pytest.mark.slow
@pytest.mark.parametrize("method", [FIELD_CASE, GRID_CASE])
def test_exposure_model_increases_psnr_on_fly_scan(method, tmp_path):
    phantom = ellipse((0.55, 0.2), 0.13).moved(shift(lambda t: (0, 0.1 * t))) + box((-0.4, -0.4), 0.3, 0.8)
    ground_truth = phantom.image(TIMES, VOLUME)
    angle_step = 0.7
    scan_path = tmp_path / "scan.h5"
    dr.simulate(phantom, GEOMETRY, np.arange(40) * angle_step, TIMES, exposure=TIMES[1]).save(scan_path)
    scan = dr.load_scan(scan_path)
    np.testing.assert_allclose(scan.sweep, angle_step)
    scan_without_exposure = copy.replace(scan, exposure=None, sweep=None)

    psnr_with_exposure = compute_psnr(run_reconstruction(scan, method).image(TIMES), ground_truth)
    psnr_without_exposure = compute_psnr(run_reconstruction(scan_without_exposure, method).image(TIMES), ground_truth)

    assert psnr_with_exposure > psnr_without_exposure + 2


def test_sweep_is_inferred_from_wrapped_unsorted_angles_with_time_gap():
    times = np.append(np.arange(20.0), 50 + np.arange(20))
    angles = -0.4 * np.arange(40) % (2 * np.pi)
    permutation = np.random.default_rng(0).permutation(40)
    scan = dr.Scan(np.ones((40, 32)), angles[permutation], times[permutation], GEOMETRY, exposure=0.5)
    np.testing.assert_allclose(scan.get_exposure().sweeps, -0.2)


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"exposure": -1}, "negative"),
        ({"exposure": 20}, "unit of times"),
        ({"exposure": [0.01, 0.02]}, "2 values"),
        ({"exposure": 0.01, "sweep": 5}, "radians"),
        ({"exposure": 0.01, "angles": dr.view_angles("random", 40)}, "no steady rotation"),
    ],
)
def test_invalid_exposure_raises_input_error(scan, fields, expected_message):
    with pytest.raises(dr.InputError, match=expected_message):
        copy.replace(scan, **fields)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"support": np.ones((3, 3))}, "shape"),
        ({"support": np.zeros((32, 32))}, "nonzero"),
        ({"prior": np.zeros((8, 8))}, "shape"),
        ({"prior": np.ones((32, 32))}, "whole sample"),
        ({"prior": np.full((32, 32), np.nan)}, "NaN"),
        ({"prior": np.full((32, 32), 1e300)}, "infinite"),
        ({"prior": dr.Prior(np.zeros((32, 32)), time=-60)}, "further from the scan"),
    ],
)
def test_invalid_support_or_prior_raises_input_error(scan, options, expected_message):
    with pytest.raises(dr.InputError, match=expected_message):
        run_reconstruction(scan, None, **options)


class LinearVelocityModel:
    """The velocity v = A x, for a constant `velocity_gradient` A. Its flow maps x to exp(t A) x."""

    def __init__(self, velocity_gradient):
        self.velocity_gradient = velocity_gradient

    def velocity(self, volume, time):
        return torch.tensor(np.tensordot(self.velocity_gradient, get_pixel_positions(volume), 1))


def get_pixel_positions(volume):
    return np.stack(np.meshgrid(*volume.centres(), indexing="ij"))


@pytest.mark.parametrize("ndim", [2, 3])
def test_track_displacement_and_strain_match_analytic_linear_flow(result, ndim):
    duration = 10.0
    identity = np.eye(ndim)
    velocity_gradient = np.random.default_rng(ndim).normal(0, 0.3, (ndim, ndim))
    volume = dr.Volume((6,) * ndim, 0.3)
    linear_result = copy.replace(
        result,
        model=LinearVelocityModel(velocity_gradient),
        units=copy.replace(result.units, length=3.0, duration=duration),
        volume=volume,
        domain=dr.Volume((20,) * ndim, 0.3),
    )

    def compute_deformation_gradient(start_time, end_time):
        return expm(velocity_gradient * (end_time - start_time) / duration)

    points = np.random.default_rng(0).uniform(-1, 1, (5, ndim))
    times = [4, 10, 0]
    expected_tracks = [points @ compute_deformation_gradient(times[0], time).T for time in times]
    np.testing.assert_allclose(linear_result.track(points, times), expected_tracks, atol=1e-6)

    deformation_gradient = compute_deformation_gradient(1, 8)
    expected_displacement = np.tensordot(deformation_gradient - identity, get_pixel_positions(volume), 1)
    assert compute_relative_error(linear_result.displacement(1, 8), expected_displacement) < 1e-5

    actual_strain = np.moveaxis(linear_result.strain(1, 8), (0, 1), (-2, -1))
    expected_strain = (deformation_gradient.T @ deformation_gradient - identity) / 2
    np.testing.assert_allclose(actual_strain, np.broadcast_to(expected_strain, actual_strain.shape), atol=1e-5)

    with pytest.raises(dr.InputError, match="shaped"):
        linear_result.track(np.zeros((2, 5)), [0, 1])
