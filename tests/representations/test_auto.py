"""The default method, and `Transport`."""

import copy

import numpy as np
import pytest

import dynrecon as dr
import phantoms
from dynrecon.representations.auto import select_ensemble
from phantoms import box, ellipse, shift, turn
from tests.helpers import TIMES, VOLUME, compute_psnr, run_reconstruction

PARALLEL_BEAM = dr.ParallelBeam(32, 0.07)
STATIC_PHANTOM = ellipse((0, 0), (0.8, 0.7), 0.3) + box((-0.3, 0.2), 0.35, 0.7) + ellipse((0.3, -0.2), 0.2, 0.4)


def compute_phantom_psnr(result, phantom):
    return compute_psnr(result.image(TIMES), phantom.image(TIMES, result.volume))


@pytest.mark.slow
def test_preview_tracks_two_squares(squares):
    result = run_reconstruction(squares, None, volume=dr.Volume((64, 64), 2 / 64), effort=0.25)
    assert compute_phantom_psnr(result, phantoms.two_squares()) > 36
    path = result.track([[-0.25, -0.35], [0.5, 0.25]], [0, 0.5, 1])
    assert np.linalg.norm(path[-1] - [[-0.25, -0.15], [-0.3, 0.55]], axis=1).max() < 2 / 64
    assert 0.008 < result.residual < result.held_out_error < 0.025
    assert sum(result.choices.values()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("phantom", "angles", "has_change"),
    [
        (STATIC_PHANTOM, "golden", False),
        (STATIC_PHANTOM, np.arange(80) * np.pi / 80, False),
        (STATIC_PHANTOM + ellipse((0.2, 0.3), 0.2, lambda t: 0.6 * t), "golden", True),
    ],
)
@pytest.mark.slow
def test_stationary_sample_gets_no_spurious_motion(phantom, angles, has_change):
    scan = dr.simulate(phantom, PARALLEL_BEAM, angles, np.linspace(0, 1, 80))
    result = run_reconstruction(scan, None, effort=0.6)  # TV runs in full on so small a scan
    assert not result.findings.has_motion
    assert result.findings.has_change == has_change
    assert compute_phantom_psnr(result, phantom) > compute_phantom_psnr(
        run_reconstruction(scan, dr.Grid(motion=False)), phantom
    )
    inside = phantom.image([0], VOLUME)[0] > 0.1
    assert np.linalg.norm(result.displacement(0, 1), axis=0)[inside].max() < VOLUME.pixel_size / 4


@pytest.mark.parametrize("keys", [1, 3])
@pytest.mark.slow
def test_transport_recovers_simultaneous_motion_and_change(keys):
    phantom = (STATIC_PHANTOM + ellipse((0.2, 0.3), 0.2, lambda t: 0.6 * t)).moved(turn(lambda t: 0.6 * t))
    scan = dr.simulate(phantom, PARALLEL_BEAM, "golden", np.linspace(0, 1, 80))
    result = run_reconstruction(scan, dr.Transport(keys=keys, steps=700))
    assert (
        compute_phantom_psnr(result, phantom)
        > compute_phantom_psnr(run_reconstruction(scan, dr.Grid(motion=False)), phantom) + 2
    )
    rotated_point = (-0.3 + 0.2j) * np.exp(0.6j)
    assert (
        np.linalg.norm(result.track([-0.2, -0.3], [0, 1])[1] - [-rotated_point.imag, rotated_point.real])
        < VOLUME.pixel_size
    )


@pytest.mark.slow
def test_transport_handles_material_crossing_boundary():
    grains = sum((ellipse((x, 0.3 * np.sin(9 * x)), 0.17) for x in (-1.1, -0.5, 0.1, 0.6)), ellipse((0, 0), 0.6, 0.2))
    phantom = grains.moved(shift(lambda t: (0.8 * t - 0.1, 0)))
    scan = dr.simulate(phantom, dr.ParallelBeam(48, 0.07), "golden", np.linspace(0, 1, 80))
    assert (
        compute_phantom_psnr(run_reconstruction(scan, dr.Transport(steps=700)), phantom)
        > compute_phantom_psnr(run_reconstruction(scan, dr.Grid(motion=False)), phantom) + 2
    )


@pytest.mark.slow
def test_residual_far_above_noise_gives_warning(scan):
    shuffled = copy.replace(scan, angles=np.random.default_rng(0).permutation(scan.angles), times=0 * TIMES)
    with pytest.warns(dr.FitWarning, match="wrong geometry"):
        run_reconstruction(shuffled, None, effort=0.1, strict=True)
    run_reconstruction(scan, None, effort=0.1, strict=True)


@pytest.mark.parametrize(
    ("errors", "expected_weights"),
    [
        ({"template": 0.3, "field": 0.3}, {"template": 0.5, "field": 0.5}),
        ({"template": 0.3, "field": 1.0}, {"template": 1.0}),
        ({"template": 0.3, "field": 3.0, "transport": 0.42}, {"template": 2 / 3, "transport": 1 / 3}),
    ],
)
def test_ensemble_weights_are_inverse_variances_unless_small(errors, expected_weights):
    noise, *model_errors = np.random.default_rng(0).normal(size=(4, 20000))
    residuals = {name: noise + size * model_errors.pop() for name, size in errors.items()}
    assert select_ensemble(residuals) == pytest.approx(expected_weights, abs=0.05)


@pytest.mark.slow
def test_run_resumes_in_every_stage(scan, tmp_path):
    expected = run_reconstruction(scan, None, effort=0.03)
    options = {"effort": 0.03, "checkpoint": tmp_path / "run.ckpt"}
    for stop_step in np.linspace(0, expected.history["step"][-1], 7)[1:-1]:
        callbacks = [lambda result, stop_step=stop_step: result.history["step"][-1] >= stop_step]
        assert run_reconstruction(scan, None, callbacks=callbacks, **options).stop_reason == "callback"
    for actual in (run_reconstruction(scan, None, **options) for _ in range(2)):
        assert actual.stop_reason == "completed"
        assert actual.choices == expected.choices
        np.testing.assert_array_equal(actual.image([0.3]), expected.image([0.3]))


@pytest.mark.slow
def test_long_pause_keeps_the_displacement():
    times = np.linspace(0, 1, 80)
    scan = dr.simulate(STATIC_PHANTOM.moved(shift(lambda t: (0.2 * t, 0))), PARALLEL_BEAM, "golden", times)
    clock_times = 1e9 + 40 * times + 3600 * (times > 0.5)
    result = run_reconstruction(copy.replace(scan, times=clock_times), None, effort=0.2)
    start, end = result.track([0.0, 0.0], clock_times[[0, -1]])
    np.testing.assert_allclose(end - start, [0, 0.2], atol=0.02)
    np.testing.assert_allclose(result.velocity(clock_times[[20]])[0, 1, 16, 16], 0.2 / 40, rtol=0.3)
