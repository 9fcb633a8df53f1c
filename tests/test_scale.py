"""Large scans, multiple ranks, and interrupted runs."""

import copy
import os
import shlex
import signal
import subprocess
import sys
import time

import h5py
import numpy as np
import psutil
import pytest
import torch

import dynrecon as dr
from dynrecon.problem import frame_selection
from dynrecon.projection import rendering
from dynrecon.solvers.stochastic import ray_pool
from dynrecon.utils import memory, storage
from tests.helpers import TIMES, VOLUME, compute_disc_psnr, make_problem, run_reconstruction

COMMAND_ARGUMENTS = shlex.split(
    "reconstruct scan.h5 -o out.h5 --size 32 --pixel-size 0.0625 --effort 0.15 --no-report -q"
)
# The command's entry point, with a checkpoint at every fourth history record.
ENTRY_SCRIPT = """
import itertools
from dynrecon.solvers.checkpoint import Checkpoint
record_indices = itertools.count()
Checkpoint.is_due = lambda self: next(record_indices) % 4 == 0
import dynrecon.__main__
"""
TWO_RANK_LAUNCHER = [
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--master-addr=127.0.0.1",
    "--standalone",
    "--local-addr=127.0.0.1",
]
POLL_INTERVAL_SECONDS = 0.02


@pytest.fixture
def start_command(scan, tmp_path):
    scan.save(tmp_path / "scan.h5")
    (tmp_path / "entry.py").write_text(ENTRY_SCRIPT)
    processes = []

    def start_process(*launcher_arguments):
        arguments = [sys.executable, *launcher_arguments, "entry.py", *COMMAND_ARGUMENTS]
        process = subprocess.Popen(arguments, cwd=tmp_path, env=os.environ | {"OMP_NUM_THREADS": "1"})
        processes.append(process)
        return process

    yield start_process
    for process in processes:
        process.terminate()
        process.wait()


@pytest.fixture(scope="module")
def uninterrupted_result(scan):
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return run_reconstruction(scan, None, effort=0.15)
    finally:
        torch.set_num_threads(thread_count)


def wait_for_step(process, checkpoint_path, step):
    while process.poll() is None:
        if checkpoint_path.exists():
            with h5py.File(checkpoint_path, locking=False) as file:
                if file["history/step"][-1] >= step:
                    return
        time.sleep(POLL_INTERVAL_SECONDS)
    pytest.fail(f"The process exited with status {process.returncode} before step {step}.")


@pytest.mark.slow
def test_command_resumes_to_same_result_after_sigint_and_sigkill(start_command, uninterrupted_result, tmp_path):
    checkpoint_path = tmp_path / "out.h5.ckpt"
    output_path = tmp_path / "out.h5"
    process = start_command()
    wait_for_step(process, checkpoint_path, 150)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    partial_result = dr.load_result(output_path)
    assert partial_result.stop_reason == "interrupted"
    assert compute_disc_psnr(partial_result) > 22

    process = start_command()
    wait_for_step(process, checkpoint_path, 600)
    process.kill()
    assert process.wait() < 0

    assert start_command().wait() == 0
    assert not checkpoint_path.exists()
    np.testing.assert_array_equal(dr.load_result(output_path).image(TIMES), uninterrupted_result.image(TIMES))


@pytest.mark.slow
def test_two_rank_run_resumes_after_one_rank_is_killed(start_command, uninterrupted_result, tmp_path):
    checkpoint_path = tmp_path / "out.h5.ckpt"
    process = start_command(*TWO_RANK_LAUNCHER)
    wait_for_step(process, checkpoint_path, 300)
    psutil.Process(process.pid).children()[-1].kill()
    assert process.wait(timeout=60) > 0
    with h5py.File(checkpoint_path) as file:
        saved_seconds = file["history/seconds"][()]

    assert start_command(*TWO_RANK_LAUNCHER).wait() == 0
    result = dr.load_result(tmp_path / "out.h5")
    np.testing.assert_array_equal(result.history["seconds"][: len(saved_seconds)], saved_seconds)
    # At this effort, the PSNR varies by about 2 dB between seeds.
    assert compute_disc_psnr(result) == pytest.approx(compute_disc_psnr(uninterrupted_result), abs=2)


