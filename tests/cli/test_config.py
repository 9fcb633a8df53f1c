import h5py
import numpy as np

import dynrecon as dr
from tests.io.writers import write_tiffs

CONFIG_TEXT = """\
scan = "scan"
angles = "scan/angles.txt"
method = "sirt"
window = 30
cell-size = 0.05
rows = 0
effort = 0.5
frames = [0, 30]
no_report = true
darks = 500
static = false
"""


def test_recorded_options_reproduce_run_from_another_directory(run_command, tmp_path, monkeypatch, capsys):
    write_tiffs(tmp_path / "lab" / "scan")
    (tmp_path / "lab" / "run.toml").write_text(CONFIG_TEXT, "utf-8-sig")
    assert run_command("reconstruct --config lab/run.toml -o first.h5 --effort 0.05 -q") == 0
    assert "order of acquisition" in capsys.readouterr().err
    assert run_command("export first.h5 -o recorded.toml -o first.html --frames 3") == 0
    assert 'id="residual"' in (tmp_path / "first.html").read_text("utf-8")

    monkeypatch.chdir(tmp_path / "lab")
    assert run_command("reconstruct --config ../recorded.toml -o ../second.h5 -q") == 0
    with h5py.File("../first.h5") as first_file, h5py.File("../second.h5") as second_file:
        assert first_file["image"].shape == (2, 48, 48)
        np.testing.assert_array_equal(second_file["image"], first_file["image"])
    assert dr.load_result("../second.h5").settings["effort"] == 0.05
    assert run_command("info --config run.toml") == 0
    assert run_command("info ../second.h5") == 0
    assert "SIRT(window=30" in capsys.readouterr().out
