import tracemalloc

import numpy as np
import pytest
import tifffile

import dynrecon as dr
from dynrecon.io.options import ScanOptions
from dynrecon.io.series import read_series
from dynrecon.io.sources import list_sources
from tests.io.writers import (
    ANGLES_IN_DEGREES,
    DARK_INTENSITY,
    compute_counts,
    compute_line_integrals,
    create_flats_and_darks,
    write_exchange,
    write_nxtomo,
    write_tiffs,
)

UNIX_TIME = 1_715_594_400  # 2024-05-13 10:00:00 UTC
SIZE_PATH = "measurement/instrument/detector/actual_pixel_size_x"


def assert_series_matches(scan, step_count):
    np.testing.assert_allclose(scan.projections, np.tile(compute_line_integrals(), (step_count, 1, 1)), atol=2e-4)
    np.testing.assert_allclose(np.degrees(scan.angles), np.tile(ANGLES_IN_DEGREES, step_count), atol=1e-6)
    np.testing.assert_array_equal(scan.times, np.repeat(range(step_count), 60))


def write_stamped_steps(directory, start_times, **overrides):
    return [
        write_exchange(directory / f"step_{index}.h5", time_stamp=(start + np.arange(60), {"units": "s"}), **overrides)
        for index, start in enumerate(start_times)
    ]


def test_list_pattern_and_directory_give_steps_with_own_flats(tmp_path):
    flats, _ = create_flats_and_darks()
    paths = []
    for index, exposure in zip((1, 2, 10), (1, 0.4, 2), strict=True):
        data, white = ((frames - DARK_INTENSITY) * exposure + DARK_INTENSITY for frames in (compute_counts(), flats))
        paths.append(write_exchange(tmp_path / f"step_{index}.h5", data=data, data_white=white))
    (tmp_path / "step_1.png").touch()
    write_exchange(tmp_path / "darks.h5")
    for source in sorted(paths), tmp_path / "step_*", tmp_path:
        scan = dr.load_scan(source, keep_drift=True)
        assert_series_matches(scan, 3)
        assert [step["path"] for step in scan.about["steps"]] == scan.about["inputs"] == list(map(str, paths))
        assert "natural order" in " ".join(scan.about["notes"])


def test_steps_differ_in_format_view_count_and_angle_unit(tmp_path):
    sparse_path = write_exchange(
        tmp_path / "b.h5", data=compute_counts()[::3], theta=np.radians(ANGLES_IN_DEGREES[::3]), data_white=None
    )
    scan = dr.load_scan([write_nxtomo(tmp_path / "a.nx"), sparse_path], times=[5, 8])
    view_indices = np.r_[0:60, 0:60:3]
    np.testing.assert_allclose(scan.projections, compute_line_integrals()[view_indices], atol=2e-4)
    np.testing.assert_allclose(np.degrees(scan.angles), ANGLES_IN_DEGREES[view_indices])
    np.testing.assert_array_equal(scan.times, np.repeat([5, 8], [60, 20]))
    assert "have no flats" in " ".join(scan.about["notes"])


def test_angles_restart_in_each_tiff_directory(tmp_path):
    for index in 1, 2:
        write_tiffs(tmp_path / f"step_{index}")
    assert_series_matches(dr.load_scan(tmp_path), 2)
    assert_series_matches(dr.load_scan(tmp_path / "step_*", angle_step=3), 2)
    flats, darks = create_flats_and_darks()
    assert_series_matches(dr.load_scan(tmp_path / "step_*/radios/*.tif", angle_step=3, flats=flats, darks=darks), 2)


def test_tiff_steps_in_one_directory(tmp_path):
    frames = compute_line_integrals().astype(np.float32)
    for step_index in range(2):
        tifffile.imwrite(tmp_path / f"stack_{step_index}.tif", frames)
        tifffile.imwrite(tmp_path / f"part_{step_index}.tif", frames[30 * step_index :][:30])
        for index, frame in enumerate(frames):
            tifffile.imwrite(tmp_path / f"step{step_index}_{index}.tif", frame)
    assert_series_matches(dr.load_scan(list(tmp_path.glob("step*")), angle_step=3), 2)
    assert_series_matches(dr.load_scan(tmp_path / "stack*", angle_step=3), 2)
    assert_series_matches(dr.load_scan(tmp_path / "stack*", angles=np.radians(ANGLES_IN_DEGREES)), 2)
    np.testing.assert_allclose(np.degrees(dr.load_scan(tmp_path / "part*", angle_step=3).angles), ANGLES_IN_DEGREES)


