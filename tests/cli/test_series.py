"""Several scan files as one series, with a table of conditions, from the command line to the exported files."""

from pathlib import Path
from unittest.mock import Mock

import h5py
import numpy as np
import pytest

import dynrecon as dr
from dynrecon.cli import outputs
from tests.io.writers import write_exchange


@pytest.mark.parametrize("scan_argument", ["steps/1.h5 steps/2.h5", "steps/*.h5", "steps"])
def test_series_is_reconstructed_exported_and_reproduced(run_command, monkeypatch, scan_argument):
    monkeypatch.setattr(outputs, "_get_sidecar_paths", Mock(return_value=[]))
    Path("steps").mkdir()
    for index in 1, 2:
        write_exchange(Path(f"steps/{index}.h5"))
    Path("load.csv").write_text("time,Load (N)\n0,10\n2,30\n")
    command = f"reconstruct {scan_argument} --rows 1 --conditions load.csv --method fbp -q"
    assert run_command(f"{command} -o out.h5") == 0
    assert "also an input" in run_command(f"{command} -o steps/2.h5 --overwrite")
    assert "also an input" in run_command("export out.h5 -o load.csv --overwrite")

    assert run_command("export out.h5 -o frames.csv -o run.toml") == 0
    assert Path("frames.csv").read_text("utf-8-sig").splitlines()[1:] == ["0,0.0,10", "1,1.0,20"]
    assert run_command("reconstruct --config run.toml -o again.h5 -q") == 0
    with h5py.File("again.h5") as file:
        np.testing.assert_array_equal(file["image"], dr.load_result("out.h5").image([0, 1]))
