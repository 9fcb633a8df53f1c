from pathlib import Path

import matplotlib.image
import numpy as np

import dynrecon as dr
from tests.helpers import VOLUME, make_drifting_disc


def test_compare_writes_table_and_figure(run_command, scan, capsys):
    truth = make_drifting_disc().image(np.linspace(0, 1, 5), VOLUME)
    np.save("truth.npy", truth)
    Path("compare.toml").write_text('methods = ["fbp", "sirt"]\nmethod = "grid"\ntruth = "truth.npy"')
    assert run_command("compare scan.h5 --config compare.toml --size 32 --pixel-size 0.0625") == 0
    table = Path("dynrecon-compare/table.md").read_text()
    expected_psnr = dr.compare(scan, ["sirt"], truth=truth, volume=VOLUME, progress=False).scores["sirt"]["PSNR"]
    assert table.splitlines()[3].startswith(f"| sirt | {expected_psnr:.4g} | ")
    assert table in capsys.readouterr().out
    assert matplotlib.image.imread("dynrecon-compare/frames.png").std() > 0.1


def test_compare_scores_held_out_views_without_truth(run_command):
    Path("dynrecon-compare").mkdir()
    assert run_command("compare scan.h5 --methods fbp,tv") == 0
    assert "held-out RMS" in Path("dynrecon-compare-2/table.md").read_text()
