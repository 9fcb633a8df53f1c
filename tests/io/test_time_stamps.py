import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dynrecon as dr
from dynrecon.io.raw import RawScan
from dynrecon.io.stack import FrameStack
from dynrecon.io.time_stamps import repair_time_stamps
from tests.io.writers import write_exchange

UNIX_TIME = 1.79e9
INDICES = np.arange(120.0)


def repair_stamps(stamps, unit="s", angle_step=1.5):
    raw = RawScan("test", FrameStack.from_array("frames", np.ones((len(stamps), 2))), time_unit=unit)
    raw.times = np.array(stamps, np.float64)
    repair_time_stamps(raw, np.radians(np.arange(len(stamps)) * angle_step), None)
    return raw


@pytest.mark.parametrize(
    "stamps",
    [
        INDICES,
        INDICES * 1e7,
        INDICES[::-1],
        np.roll(INDICES, 30),
        UNIX_TIME + INDICES / 2 + 3600 * (INDICES >= 60),
        np.random.default_rng(0).exponential(size=120).cumsum(),
        np.repeat([0, 10, 20, 3600], 30),
        UNIX_TIME + np.repeat([0, 1, 2, 3], 30),
    ],
)
def test_valid_stamps_are_unchanged(stamps):
    raw = repair_stamps(stamps, angle_step=6)
    np.testing.assert_array_equal(raw.times, stamps)
    assert not raw.notes


@given(
    origin=st.sampled_from([5e4, UNIX_TIME]),
    fill_value=st.sampled_from([0, -1, np.nan, 9.97e36]),
    indices=st.lists(st.integers(0, 119), min_size=1, max_size=20),
)
def test_unwritten_stamps_are_interpolated(origin, fill_value, indices):
    stamps = origin + INDICES
    stamps[indices] = fill_value
    raw = repair_stamps(stamps)
    np.testing.assert_allclose(raw.times - origin, INDICES, atol=1e-6)
    assert "unwritten" in raw.notes[0]


@pytest.mark.parametrize(
    ("period", "unit", "interval"), [(2**16, "ms", 1500), (2**32, "us", 5e4), (86400, "s", 2), (60, "s", 2)]
)
def test_wrapped_stamps_are_unwrapped(period, unit, interval):
    raw = repair_stamps((INDICES - 20) * interval % period, unit)
    np.testing.assert_allclose(np.diff(raw.times), interval)


@pytest.mark.parametrize("stamps", [UNIX_TIME + INDICES - 25.5 * (INDICES >= 70), INDICES % 70])
def test_backward_jump_error_names_view(stamps):
    with pytest.raises(dr.InputError, match=r"jump back.* view 7[01].*--time-step"):
        repair_stamps(stamps)


@pytest.mark.parametrize(
    ("interval", "round_stamps"), [(10, np.float32), (0.1, np.floor), (0.37, np.floor)], ids=["float32", "s", "s"]
)
def test_views_that_share_one_tick_are_spaced_evenly(interval, round_stamps):
    raw = repair_stamps(round_stamps(UNIX_TIME + 0.45 + INDICES * interval))
    assert np.diff(raw.times).min() > 0
    assert np.ptp(raw.times - INDICES * interval) < 1.5 * interval


def test_float32_unix_times_of_short_scan_give_acquisition_order(scan_path):
    scan = dr.load_scan(write_exchange(scan_path, time_stamp=np.float32(UNIX_TIME + 40 + np.arange(60))))
    np.testing.assert_array_equal(scan.times, np.arange(60))
    assert scan.about["time_unit"] == "view"


@pytest.mark.parametrize("scale", [1, 1e3, 1e6, 1e9])
def test_unix_times_without_unit_become_seconds(scale):
    raw = repair_stamps((UNIX_TIME + INDICES) * scale, None)
    np.testing.assert_allclose(raw.times - UNIX_TIME, INDICES, atol=1e-6)
    assert raw.time_unit == "s"


def test_relative_stamps_without_unit_are_not_labelled(scan_path):
    assert dr.load_scan(write_exchange(scan_path, time_stamp=np.arange(60) * 20)).about["time_unit"] is None


def test_time_unit_converts_stamps(scan_path):
    write_exchange(scan_path, time_stamp=(np.arange(60) * 20, {"units": "ms"}))
    np.testing.assert_allclose(dr.load_scan(scan_path, time_unit="s").times, np.arange(60) / 50)
