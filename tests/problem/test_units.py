"""The clock of a problem."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynrecon.problem.units import Units, plan_pauses


def create_units(times):
    return Units(1.0, 1.0, float(np.ptp(times)), float(times.min()), *plan_pauses(times))


@given(st.lists(st.sampled_from([0.0, 0.5, 1.0, 2.0, 50.0, 3600.0]), min_size=1, max_size=30).filter(any))
def test_clock_is_monotonic_and_invertible(gaps):
    times = 1.8e9 + np.cumsum([0, *gaps])
    units = create_units(times)
    scaled_times = units.scale_times(times)
    np.testing.assert_allclose(scaled_times[[0, -1]], [0, 1])
    np.testing.assert_array_equal(np.diff(scaled_times) > 0, np.array(gaps) > 0)
    np.testing.assert_allclose(units.unscale_times(scaled_times), times, atol=1e-5, rtol=0)
    assert Units.from_dict(units.to_dict()) == units


def test_pause_counts_as_the_rest_of_the_scan():
    times = np.array([0, 10, 20, 30, 3600.0])
    units = create_units(times)
    np.testing.assert_allclose(units.scale_times(times), np.array([0, 1, 2, 3, 6]) / 6)
    assert units.get_clock_rate(5) == 1
    assert units.get_clock_rate(100) == pytest.approx(30 / 3570)


def test_random_times_have_no_pause():
    assert not create_units(np.random.default_rng(0).random(200)).pauses
