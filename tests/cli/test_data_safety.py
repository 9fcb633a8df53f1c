"""Inputs and other runs' outputs are not replaced, and a failed run leaves its checkpoint."""

import copy
import itertools
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import Mock

import h5py
import numpy as np
import pytest
import torch

import dynrecon as dr
from dynrecon.cli import runtime
from dynrecon.utils.locking import lock_output_path
from tests.helpers import run_reconstruction
from tests.io.writers import write_tiffs

FBP_OPTIONS = "--method fbp --window 20 --no-report -q"
COMMAND = f"reconstruct scan.h5 -o out.h5 {FBP_OPTIONS}"


@pytest.fixture
def mock_sidecars(monkeypatch):
    monkeypatch.setattr(dr, "export", Mock())


def list_file_names():
    return sorted(path.name for path in Path().iterdir())


def test_externally_linked_file_is_not_overwritten(run_command, scan):
    with h5py.File("frames.h5", "w") as file:
        file["data"] = scan.projections
    with h5py.File("linked.h5", "w") as file:
        file["data"] = h5py.ExternalLink("frames.h5", "data")
    options = "--data-path data --angle-step 4 --line-integrals --axis-column 15.5 --overwrite"
    assert "also an input" in run_command(f"reconstruct linked.h5 -o frames.h5 {options}")


@pytest.mark.parametrize("create_link", [Path.symlink_to, Path.hardlink_to])
def test_input_is_recognised_under_another_name(run_command, create_link):
    create_link(Path("alias.h5"), "scan.h5")
    assert "also an input" in run_command("reconstruct scan.h5 -o alias.h5 --overwrite")


@pytest.mark.usefixtures("mock_sidecars")
def test_export_does_not_overwrite_config_or_files_that_it_names(run_command):
    Path("truth.tif").write_text("user data")
    Path("run.toml").write_text('truth = "truth.tif"')
    assert run_command(f"{COMMAND} --config run.toml") == 0
    for name in "run.toml", "truth.tif":
        assert "also an input" in run_command(f"export out.h5 -o {name} --overwrite")


def test_library_does_not_overwrite_inputs_even_after_they_move(tmp_path):
    write_tiffs(tmp_path / "old" / "scan")
    scan = dr.load_scan(tmp_path / "old" / "scan", angles=tmp_path / "old" / "scan" / "angles.txt", rows=0)
    result = dr.reconstruct(scan, dr.FBP(), progress=False)
    result.save(tmp_path / "old" / "out.h5")
    with pytest.raises(dr.InputError, match="also an input"):
        result.save(tmp_path / "old" / "scan" / "angles.txt")

    new_directory = (tmp_path / "old").rename(tmp_path / "new [1]")
    loaded_result = dr.load_result(new_directory / "out.h5")
    for path in (new_directory / "scan").glob("*.tif"):
        with pytest.raises(dr.InputError, match="also an input"):
            dr.export(loaded_result, path)
    loaded_result.save(new_directory / "out.h5", times=[])
    assert dr.load_result(new_directory / "out.h5").noise == result.noise


def test_save_does_not_overwrite_memory_map_or_initial_result(scan, tmp_path):
    np.save(tmp_path / "views.npy", scan.projections)
    mapped_scan = copy.replace(scan, projections=np.load(tmp_path / "views.npy", mmap_mode="r"))
    run_reconstruction(scan, dr.FBP()).save(tmp_path / "initial.h5", times=[])
    initial = dr.load_result(tmp_path / "initial.h5")
    result = run_reconstruction(mapped_scan, dr.SIRT(iterations=1), initial=initial)
    for name in "views.npy", "initial.h5":
        with pytest.raises(dr.InputError, match="also an input"):
            result.save(tmp_path / name)


@pytest.mark.usefixtures("mock_sidecars")
def test_unfinished_result_is_replaced_only_by_its_own_run(run_command, scan, monkeypatch):
    poll_indices = itertools.count()
    monkeypatch.setattr(runtime, "defer_interrupt", lambda: nullcontext(lambda: next(poll_indices) == 0))
    copy.replace(scan, projections=2 * scan.projections).save("other.h5")
    assert run_command(COMMAND) == 130
    expected = Path("out.h5").read_bytes()
    assert "another scan" in run_command(f"reconstruct other.h5 -o out.h5 {FBP_OPTIONS}")
    assert "out.h5 exists" in run_command(f"reconstruct other.h5 -o out.h5 {FBP_OPTIONS} --checkpoint other.ckpt")
    assert run_command(f"reconstruct other.h5 -o done.h5 {FBP_OPTIONS} --checkpoint other.ckpt") == 0
    assert "out.h5 exists" in run_command(f"reconstruct other.h5 -o out.h5 {FBP_OPTIONS} --checkpoint other.ckpt")
    assert Path("out.h5").read_bytes() == expected
    assert run_command(COMMAND) == 0
    assert dr.load_result("out.h5").stop_reason.finished


@pytest.mark.usefixtures("mock_sidecars")
@pytest.mark.parametrize("locked_name", ["out.h5", "out.png", "out.h5.ckpt"])
def test_second_run_on_one_output_is_rejected(run_command, locked_name):
    with lock_output_path(locked_name):
        assert f"Another run is writing {locked_name}" in run_command(f"{COMMAND} --overwrite")
    assert run_command(COMMAND) == 0
    assert list_file_names() == ["out.h5", "scan.h5"]


def test_failed_allocation_in_torch_gives_one_line(run_command, monkeypatch):
    monkeypatch.setattr(dr, "reconstruct", lambda *_, **__: torch.empty(1 << 60, dtype=torch.uint8))
    assert run_command(COMMAND).startswith("dynrecon: Out of memory")


@pytest.mark.parametrize("option", ["--size 1000000", "--pixel-size 1e-320", "--frames 100001"])
def test_job_above_limit_is_rejected(run_command, option):
    assert "above the limit" in run_command(f"{COMMAND} {option}")


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("prlimit") is None, reason="requires prlimit")
def test_file_size_limit_gives_one_line_and_leaves_checkpoint(run_command):
    command = ["prlimit", "--fsize=400000", sys.executable, "-m", "dynrecon", *COMMAND.split()]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 1
    assert process.stderr == "dynrecon: Cannot write out.h5: File too large.\n"
    assert list_file_names() == ["out.h5.ckpt", "out.png", "scan.h5"]
    assert run_command(COMMAND) == 0
