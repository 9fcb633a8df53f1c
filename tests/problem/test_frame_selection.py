"""The default times of stored and exported frames, and the range of valid times."""

import copy

import h5py
import numpy as np
import pytest
import tifffile
from hypothesis import given, strategies

import dynrecon as dr
from dynrecon.problem import frame_selection
from tests.helpers import TIMES, run_reconstruction


@given(
    pauses=strategies.lists(strategies.floats(1, 3600), min_size=1, max_size=30),
    view_count=strategies.integers(2, 50),
    view_interval=strategies.sampled_from([0, 0.01]),
    target_count=strategies.integers(1, 100),
)
def test_every_time_step_has_frame_and_no_pause_has(pauses, view_count, view_interval, target_count):
    start_times = np.cumsum(np.add(pauses, view_count * view_interval))
    view_times = start_times[:, None] + view_interval * np.arange(view_count)
    actual = frame_selection.select_frame_times(np.unique(view_times), view_times.size, target_count)
    is_in_step = (actual >= view_times[:, :1]) & (actual <= view_times[:, -1:])
    assert is_in_step.any(axis=1).all()
    assert is_in_step.any(axis=0).all()
    assert len(actual) <= max(target_count, len(pauses))


def test_continuous_scan_has_uniform_frames():
    actual = frame_selection.select_frame_times(np.arange(1234.0), 1234, 100)
    np.testing.assert_array_equal(actual, np.linspace(0, 1233, 100))


def test_result_file_and_export_hold_more_steps_than_target_count(scan, tmp_path, monkeypatch):
    step_times = np.array([0, 10, 20, 30, 3600.0])
    result = run_reconstruction(copy.replace(scan, times=np.repeat(step_times, 8)), dr.FBP(window=8))
    frame_bytes = 3 * 4 * 32**2
    monkeypatch.setattr(frame_selection, "MAX_STORED_BYTES", 2 * frame_bytes)
    monkeypatch.setattr("dynrecon.output.export._TARGET_FRAME_COUNT", 2)
    result.save(tmp_path / "out.h5")
    with h5py.File(tmp_path / "out.h5") as file:
        np.testing.assert_array_equal(file["times"], step_times)
        assert file["image"].shape == (5, 16, 16)
    dr.export(dr.load_result(tmp_path / "out.h5"), tmp_path / "out.tif")
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "out.tif"), result.image(step_times))


@pytest.mark.parametrize(
    "evaluate_result",
    [
        lambda result, time, path: result.image([time]),
        lambda result, time, path: result.velocity([time]),
        lambda result, time, path: result.strain(time, 1.8e9),
        lambda result, time, path: result.track([0, 0], [1.8e9, time]),
        lambda result, time, path: result.project([0], [time]),
        lambda result, time, path: result.save(path, [time]),
        lambda result, time, path: dr.export(result, path, times=[time]),
    ],
)
def test_time_outside_scan_is_rejected(scan, tmp_path, evaluate_result):
    result = run_reconstruction(copy.replace(scan, times=1.8e9 + TIMES), dr.FBP(window=20))
    for time in 0, 1.8e9 + 1.1:
        with pytest.raises(dr.InputError, match="outside the scan, whose times range from 1800000000 to 1800000001"):
            evaluate_result(result, time, tmp_path / "out.tif")
    evaluate_result(result, 1.8e9 + 1.0001, tmp_path / "out.tif")


def test_exposure_extends_range_and_static_scan_has_none(scan):
    result = run_reconstruction(copy.replace(scan, exposure=0.02, sweep=0), dr.FBP(window=20))
    np.testing.assert_array_equal(result.image([-0.01, 1.01]), result.image([0, 1]))
    with pytest.raises(dr.InputError, match="outside the scan"):
        result.image([1.02])
    static_result = run_reconstruction(copy.replace(scan, times=np.zeros(40)), dr.FBP())
    np.testing.assert_array_equal(static_result.image([-5, 1e9]), static_result.image([0, 0]))
