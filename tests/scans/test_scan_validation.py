"""Detection of angles in degrees and of raw counts."""

import copy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dynrecon as dr
from phantoms import ellipse
from tests.io.writers import compute_counts, create_static_phantom

GOLDEN_ANGLE = np.pi * (3 - 5**0.5)


def create_scan(angles, **options):
    return dr.Scan(np.ones((len(angles), 4)), angles, np.arange(len(angles)), dr.ParallelBeam(4), **options)


def assert_accepted_as_radians(angles):
    np.testing.assert_array_equal(create_scan(angles).angles, angles)


@pytest.mark.parametrize(
    "degrees",
    [
        np.arange(180),
        np.linspace(0, 180, 100),
        np.arange(150) * 2.4,
        np.linspace(-90, 270, 1801, dtype=np.float32),
        np.tile(np.arange(72) * 5, 3),
        np.arange(0, 3600, 9),
        np.arange(299, 329.5, 0.5),
        np.delete(np.arange(90) * 2, [10, 50]),
        np.arange(90) * 2 + np.random.default_rng(0).normal(0, 1e-3, 90),
        np.random.default_rng(0).uniform(0, 360, 100),
        np.degrees(np.arange(100) * GOLDEN_ANGLE),
        np.degrees(np.arange(100) * GOLDEN_ANGLE) % 360,
    ],
)
def test_degrees_require_angle_unit(degrees):
    with pytest.raises(dr.InputError, match=r"degrees.*angle_unit"):
        create_scan(degrees)
    for unit, factor in ("degrees", np.pi / 180), ("radians", 1):
        scan_copy = copy.replace(create_scan(degrees, angle_unit=unit), weights=None)
        np.testing.assert_allclose(scan_copy.angles, degrees.astype(float) * factor)


def test_golden_angles_are_accepted_for_any_view_count():
    for view_count in [*range(1, 200), 377, 1000, 5000]:
        for step in GOLDEN_ANGLE, np.pi * (5**0.5 - 1) / 2, 2 * np.pi - GOLDEN_ANGLE:
            angles = np.arange(view_count) * step
            for variant in angles, angles.astype(np.float32), angles.round(4), angles % (2 * np.pi):
                assert_accepted_as_radians(variant)


def test_half_rotation_with_large_start_angle_is_accepted():
    assert_accepted_as_radians(np.linspace(292.18, 295.3, 313))


@given(st.integers(3, 4000), st.integers(1, 8), st.floats(-300, 300), st.sampled_from([np.float32, np.float64]))
def test_unwrapped_radians_are_accepted(views_per_rotation, rotation_count, start_angle, dtype):
    view_indices = np.arange(views_per_rotation * rotation_count + 1)
    angles = start_angle + 2 * np.pi / views_per_rotation * view_indices
    assert_accepted_as_radians(angles.astype(dtype))


@given(st.integers(0, 1000))
def test_irregular_and_shuffled_radians_are_accepted(seed):
    generator = np.random.default_rng(seed)
    assert_accepted_as_radians(generator.uniform(0, 2, 100).cumsum())
    assert_accepted_as_radians(generator.permutation(100) * GOLDEN_ANGLE)
    assert_accepted_as_radians(generator.uniform(0, 30, 100))


def test_raw_counts_are_detected_from_their_profile(squares, scan):
    cases = [(compute_counts(), dr.ParallelBeam((4, 48)))]
    for source_scan in squares, scan:
        transmission = np.exp(-source_scan.projections)
        cases.append((transmission, source_scan.geometry))
        cases.append(((4e4 * transmission).astype(np.uint16), source_scan.geometry))
    for values, geometry in cases:
        angles = np.linspace(0, 3, len(values))
        times = np.zeros(len(values))
        with pytest.raises(dr.InputError, match=r"raw counts.*line_integrals"):
            dr.Scan(values, angles, times, geometry)
        assert dr.Scan(values, angles, times, geometry, line_integrals=True).projections is values


