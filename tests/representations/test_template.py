"""`Template` on scans that are integrated exactly from phantoms with a known motion."""

import copy

import numpy as np
import pytest
import torch

import dynrecon as dr
from dynrecon.problem.measurements import Measurements
from dynrecon.solvers.template import slabs
from dynrecon.solvers.template.kernel_check import TEMPLATE_CHECK
from dynrecon.solvers.template.level_plan import plan_levels
from dynrecon.utils import memory
from phantoms import ellipse, shift, stretch, turn
from tests.helpers import compute_psnr, compute_relative_error, run_reconstruction

TIMES = np.linspace(0, 1, 160)
SCORED_TIMES = [0.0, 0.3, 0.7, 1.0]
VOLUME = dr.Volume((48, 48), 2 / 48)
GEOMETRY = dr.FanBeam(48, 3.4 / 48, 4.0, 2.0)
VOLUME_3D = dr.Volume((24, 20, 20), 0.1)
GEOMETRY_3D = dr.ConeBeam((24, 20), 0.11, 20.0, 2.0)


def make_sample(ndim=2, compute_density=lambda time: 1.0):
    """Return a ball of radius 0.65 with inclusions and pores."""
    sample = ellipse((0,) * ndim, 0.65, lambda time: 0.5 * compute_density(time))
    centres = [(0.35, 0.1, 0.2), (-0.3, 0.3, -0.1), (-0.1, -0.35, 0.25), (0.0, 0.0, -0.3), (0.25, -0.3, -0.2)]
    for centre, value in zip(centres, [0.5, -0.5, 0.4, -0.4, 0.3], strict=True):
        sample += ellipse(centre[:ndim], 0.13, lambda time, value=value: value * compute_density(time))
    return sample


def make_squeezed_sample(ndim=2):
    return make_sample(ndim).moved(stretch(lambda time: (*[1 + 0.08 * time] * (ndim - 1), 1 - 0.2 * time)))


def simulate_scan(phantom, geometry=GEOMETRY, **options):
    return dr.simulate(phantom, geometry, "golden", TIMES, **{"noise": 0.01} | options)


def reconstruct(scan, method=None, **options):
    volume = VOLUME if scan.geometry.ndim == 2 else VOLUME_3D
    return run_reconstruction(scan, method or dr.Template(), **{"volume": volume, "effort": 0.4} | options)


def score_image(result, phantom):
    return compute_psnr(result.image(SCORED_TIMES), phantom.image(SCORED_TIMES, result.volume))


def compute_velocity_error(result, phantom, time):
    is_inside = phantom.image([time], result.volume)[0] > 0.2
    expected = phantom.velocity([time], result.volume)[0]
    return compute_relative_error(result.velocity([time])[0][:, is_inside], expected[:, is_inside])


@pytest.fixture(scope="module")
def phantom():
    return make_squeezed_sample()


@pytest.fixture(scope="module")
def scan(phantom):
    return simulate_scan(phantom)


@pytest.fixture(scope="module")
def result(scan):
    return reconstruct(scan, strict=True)


def test_image_is_far_better_than_without_motion(scan, phantom, result):
    static_result = reconstruct(scan, dr.Template(motion=False, change=False))
    assert score_image(result, phantom) > max(36, score_image(static_result, phantom) + 8)
    assert not static_result.velocity([0.5]).any()


def test_velocity_is_about_as_accurate_at_the_ends_of_the_scan_as_in_the_middle(result, phantom):
    first_error, middle_error, last_error = (compute_velocity_error(result, phantom, time) for time in (0, 0.5, 1))
    assert middle_error < 0.25
    assert max(first_error, last_error) < 1.5 * middle_error


def test_displacement_strain_and_tracks_match_the_deformation(result, phantom):
    is_inside = phantom.image([0], VOLUME)[0] > 0.2
    positions = np.stack(np.meshgrid(*VOLUME.centres(), indexing="ij"))
    expected = positions * np.array([-0.2, 0.08])[:, None, None]
    displacement = result.displacement(0, 1)
    assert np.sqrt(((displacement - expected) ** 2).sum(0)[is_inside].mean()) < 0.15 * VOLUME.pixel_size
    expected_strain = np.diag([0.8**2 - 1, 1.08**2 - 1]) / 2
    np.testing.assert_allclose(result.strain(0, 1)[:, :, is_inside].mean(-1), expected_strain, atol=0.008)
    start, end = result.track(positions[:, is_inside].T, [0, 1])
    np.testing.assert_allclose(start, positions[:, is_inside].T, atol=1e-5)
    np.testing.assert_allclose(end - start, displacement[:, is_inside].T, atol=0.02 * VOLUME.pixel_size)


