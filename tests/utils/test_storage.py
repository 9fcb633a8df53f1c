import copy
import json

import h5py
import numpy as np
import pytest

import dynrecon as dr
from dynrecon.utils import storage
from tests.helpers import TIMES, run_reconstruction


@pytest.mark.parametrize(
    "geometry", [dr.FanBeam(5, 0.1, 3, 2, 0.2), dr.ConeBeam((2, 5), (0.1, 0.2), 3, 2), dr.ParallelBeam(5)]
)
def test_scan_round_trip(geometry, tmp_path):
    projections, weights = np.random.default_rng(0).random((2, 3, *geometry.detector_shape))
    timestamps = 1.8e9 + np.array([0.001, 0, 0.002])
    scan = dr.Scan(projections, [0, 1, 2], timestamps, geometry, weights)
    scan.save(tmp_path / "scan.h5")
    loaded = dr.load_scan(tmp_path / "scan.h5")
    assert loaded.geometry == geometry
    for name in "projections", "angles", "times", "weights":
        np.testing.assert_array_equal(getattr(loaded, name), getattr(scan, name))


@pytest.mark.parametrize("method", [dr.NeuralField(steps=20), dr.Grid(alternations=1), dr.Grid(motion=False)])
def test_result_round_trip(scan, method, tmp_path):
    result = run_reconstruction(scan, method)
    fine_volume = dr.Volume((50, 50), 0.04)
    result.save(tmp_path / "out.h5")
    loaded = dr.load_result(tmp_path / "out.h5")
    np.testing.assert_array_equal(loaded.image([0.123], fine_volume), result.image([0.123], fine_volume))
    np.testing.assert_array_equal(loaded.velocity([0.123]), result.velocity([0.123]))
    np.testing.assert_equal(loaded.history, result.history)
    for name in "volume", "geometry", "objective", "stop_reason", "noise", "settings":
        assert getattr(loaded, name) == getattr(result, name)
    with h5py.File(tmp_path / "out.h5") as file:
        np.testing.assert_array_equal(file["image"], result.image(TIMES))
        assert file["velocity"].shape == (40, 2, 32, 32)


def test_failed_write_preserves_existing_file(scan, tmp_path):
    path = tmp_path / "scan.h5"
    scan.save(path)
    expected_bytes = path.read_bytes()
    with pytest.raises(KeyboardInterrupt), storage.create_file(path, "scan", {}, {}):
        raise KeyboardInterrupt
    assert path.read_bytes() == expected_bytes
    assert list(tmp_path.iterdir()) == [path]


def test_read_errors_name_their_cause(scan, tmp_path):
    path = tmp_path / "scan.h5"
    with pytest.raises(dr.InputError, match="no such file"):
        dr.load_scan(path)
    scan.save(path)
    with pytest.raises(dr.InputError, match=r"Expected a dynrecon result.*is a scan"):
        dr.load_result(path)
    with h5py.File(path, "r+") as file:
        file.attrs["version"] = 99
    with pytest.raises(dr.InputError, match="version 99"):
        dr.load_scan(path)
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(dr.InputError, match="damaged"):
        dr.load_scan(path)
    h5py.File(path, "w").close()
    with pytest.raises(dr.InputError, match="neither"):
        dr.load_scan(path)


def test_result_with_numpy_settings_is_saved(scan, tmp_path):
    settings = {"gain": np.float32(0.5), "scan": {"length_unit": np.str_("mm"), "time_unit": np.str_("s")}}
    result = copy.replace(run_reconstruction(scan, dr.FBP()), noise=np.float32(0.25), settings=settings)
    result.save(tmp_path / "out.h5", times=[0])
    loaded = dr.load_result(tmp_path / "out.h5")
    assert loaded.noise == 0.25
    assert loaded.settings == settings


def test_unsupported_setting_is_named_and_no_file_is_written(tmp_path):
    with pytest.raises(dr.InputError, match=r"result\['model'\]\['callback'\] cannot be stored"):
        storage.write_file(tmp_path / "out.h5", "result", {"model": {"callback": print}}, {})
    assert not list(tmp_path.iterdir())


def test_settings_can_exceed_hdf5_header_size(tmp_path):
    storage.write_file(tmp_path / "scan.h5", "scan", {"loads": np.arange(20_000)}, {})
    with h5py.File(tmp_path / "scan.h5") as file:
        assert json.loads(file.attrs["settings"]) == {"loads": list(range(20_000))}