@pytest.mark.parametrize(
    "sample",
    [
        create_static_phantom(),
        ellipse((0, 0), 1.6, 0.4),
        ellipse((0, 0), 1.1, 1) + ellipse((0, 0), 1.0, -1),
        ellipse((0, 0), 1.5, 1) + ellipse((0, 0), 1.4, -1),
        ellipse((0, 0), 1.25, 1) + ellipse((0, 0), 1.15, -1),
        ellipse((0.9, 0), 0.1, 1),
        ellipse((0, 0), 0.1, 0),
    ],
    ids=["default", "truncated", "tube", "tube wider than the detector", "tube at the edges", "off centre", "empty"],
)
def test_line_integrals_are_accepted_at_any_scale_and_dtype(sample):
    geometry = dr.ParallelBeam(64, 2.4 / 64)
    scan = dr.simulate(sample, geometry, "golden", np.linspace(0, 1, 100)[:30], rays_per_cell=2)
    for values in scan.projections, (np.abs(scan.projections) * 2e4).astype(np.uint16), scan.projections + 5:
        assert dr.Scan(values, scan.angles, scan.times, geometry).projections is values


@pytest.mark.parametrize("degrees", [np.linspace(0, 200, 150), np.linspace(0, 203.7, 150)], ids=["round", "arbitrary"])
def test_degrees_without_standard_step_are_rejected(degrees):
    simulated = dr.simulate(create_static_phantom(), dr.ParallelBeam(32, 0.07), np.radians(degrees), 0 * degrees, 0)
    with pytest.raises(dr.InputError, match="look like degrees"):
        dr.Scan(simulated.projections, degrees, simulated.times, simulated.geometry)


def test_radians_with_arbitrary_step_are_accepted():
    angles = np.linspace(0, 203.7, 150)
    simulated = dr.simulate(create_static_phantom(), dr.ParallelBeam(32, 0.07), angles, 0 * angles, 0)
    np.testing.assert_array_equal(dr.Scan(simulated.projections, angles, 0 * angles, simulated.geometry).angles, angles)


@pytest.mark.parametrize("radians", [np.arange(90) * np.pi / 90, np.linspace(0, 4 * np.pi, 200)])
def test_radians_stated_as_degrees_are_rejected(radians):
    with pytest.raises(dr.InputError, match="look like radians"):
        create_scan(radians, angle_unit="degrees")


def test_constant_angles_require_angle_unit():
    with pytest.raises(dr.InputError, match="All 20 angles are 0"):
        create_scan(np.zeros(20))
    assert len(create_scan(np.zeros(20), angle_unit="radians")) == 20


def create_timed_scan(times):
    return dr.Scan(np.ones((len(times), 4)), np.linspace(0, 3, len(times)), times, dr.ParallelBeam(4))


@pytest.mark.parametrize(
    ("view_index", "start_time", "outlier"),
    [(0, 0, 5000), (17, 0, 5000), (59, 0, 2**32 - 1), (0, 1.7e9, 0), (17, 1.7e9, 0), (59, 1.7e9, 0), (59, 5000, 0)],
)
def test_outlier_in_times_is_rejected(view_index, start_time, outlier):
    times = start_time + np.arange(60.0)
    times[view_index] = outlier
    with pytest.raises(dr.InputError, match=f"time stamp of view {view_index} "):
        create_timed_scan(times)


@pytest.mark.parametrize("view_interval", [0, 0.05, 1])
@pytest.mark.parametrize("last_view_count", [1, 4])
def test_short_last_step_after_long_pause_is_accepted(last_view_count, view_interval):
    times = np.append(view_interval * np.arange(60), 3600 + np.arange(last_view_count))
    np.testing.assert_array_equal(create_timed_scan(times).times, times)


@pytest.mark.parametrize("view_interval", [0, 0.01])
@pytest.mark.parametrize("step_times", [[0, 10, 20, 30, 3600], [0, 3600, 7200], [0, 86400]])
def test_long_pauses_between_time_steps_are_accepted(step_times, view_interval):
    times = np.add.outer(step_times, view_interval * np.arange(20)).ravel()
    np.testing.assert_array_equal(create_timed_scan(times).times, times)
