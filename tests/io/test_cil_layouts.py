"""The NeXus files of the Core Imaging Library (CIL)."""

import dataclasses

import h5py
import numpy as np
import pytest

import dynrecon as dr
from tests.helpers import compute_relative_error, make_drifting_disc


def write_cil_file(path, data, angles, labels, source, detector, angle_unit="radian", **attributes):
    defaults = {"data_type": "AcquisitionData", "dimension": "2D", "geometry": "cone", "pixel_size_h": 0.11}
    axis_labels = {f"dim{axis}": label for axis, label in enumerate(labels)}
    with h5py.File(path, "w") as file:
        entry = file.create_group("entry1/tomo_entry")
        entry["data/data"] = data
        entry["data/data"].attrs.update(defaults | axis_labels | attributes)
        entry["config/angles"] = angles
        entry["config/angles"].attrs["angle_unit"] = angle_unit
        entry["config/source/position"] = source
        entry["config/detector/position"] = detector
        entry["config/detector/direction_x"] = (1, 0)
        entry["config/rotation_axis/position"] = (0, 0)


def test_equivalent_cil_layouts_load_as_same_scan(tmp_path):
    angles = np.linspace(0, 6, 12)
    geometry = dr.FanBeam(32, 0.11, 3.0, 2.0, 0.2)
    expected = dr.simulate(make_drifting_disc(), geometry, np.tile(angles, 2), np.repeat([0, 1], 12), noise=0)
    data = expected.projections.reshape(2, 12, 32)
    default_layout = {
        "data": data,
        "angles": angles,
        "labels": ["channel", "angle", "horizontal"],
        "source": (0, 3),
        "detector": (0.2, -2),
    }
    for overrides in (
        {},
        {"angles": np.degrees(angles), "angle_unit": "degree"},
        {"data": data.transpose(1, 2, 0), "labels": ["angle", "horizontal", "channel"]},
        {"data": data[..., ::-1], "panel_origin": "bottom-right"},
        {"data": data * 100 + 7, "scale": 100, "offset": 7},
        {"data": data[..., ::-1], "angles": angles - np.pi, "source": (0, -3), "detector": (-0.2, 2)},
    ):
        write_cil_file(tmp_path / "scan.nxs", **default_layout | overrides)
        actual = dr.load_scan(tmp_path / "scan.nxs")
        assert dataclasses.astuple(actual.geometry) == pytest.approx(dataclasses.astuple(geometry))
        np.testing.assert_allclose(actual.projections, expected.projections, atol=1e-12)
        np.testing.assert_allclose(np.exp(1j * actual.angles), np.exp(1j * expected.angles), atol=1e-12)
        np.testing.assert_array_equal(actual.times, expected.times)


@pytest.mark.slow
def test_gel_scan_matches_densely_sampled_reference(public_data):
    scan = dr.load_scan(public_data / "gel" / "data_72.nxs")
    volume = dr.Volume((256, 256), 0.4 / 3)
    with h5py.File(public_data / "gel" / "FBP_pre_scan.nxs") as file:
        expected = file["entry1/tomo_entry/data/data"][()]
    result = dr.reconstruct(scan, dr.NeuralField(), effort=0.1, progress=False)
    assert compute_relative_error(result.image([0], volume)[0], expected) < 0.12
    with pytest.raises(dr.InputError, match="holds an image"):
        dr.load_scan(public_data / "gel" / "FBP_pre_scan.nxs")
