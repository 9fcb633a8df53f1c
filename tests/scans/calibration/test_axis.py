"""Estimation of the rotation axis and the rotation direction."""

import copy

import numpy as np
import pytest

import dynrecon as dr
import phantoms
from phantoms import ellipse, shift
from tests.helpers import VOLUME, compute_relative_error, run_reconstruction
from tests.io.writers import create_static_phantom

PARALLEL_BEAM = dr.ParallelBeam(64, 2.4 / 64)
FAN_BEAM = dr.FanBeam(64, 4 / 64, 3, 2)
TIMES = np.linspace(0, 1, 100)


def simulate_unknown_offset(sample, geometry, angles, offset_in_cells, times=TIMES):
    """Simulate a scan with a detector offset, and return it with `detector_offset="auto"`."""
    true_geometry = geometry.changed(detector_offset=offset_in_cells * geometry.cell_size)
    scan = dr.simulate(sample, true_geometry, angles, times, rays_per_cell=2)
    return copy.replace(scan, geometry=geometry.changed(detector_offset="auto"))


def estimate_offset_in_cells(sample, geometry, angles, true_offset):
    scan = simulate_unknown_offset(sample, geometry, angles, true_offset)
    return dr.find_axis(scan).geometry.detector_offset / geometry.cell_size


@pytest.mark.parametrize("order", ["random", "golden", "sequential"])
@pytest.mark.parametrize("geometry", [PARALLEL_BEAM, FAN_BEAM])
@pytest.mark.parametrize("sample", [phantoms.two_squares(), phantoms.beating_ellipse()])
def test_offset_is_estimated_for_moving_sample(sample, geometry, order):
    assert estimate_offset_in_cells(sample, geometry, order, 0) == 0
    assert estimate_offset_in_cells(sample, geometry, order, -2.6) == pytest.approx(-2.6, abs=0.3)


@pytest.mark.parametrize("rotation_count", [0.5, 1])
@pytest.mark.parametrize("geometry", [PARALLEL_BEAM, FAN_BEAM, dr.ParallelBeam(64, 1.0 / 64)])
def test_offset_is_estimated_for_static_sample(geometry, rotation_count):
    angles = np.arange(100) * 2 * np.pi * rotation_count / 100
    assert estimate_offset_in_cells(create_static_phantom(), geometry, angles, 0) == 0
    assert estimate_offset_in_cells(create_static_phantom(), geometry, angles, 3.4) == pytest.approx(3.4, abs=0.25)


def test_undetermined_offset_is_zero_and_logged(caplog):
    limited_angle_scan = dr.find_axis(simulate_unknown_offset(create_static_phantom(), FAN_BEAM, TIMES * 1.5, 3))
    assert limited_angle_scan.geometry.detector_offset == 0
    assert "cover only 87 degrees" in limited_angle_scan.about["notes"][-1]
    assert "kept at the detector's centre" in caplog.text
    assert estimate_offset_in_cells(phantoms.two_squares(), PARALLEL_BEAM, TIMES * np.pi, 0) == 0


@pytest.mark.parametrize("geometry", [PARALLEL_BEAM, FAN_BEAM])
@pytest.mark.parametrize("velocity", [(0.05, 0), (0.2, 0), (-0.1, 0.1)])
def test_drift_in_half_rotation_does_not_move_axis(geometry, velocity):
    sample = create_static_phantom().moved(shift(lambda t: (velocity[0] * t, velocity[1] * t)))
    scan = dr.find_axis(simulate_unknown_offset(sample, geometry, TIMES * np.pi, 0))
    assert scan.geometry.detector_offset == 0
    assert "cannot tell" in scan.about["notes"][-1]


def test_static_sample_with_offset_is_reconstructed_without_motion():
    geometry = dr.ParallelBeam(32, 2.4 / 32)
    times = TIMES[::2]
    scan = simulate_unknown_offset(create_static_phantom(), geometry, np.arange(50) * np.pi / 25, 3, times)
    result = run_reconstruction(scan, dr.Grid(frames=6), effort=0.3)
    expected = create_static_phantom().image(times, VOLUME)
    speeds = np.linalg.norm(result.velocity(times), axis=1)
    assert result.geometry.detector_offset == pytest.approx(3 * geometry.cell_size, rel=0.05)
    assert compute_relative_error(result.image(times), expected) < 0.15
    assert speeds[expected > 0].mean() < 0.2 * VOLUME.pixel_size
    with pytest.warns(dr.ScanWarning, match=r"detector_offset of 0\.2"):
        run_reconstruction(copy.replace(scan, geometry=geometry), dr.FBP())


@pytest.mark.parametrize(
    ("sample", "geometry"),
    [
        (create_static_phantom(), FAN_BEAM),
        (phantoms.shepp_logan(), FAN_BEAM),
        (ellipse((0.4, 0.2, 0), 0.25, 1) + ellipse((-0.4, 0.1, 0.1), 0.2, 1), dr.ConeBeam((6, 48), 0.08, 3, 2)),
    ],
)
def test_reversed_rotation_direction_warns(sample, geometry, tmp_path):
    scan = dr.simulate(sample, geometry, "golden", TIMES, rays_per_cell=1)
    assert dr.find_axis(scan).geometry == geometry  # a warning would fail the test
    reversed_scan = copy.replace(scan, angles=-scan.angles)
    with pytest.warns(dr.ScanWarning, match="turns the other way"):
        dr.reconstruct(reversed_scan, dr.FBP(), progress=False)
    reversed_scan.save(tmp_path / "scan.h5")
    np.testing.assert_array_equal(dr.load_scan(tmp_path / "scan.h5", reverse=True).angles, scan.angles)
