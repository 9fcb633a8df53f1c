"""VTK's own reader and filters are the reference. VTK's axes are the scanner's (x, y, z)."""

import errno
from unittest.mock import Mock
from xml.etree import ElementTree

import numpy as np
import pytest
from vtkmodules.util.numpy_support import vtk_to_numpy
from vtkmodules.vtkCommonCore import vtkDataArray
from vtkmodules.vtkFiltersGeneral import vtkWarpVector
from vtkmodules.vtkIOXML import vtkXMLImageDataReader

import dynrecon as dr
from dynrecon.output.quantities import QUANTITIES
from tests.output.affine_result import END_TIME, PIXEL_SIZE, START_TIME, create_affine_result
from tests.output.helpers import replace_scan_metadata

TIMES = [START_TIME, END_TIME]
# Each maps a vector along the image's axes to (x, y, z), as docs/geometry.md defines them.
TO_SCANNER = {2: np.array([[0, 1], [-1, 0], [0, 0]]), 3: np.array([[0, 0, 1], [0, -1, 0], [1, 0, 0]])}
REGIONS = {2: dr.Volume((9, 12), 0.2, (0.7, -1.1)), 3: dr.Volume((4, 5, 6), 0.2, (0.3, -0.5, 0.7))}


@pytest.fixture(scope="module")
def result():
    return create_affine_result((0.25, 0.5))


def read_image(path):
    reader = vtkXMLImageDataReader()
    reader.SetFileName(str(path))
    reader.Update()
    return reader.GetOutput()


def read_collection(path):
    elements = ElementTree.parse(path).findall("Collection/DataSet")
    return {float(element.get("timestep")): read_image(path.parent / element.get("file")) for element in elements}


def get_array(image, name):
    return vtk_to_numpy(image.GetPointData().GetArray(name))


def warp_points(image, scale_factor=1):
    """Return the points that Warp By Vector gives with its default array."""
    warp = vtkWarpVector()
    warp.SetInputData(image)
    warp.SetScaleFactor(scale_factor)
    warp.Update()
    return vtk_to_numpy(warp.GetOutput().GetPoints().GetData())


def compute_centroid(points, image):
    return np.average(points, 0, get_array(image, "attenuation"))


def list_files(directory):
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*"))


@pytest.mark.parametrize(("ndim", "axis"), [(2, 0), (2, 1), (3, 0), (3, 1), (3, 2)])
def test_warp_by_vector_moves_first_image_onto_last(tmp_path, ndim, axis):
    shift = 2 * PIXEL_SIZE * np.eye(ndim)[axis]
    result = create_affine_result(shift)
    dr.export(result, tmp_path / "moved.vti", times=TIMES, quantity="displacement")
    dr.export(result, tmp_path / "image.vti", times=TIMES)
    moved = read_image(tmp_path / "moved.vti")
    last_image = read_image(tmp_path / "image.vti")
    points = warp_points(moved, 0)
    np.testing.assert_allclose(warp_points(moved) - points - TO_SCANNER[ndim] @ shift, 0, atol=1e-4)
    expected_centroid = compute_centroid(points, last_image)
    np.testing.assert_allclose(compute_centroid(warp_points(moved), moved), expected_centroid, atol=1e-3)


@pytest.mark.parametrize("ndim", [2, 3])
def test_affine_motion_of_off_centre_region_is_in_scanner_coordinates(tmp_path, ndim):
    generator = np.random.default_rng(1)
    gradient = generator.uniform(-0.08, 0.08, (ndim, ndim))
    shift = generator.uniform(-0.3, 0.3, ndim)
    result = create_affine_result(shift, gradient)
    region = REGIONS[ndim]
    dr.export(result, tmp_path / "strain.pvd", times=TIMES, volume=region, quantity="strain", gauge_length=1.5)
    image = read_collection(tmp_path / "strain.pvd")[END_TIME]
    basis = TO_SCANNER[ndim]
    points = warp_points(image, 0)
    np.testing.assert_allclose(points.mean(0), basis @ region.centre, atol=1e-6)
    assert image.GetSpacing() == (0.2, 0.2, 0.2)

    scanner_gradient = basis @ gradient @ basis.T
    expected_displacement = points @ scanner_gradient.T + basis @ shift
    np.testing.assert_allclose(get_array(image, "displacement"), expected_displacement, atol=1e-4)
    strain = (scanner_gradient + scanner_gradient.T + scanner_gradient.T @ scanner_gradient) / 2
    expected_arrays = {
        "strain": strain[[0, 1, 2, 0, 1, 0], [0, 1, 2, 1, 2, 2]],  # XX, YY, ZZ, XY, YZ, XZ
        "volumetric_strain": np.linalg.det(np.eye(ndim) + gradient) - 1,
        "principal_strain": np.linalg.eigvalsh(basis.T @ strain @ basis)[::-1],
    }
    for name, expected in expected_arrays.items():
        np.testing.assert_allclose(get_array(image, name) - expected, 0, atol=2e-4, err_msg=name)

    indices = tuple(((points @ basis - [axis[0] for axis in region.centres()]) / 0.2).round().astype(int).T)
    expected_scalars = {
        "attenuation": result.image(START_TIME, region)[0],
        "displacement_error": result.estimate_displacement_error(*TIMES, region),
        "equivalent_strain": result.measure_strain(*TIMES, region, 1.5).equivalent,
        "valid": result.compute_validity_mask(*TIMES, region),
    }
    for name, expected in expected_scalars.items():
        np.testing.assert_allclose(get_array(image, name), expected[indices], rtol=1e-6, err_msg=name)


