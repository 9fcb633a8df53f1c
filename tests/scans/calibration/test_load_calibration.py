"""The corrections of the geometry that `load_scan` derives from the projections."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter1d

import dynrecon as dr
from dynrecon.scans.calibration import view_sample
from dynrecon.scans.calibration.resampling import shift_lines
from dynrecon.utils.lazy_array import LazyArray
from tests.helpers import compute_relative_error
from tests.io.writers import write_hdf5

FULL_TURN = np.radians(np.arange(90) * 4.0)
HALF_TURN = FULL_TURN / 2
GOLDEN_ANGLES = np.radians(np.arange(90) * 137.508 % 360)
CELL_COUNT = 48
FOCAL_LENGTH = 120
CONE_OPTIONS = {"cell_size": 1, "source_origin": FOCAL_LENGTH, "origin_detector": 0}
SPHERES = [  # x, y, z and radius in cells, and attenuation
    *[(0, 0, z, 11, 0.015) for z in (-9, 0, 9)],
    *[(x, y, z, 3, 0.08) for z in (-14, -6, 1, 13) for x, y in [(6, 2), (-2, -7)]],
]
SHIFTS = np.random.default_rng(1).normal(0, 1, 90)
SHIFTS -= SHIFTS.mean()


def project_spheres(angles, axis_shift=0.0, row_shift=0.0, tilt=0.0, focal_length=1e5, sample_shift=(0, 0)):
    """Return exact line integrals on a detector through the axis. `sample_shift` is along x and z."""
    angles, axis_shift, row_shift, x_shift, z_shift = (
        np.reshape(values, (-1, 1, 1)) for values in (angles, axis_shift, row_shift, *sample_shift)
    )
    positions = np.arange(CELL_COUNT) - (CELL_COUNT - 1) / 2
    cell_positions = (positions - axis_shift + 1j * (positions[:, None] - row_shift)) * np.exp(1j * np.radians(tilt))
    integrals = 0
    for x, y, z, radius, attenuation in SPHERES:
        centre = (x + x_shift + 1j * y) * np.exp(-1j * angles)
        lateral_position = centre.real + 1j * (z + z_shift)
        depth = focal_length + centre.imag
        ray_distance = (lateral_position * cell_positions.conj()).real + depth * focal_length
        squared_distance = abs(lateral_position) ** 2 + depth**2
        squared_distance = squared_distance - ray_distance**2 / (abs(cell_positions) ** 2 + focal_length**2)
        integrals = integrals + 2 * attenuation * np.sqrt((radius**2 - squared_distance).clip(0))
    return integrals


@pytest.fixture
def load_views(tmp_path):
    def save_and_load(projections, angles, **options):
        np.save(tmp_path / "scan.npy", projections + np.random.default_rng(0).normal(0, 0.002, projections.shape))
        return dr.load_scan(tmp_path / "scan.npy", angles=angles, line_integrals=True, **options)

    return save_and_load


def assert_views_are_corrected(scan, projections, expected):
    """Assert that at most 40% of the error in `projections` remains."""
    assert compute_relative_error(scan.projections, expected) < 0.4 * compute_relative_error(projections, expected)


def test_fourier_shift_preserves_signal_and_noise():
    positions = np.arange(64.0)
    actual = shift_lines(np.exp(-(((positions - 30) / 4) ** 2))[None], np.array([[2.3]]))
    np.testing.assert_allclose(actual[0], np.exp(-(((positions - 27.7) / 4) ** 2)), atol=1e-9)
    noise = np.random.default_rng(0).standard_normal((100, 64))
    assert shift_lines(noise, np.full((100, 1), 0.5)).std() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("angles", [FULL_TURN, HALF_TURN], ids=["full turn", "half turn"])
@pytest.mark.parametrize(("tilt", "options"), [(-3, {}), (5, {"axis_tilt": 5})], ids=["estimated", "given"])
def test_tilted_axis_is_corrected(load_views, angles, tilt, options):
    projections = project_spheres(angles, tilt=tilt)
    assert_views_are_corrected(load_views(projections, angles, **options), projections, project_spheres(angles))


def test_given_tilt_moves_axis_in_selected_row(load_views):
    projections = project_spheres(FULL_TURN, tilt=5)
    scan = load_views(projections, FULL_TURN, axis_tilt=5, axis_column=23.5, rows="36:37")
    assert scan.about["axis_column"] == pytest.approx(23.5 + 12.5 * np.tan(np.radians(5)), abs=0.01)


@pytest.mark.parametrize("options", [{}, {"centre_row": 17.5}], ids=["estimated", "given"])
def test_central_ray_meets_centre_row(load_views, options):
    projections = project_spheres(FULL_TURN, axis_shift=2, row_shift=-6, focal_length=FOCAL_LENGTH)
    views = load_views(projections, FULL_TURN, **CONE_OPTIONS, **options).geometry.get_view_vectors([0])
    assert views.source[0, 0] - views.centre[0, 0] == pytest.approx(-6, abs=0.7)
    assert views.centre[0, 2] == pytest.approx(-2, abs=0.1)


@pytest.mark.parametrize(("rows", "expected_type"), [("10:11", dr.FanBeam), ("23:24", dr.VectorBeam)])
def test_one_row_is_2d_only_at_centre_row(load_views, rows, expected_type):
    projections = project_spheres(FULL_TURN, row_shift=-13.5, focal_length=FOCAL_LENGTH)
    assert type(load_views(projections, FULL_TURN, **CONE_OPTIONS, centre_row=10, rows=rows).geometry) is expected_type


@pytest.mark.parametrize("angles", [FULL_TURN, HALF_TURN], ids=["full turn", "half turn"])
def test_horizontal_axis_is_transposed(load_views, angles):
    expected = project_spheres(angles, axis_shift=3)[:, 2:-2]
    scan = load_views(expected.mT, angles, static=True)
    np.testing.assert_allclose(scan.projections, expected, atol=0.02)
    assert scan.geometry.detector_offset == pytest.approx(-3, abs=0.1)


@pytest.mark.parametrize(
    ("angles", "shifts"),
    [
        pytest.param(HALF_TURN, {"axis_shift": SHIFTS}, id="jitter"),
        pytest.param(GOLDEN_ANGLES, {"axis_shift": SHIFTS}, id="jitter at golden angles"),
        pytest.param(FULL_TURN, {"row_shift": SHIFTS}, id="vertical jitter"),
        pytest.param(FULL_TURN, {"axis_shift": np.linspace(-2, 2, 90)}, id="drift"),
    ],
)
def test_stage_shifts_are_removed(load_views, angles, shifts):
    projections = project_spheres(angles, **shifts)
    assert_views_are_corrected(load_views(projections, angles), projections, project_spheres(angles))
    np.testing.assert_allclose(load_views(projections, angles, align="off").projections, projections, atol=0.02)


def test_jitter_is_removed_from_truncated_views(load_views):
    projections = project_spheres(HALF_TURN, axis_shift=SHIFTS)[:, 24, 14:-14]
    assert_views_are_corrected(
        load_views(projections, HALF_TURN), projections, project_spheres(HALF_TURN)[:, 24, 14:-14]
    )


def test_periodic_motion_is_preserved_under_jitter(load_views):
    angles = np.radians(np.arange(360))
    sample_shift = (np.sin(14 * angles), 0)
    shifts = np.random.default_rng(0).normal(0, 1, 360)
    projections = project_spheres(angles, axis_shift=shifts - shifts.mean(), sample_shift=sample_shift)[:, 24]
    expected = project_spheres(angles, sample_shift=sample_shift)[:, 24]
    assert_views_are_corrected(load_views(projections, angles), projections, expected)


def test_random_walk_is_removed_over_several_turns(load_views):
    angles = np.radians(np.arange(240) * 6.02)
    shifts = np.random.default_rng(0).normal(0, 0.3, 240).cumsum()
    projections = project_spheres(angles, axis_shift=shifts - shifts.mean())[:, 24]
    assert_views_are_corrected(load_views(projections, angles), projections, project_spheres(angles)[:, 24])


def test_large_scan_is_aligned_lazily(load_views, monkeypatch):
    monkeypatch.setattr("dynrecon.io.corrections._MAX_IN_MEMORY_VALUE_COUNT", 0)
    monkeypatch.setattr(view_sample, "_MAX_SAMPLE_VIEW_COUNT", 48)
    projections = project_spheres(FULL_TURN, axis_shift=SHIFTS)
    scan = load_views(projections, FULL_TURN)
    assert isinstance(scan.projections, LazyArray)
    assert_views_are_corrected(scan, projections, project_spheres(FULL_TURN))


@pytest.mark.parametrize("angles", [FULL_TURN, GOLDEN_ANGLES], ids=["sequential", "golden"])
@pytest.mark.parametrize(
    "sample_shift",
    [
        pytest.param((0, 0), id="static"),
        pytest.param((np.linspace(-2, 2, 90), np.linspace(0, 3, 90)), id="drift"),
        pytest.param((2 * np.sin(np.arange(90) / 2), np.sin(np.arange(90) / 3)), id="oscillation"),
        pytest.param((np.arange(90) // 30 * 2, np.arange(90) // 30 % 2 * 3), id="remounted"),
    ],
)
def test_sample_motion_is_preserved(load_views, angles, sample_shift):
    projections = project_spheres(angles, focal_length=FOCAL_LENGTH, sample_shift=sample_shift)
    scan = load_views(projections, angles, **CONE_OPTIONS)
    np.testing.assert_allclose(scan.projections, projections, atol=0.02)
    assert scan.geometry == dr.ConeBeam((CELL_COUNT, CELL_COUNT), **CONE_OPTIONS)


@pytest.mark.parametrize("sample_attenuation", [0, 0.1])
@pytest.mark.parametrize(("cell_count", "correlation_length"), [(16, 2), (32, 6), (128, 2), (128, 6)])
def test_correlated_noise_is_not_aligned(load_views, cell_count, correlation_length, sample_attenuation):
    noise = gaussian_filter1d(np.random.default_rng(0).standard_normal((90, cell_count)), correlation_length)
    projections = 0.02 * noise / noise.std() + sample_attenuation * np.cos(np.linspace(-1.2, 1.2, cell_count))
    np.testing.assert_allclose(
        load_views(projections, HALF_TURN, detector_offset=0).projections, projections, atol=0.01
    )


@pytest.mark.parametrize("axis_shift", [0, 3])
def test_shifts_between_half_turn_steps_do_not_move_axis(load_views, axis_shift):
    step_indices = np.repeat([0, 1], len(HALF_TURN))
    angles = np.append(HALF_TURN, HALF_TURN + np.pi) + np.pi / 2
    projections = project_spheres(angles, axis_shift, sample_shift=(4.8 * step_indices - 2.4, 0))[:, 24]
    scan = load_views(projections, angles, times=3600.0 * step_indices)
    np.testing.assert_allclose(scan.projections, projections, atol=0.02)
    assert scan.geometry.detector_offset == pytest.approx(-axis_shift, abs=0.2)


@pytest.mark.parametrize("axis_shift", [-19.3, 18.6])
def test_axis_is_found_near_edge(load_views, axis_shift):
    scan = load_views(project_spheres(FULL_TURN, axis_shift=axis_shift)[:, 24], FULL_TURN)
    assert scan.geometry.detector_offset == pytest.approx(-axis_shift, abs=0.2)


@pytest.mark.parametrize("expected", [np.linspace(0, np.pi, 90), np.linspace(0, 2 * np.pi, 90), FULL_TURN])
def test_missing_angles_are_inferred(tmp_path, expected):
    path = write_hdf5(tmp_path / "scan.h5", {"exchange/data": project_spheres(expected, axis_shift=2)[:, 23:25]})
    np.testing.assert_allclose(dr.load_scan(path, line_integrals=True).angles, expected, atol=1e-9)


def test_source_distance_that_is_too_long_warns(load_views):
    projections = project_spheres(FULL_TURN, focal_length=60)[:, 24]
    with pytest.warns(dr.ScanWarning, match="about 0.5 times as far"):
        load_views(projections, FULL_TURN, **CONE_OPTIONS)


def test_reversed_rotation_warns_in_narrow_fan(load_views):
    projections = project_spheres(FULL_TURN, focal_length=400)[:, 24]
    options = CONE_OPTIONS | {"source_origin": 400}
    load_views(projections, FULL_TURN, **options)  # a warning would fail the test
    with pytest.warns(dr.ScanWarning, match="turns the other way"):
        load_views(projections, -FULL_TURN, **options)


@pytest.mark.parametrize(("tilt", "expected_message"), [(3, "tilted by"), (90, "along the rows")])
def test_scan_with_rotated_axis_warns(tilt, expected_message):
    scan = dr.Scan(project_spheres(FULL_TURN, tilt=tilt), FULL_TURN, np.zeros(90), dr.ParallelBeam((48, 48)))
    with pytest.warns(dr.ScanWarning, match=expected_message):
        dr.find_axis(scan)
