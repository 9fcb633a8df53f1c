"""OME-Zarr and TIFF files of the motion, whose axes are the image's."""

import copy
import weakref
from xml.etree import ElementTree

import numpy as np
import pytest
import tifffile
from ome_zarr.io import parse_url
from ome_zarr.reader import Reader

import dynrecon as dr
from tests.output.affine_result import END_TIME, PIXEL_SIZE, START_TIME, create_affine_result

TIMES = [START_TIME, 12, END_TIME]
REGIONS = {2: dr.Volume((21, 38), 0.1, (0.7, -1.1)), 3: dr.Volume((1, 9, 35), 0.05, (0.3, -0.5, 0.7))}


def read_ome_zarr(path):
    (node,) = Reader(parse_url(path))()
    return node


def get_level_coordinates(node, level_index):
    """Return the coordinates along each axis of a level, from its transformations."""
    scale, translation = node.metadata["coordinateTransformations"][level_index]
    axes = zip(node.data[level_index].shape, scale["scale"], translation["translation"], strict=True)
    return [start + step * np.arange(size) for size, step, start in axes]


@pytest.mark.parametrize(("ndim", "axis"), [(2, 0), (2, 1), (3, 0), (3, 1), (3, 2)])
def test_ome_zarr_displacement_matches_shift_of_image(tmp_path, ndim, axis):
    shift = 2 * PIXEL_SIZE * np.eye(ndim)[axis]
    dr.export(create_affine_result(shift), tmp_path / "image.zarr", times=TIMES)
    node = read_ome_zarr(tmp_path / "image.zarr")
    assert len(node.data) > 1
    for level_index in 0, 1:
        positions = np.stack(np.meshgrid(*get_level_coordinates(node, level_index)[2:], indexing="ij"), -1)
        weights = np.asarray(node.data[level_index])[[0, -1], 0].reshape(2, -1)
        centroids = weights @ positions.reshape(-1, ndim) / weights.sum(1, keepdims=True)
        np.testing.assert_allclose(centroids[1] - centroids[0], shift, atol=1e-3)

    dr.export(create_affine_result(shift), tmp_path / "moved.zarr", times=TIMES[::2], quantity="displacement")
    node = read_ome_zarr(tmp_path / "moved.zarr")
    np.testing.assert_allclose(np.asarray(node.data[0][-1, :ndim]).T - shift, 0, atol=1e-4)
    axis_names = "zyx"[-ndim:]
    expected_names = [*(f"displacement {name} (mm)" for name in axis_names), "displacement error (mm)", "valid"]
    assert node.metadata["channel_names"] == expected_names
    actual_axes = [(axis["name"], axis.get("unit")) for axis in node.metadata["axes"]]
    assert actual_axes == [("t", "second"), ("c", None), *((name, "millimeter") for name in axis_names)]


@pytest.mark.parametrize("ndim", [2, 3])
def test_every_pyramid_level_of_off_centre_region_is_aligned(tmp_path, ndim):
    gradient = np.random.default_rng(2).uniform(-0.08, 0.08, (ndim, ndim))
    result = create_affine_result(np.zeros(ndim), gradient)
    dr.export(result, tmp_path / "moved.zarr", times=TIMES, volume=REGIONS[ndim], quantity="displacement")
    node = read_ome_zarr(tmp_path / "moved.zarr")
    assert len(node.data) == 3
    for level_index, level in enumerate(node.data):
        times, _, *axes = get_level_coordinates(node, level_index)
        np.testing.assert_array_equal(times, TIMES)
        expected = np.stack(np.meshgrid(*axes, indexing="ij"), -1) @ gradient.T
        np.testing.assert_allclose(np.moveaxis(np.asarray(level[-1, :ndim]), 0, -1), expected, atol=1e-4)


