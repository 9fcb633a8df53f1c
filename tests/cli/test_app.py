import subprocess
import sys

import numpy as np
import tifffile

import dynrecon as dr
from tests.io.writers import create_static_phantom


def test_help_imports_neither_torch_nor_numpy():
    command = [sys.executable, "-X", "importtime", "-m", "dynrecon", "--help"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert "reconstruct" in process.stdout
    assert "torch" not in process.stderr
    assert "numpy" not in process.stderr


def test_damaged_file_gives_one_line_error_without_traceback(tmp_path):
    path = tmp_path / "scan.tif"
    tifffile.imwrite(path, np.ones((9, 8, 8), np.uint16))
    path.write_bytes(path.read_bytes()[:1500])
    process = subprocess.run([sys.executable, "-m", "dynrecon", "info", path], capture_output=True, text=True)
    assert process.returncode == 1
    assert process.stderr.count("\n") == 1
    assert "damaged" in process.stderr


def test_rotation_direction_warning_is_printed_once(run_command, capsys):
    angles = np.arange(60) * np.pi / 30
    scan = dr.simulate(
        create_static_phantom(), dr.FanBeam(48, 0.08, 3, 2), angles, np.zeros_like(angles), rays_per_cell=1
    )
    np.savez(
        "reversed.npz", projections=scan.projections, angles=-angles, cell_size=0.08, source_origin=3, origin_detector=2
    )
    assert run_command("reconstruct reversed.npz -o out.h5 --method fbp --static --no-report -q") == 0
    assert capsys.readouterr().err.count("warning: Opposite rays") == 1
    assert run_command("info reversed.npz --reverse") == 0
    assert "Opposite rays" not in "".join(capsys.readouterr())
