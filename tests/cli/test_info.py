import os
import subprocess
import sys

import pytest

from dynrecon.cli import resource_estimates
from tests.io.writers import write_exchange


def test_info_prints_metadata_and_assumptions(run_command, tmp_path, capsys):
    write_exchange(tmp_path / "raw.h5", offset=3.0)
    assert run_command("info raw.h5 --rows 1 --time-unit \x1b[2J") == 0
    stdout = capsys.readouterr().out
    unwrapped_stdout = " ".join(stdout.split())
    for expected_text in "Data Exchange", "3 flats", "order of acquisition", "in detector cells", "MiB":
        assert expected_text in unwrapped_stdout
    axis_column = float(stdout.split("at column ")[1].split()[0])
    assert axis_column == pytest.approx(20.5, abs=0.2)
    assert "\x1b" not in stdout


def test_info_estimates_template_memory_and_time_without_torch(scan, tmp_path):
    scan.save(tmp_path / "scan.h5")
    command = [sys.executable, "-X", "importtime", "-m", "dynrecon", "info", tmp_path / "scan.h5", "--size", "16384"]
    process = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    voxel_seconds = resource_estimates._TEMPLATE_SECONDS_PER_VOXEL_AND_VIEW * 16384**2 * len(scan)
    expected_minutes = (resource_estimates._TEMPLATE_FIXED_SECONDS[2] + voxel_seconds) / 60
    assert "7.5 GiB for the default method" in process.stdout
    assert f"about {expected_minutes:.0f} min for the default method, on 1 CPU thread" in process.stdout
    assert "torch" not in process.stderr


def test_info_summarises_series_and_conditions(run_command, tmp_path, capsys):
    for index in range(2):
        write_exchange(tmp_path / f"step_{index}.h5")
    (tmp_path / "load.csv").write_text("load (N)\n0\n50\n")
    assert run_command("info step_0.h5 step_1.h5 --conditions load.csv") == 0
    stdout = " ".join(capsys.readouterr().out.split())
    assert "Steps 2 of 60 views, from step_0.h5 to step_1.h5" in stdout
    assert "Conditions load (N)" in stdout
