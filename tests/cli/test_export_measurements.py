from pathlib import Path

import numpy as np
import pytest
import tifffile

import dynrecon as dr
from tests.output.affine_result import create_affine_result
from tests.output.helpers import read_csv_rows


@pytest.fixture(autouse=True)
def input_files(run_command):
    create_affine_result((0.25, -0.5)).save("out.h5", times=[])
    Path("points.csv").write_text("name;x (um);y (um)\ntip;-500;1000\n")
    tifffile.imwrite("labels.tif", np.pad(np.full((8, 12), 2, np.uint8), 14))


def test_region_of_strain_is_written_to_every_output(run_command, capsys):
    options = "--quantity strain --frames 12,14 --reference-time 11 --gauge-length 2 --centre 0.5,-1 --shape 6,8"
    assert run_command(f"export out.h5 -o strain.vti -o strain.tif {options}") == 0
    assert "Wrote strain.pvd, strain.vti, strain.frames" in capsys.readouterr().out
    region = dr.Volume((6, 8), 0.25, (0.5, -1))
    arguments = {"times": [12, 14], "reference_time": 11, "gauge_length": 2, "volume": region}
    for suffix in ".vti", ".tif":
        dr.export(dr.load_result("out.h5"), f"expected{suffix}", quantity="strain", **arguments)
        assert Path(f"strain{suffix}").read_bytes() == Path(f"expected{suffix}").read_bytes()
    Path("strain.vti").unlink()
    assert "strain.pvd exists" in run_command("export out.h5 -o strain.vti")


def test_points_file_is_tracked(run_command):
    assert run_command("export out.h5 --points points.csv --frames 2") == 0
    row = read_csv_rows(Path("out.csv"))[-1]
    assert row["name"] == "tip"
    assert [float(row["y (mm)"]), float(row["x (mm)"])] == pytest.approx([1.25, -1], abs=1e-4)


def test_labels_reach_the_table_and_the_report(run_command):
    options = "--labels labels.tif --label-name 2=pore --frames 3 --reference-time 12 --size 40"
    assert run_command(f"export out.h5 -o curves.csv -o report.html {options}") == 0
    row = read_csv_rows(Path("curves.csv"))[-1]
    assert (row["label"], row["name"]) == ("2", "pore")
    assert float(row["centroid x (mm)"]) == pytest.approx(-0.25, abs=1e-3)
    report = Path("report.html").read_text("utf-8")
    assert "t = 12 s" in report
    assert "t = 10 s" not in report


@pytest.mark.slow
def test_figure_options_reach_the_figure(run_command):
    options = "--quantity displacement --component x --grey-range 0 0.75 --colour-range -2 2 --opacity 0.5"
    assert run_command(f"export out.h5 -o figure.png -o figure.pdf -o moved.tif --frames 2 {options}") == 0
    arguments = {"component": "x", "grey_range": (0, 0.75), "colour_range": (-2, 2), "opacity": 0.5}
    dr.load_result("out.h5").plot("displacement", times=[10, 14], **arguments).savefig("expected.png")
    assert Path("figure.png").read_bytes() == Path("expected.png").read_bytes()
    assert Path("figure.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--points points.csv -o points.csv --overwrite", "also an input"),
        ("--labels labels.tif -o a.csv -o labels.tif --overwrite", "also an input"),
        ("--points points.csv -o a.tif", "--points (points=) goes with a .csv file"),
        ("--points points.csv --labels labels.tif -o a.tif -o a.csv", "separately"),
        ("--points missing.csv", "missing.csv"),
        ("--labels labels.tif --label-name pore", "such as 2=pore"),
        ("--labels labels.tif --label-name 3=pore", "label 3, which does not exist"),
        ("--labels labels.tif --size 20", "the volume's shape"),
        ("--label-name 2=pore", "goes with --labels"),
        ("--quantity strain -o a.gif", "A movie shows the image"),
    ],
)
def test_invalid_options_leave_files_unchanged(run_command, options, message):
    expected = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in run_command(f"export out.h5 {options}")
    assert {path: path.read_bytes() for path in Path().iterdir()} == expected
