"""A prior that is a scan or an earlier result."""

import copy

import numpy as np
import pytest

import dynrecon as dr
from dynrecon.problem.prior_source import render_prior_source
from tests.helpers import TIMES, VOLUME, compute_psnr, make_drifting_disc, run_reconstruction

GEOMETRY = dr.ParallelBeam(48, 2 / 48)


def simulate_dense_scan(time):
    return dr.simulate(make_drifting_disc(), GEOMETRY, np.arange(64) * np.pi / 64, np.full(64, time), noise=0.002)


def test_result_gives_its_last_frame(scan):
    parts = [simulate_dense_scan(time) for time in (1, 0)]
    projections = np.concatenate([part.projections for part in parts])
    earlier_scan = dr.Scan(projections, np.tile(parts[0].angles, 2), np.repeat([-20, -10], 64), GEOMETRY)
    result = run_reconstruction(earlier_scan, dr.FBP(window=64), volume=None)
    [(image, volume)] = render_prior_source(result, None, scan, VOLUME, pytest.fail)
    assert volume.pixel_size == pytest.approx(VOLUME.pixel_size, rel=0.05)
    assert compute_psnr(image, make_drifting_disc().image([0], volume)[0]) > 30


@pytest.mark.slow
def test_scan_improves_first_frame_and_identifies_checkpoint(tmp_path):
    scan = dr.simulate(make_drifting_disc(), GEOMETRY, "golden", TIMES, noise=0.08)
    expected = make_drifting_disc().image([0], VOLUME)
    method = dr.SIRT(window=10, iterations=20)
    prior_scan = copy.replace(simulate_dense_scan(0), times=np.arange(64.0))
    options = {"checkpoint": tmp_path / "run.ckpt", "effort": 0.5}
    actual = run_reconstruction(scan, method, prior=prior_scan, **options).image([0])
    psnr_without_prior = compute_psnr(run_reconstruction(scan, method, effort=0.5).image([0]), expected)
    assert compute_psnr(actual, expected) > psnr_without_prior + 3
    np.testing.assert_array_equal(run_reconstruction(scan, method, prior=prior_scan, **options).image([0]), actual)
    with pytest.raises(dr.InputError, match="other settings"):
        run_reconstruction(scan, method, prior=simulate_dense_scan(1), **options)


@pytest.mark.parametrize(
    ("geometry", "length_unit", "message"),
    [
        (dr.ParallelBeam((2, 8), 0.25), "mm", "prior is 3D"),
        (dr.ParallelBeam(8, 0.25), "um", "prior has the length_unit 'um'"),
        (dr.ParallelBeam(8, 250), None, "Use the same unit of length"),
    ],
)
def test_incompatible_scan_is_rejected(scan, geometry, length_unit, message):
    projections = np.zeros((2, *geometry.detector_shape))
    prior = dr.Scan(projections, [0, 1], [0, 0], geometry, about={"length_unit": length_unit})
    with pytest.raises(dr.InputError, match=message):
        run_reconstruction(copy.replace(scan, about={"length_unit": "mm"}), dr.FBP(), prior=prior)


def test_prior_that_covers_part_of_sample_height_is_rejected():
    image = np.pad(np.ones((4, 4, 4)), [(0, 0), (2, 2), (2, 2)])
    with pytest.raises(dr.InputError, match="truncated"):
        dr.Prior(image, volume=dr.Volume(image.shape)).fill_defaults(dr.Volume((8, 8, 8)), TIMES)