def test_file_states_units_reference_time_and_gauge_length(result, tmp_path):
    result = replace_scan_metadata(result, length_unit="<Å>", time_unit="s")
    dr.export(result, tmp_path / "strain.vti", times=[13], reference_time=11, quantity="strain")
    image = read_image(tmp_path / "strain.vti")
    arrays = map(image.GetFieldData().GetAbstractArray, range(image.GetFieldData().GetNumberOfArrays()))
    assert {array.GetName(): array.GetValue(0) for array in arrays} == {
        "TimeValue": 13,
        "quantity": "strain",
        "reference_time": 11,
        "strain_measure": "Green-Lagrange",
        "gauge_length": result.measure_strain(11, 13).gauge_length,
        "length_unit": "<Å>",
        "time_unit": "s",
    }
    assert image.GetPointData().GetTensors().GetName() == "strain"
    assert image.GetPointData().GetVectors().GetInformation().Get(vtkDataArray.UNITS_LABEL()) == "<Å>"
    np.testing.assert_allclose(get_array(image, "displacement") - [0.25, -0.125, 0], 0, atol=1e-4)


@pytest.mark.parametrize("quantity", [name for name in QUANTITIES if name != "image"])
def test_every_quantity_is_written_with_the_attenuation(result, tmp_path, quantity):
    dr.export(result, tmp_path / "out.vti", times=TIMES, quantity=quantity)
    image = read_image(tmp_path / "out.vti")
    assert len(get_array(image, quantity)) == 36 * 40
    expected = result.image(END_TIME if quantity == "velocity" else START_TIME)[0]
    np.testing.assert_array_equal(get_array(image, "attenuation").reshape(36, 40)[::-1], expected)


def test_shorter_series_removes_only_its_own_stale_frames(result, tmp_path):
    dr.export(result, tmp_path / "out.vti")
    assert list(read_collection(tmp_path / "out.pvd")) == [10, 11, 12, 13, 14]
    (tmp_path / "out.frames/notes.vti").write_text("user data")
    dr.export(result, tmp_path / "out.pvd", times=TIMES)
    assert list_files(tmp_path) == ["out.frames", "out.frames/00000.vti", "out.frames/notes.vti", "out.pvd", "out.vti"]
    (tmp_path / "out.frames/notes.vti").unlink()
    dr.export(result, tmp_path / "out.vti", times=[12])
    assert list_files(tmp_path) == ["out.pvd", "out.vti"]
    assert list(read_collection(tmp_path / "out.pvd")) == [12]


def test_displacement_at_one_time_is_measured_from_start_of_scan(result, tmp_path):
    dr.export(result, tmp_path / "out.vti", times=END_TIME, quantity="displacement")
    displacement = get_array(read_image(tmp_path / "out.vti"), "displacement")
    np.testing.assert_allclose(displacement - [0.5, -0.25, 0], 0, atol=1e-4)


@pytest.mark.parametrize("file_name", ["out.pvd", "out.frames", "out.frames/00007.vti"])
def test_series_does_not_replace_unrelated_file(result, tmp_path, file_name):
    path = tmp_path / file_name
    path.parent.mkdir(exist_ok=True)
    path.write_text("user data")
    with pytest.raises(dr.InputError, match="Choose another name"):
        dr.export(result, tmp_path / "out.vti")
    assert path.read_text() == "user data"


def test_failed_export_preserves_existing_series(result, tmp_path, monkeypatch):
    dr.export(result, tmp_path / "out.vti")
    expected = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    monkeypatch.setattr("os.fsync", Mock(side_effect=[None, OSError(errno.ENOSPC, "No space left on device")]))
    with pytest.raises(OSError, match=r"Cannot write .*out\.vti: No space"):
        dr.export(result, tmp_path / "out.vti", times=TIMES)
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == expected
