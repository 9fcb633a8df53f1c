"""Reconstruction of a region, within a coarse fit of the entire sample."""

import copy

import numpy as np
import pytest
import torch

import dynrecon as dr
from dynrecon.models.region_model import RegionModel
from dynrecon.problem import region_plan
from dynrecon.problem.prior_source import render_prior_source
from dynrecon.projection.footprints import DetectorWindows
from dynrecon.projection.window_geometry import WindowGeometry
from phantoms import ellipse, shift
from tests.helpers import compute_psnr, compute_relative_error, run_reconstruction

VOLUME = dr.Volume((64, 64), 2 / 64)
WINDOW = slice(18, 30), slice(36, 50)
REGION = VOLUME.crop(*WINDOW)
GEOMETRY = dr.FanBeam(64, 3 / 64, 4.0, 2.0)
TIMES = np.linspace(0, 1, 96)
SCORED_TIMES = [0.1, 0.5, 0.9]
VELOCITY = np.array([-0.06, 0.12])  # along the image's axes
SIRT = dr.SIRT(iterations=40)


@pytest.fixture(scope="module", autouse=True)
def lower_size_limits():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(region_plan, "_MAX_SINGLE_FIT_VOXEL_COUNT", 0)
        patch.setattr(region_plan, "_MIN_COARSE_VOXEL_COUNT", {2: 0, 3: 0})
        yield


def make_sample():
    """Return a disc with inclusions that are smaller than a coarse pixel, and a dense one outside the region."""
    positions = [(0.25, 0.2), (0.42, 0.32), (0.45, 0.14), (0.1, 0.33), (-0.3, -0.1), (0.05, -0.05)]
    disc = ellipse((0, 0), 0.78, 0.4) + ellipse((-0.3, 0.3), 0.15, 0.6)
    return sum((ellipse(position, 0.05, 0.5) for position in positions), disc)


def make_moving_sample():
    return make_sample().moved(shift(lambda t: (VELOCITY[1] * (t - 0.5), -VELOCITY[0] * (t - 0.5))))


@pytest.fixture(scope="module")
def static_scan():
    return dr.simulate(make_sample(), GEOMETRY, "golden", np.zeros(96), noise=0.002)


@pytest.fixture(scope="module")
def moving_scan():
    return dr.simulate(make_moving_sample(), GEOMETRY, "golden", TIMES, noise=0.002)


@pytest.fixture(scope="module")
def moving_result(moving_scan):
    return run_reconstruction(moving_scan, dr.Template(change=False), volume=REGION, effort=0.4)


def compute_static_psnr(result, volume=REGION):
    return compute_psnr(result.image(0, volume), make_sample().image([0], volume))


@pytest.mark.parametrize("geometry", [GEOMETRY, dr.ParallelBeam((9, 30), 0.07), dr.ConeBeam((20, 30), 0.1, 3.0, 1.0)])
def test_windows_contain_exactly_the_projections_of_the_volume(geometry):
    volume = dr.Volume((3, 5, 4)[-geometry.ndim :], 0.07, (0.2, -0.5, 0.3)[-geometry.ndim :])
    angles = np.arange(7) * 2.4
    sample_angles = angles[:, None] + [-0.2, 0.2]
    windows = DetectorWindows.cover_volume(geometry, sample_angles, volume.pad(1))
    window_geometry = WindowGeometry.from_windows(geometry, angles, windows, volume.centre)
    image = np.ones(volume.shape)
    expected = dr.Projector(geometry, angles + 0.2, volume)(image)
    actual = dr.Projector(window_geometry, window_geometry.angles + 0.2, dr.Volume(volume.shape, 0.07))(image)
    assert actual.shape[-1] < geometry.detector_shape[-1] * 0.7
    np.testing.assert_allclose(actual, [view[windows.get_slices(i)] for i, view in enumerate(expected)], atol=1e-9)
    assert actual.sum() == pytest.approx(expected.sum())


