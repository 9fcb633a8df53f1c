from pathlib import Path

import numpy as np
import pytest
import tifffile

import dynrecon as dr


@pytest.fixture(autouse=True)
def result_file(run_command):
    assert run_command("reconstruct scan.h5 -o out.h5 --method fbp --window 20 --frames 0 --no-report -q") == 0


def test_export_writes_tiff_and_gif_by_default(run_command):
    assert run_command("export out.h5 --size 16 --frames 0.25,0.5") == 0
    expected = dr.load_result("out.h5").image([0.25, 0.5], dr.Volume((16, 16), 2.1 / 16))
    np.testing.assert_allclose(tifffile.imread("out.tif"), expected, atol=1e-6)
    assert Path("out.gif").exists()
    assert "out.tif exists" in run_command("export out.h5")


def test_export_rejects_invalid_arguments(run_command):
    assert "Cannot tell the format" in run_command("export out.h5 -o out.avi")
    assert "outside the scan" in run_command("export out.h5 -o frames.tif --frames 0,7")
    assert "is a scan" in run_command("export scan.h5")


def test_report_export_prints_note_if_scan_file_is_missing(run_command, capsys):
    Path("scan.h5").unlink()
    assert run_command("export out.h5 -o report.html --frames 2") == 0
    assert "give --scan" in capsys.readouterr().err
