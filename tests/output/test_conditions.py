import csv

import pytest

import dynrecon as dr
from dynrecon.output.report import render_report
from tests.helpers import TIMES, run_reconstruction
from tests.output.helpers import replace_scan_metadata

MARKUP_NAME = '</script><b>T, "°C"'


@pytest.fixture(scope="module")
def result(scan):
    columns = {"Load (N)": [0, 10, 40], "=1+1": [1, None, 5], MARKUP_NAME: [-20, -20, -20]}
    conditions = {"times": [0, 0.4, 0.8], "columns": columns}
    return replace_scan_metadata(run_reconstruction(scan, dr.FBP()), time_unit="s", conditions=conditions)


def test_csv_has_conditions_beside_time(result, tmp_path):
    dr.export(result, tmp_path / "frames.csv", times=[0.2, 0.6, 1])
    with (tmp_path / "frames.csv").open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file)) == [
            ["frame", "time (s)", "Load (N)", "'=1+1", MARKUP_NAME],
            ["0", "0.2", "5", "2", "-20"],
            ["1", "0.6", "25", "4", "-20"],
            ["2", "1.0", "", "", ""],
        ]


def test_report_has_conditions_beside_time_as_text(result):
    document = render_report(result, times=TIMES[[0, -1]])
    assert ">t = 0 s, Load (N) = 0, =1+1 = 1, &lt;/script&gt;" in document
    assert "t = 0 s</th><td>0</td><td>1</td><td>-20</td>" in document
    assert "t = 1 s</th><td></td>" in document
    assert "<b>" not in document
