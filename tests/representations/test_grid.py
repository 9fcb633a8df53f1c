"""Reconstructions with `Grid`. tests/solvers/test_pdhg.py tests its subproblems."""

import numpy as np
import pytest

import dynrecon as dr
import phantoms
from tests.helpers import (
    TIMES,
    compute_disc_psnr,
    compute_psnr,
    compute_relative_error,
    make_drifting_disc,
    run_reconstruction,
)


@pytest.mark.slow
def test_psnr_increases_from_single_frame_to_space_time_tv_to_motion_model(squares):
    volume = dr.Volume((64, 64), 2 / 64)
    ground_truth = phantoms.two_squares().image(squares.times, volume)

    def measure_psnr(method):
        return compute_psnr(run_reconstruction(squares, method, volume=volume).image(squares.times), ground_truth)

    motion_psnr = measure_psnr(dr.Grid())
    space_time_tv_psnr = measure_psnr(dr.Grid(motion=False))
    single_frame_psnr = measure_psnr(dr.Grid(frames=1))
    assert motion_psnr > 31
    assert motion_psnr > space_time_tv_psnr + 2
    assert space_time_tv_psnr > single_frame_psnr + 4


def test_velocity_is_zero_if_only_attenuation_changes():
    phantom = phantoms.ellipse((0, 0), 0.8, 0.5) + phantoms.ellipse((0.2, 0.1), 0.3, lambda t: t - 0.5)
    scan = dr.simulate(phantom, dr.ParallelBeam(32, 0.07), "golden", np.linspace(0, 1, 100))
    assert not run_reconstruction(scan, dr.Grid()).velocity(TIMES).any()


def test_published_scheme_has_higher_psnr_than_space_time_tv_for_small_motion(scan):
    published_result = run_reconstruction(scan, dr.Grid.published(alternations=5, iterations=150))
    space_time_tv_result = run_reconstruction(scan, dr.Grid(motion=False))
    assert compute_disc_psnr(published_result) > compute_disc_psnr(space_time_tv_result)


def test_solver_stops_on_convergence(scan):
    result = run_reconstruction(scan, dr.Grid(motion=False, iterations=100_000))
    assert result.stop_reason == "converged"
    assert result.history["step"][-1] < 100


def test_image_and_velocity_are_reconstructed_in_3d():
    times = np.linspace(0, 1, 40)
    volume = dr.Volume((24, 24, 24), 1 / 12)
    phantom = phantoms.moving_balls()
    scan = dr.simulate(phantom, dr.ConeBeam((24, 24), 0.146, 3.0, 2.0), "golden", times)

    result = run_reconstruction(scan, dr.Grid(frames=12, alternations=10), volume=volume)

    assert compute_psnr(result.image(times[::8]), phantom.image(times[::8], volume)) > 31
    ball_mask = phantom.image([0.5], volume)[0] > 0.95
    actual_velocity = result.velocity([0.5], volume)[0][:, ball_mask].mean(1)
    expected_velocity = phantom.velocity([0.5], volume)[0][:, ball_mask].mean(1)
    assert compute_relative_error(actual_velocity, expected_velocity) < 0.35


@pytest.mark.cuda
@pytest.mark.parametrize(
    "method", [dr.Grid(alternations=4), dr.Grid.published(alternations=2, iterations=40), dr.FBP(), dr.SIRT(window=20)]
)
def test_cuda_psnr_matches_cpu(scan, method):
    actual = compute_disc_psnr(run_reconstruction(scan, method, device="cuda"))
    expected = compute_disc_psnr(run_reconstruction(scan, method))
    assert actual == pytest.approx(expected, abs=0.2)


def test_low_effort_reduces_solver_resolution_but_not_output_shape(scan):
    volume = dr.Volume((400, 400), 2 / 400)
    result = run_reconstruction(scan, dr.Grid(frames=2, iterations=1), volume=volume, effort=0.01)
    assert max(result.model.volume.shape) == 256
    assert result.image([0.5]).shape == (1, 400, 400)


def test_reconstruction_is_accurate_with_pixels_much_larger_than_detector_cells():
    scan = dr.simulate(make_drifting_disc(), dr.FanBeam(100, 3.5 / 100, 3.0, 2.0), "golden", TIMES)
    assert compute_disc_psnr(run_reconstruction(scan, dr.Grid(alternations=6))) > 30