def test_saved_result_renders_the_same_arrays(result, tmp_path):
    result.save(tmp_path / "result.h5", times=[0.5])
    loaded = dr.load_result(tmp_path / "result.h5")
    np.testing.assert_array_equal(loaded.image([0.3]), result.image([0.3]))
    np.testing.assert_array_equal(loaded.displacement(0.2, 0.9), result.displacement(0.2, 0.9))


@pytest.mark.parametrize("volume", [VOLUME.resampled(16), VOLUME.resampled(100), dr.Volume((80, 30), 0.05)])
def test_image_renders_on_any_volume(result, phantom, volume):
    assert compute_psnr(result.image([0.5], volume), phantom.image([0.5], volume)) > 29


@pytest.mark.slow
def test_sub_voxel_motion_is_unbiased():
    distance = 0.3 * VOLUME.pixel_size
    phantom = make_sample().moved(shift(lambda time: (distance * time, 0)))
    displacement = reconstruct(simulate_scan(phantom)).displacement(0, 1)
    actual = displacement[:, phantom.image([0], VOLUME)[0] > 0.2].mean(1)
    np.testing.assert_allclose(actual, [0, distance], atol=0.06 * VOLUME.pixel_size)


@pytest.mark.slow
@pytest.mark.parametrize("motion", [shift(lambda time: (0.6 * time - 0.3, 0)), turn(lambda time: time)])
def test_large_motion_is_found(motion):
    phantom = make_sample().moved(motion)
    result = reconstruct(simulate_scan(phantom), effort=1)
    assert score_image(result, phantom) > 33
    assert compute_velocity_error(result, phantom, 0.5) < 0.2


def test_static_scan_is_the_case_of_one_time():
    scan = dr.simulate(make_sample(), GEOMETRY, "golden", np.zeros(60), noise=0.01)
    result = reconstruct(scan)
    assert score_image(result, make_sample()) > 36
    assert not result.displacement(0, 0).any()


@pytest.mark.slow
def test_dense_inclusion_reaches_its_mass():
    phantom = make_sample() + ellipse((0, 0.4), 0.03, 7.0)
    result = reconstruct(dr.simulate(phantom, GEOMETRY, "golden", np.zeros(90)), effort=1)
    expected = phantom.image([0], VOLUME)
    assert expected.max() > 3 * result.units.attenuation
    assert result.image([0])[expected > 1.5].sum() == pytest.approx(expected[expected > 1.5].sum(), rel=0.1)


@pytest.mark.slow
def test_mass_conservation_follows_the_density():
    phantom = make_sample(2, lambda time: 1 / (1 - 0.3 * time)).moved(stretch(lambda time: (1, 1 - 0.3 * time)))
    scan = simulate_scan(phantom)
    mass_result = reconstruct(scan, objective=dr.Objective(motion="mass"))
    flow_result = reconstruct(scan, dr.Template(change=False))
    assert score_image(mass_result, phantom) > max(33, score_image(flow_result, phantom) + 4)


@pytest.mark.slow
def test_rays_of_zero_weight_are_ignored(scan, phantom):
    weights = np.random.default_rng(0).random(scan.projections.shape) > 0.1
    weights[40:50] = False
    result = reconstruct(copy.replace(scan, projections=np.where(weights, scan.projections, 50), weights=weights))
    assert score_image(result, phantom) > 34


@pytest.mark.slow
def test_image_is_zero_outside_the_support(scan, phantom):
    support = phantom.image(TIMES[::8], VOLUME).max(0) > 0
    result = reconstruct(scan, support=support)
    assert not result.image(SCORED_TIMES)[:, ~support].any()
    assert score_image(result, phantom) > 35