@pytest.mark.slow
def test_moving_region_has_detail_and_motion(moving_result):
    expected = make_moving_sample().image(SCORED_TIMES, REGION)
    actual = moving_result.image(SCORED_TIMES)
    coarse = copy.replace(moving_result, model=moving_result.model.outer).image(SCORED_TIMES)
    assert compute_psnr(actual, expected) > max(30, compute_psnr(coarse, expected) + 6)
    assert abs(np.mean(actual - expected)) < 0.004
    tolerance = 0.3 * VOLUME.pixel_size
    np.testing.assert_allclose(moving_result.displacement(0.1, 0.9).mean((1, 2)), 0.8 * VELOCITY, atol=tolerance)
    np.testing.assert_allclose(moving_result.velocity(0.5)[0].mean((1, 2)), VELOCITY, atol=2 * tolerance)
    points = np.array([[-0.2, 0.25], [-0.3, -0.3]])  # in the region and far from it
    np.testing.assert_allclose(moving_result.track(points, [0.5, 1])[1], points + VELOCITY / 2, atol=2 * tolerance)
    assert moving_result.findings.max_displacement == pytest.approx(np.linalg.norm(VELOCITY), rel=0.3)


@pytest.mark.slow
def test_region_result_shows_the_entire_sample_after_loading(moving_result, moving_scan, tmp_path):
    moving_result.save(tmp_path / "region.h5", times=[0.5])
    result = dr.load_result(tmp_path / "region.h5")
    assert result.volume == REGION
    actual = result.image(SCORED_TIMES, VOLUME)
    np.testing.assert_allclose(actual[:, *WINDOW], moving_result.image(SCORED_TIMES), atol=1e-4)
    assert compute_psnr(actual, make_moving_sample().image(SCORED_TIMES, VOLUME)) > 25
    predicted = result.project(moving_scan.angles[::12], moving_scan.times[::12])
    assert compute_relative_error(predicted, moving_scan.projections[::12]) < 0.04
    restarted = run_reconstruction(moving_scan, dr.SIRT(window=96, iterations=1), volume=REGION, initial=result)
    assert compute_psnr(restarted.image(0.5), result.image(0.5)) > 30


def test_fbp_of_region_equals_crop(static_scan):
    expected = run_reconstruction(static_scan, dr.FBP(), volume=VOLUME).image(0)[:, *WINDOW]
    result = run_reconstruction(static_scan, dr.FBP(), volume=REGION)
    assert isinstance(result.model, RegionModel)
    np.testing.assert_allclose(result.image(0), expected, atol=1e-4)
    assert result.residual < 0.05


@pytest.mark.parametrize("volume", [REGION, dr.Volume((12, 12), 2 / 64), dr.Volume((56, 56), 2 / 64, (0.01, 0.05))])
def test_region_is_as_accurate_as_the_entire_image(static_scan, volume):
    result = run_reconstruction(static_scan, SIRT, volume=volume)
    entire = run_reconstruction(static_scan, SIRT, volume=VOLUME)
    assert isinstance(result.model, RegionModel)
    assert compute_static_psnr(result, volume) > compute_static_psnr(entire, volume) - 1


def apply_blur(views):
    return (views.roll(1, -1) + 2 * views + views.roll(-1, -1)) / 4


@pytest.mark.parametrize("variant", ["weights", "poisson", "response", "sweep", "support", "prior_scan", "vectors"])
def test_region_honours_option(static_scan, variant):
    scan = static_scan
    options = {}
    if variant == "weights":
        weights = np.random.default_rng(0).random(scan.projections.shape) > 0.2
        scan = copy.replace(scan, projections=scan.projections * weights, weights=weights)
    elif variant == "poisson":
        options["objective"] = dr.Objective(data=dr.Poisson(1e5))
    elif variant == "response":
        blurred = apply_blur(torch.from_numpy(scan.projections)).numpy()
        scan = copy.replace(scan, projections=blurred, detector_response=apply_blur)
    elif variant == "sweep":
        scan = copy.replace(scan, sweep=0.01)
    elif variant == "support":
        options["support"] = np.arange(12 * 14).reshape(12, 14) > 0
    elif variant == "prior_scan":
        options |= {"prior": static_scan, "effort": 0.1}
        scan = scan.select_views(np.arange(16))
    else:
        poses = GEOMETRY.get_view_vectors(scan.angles).to_poses()
        poses[:, 2:] /= GEOMETRY.pitch
        geometry = dr.VectorBeam(64, GEOMETRY.cell_size, poses, parallel=False)
        scan = copy.replace(scan, geometry=geometry, angles=geometry.angles)
    result = run_reconstruction(scan, SIRT, volume=REGION, **options)
    is_masked = result.image(0)[0, 0, 0] < 1e-6
    assert is_masked == (variant == "support")
    if variant == "support":
        options["support"] = np.ones(VOLUME.shape)
        options["support"][18, 36] = 0
    entire = run_reconstruction(scan, SIRT, volume=VOLUME, **options)
    assert compute_static_psnr(result) > compute_static_psnr(entire) - 1