class ReadTrackingArray:
    """A mock of an array on disk, which records the element count of the largest read."""

    def __init__(self, array):
        self.array = array
        self.shape = array.shape
        self.dtype = array.dtype
        self.max_read_size = 0

    def __getitem__(self, index):
        chunk = self.array[index]
        self.max_read_size = max(self.max_read_size, chunk.size)
        return chunk


@pytest.mark.slow
def test_scan_larger_than_ray_pool_is_reconstructed_from_chunked_reads(scan, monkeypatch):
    monkeypatch.setattr(storage, "_READ_CHUNK_SIZE", 100)
    monkeypatch.setattr(ray_pool, "MAX_RAY_COUNT", 400)
    projections = ReadTrackingArray(scan.projections)
    assert (
        compute_disc_psnr(run_reconstruction(copy.replace(scan, projections=projections), dr.NeuralField(steps=400)))
        > 36
    )
    assert projections.max_read_size <= 100


def test_ray_pool_draws_every_ray_with_its_value_and_weight(scan, monkeypatch):
    monkeypatch.setattr(storage, "_READ_CHUNK_SIZE", 100)
    monkeypatch.setattr(ray_pool, "MAX_RAY_COUNT", 300)
    ray_ids = np.arange(1.0, 1281).reshape(40, 32)
    problem = copy.replace(make_problem(scan, VOLUME, ray_ids, 2 * ray_ids), views=np.arange(1, 40, 2))
    pool = ray_pool.RayPool(problem, 5000)
    drawn_ids = set()
    for progress in np.arange(20) / 20:
        view_indices, cell_indices, batch = pool.sample_rays(1000, progress, torch.Generator().manual_seed(0))
        np.testing.assert_array_equal(batch["measured"], ray_ids[view_indices, cell_indices])
        np.testing.assert_array_equal(batch["weights"], 2 * ray_ids[view_indices, cell_indices])
        drawn_ids |= set(batch["measured"].tolist())
    assert drawn_ids == set(ray_ids[1::2].ravel())


def test_nan_on_disk_is_rejected_before_first_step(scan):
    projections = scan.projections.copy()
    projections[17, 3] = np.nan
    with pytest.raises(dr.InputError, match=r"NaN.*view 17"):
        run_reconstruction(
            copy.replace(scan, projections=ReadTrackingArray(projections)), None, callbacks=[pytest.fail]
        )


@pytest.mark.parametrize("method", [dr.Transport(steps=10), dr.Grid(alternations=1)])
def test_result_is_saved_in_slabs_within_size_limit(scan, method, tmp_path, monkeypatch):
    result = run_reconstruction(scan, method)
    monkeypatch.setattr(rendering, "_MAX_SLAB_PIXEL_COUNT", 5 * 32)
    monkeypatch.setattr(frame_selection, "MAX_STORED_BYTES", 4000)
    for times, expected_volume in ([0.4], VOLUME), (None, VOLUME.resampled(16)):
        result.save(tmp_path / "out.h5", times)
        with h5py.File(tmp_path / "out.h5") as file:
            assert file["image"].attrs["pixel_size"] == expected_volume.pixel_size
            np.testing.assert_allclose(file["image"], result.image(file["times"], expected_volume), atol=1e-5)
            np.testing.assert_allclose(file["velocity"], result.velocity(file["times"], expected_volume), atol=1e-5)


@pytest.mark.parametrize("method", [None, dr.Grid(), dr.FBP(), dr.NeuralField.published()])
def test_insufficient_memory_error_reports_required_size(scan, method, monkeypatch):
    monkeypatch.setattr(memory, "get_free_memory", lambda device: 10_000)
    with pytest.raises(dr.InputError, match=r"needs about \d.*iB of memory, and cpu has 9.8 KiB free"):
        run_reconstruction(scan, method, device="cpu")


@pytest.mark.cuda
@pytest.mark.parametrize("method", [None, dr.Transport()])
def test_cuda_psnr_matches_cpu_psnr(scan, method):
    cuda_psnr = compute_disc_psnr(run_reconstruction(scan, method, effort=0.2, device="cuda"))
    cpu_psnr = compute_disc_psnr(run_reconstruction(scan, method, effort=0.2, device="cpu"))
    assert cuda_psnr > cpu_psnr - 1
