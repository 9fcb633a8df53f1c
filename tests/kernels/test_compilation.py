"""Kernels without a writable cache directory, and in forked processes. Each test starts a new interpreter."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import dynrecon
import phantoms

TIMEOUT_SECONDS = 600

KERNEL_PROGRAM = """
import numpy as np
import torch
from numba import prange

from dynrecon.kernels.compilation import compile_parallel

@compile_parallel
def double_values(values):
    for index in prange(len(values)):
        values[index] *= 2

def compute_result():
    values = np.arange(1 << 17, dtype=np.float64)  # large enough for torch to use several threads
    double_values(values)
    result = torch.from_numpy(values).add(1).numpy()
    assert result[3] == 7
    return result
"""

RECONSTRUCTION_PROGRAM = """
import warnings

import numpy as np
import torch

import dynrecon as dr
import phantoms

def compute_result():
    warnings.simplefilter("ignore", dr.FitWarning)
    scan = dr.simulate(phantoms.two_squares(), dr.FanBeam(32, 3.5 / 32, 3, 2), "golden", np.linspace(0, 1, 40))
    images = np.stack([dr.reconstruct(scan, method, progress=False).image([0.5]) for method in ({methods},)])
    assert images.max() > 0.1
    return images
"""

FORK_PROGRAM = """
import os
import signal
import traceback

from dynrecon.kernels import compilation

def run_in_child(function):
    process_id = os.fork()
    if process_id == 0:
        signal.alarm(240)  # terminates a deadlocked child
        try:
            function()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    exit_code = os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])
    assert exit_code == 0, exit_code

def assert_thread_count_is_unchanged():
    assert torch.get_num_threads() == 2

def assert_result_is_unchanged():
    np.testing.assert_allclose(compute_result(), expected, atol=1e-3)

def assert_result_in_two_generations():
    assert_result_is_unchanged()
    run_in_child(assert_result_is_unchanged)

torch.set_num_threads(2)
run_in_child(assert_thread_count_is_unchanged)  # no thread pool has started yet
expected = compute_result()
with compilation._launch_lock:  # as if another thread were running a kernel
    run_in_child(assert_result_in_two_generations)
assert_thread_count_is_unchanged()
assert_result_is_unchanged()
"""

requires_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs os.fork")


def run_program(directory, source, environment):
    program_path = directory / "program.py"
    program_path.write_text(source)
    process = subprocess.run(
        [sys.executable, program_path], env=environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(KERNEL_PROGRAM, id="kernel"),
        pytest.param(RECONSTRUCTION_PROGRAM.format(methods="dr.FBP()"), id="reconstruction", marks=pytest.mark.slow),
    ],
)
def test_runs_without_writable_cache_directory(tmp_path, source):
    # Regular files occupy the cache directories' paths, because permission bits do not restrict root.
    install_directory = tmp_path / "install"
    for package in dynrecon, phantoms:
        ignore_caches = shutil.ignore_patterns("__pycache__")
        shutil.copytree(Path(package.__file__).parent, install_directory / package.__name__, ignore=ignore_caches)
    for directory, _, _ in list(install_directory.walk()):
        (directory / "__pycache__").touch()
    (tmp_path / "home").touch()
    (tmp_path / "temporary").mkdir()
    environment = {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path / "temporary"), "OMP_NUM_THREADS": "1"}

    source += f"""
import dynrecon
assert dynrecon.__file__.startswith({str(install_directory)!r})
compute_result()
"""
    run_program(install_directory, source, environment)
    assert not list(tmp_path.rglob("*.nb[ci]"))


@requires_fork
def test_forked_child_runs_kernels_and_torch(tmp_path):
    environment = os.environ | {"NUMBA_NUM_THREADS": "2", "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    run_program(tmp_path, KERNEL_PROGRAM + FORK_PROGRAM, environment)
    cached_function_names = {path.name.split("-")[0] for path in (tmp_path / "cache").rglob("*.nbi")}
    assert cached_function_names == {"program.double_values", "program.double_values_serial"}


@requires_fork
@pytest.mark.slow
def test_forked_child_reconstructs(tmp_path):
    methods = "dr.FBP(), dr.Grid(frames=4, alternations=1), dr.Transport(steps=5)"
    source = RECONSTRUCTION_PROGRAM.format(methods=methods) + FORK_PROGRAM
    run_program(tmp_path, source, os.environ | {"NUMBA_NUM_THREADS": "2"})
