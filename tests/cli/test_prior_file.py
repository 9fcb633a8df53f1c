from pathlib import Path
from unittest.mock import Mock

import numpy as np

import dynrecon as dr
from dynrecon.cli.prior_file import read_prior
from tests.helpers import run_reconstruction
from tests.io.writers import write_exchange


def test_instrument_scan_is_read_with_detector_options_only(tmp_path):
    write_exchange(tmp_path / "raw.h5")
    options = {"rows": "1", "binning": 2, "views": "0:5", "angles": tmp_path / "other.txt"}
    expected = dr.load_scan(tmp_path / "raw.h5", rows="1", binning=2)
    expected.save(tmp_path / "saved.h5")
    for name in "raw.h5", "saved.h5":
        np.testing.assert_array_equal(read_prior(tmp_path / name, options).projections, expected.projections)


def test_result_as_prior_is_used_and_its_scan_is_protected(run_command, scan, monkeypatch):
    monkeypatch.setattr(dr, "export", Mock())
    scan.save("before.h5")
    earlier_result = run_reconstruction(dr.load_scan("before.h5"), dr.FBP())
    earlier_result.save("earlier.h5", times=[])
    command = "reconstruct scan.h5 --prior earlier.h5 --method fbp --window 20 --overwrite -q"
    assert "also an input" in run_command(f"{command} -o before.h5")
    assert run_command(f"{command} -o out.h5") == 0
    expected = run_reconstruction(scan, dr.FBP(window=20), prior=earlier_result, volume=None)
    np.testing.assert_allclose(dr.load_result(Path("out.h5")).image([0]), expected.image([0]), atol=1e-5)
