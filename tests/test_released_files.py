"""Backward compatibility with the files that released versions wrote, and with their stored keys."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest

import dynrecon as dr

DIRECTORY = Path(__file__).parent / "released" / "v1"
RESULT_PATHS = sorted(DIRECTORY.glob("result_*.h5"))
SCAN_PATHS = sorted(DIRECTORY.glob("scan*.h5"))


def list_settings_keys(settings, prefix=""):
    if isinstance(settings, dict):
        return {key for name, value in settings.items() for key in list_settings_keys(value, f"{prefix}/{name}")}
    if isinstance(settings, list):
        return {prefix}.union(*(list_settings_keys(value, prefix) for value in settings))
    return {prefix}


def list_stored_keys(path):
    with h5py.File(path) as file:
        keys = list_settings_keys(json.loads(file.attrs["settings"]), "settings")
        file.visit(keys.add)
    return keys


def test_every_released_file_is_tested():
    assert len(RESULT_PATHS) == 7
    assert {*RESULT_PATHS, *SCAN_PATHS} == set(DIRECTORY.glob("*.h5"))


@pytest.mark.parametrize("path", RESULT_PATHS, ids=lambda path: path.stem)
def test_released_result_renders_expected_arrays(path):
    result = dr.load_result(path)
    actual_arrays = {
        "image": result.image([0.3]),
        "velocity": result.velocity([0.3]),
        "displacement": result.displacement(0.2, 0.8),
    }
    with np.load(DIRECTORY / "expected.npz") as expected_arrays:
        for quantity, actual in actual_arrays.items():
            expected = expected_arrays[f"{path.stem.removeprefix('result_')}/{quantity}"]
            np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


def test_released_result_without_exposure_projects_instantaneous_views():
    result = dr.load_result(DIRECTORY / "result_grid.h5")
    assert result.exposure is None
    angles = [0.0, 1.0]
    times = [0.3, 0.6]
    np.testing.assert_array_equal(result.project(angles, times), result.project(angles, times, exposure=0))


@pytest.mark.parametrize("path", RESULT_PATHS, ids=lambda path: path.stem)
def test_saved_result_keeps_released_keys(path, tmp_path):
    dr.load_result(path).save(tmp_path / "copy.h5", times=[0.3])
    assert list_stored_keys(tmp_path / "copy.h5") >= list_stored_keys(path)


@pytest.mark.parametrize("path", SCAN_PATHS, ids=lambda path: path.stem)
def test_released_scan_opens_with_every_array(path, tmp_path):
    scan = dr.load_scan(path)
    with h5py.File(path) as file:
        for name, expected in file.items():
            actual = getattr(scan, name)
            np.testing.assert_array_equal(1 if actual is None else actual, expected[()])  # unit weights load as None
    scan.save(tmp_path / "copy.h5")
    assert list_stored_keys(tmp_path / "copy.h5") >= list_stored_keys(path) - {"weights"}