def test_tiff_files_have_strain_error_origin_and_parameters(tmp_path):
    gradient = np.array([[0.02, 0.01, 0.03], [0, -0.04, 0.05], [0, 0, 0.06]])
    result = create_affine_result(np.zeros(3), gradient)
    region = dr.Volume((3, 4, 5), 0.2, (0.3, -0.5, 0.7))
    strain = (gradient + gradient.T + gradient.T @ gradient) / 2
    components = {"zz": (0, 0), "yy": (1, 1), "xx": (2, 2), "yz": (0, 1), "xz": (0, 2), "xy": (1, 2)}
    for name in "strain.tif", "strain.ome.tif":
        dr.export(result, tmp_path / name, times=TIMES, volume=region, quantity="strain", gauge_length=1.5)
        channels = tifffile.imread(tmp_path / name)[-1].swapaxes(0, 1)
        np.testing.assert_allclose(channels[:6].T - [strain[index] for index in components.values()], 0, atol=2e-4)
        np.testing.assert_array_equal(channels[6], result.estimate_displacement_error(START_TIME, END_TIME, region))
        np.testing.assert_array_equal(channels[7], result.compute_validity_mask(START_TIME, END_TIME, region))

    first_position = region.get_points()[0, 0, 0]
    with tifffile.TiffFile(tmp_path / "strain.tif") as file:
        metadata = file.imagej_metadata
    np.testing.assert_allclose([-metadata[f"{axis}origin"] * metadata["spacing"] for axis in "zyx"], first_position)
    expected_labels = [*(f"t=14 strain {name}" for name in components), "t=14 displacement error (mm)", "t=14 valid"]
    assert metadata["Labels"][-8:] == expected_labels
    assert {"gauge_length = 1.5", "reference_time = 10.0", "length_unit = mm"} <= set(metadata["Info"].splitlines())
    with tifffile.TiffFile(tmp_path / "strain.ome.tif") as file:
        root = ElementTree.fromstring(file.ome_metadata)
    plane = root.find(".//{*}Plane[@TheZ='2']")
    np.testing.assert_allclose([float(plane.get(f"Position{axis}")) for axis in "ZYX"], region.get_points()[2, 0, 0])
    assert root.find(".//{*}M[@K='gauge_length']").text == "1.5"


def test_imagej_stack_above_the_size_of_a_classic_tiff_keeps_every_plane(tmp_path, monkeypatch):
    monkeypatch.setattr("dynrecon.output.tiff._MAX_PAGED_IMAGEJ_BYTES", 0)
    result = create_affine_result((0.25, 0))
    dr.export(result, tmp_path / "image.tif", times=TIMES)
    with tifffile.TiffFile(tmp_path / "image.tif") as file:
        assert len(file.pages) == 1
        np.testing.assert_array_equal(file.asarray(), result.image(TIMES))


def test_change_times_keep_the_precision_of_unix_times(tmp_path, monkeypatch):
    result = create_affine_result((0, 0))
    result = copy.replace(result, units=copy.replace(result.units, start=1.8e9), times=result.times - 10 + 1.8e9)
    elapsed_times = np.full(result.volume.shape, np.nan)
    elapsed_times[3, 4] = 1.25
    monkeypatch.setattr(dr.Result, "get_change_times", lambda *_: 1.8e9 + elapsed_times)
    for name in "events.tif", "events.ome.tif", "events.zarr":
        dr.export(result, tmp_path / name, quantity="change_times")
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "events.ome.tif"), 1.8e9 + elapsed_times)
    with tifffile.TiffFile(tmp_path / "events.tif") as file:
        np.testing.assert_array_equal(file.asarray(), elapsed_times)
        assert "change time since 1800000000 (s)" in file.imagej_metadata["Info"]
    coarse_level = np.asarray(read_ome_zarr(tmp_path / "events.zarr").data[1])[0, 0]
    assert coarse_level[1, 2] == 1.8e9 + 1.25
    assert np.isfinite(coarse_level).sum() == 1


@pytest.mark.parametrize("suffix", [".tif", ".zarr", ".vti"])
def test_each_frame_is_freed_before_the_next_is_rendered(tmp_path, monkeypatch, suffix):
    references = []
    measure_strain = dr.Result.measure_strain

    def record_strain(*arguments):
        assert all(reference() is None for reference in references)
        strain = measure_strain(*arguments)
        references.append(weakref.ref(strain.tensor))
        return strain

    monkeypatch.setattr(dr.Result, "measure_strain", record_strain)
    dr.export(create_affine_result((0.25, 0)), tmp_path / f"strain{suffix}", times=TIMES, quantity="strain")
    assert len(references) == len(TIMES)