def test_support_contains_an_off_centre_sample():
    phantom = ellipse((0.35, 0.25), 0.12, 1.0)
    scan = dr.simulate(phantom, GEOMETRY, "golden", np.zeros(32))
    result = run_reconstruction(scan, SIRT, volume=REGION, support=np.ones(REGION.shape))
    actual = result.image(0, VOLUME)
    assert actual[0][WINDOW].sum() == pytest.approx(actual.sum(), rel=1e-3)
    assert compute_psnr(actual, phantom.image([0], VOLUME)) > 35


def test_cone_beam_region():
    phantom = ellipse((0, 0, 0), 0.75, 0.4) + ellipse((0.3, 0.2, 0.25), 0.1, 0.6)
    scan = dr.simulate(phantom, dr.ConeBeam((32, 32), 3 / 32, 4.0, 2.0), "golden", np.zeros(24), rays_per_cell=1)
    region = dr.Volume((6, 6, 6), 2 / 32, (0.25, -0.2, 0.3))
    result = run_reconstruction(scan, dr.SIRT(iterations=20), volume=region, effort=0.1)
    assert compute_psnr(result.image(0), phantom.image([0], region)) > 26


@pytest.mark.parametrize("stop_count", [1, 4])
def test_resumed_region_equals_an_uninterrupted_one(moving_scan, tmp_path, stop_count):
    method = dr.SIRT(window=64, iterations=3)
    options = {"volume": REGION, "checkpoint": tmp_path / "run.ckpt"}
    results = []

    def stop_run(result):
        results.append(result.image(0.5))
        return len(results) == stop_count

    assert run_reconstruction(moving_scan, method, callbacks=[stop_run], **options).stop_reason == "callback"
    with pytest.raises(dr.InputError, match="checkpoint of another"):
        run_reconstruction(moving_scan, method, **options | {"volume": REGION.translate([0, -2 / 64])})
    actual = run_reconstruction(moving_scan, method, **options).image(SCORED_TIMES)
    np.testing.assert_array_equal(actual, run_reconstruction(moving_scan, method, volume=REGION).image(SCORED_TIMES))


def test_region_outside_the_field_of_view_is_rejected(static_scan):
    with pytest.raises(dr.InputError, match="outside the field of view"):
        dr.reconstruct(static_scan, volume=dr.Volume((8, 8), 2 / 64, (20, 40)))


@pytest.mark.slow
@pytest.mark.parametrize("method", [dr.Grid(), dr.NeuralField(steps=1500)])
def test_other_method_fits_a_region_of_a_fly_scan(method):
    scan = dr.simulate(make_sample(), GEOMETRY, "golden", np.zeros(64), sweep=0.2)
    assert compute_static_psnr(run_reconstruction(scan, method, volume=REGION, effort=0.2)) > 25


def test_custom_model_of_a_region_is_saved_as_frames(static_scan, tmp_path):
    class CustomFrames(dr.Frames):
        pass

    result = run_reconstruction(static_scan, dr.FBP(), volume=REGION)
    outer, inner = result.model.members
    model = copy.replace(result.model, members=(outer, CustomFrames(inner.volume, inner.times, inner.images)))
    copy.replace(result, model=model).save(tmp_path / "custom.h5")
    actual = dr.load_result(tmp_path / "custom.h5").image(0, VOLUME)
    np.testing.assert_allclose(actual, result.image(0, VOLUME), atol=1e-5)


def test_prior_result_of_a_small_region_keeps_its_detail(static_scan):
    region = REGION.crop(slice(5, 9), slice(2, 6))
    prior = run_reconstruction(static_scan, dr.FBP(), volume=VOLUME)
    scan = static_scan.select_views(np.arange(6))
    (_, coarse_volume), _ = render_prior_source(prior, None, scan, region, pytest.fail)
    assert coarse_volume.pixel_size >= 2 * region.pixel_size
    actual, expected = (run_reconstruction(scan, SIRT, volume=volume, prior=prior) for volume in (region, VOLUME))
    assert compute_static_psnr(actual, region) > compute_static_psnr(expected, region) - 1
