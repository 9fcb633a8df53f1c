import astra
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dynrecon as dr
from dynrecon.projection.voxel_backprojection import backproject_voxels
from phantoms import blob
from tests.helpers import VOLUME, compute_disc_psnr, compute_relative_error, run_reconstruction

FULL_ROTATION = np.arange(120) * np.pi / 60
HALF_ROTATION = np.arange(60) * np.pi / 60
FAN_BEAM = dr.FanBeam(80, 0.05, 3.0, 2.0, detector_offset=0.12)


@pytest.mark.parametrize(
    ("geometry", "angles"),
    [
        (dr.ParallelBeam(64, 0.035, detector_offset=0.1), HALF_ROTATION),
        (dr.ParallelBeam(64, 0.035), FULL_ROTATION),
        (dr.ParallelBeam(64, 0.035), dr.view_angles("random", 200)),
        (FAN_BEAM, FULL_ROTATION),
        (FAN_BEAM, np.tile(FULL_ROTATION, 2)),
        (FAN_BEAM, dr.view_angles("golden", 150)),
        (FAN_BEAM, 5 + FULL_ROTATION[:78]),
        (FAN_BEAM, -FULL_ROTATION[:95]),
        (dr.ParallelBeam((40, 48), (0.055, 0.045)), HALF_ROTATION),
        (dr.ConeBeam((48, 56), (0.06, 0.05), 9.0, 2.0, detector_offset=0.1), FULL_ROTATION),
    ],
)
def test_fbp_recovers_attenuation_of_smooth_phantom(geometry, angles):
    ndim = geometry.ndim
    phantom = blob([0.3, -0.2, 0.15][:ndim], [0.2, 0.15, 0.2][:ndim], 3.0) + blob([-0.4, 0.3, -0.2][:ndim], 0.15, 2.0)
    volume = dr.Volume((40,) * ndim, 0.05)
    scan = dr.simulate(phantom, geometry, angles, np.zeros(len(angles)), noise=0, rays_per_cell=1)
    assert (
        compute_relative_error(
            run_reconstruction(scan, dr.FBP(), volume=volume).image([0]), phantom.image([0], volume, 1)
        )
        < 0.03
    )


def test_sirt_matches_astra():
    geometry = dr.ParallelBeam(40, 1.0)
    volume = dr.Volume((32, 32))
    projections = dr.Projector(geometry, HALF_ROTATION, volume)(blob((2, 3), 3).image([0], volume)[0])
    geometries = astra.create_proj_geom("parallel", 1.0, 40, HALF_ROTATION), astra.create_vol_geom(32, 32)
    expected = astra.OpTomo(astra.create_projector("linear", *geometries)).reconstruct("SIRT", projections, 20)
    method = dr.SIRT(iterations=20, nonnegative=False)
    result = run_reconstruction(dr.Scan(projections, HALF_ROTATION, np.zeros(60), geometry), method, volume=volume)
    assert compute_relative_error(result.image([0])[0], expected) < 0.01


@pytest.mark.parametrize("method", [dr.SIRT, lambda **options: dr.FBP(filter="hann", **options)])
def test_sliding_window_increases_psnr_on_dynamic_scan(scan, method):
    static = run_reconstruction(scan, method())
    sliding = run_reconstruction(scan, method(window=16))
    np.testing.assert_array_equal(static.image([0]), static.image([1]))
    assert compute_disc_psnr(sliding) > compute_disc_psnr(static) + 1
    assert not sliding.velocity([0.5]).any()
    assert sliding.plot().axes


def test_windows_do_not_mix_time_steps():
    phantom = blob((0, 0), 0.2, lambda t: 1 + t)
    scan = dr.simulate(phantom, FAN_BEAM, np.tile(FULL_ROTATION[::2], 3), np.repeat([0, 1, 5], 60), noise=0)
    assert (
        compute_relative_error(
            run_reconstruction(scan, dr.FBP(window=60)).image([0, 1, 5]), phantom.image([0, 1, 5], VOLUME)
        )
        < 0.03
    )


def simulate_modulated_scan(angles, times, levels):
    """Return a scan of a fixed blob whose attenuation in each view is multiplied by `levels`."""
    static_scan = dr.simulate(blob((0, 0), 0.3), dr.ParallelBeam(16, 0.125), angles, np.zeros(len(angles)), noise=0)
    return dr.Scan(static_scan.projections * levels[:, None], angles, times, static_scan.geometry)


@pytest.mark.parametrize("method", [dr.FBP(window=12), dr.SIRT(window=12, iterations=3)], ids=["fbp", "sirt"])
@pytest.mark.parametrize("step_count", [101, 150, 230])
def test_every_time_step_gets_its_own_frame(method, step_count):
    step_times = np.cumsum(np.random.default_rng(0).uniform(1, 3, step_count))
    levels = 1.0 + np.arange(step_count) % 2
    angles = np.tile(HALF_ROTATION[::5], step_count)
    scan = simulate_modulated_scan(angles, np.repeat(step_times, 12), np.repeat(levels, 12))
    masses = run_reconstruction(scan, method, volume=None).image(step_times).sum((1, 2))
    np.testing.assert_allclose(masses / masses[0], levels, rtol=1e-3)


@pytest.mark.slow
def test_sliding_window_resolves_every_rotation_of_long_continuous_scan():
    levels = 1.0 + np.arange(150) % 2
    times = np.arange(150 * 12, dtype=float)
    scan = simulate_modulated_scan(np.tile(HALF_ROTATION[::5], 150), times, np.repeat(levels, 12))
    masses = run_reconstruction(scan, dr.FBP(window=12), volume=None).image(times.reshape(150, 12).mean(1)).sum((1, 2))
    np.testing.assert_allclose(masses / masses[0], levels, rtol=1e-3)


def test_repeated_timestamps_do_not_force_one_frame_for_each_time():
    times = np.arange(600) // 2
    scan = simulate_modulated_scan(np.tile(HALF_ROTATION, 10), times, np.ones(600))
    assert len(run_reconstruction(scan, dr.FBP(window=60), volume=None).model.times) == 4 * 9 + 1


def test_fbp_interpolates_masked_rays():
    phantom = blob((0.1, 0), 0.25)
    scan = dr.simulate(phantom, FAN_BEAM, FULL_ROTATION, np.zeros(120), noise=0)
    weights = np.ones((120, 80))
    weights[7] = 0
    weights[::3, 39] = 0
    masked_scan = dr.Scan(np.where(weights, scan.projections, 99), FULL_ROTATION, scan.times, FAN_BEAM, weights)
    assert (
        compute_relative_error(run_reconstruction(masked_scan, dr.FBP()).image([0]), phantom.image([0], VOLUME)) < 0.03
    )


@given(st.sampled_from([(9, 14), (1, 3, 5), (6, 5, 11)]), st.integers(1, 5), st.integers(1, 9), st.integers(0, 99))
def test_backprojection_kernel_matches_torch_reference(shape, row_count, column_count, seed):
    generator = torch.Generator().manual_seed(seed)
    volume = dr.Volume(shape, 0.2)
    views = torch.randn(4, row_count, column_count, generator=generator)
    matrices = torch.randn(4, 3, len(shape) + 1, generator=generator)
    matrices[:, 2] = 0.05 * matrices[:, 2] + torch.eye(len(shape) + 1)[-1]
    expected = backproject_voxels(views.double(), matrices.double(), volume)
    torch.testing.assert_close(backproject_voxels(views, matrices, volume).double(), expected, atol=1e-4, rtol=0)