@pytest.mark.slow
def test_prior_image_increases_psnr_on_noisy_scan(phantom):
    scan = simulate_scan(phantom, noise=0.1)
    prior_result = reconstruct(scan, prior=dr.Prior(phantom.image([0], VOLUME)[0], weight=10))
    assert score_image(prior_result, phantom) > score_image(reconstruct(scan), phantom) + 1


@pytest.mark.slow
def test_exposure_increases_psnr_on_fly_scan(phantom):
    times = np.linspace(0, 1, 50)
    scan = dr.simulate(phantom, GEOMETRY, np.arange(50) * 0.6, times, exposure=times[1], noise=0.005)
    method = dr.Template(change=False)
    instantaneous_result = reconstruct(copy.replace(scan, exposure=None, sweep=None), method)
    assert score_image(reconstruct(scan, method), phantom) > score_image(instantaneous_result, phantom) + 2


@pytest.mark.slow
def test_sample_wider_than_the_view_has_no_bright_rim():
    phantom = ellipse((0, 0), 1.25, 0.3) + make_squeezed_sample()
    actual = reconstruct(simulate_scan(phantom), effort=1).image([0.5])[0]
    is_in_view = np.hypot(*np.meshgrid(*VOLUME.centres())) < 1
    assert compute_relative_error(actual[is_in_view], phantom.image([0.5], VOLUME)[0][is_in_view]) < 0.12


@pytest.mark.slow
def test_user_term_on_the_velocity_reduces_the_divergence(scan, result):
    term = dr.Term("divergence", 1e-2, lambda u, v: v.divergence)
    constrained_result = reconstruct(scan, objective=dr.Objective(terms=[term]))

    def compute_divergence(result):
        velocity = result.velocity([0.5])[0]
        return np.abs(np.gradient(velocity[0], axis=0) + np.gradient(velocity[1], axis=1)).mean()

    assert compute_divergence(constrained_result) < 0.1 * compute_divergence(result)
    assert "divergence" in constrained_result.history


@pytest.mark.slow
def test_user_term_on_the_image_bounds_its_values(scan, result):
    bound = 0.7 * result.image([0.5]).max()
    term = dr.Term("excess", 1.0, lambda u, v: (u.value - bound / result.units.attenuation).relu())
    assert reconstruct(scan, objective=dr.Objective(terms=[term])).image([0.5]).max() < 1.1 * bound


@pytest.mark.slow
def test_huber_data_term_tolerates_outliers(scan, phantom, result):
    is_outlier = np.random.default_rng(0).random(scan.projections.shape) < 0.01
    corrupted_scan = copy.replace(scan, projections=scan.projections + 1.5 * is_outlier)
    robust_result = reconstruct(corrupted_scan, objective=dr.Objective(data=dr.Huber(0.02)))
    assert score_image(robust_result, phantom) > score_image(result, phantom) - 1


@pytest.mark.slow
def test_poisson_data_term_beats_least_squares_at_low_counts(phantom):
    scan = simulate_scan(phantom, noise=0.0, photons=30)
    poisson_result = reconstruct(scan, objective=dr.Objective(data=dr.Poisson(30)))
    assert score_image(poisson_result, phantom) > score_image(reconstruct(scan), phantom)


@pytest.mark.slow
def test_detector_response_undoes_a_blur(phantom):
    distances = torch.arange(48.0)[:, None] - torch.arange(48.0)
    blur = torch.softmax(-0.5 * (distances / 1.5) ** 2, 0)
    scan = simulate_scan(phantom, noise=0.0)
    noise = np.random.default_rng(0).normal(0, 0.005, scan.projections.shape)
    blurred_scan = copy.replace(scan, projections=scan.projections @ blur.numpy() + noise)
    result = reconstruct(copy.replace(blurred_scan, detector_response=lambda views: views @ blur.to(views)))
    assert score_image(result, phantom) > score_image(reconstruct(blurred_scan), phantom) + 2


def test_warm_start_keeps_image_and_motion_of_the_initial_result(scan, phantom, result):
    warm_result = reconstruct(scan, initial=result, effort=0.05)
    assert score_image(warm_result, phantom) > 36
    assert score_image(warm_result, phantom) > score_image(reconstruct(scan, effort=0.05), phantom) + 3