@pytest.mark.parametrize(
    ("start_times", "expected"),
    [((UNIX_TIME + 900, UNIX_TIME), (UNIX_TIME, UNIX_TIME + 900)), ((0, 500), (0, 500)), ((0, 0), (0, 60))],
)
def test_stamps_of_steps_share_one_axis(tmp_path, start_times, expected):
    scan = dr.load_scan(write_stamped_steps(tmp_path, start_times))
    np.testing.assert_array_equal(scan.times, np.add.outer(expected, np.arange(60)).ravel())


def test_start_time_of_entry_is_time_of_step(tmp_path):
    for index in range(2):
        write_nxtomo(tmp_path / f"{index}.nx", {"start_time": f"2024-05-13T12:{index}0:00+02:00"})
    np.testing.assert_array_equal(dr.load_scan(tmp_path).times, np.repeat([UNIX_TIME, UNIX_TIME + 600], 60))


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"data": compute_counts()[:, :, :40]}, "shape"),
        ({"extra_datasets": {SIZE_PATH: (2, {"units": "mm"})}}, "cell_size.*--cell-size"),
        ({"data": compute_line_integrals(), "data_white": None}, "line integrals"),
        ({"time_stamp": UNIX_TIME + 30.0 + np.arange(60)}, "overlap in time"),
        ({"theta": np.zeros(60)}, "All 60 angles"),
    ],
)
def test_mismatched_step_is_named(tmp_path, overrides, cause):
    write_stamped_steps(tmp_path, [UNIX_TIME], extra_datasets={SIZE_PATH: (1e-3, {"units": "m"})})
    write_exchange(tmp_path / "step_1.h5", **overrides)
    with pytest.raises(dr.InputError, match=cause) as error_info:
        dr.load_scan(tmp_path)
    assert "step_1.h5" in str(error_info.value)


def test_series_of_npz_files_is_not_held_in_memory(tmp_path):
    frames = np.zeros((20, 100, 128), np.float32)
    for index in range(20):
        np.savez(tmp_path / f"{index}.npz", projections=frames + index, angles=np.arange(20) * np.pi / 20)
    tracemalloc.start()
    raw = read_series(list_sources([tmp_path], ScanOptions()), ScanOptions())
    first_values = [raw.frames.read_frames(np.array([20 * index]), slice(1))[0, 0, 0] for index in range(20)]
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert first_values == list(range(20))
    assert peak_bytes < 7 * frames.nbytes


@pytest.mark.parametrize(
    "text",
    [
        "time (min),Load (N),remark\n0,0,start\n5,,\n10,200,\n",
        f"timestamp\tLoad (N)\n{UNIX_TIME}000\t0\n{UNIX_TIME + 600}000\t200\n",
        "Time;Load (N)\n10:00:00 AM;0\n10:10:00 AM;200,0\n",
        "Date,Time,Load (N)\n2024-05-13,10:00:00,0\n2024-05-13,10:10:00,200\n",
    ],
)
def test_conditions_are_put_on_time_axis_of_scan(tmp_path, text):
    (tmp_path / "load.csv").write_text(text)
    scan = dr.load_scan(write_stamped_steps(tmp_path, [UNIX_TIME]), conditions=tmp_path / "load.csv")
    conditions = scan.about["conditions"]
    assert list(conditions["columns"]) == ["Load (N)"]
    actual = np.interp(scan.times, conditions["times"], conditions["columns"]["Load (N)"])
    np.testing.assert_allclose(actual, np.arange(60) / 3, atol=1e-5)
    assert str(tmp_path / "load.csv") in scan.about["inputs"]


def test_conditions_without_times_have_one_row_for_each_step(tmp_path):
    paths = [write_exchange(tmp_path / f"{index}.h5") for index in range(2)]
    scan = dr.load_scan(paths, conditions={"T (K)": [293, 400]})
    assert scan.about["conditions"] == {"times": [0, 1], "columns": {"T (K)": [293, 400]}}
    with pytest.raises(dr.InputError, match=r"3 rows.*2 time step"):
        dr.load_scan(paths, conditions={"T (K)": [293, 400, 500]})


def test_steps_of_different_energies_are_rejected(tmp_path):
    for energy in 20, 30:
        write_exchange(tmp_path / f"{energy}.h5", {"measurement/instrument/monochromator/energy": energy})
    with pytest.raises(dr.InputError, match=r"energy is 20\.0 in .*20\.h5, but 30\.0 in .*30\.h5.*--energy"):
        dr.load_scan(tmp_path)
