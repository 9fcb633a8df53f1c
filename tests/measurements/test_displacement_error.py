"""Error bars: their information against a projector, their calibration on a fitted rock, and their masks."""

import numpy as np
import pytest

import dynrecon as dr
from dynrecon.measurements.displacement_error import compute_time_factor
from dynrecon.measurements.information import Acquisition, measure_information
from dynrecon.measurements.lattice import plan_lattice
from phantoms.rock import Rock
from tests.measurements.flows import SAMPLE_RADIUS, LinearFlow, get_radii, make_result

AT_REST = np.zeros((2, 2))


@pytest.mark.parametrize(("ndim", "size"), [(2, 96), (3, 40)])
def test_information_matches_the_change_of_the_projections(ndim, size):
    result = make_result(LinearFlow(np.zeros((ndim, ndim))), size, length=3.0)
    pixel_size = result.volume.pixel_size
    projector = dr.Projector(result.geometry, np.arange(60) * np.pi / 60, result.volume)
    slopes = np.gradient(result.image(0)[0])
    expected = sum(np.square(projector(slope) / 0.02).sum() for slope in slopes)
    acquisition = Acquisition(60, pixel_size ** (ndim - 1), 0.02)
    information, _ = measure_information(result, 0.0, plan_lattice(result.volume), acquisition)
    assert float(information.diagonal().sum()) == pytest.approx(expected, rel=0.2)


def test_time_factor_of_two_steps_is_that_of_a_difference_of_two_means():
    assert compute_time_factor(np.array([3.0, 50.0]), 3.0, 50.0) == pytest.approx(2 + 2)


def test_error_is_large_in_air_and_in_featureless_material():
    result = make_result(LinearFlow(AT_REST, is_textured=lambda points: points[..., 1] < -0.3), 96)
    errors = result.estimate_displacement_error(0, 1)
    is_valid = result.compute_validity_mask(0, 1)
    radii = get_radii(result.volume)
    columns = result.volume.get_points()[..., 1]
    is_textured = (radii < 0.6) & (columns < -0.3)
    assert is_valid[is_textured].all()
    for is_unobserved in radii > 0.85, (radii < 0.4) & (columns > 0):
        assert np.median(errors[is_unobserved]) > 10 * np.median(errors[is_textured])
        assert not is_valid[is_unobserved].any()


def test_error_follows_the_noise_the_view_count_and_the_unit_of_length():
    def estimate_central_error(**options):
        return make_result(LinearFlow(AT_REST), 48, **options).estimate_displacement_error(0, 1)[24, 24]

    error = estimate_central_error()
    variance_increments = np.diff([estimate_central_error(noise=noise) ** 2 for noise in (0.01, 0.02, 0.04)])
    assert variance_increments[1] == pytest.approx(4 * variance_increments[0], rel=0.02)
    assert estimate_central_error(noise=0.04, view_count=800) == pytest.approx(error, rel=0.02)
    assert estimate_central_error(length=1e-6) == pytest.approx(1e-6 * error, rel=0.02)


def test_motion_that_the_images_show_and_the_velocity_lacks_is_in_the_error():
    result = make_result(LinearFlow(AT_REST, shift=(0.04, 0.0), velocity_ratio=0.0), 64)
    is_core = get_radii(result.volume) < 0.5
    assert np.median(result.estimate_displacement_error(0, 1)[is_core]) == pytest.approx(0.04, rel=0.3)
    assert not result.compute_validity_mask(0, 1)[is_core].any()


def test_method_without_a_motion_model_has_no_valid_motion(scan):
    result = dr.reconstruct(scan, dr.FBP(), progress=False)
    assert not result.compute_validity_mask(0, 1).any()
    assert result.estimate_displacement_error(0, 1).min() > 5 * result.volume.pixel_size


def test_mask_ends_at_the_surface():
    result = make_result(LinearFlow(np.zeros((3, 3))), 48)
    is_valid = result.compute_validity_mask(0, 0)
    depths = (SAMPLE_RADIUS - get_radii(result.volume)) / result.volume.pixel_size
    assert is_valid[depths > 0.5].all()
    assert not is_valid[depths < -2].any()


def test_tracks_and_other_volumes_have_the_errors_of_the_whole_volume():
    result = make_result(LinearFlow([[-0.1, 0], [0, 0.05]]), 48)
    errors = result.estimate_displacement_error(0, 1)
    crop = dr.Volume((10, 48), result.volume.pixel_size, centre=(-19 * result.volume.pixel_size, 0))
    np.testing.assert_allclose(result.estimate_displacement_error(0, 1, crop), errors[:10], rtol=1e-4)

    points = result.volume.get_points()[::5, ::5]
    tracks = result.measure_tracks(points, [0, 0.5, 1])
    np.testing.assert_array_equal(tracks.positions, result.track(points, [0, 0.5, 1]))
    np.testing.assert_allclose(tracks.error[2], errors[::5, ::5], rtol=1e-3)
    np.testing.assert_array_equal(tracks.is_valid[2], result.compute_validity_mask(0, 1)[::5, ::5])

    outside = result.measure_tracks([0.0, 9.0], [0, 1])
    assert outside.error[1] > 1
    assert not outside.is_valid.any()


@pytest.mark.slow
@pytest.mark.parametrize("scene", ["squeeze", "creep"])
def test_error_bars_cover_the_true_errors_of_a_fitted_rock(scene, tmp_path):
    rock = Rock(scene, 80, 2)
    scan = dr.Scan(rock.simulate_projections(), rock.angles, rock.times, dr.ParallelBeam(80, rock.pixel_size))
    result = dr.reconstruct(scan, dr.Template(change=False), progress=False)
    mask = rock.compute_interior_mask(0.9)
    errors = np.linalg.norm(result.displacement(0.9, 0.1) - rock.compute_displacement(0.9, 0.1), axis=0)[mask]
    bars = result.estimate_displacement_error(0.9, 0.1)[mask]
    assert np.mean(errors < 2 * bars) > 0.9
    assert 0.5 < np.median(bars) / np.sqrt(np.mean(errors**2)) < 2

    result.save(tmp_path / "result.h5", times=[0])
    np.testing.assert_allclose(
        dr.load_result(tmp_path / "result.h5").estimate_displacement_error(0.9, 0.1)[mask], bars, rtol=1e-4
    )