@pytest.fixture(scope="module")
def scan_3d():
    return simulate_scan(make_squeezed_sample(3), GEOMETRY_3D)


@pytest.fixture(scope="module")
def result_3d(scan_3d):
    return reconstruct(scan_3d, effort=0.5)


@pytest.mark.slow
def test_cone_beam_image_and_motion(result_3d):
    assert score_image(result_3d, make_squeezed_sample(3)) > 37
    assert compute_velocity_error(result_3d, make_squeezed_sample(3), 0.5) < 0.45  # it moves by about one voxel


@pytest.mark.slow
def test_tilted_vector_geometry():
    views = GEOMETRY_3D.get_view_vectors(dr.view_angles("golden", 60))
    rotation = np.array([[np.cos(0.4), 0, np.sin(0.4)], [0, 1, 0], [-np.sin(0.4), 0, np.cos(0.4)]])
    poses = views._replace(steps=views.steps / 0.11).to_poses() @ rotation
    geometry = dr.VectorBeam((24, 20), 0.11, poses, parallel=False)
    scan = dr.simulate(make_sample(3), geometry, geometry.angles, np.zeros(60), noise=0.01)
    assert score_image(reconstruct(scan, effort=0.25), make_sample(3)) > 37


@pytest.mark.slow
def test_slabs_give_the_image_of_a_whole_level(scan_3d):
    objective = dr.Objective(alpha=5e-5)  # a given weight rules out the second prior, which slabs never have
    result_3d = reconstruct(scan_3d, effort=0.25, objective=objective)
    slab_result = reconstruct(scan_3d, dr.Template(slabs=2), effort=0.25, objective=objective)
    assert score_image(slab_result, make_squeezed_sample(3)) > score_image(result_3d, make_squeezed_sample(3)) - 0.2


@pytest.mark.parametrize(("free_volume_count", "expected_slab_count"), [(8, 1), (4, 3), (1.05, None)])
def test_slab_count_follows_the_free_memory(monkeypatch, free_volume_count, expected_slab_count):
    size = 1024
    projections = np.broadcast_to(np.float32(0), (100, size, size))
    geometry = dr.ParallelBeam((size, size), 2 / size)
    measurements = Measurements(projections)
    views = np.arange(100)
    problem = dr.Problem(
        measurements, views * 0.1, 0.0 * views, geometry, geometry.default_volume(), views, projections.size
    )
    for module in slabs, memory:
        monkeypatch.setattr(module, "get_free_memory", lambda device: free_volume_count * 4 * size**3)
    plans = plan_levels(problem)
    if expected_slab_count is None:
        with pytest.raises(dr.InputError, match="memory"):
            slabs.plan_slab_count(problem, plans[-1], None, has_change=False)
    else:
        assert slabs.plan_slab_count(problem, plans[-1], None, has_change=False) == expected_slab_count


@pytest.mark.parametrize("slab_count", [None, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("stop_step", [5, 24, 40])
def test_resumed_run_equals_an_uninterrupted_one(scan, scan_3d, tmp_path, slab_count, stop_step):
    scan = scan if slab_count is None else scan_3d
    method = dr.Template(slabs=slab_count)
    options = {"effort": 0.01, "checkpoint": tmp_path / "run.ckpt"}
    stopped = reconstruct(scan, method, callbacks=[lambda result: result.history["step"][-1] >= stop_step], **options)
    assert stopped.stop_reason == "callback"
    expected = reconstruct(scan, method, effort=0.01)
    np.testing.assert_array_equal(reconstruct(scan, method, **options).image([0.3]), expected.image([0.3]))


def test_slabs_are_refused_in_2d(scan):
    with pytest.raises(dr.InputError, match="3D scan"):
        reconstruct(scan, dr.Template(slabs=2))


@pytest.mark.parametrize(("ndim", "has_gain"), [(2, False), (3, True)])
def test_cpu_kernels_match_their_torch_definitions(ndim, has_gain):
    for actual, expected in TEMPLATE_CHECK.run(torch.device("cpu"), ndim, has_gain):
        assert compute_relative_error(actual, expected.detach()) < 1e-5
