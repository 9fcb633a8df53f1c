import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import dynrecon as dr
from dynrecon.projection.frame_projector import TritonProjector
from dynrecon.projection.voxel_backprojection import backproject_with_triton
from dynrecon.utils.memory import get_free_memory
from tests.kernels.triton_cases import CASES, COMPILED_CASES, assert_case_matches

pytestmark = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="requires Triton")

CUDA = torch.device("cuda")


def assert_cases_pass_in_subprocess(mode, names, output_path):
    environment = os.environ | {"TRITON_INTERPRET": str(int(mode == "interpret")), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "tests.kernels.triton_cases", mode, output_path]
    subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], check=True)
    tracebacks = json.loads(output_path.read_text())
    failures = [f"{name}: {tracebacks[name]}" for name in names if tracebacks[name] is not None]
    assert not failures, "\n".join(failures)


@pytest.fixture
def large_volume():
    volume = dr.Volume((1320,) * 3, 1.0)  # more than 2**31 voxels
    if get_free_memory(CUDA) < 12 * 2**30:
        pytest.skip("requires 12 GiB of GPU memory")
    yield volume
    torch.cuda.empty_cache()


@pytest.mark.slow
def test_kernels_match_cpu_in_interpreter(tmp_path):
    assert_cases_pass_in_subprocess("interpret", CASES, tmp_path / "tracebacks.json")


@pytest.mark.slow
def test_kernels_compile_for_sm_80_and_sm_90(tmp_path):
    assert_cases_pass_in_subprocess("compile", COMPILED_CASES, tmp_path / "tracebacks.json")


@pytest.mark.cuda
@pytest.mark.parametrize("name", CASES)
def test_kernel_matches_cpu_on_cuda(name):
    assert_case_matches(name, CUDA)


@pytest.mark.cuda
def test_projector_addresses_more_than_2_31_voxels(large_volume):
    size = large_volume.shape[0]
    projector = TritonProjector(dr.ParallelBeam((size, size)), np.zeros(1), large_volume, 1, CUDA, torch.float32)
    frames = projector.allocate_frames(1)
    indices = torch.zeros(1, dtype=torch.int64, device=CUDA)
    values = 1 + torch.rand(1, size, size, device=CUDA)
    projector.backproject(values, indices, indices, frames)
    for row in 0, size - 1:
        torch.testing.assert_close(frames.interior[:, :, row], values, atol=1e-3, rtol=0)
    torch.testing.assert_close(projector.project(frames, indices, indices), size * values, atol=0, rtol=2e-3)


@pytest.mark.cuda
def test_backprojection_addresses_more_than_2_31_voxels(large_volume):
    output = torch.zeros(large_volume.shape, device=CUDA)
    matrices = torch.zeros(1, 3, 4, device=CUDA)
    matrices[0, 2, 3] = 1
    backproject_with_triton(torch.ones(1, 2, 2, device=CUDA), matrices, large_volume, output)
    assert [float(value) for value in output.aminmax()] == pytest.approx([1, 1])
