import numpy as np
import pytest

import dynrecon as dr
from tests.output.affine_result import END_TIME, START_TIME, create_affine_result
from tests.output.helpers import read_csv_rows

GRADIENT = np.diag([-0.05, 0.1])
SHIFT = np.array([0.25, -0.5])
TIMES = [START_TIME, END_TIME]


@pytest.fixture(scope="module")
def result():
    return create_affine_result(SHIFT, GRADIENT)


@pytest.fixture(scope="module")
def labels(result):
    labels = np.zeros(result.volume.shape, int)
    labels[12:20, 14:24] = 7
    labels[:2, :2] = 3  # in air
    return labels


def test_tracks_have_units_errors_conditions_and_names_as_text(result, tmp_path):
    points = np.array([[1.0, -0.5], [-4.3, -4.8]])
    dr.export(result, tmp_path / "tracks.csv", points=points, names=['=A1,"é"\n', "air"], times=TIMES)
    first_row, last_row, _, air_row = read_csv_rows(tmp_path / "tracks.csv")
    assert (first_row["y (mm)"], first_row["x (mm)"]) == ("1", "-0.5")
    assert last_row.pop("name") == '\'=A1,"é"\n'
    expected = {
        "point": 0,
        "time (s)": END_TIME,
        "y (mm)": 1.2,
        "x (mm)": -1.05,
        "displacement y (mm)": 0.2,
        "displacement x (mm)": -0.55,
        "displacement error (mm)": result.measure_tracks(points, TIMES).error[1, 0],
        "valid": 1,
        "load (N)": 80,
    }
    assert {name: float(cell) for name, cell in last_row.items()} == pytest.approx(expected, rel=1e-3)
    assert [air_row[name] for name in ("name", "x (mm)", "displacement x (mm)", "valid")] == ["air", "", "", "0"]


def test_region_curves_are_measured_from_reference_time(result, labels, tmp_path):
    path = tmp_path / "curves.csv"
    dr.export(result, path, labels=labels, names={7: "grain"}, times=[END_TIME], reference_time=START_TIME)
    air_row, row = read_csv_rows(path)
    assert [air_row[name] for name in ("label", "name", "volume ratio", "valid")] == ["3", "", "", "0"]
    assert [row[name] for name in ("label", "name", "valid", "load (N)")] == ["7", "grain", "1", "80"]
    centroid = result.volume.get_points()[labels == 7].mean(0)
    actual_centroid = [float(row[f"centroid {axis} (mm)"]) for axis in "yx"]
    np.testing.assert_allclose(actual_centroid, centroid + GRADIENT @ centroid + SHIFT, atol=1e-3)
    assert float(row["volume ratio"]) == pytest.approx(0.95 * 1.1, abs=1e-3)
    expected_attenuation = result.image(START_TIME)[0][labels == 7].mean()
    assert float(row["mean attenuation (1/mm)"]) == pytest.approx(expected_attenuation, rel=0.01)
    assert float(row["centroid error (mm)"]) > 0


@pytest.mark.parametrize(
    ("file_name", "options", "message"),
    [
        ("out.csv", {"points": [[18, 20]]}, "not pixel indices"),
        ("out.csv", {"points": [[0, 0, 0]]}, r"shaped \(..., 2\)"),
        ("out.csv", {"points": [[0, 0]], "names": ["a", "b"]}, "one name for each of the 1 points"),
        ("out.csv", {"points": [[0, 0]], "names": {4: "a"}}, "point 4, which does not exist"),
        ("out.csv", {"points": np.zeros((101, 2)), "times": np.linspace(10, 14, 100_000)}, "10,000,000 rows"),
        ("out.csv", {"points": [[0, 0]], "labels": [[1]]}, "separately"),
        ("out.csv", {"labels": [[1]]}, "the volume's shape"),
        ("out.csv", {"names": ["a"]}, "neither is given"),
        ("out.vti", {"points": [[0, 0]]}, "goes with a .csv file"),
        ("out.vti", {"quantity": "stress"}, "quantity must be one of"),
        ("out.vti", {"quantity": "strain", "gauge_length": -1}, "gauge_length"),
        ("out.vti", {"quantity": "strain", "reference_time": 0}, "outside the scan"),
        ("out.zarr", {"quantity": "strain", "volume": dr.Volume((2, 2, 2))}, "The result is 2D"),
    ],
)
def test_invalid_options_are_rejected_and_nothing_is_written(result, tmp_path, file_name, options, message):
    with pytest.raises(dr.InputError, match=message):
        dr.export(result, tmp_path / file_name, **options)
    assert not any(tmp_path.iterdir())
