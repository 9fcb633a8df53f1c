"""`--method template` with a checkpoint, and under torchrun."""

import itertools
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest

import dynrecon as dr
from dynrecon.cli import runtime
from tests.helpers import TIMES, compute_disc_psnr, run_reconstruction

COMMAND = "reconstruct scan.h5 -o out.h5 --method template --size 32 --pixel-size 0.0625 --effort 0.1 --no-report -q"

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::dynrecon.FitWarning")]


@pytest.fixture(scope="module")
def library_result(scan):
    return run_reconstruction(scan, dr.Template(), effort=0.1)


def test_interrupted_command_resumes_to_library_result(run_command, library_result, tmp_path, monkeypatch):
    poll_indices = itertools.count()
    monkeypatch.setattr(runtime, "defer_interrupt", lambda: nullcontext(lambda: next(poll_indices) == 10))
    assert run_command(COMMAND) == 130
    assert (tmp_path / "out.h5.ckpt").exists()
    assert run_command(COMMAND) == 0
    assert not (tmp_path / "out.h5.ckpt").exists()
    assert next(poll_indices) < len(library_result.history["step"]) + 5  # the first steps were not repeated
    np.testing.assert_array_equal(dr.load_result("out.h5").image(TIMES), library_result.image(TIMES))


def test_two_ranks_match_one_process(scan, library_result, tmp_path):
    scan.save(tmp_path / "scan.h5")
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, *launcher, "-m", "dynrecon", *COMMAND.split(), "--device", "cpu"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert not (tmp_path / "out.h5.ckpt").exists()
    assert compute_disc_psnr(dr.load_result(tmp_path / "out.h5")) > compute_disc_psnr(library_result) - 1
