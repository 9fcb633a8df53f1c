import contextlib
import sys
from unittest import mock

import numpy as np
import pytest
import torch

import dynrecon as dr
from dynrecon.projection import frame_projector, voxel_backprojection
from dynrecon.solvers import cuda_graph
from dynrecon.utils.device_check import DeviceCheck, find_check_failure, passes_device_check

CPU = torch.device("cpu")
CUDA = torch.device("cuda", 0)
VALUES = torch.arange(1.0, 5.0)


@pytest.fixture(autouse=True)
def clear_check_cache():
    passes_device_check.cache_clear()
    yield
    passes_device_check.cache_clear()


def create_check(**mock_options):
    return DeviceCheck("The kernel", "The CPU is used.", mock.Mock(**mock_options))


def test_check_runs_once_for_each_gpu_and_variant_and_never_on_cpu():
    check = create_check(return_value=[(VALUES * (1 + 1e-5), VALUES)])
    calls = [(CUDA, 2), (CUDA, 3), (torch.device("cuda", 1), 2)]
    assert all(passes_device_check(check, *arguments) for arguments in 2 * calls)
    assert not passes_device_check(check, CPU, 2)
    assert [call.args for call in check.run.call_args_list] == calls


@pytest.mark.parametrize(
    ("mock_options", "cause"),
    [
        ({"return_value": [(VALUES, VALUES), (VALUES * 1.01, VALUES)]}, "relative error against the CPU is 0.01,"),
        ({"return_value": [(VALUES * torch.nan, VALUES)]}, "relative error against the CPU is nan"),
        ({"side_effect": RuntimeError("No C compiler.\nSet CC")}, r"RuntimeError \(No C compiler. Set CC\)"),
    ],
)
def test_failed_check_warns_once_with_cause(mock_options, cause):
    check = create_check(**mock_options)
    with pytest.warns(RuntimeWarning, match=f"The kernel cannot be used on cuda:0: .*{cause}.* The CPU is used."):
        assert not passes_device_check(check, CUDA)
    assert not passes_device_check(check, CUDA)


def test_out_of_memory_error_is_raised_and_not_cached():
    check = create_check(side_effect=[torch.OutOfMemoryError(), [(VALUES, VALUES)]])
    with pytest.raises(torch.OutOfMemoryError):
        passes_device_check(check, CUDA)
    assert passes_device_check(check, CUDA)


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("check", "variant"),
    [
        (frame_projector.PROJECTOR_CHECK, (3, True, torch.float32)),
        (voxel_backprojection.BACKPROJECTION_CHECK, (2, torch.float32)),
    ],
)
def test_check_reports_missing_triton(monkeypatch, check, variant, grad_mode):
    monkeypatch.setitem(sys.modules, "triton", None)
    for name in "joseph", "voxel_backprojection":
        monkeypatch.delitem(sys.modules, f"dynrecon.kernels.gpu.{name}", raising=False)
    with grad_mode():
        assert find_check_failure(check, CPU, *variant) == "Triton is not installed"


def test_projector_class_follows_check(monkeypatch):
    arguments = dr.FanBeam(7, 0.5, 3.0, 2.0), np.zeros(1), dr.Volume((4, 5), 0.4), 1, CUDA, torch.float32
    passing_check = create_check(return_value=[(VALUES, VALUES)])
    monkeypatch.setattr(frame_projector, "PROJECTOR_CHECK", passing_check)
    assert type(frame_projector.create_frame_projector(*arguments)) is frame_projector.TritonProjector
    passing_check.run.assert_called_once_with(CUDA, 2, True, torch.float32)
    monkeypatch.setattr(frame_projector, "PROJECTOR_CHECK", create_check(return_value=[(-VALUES, VALUES)]))
    with pytest.warns(RuntimeWarning):
        assert type(frame_projector.create_frame_projector(*arguments)) is frame_projector.TracedProjector


@pytest.mark.parametrize("is_passing", [True, False])
def test_backprojection_follows_check(monkeypatch, is_passing):
    check = create_check(return_value=[(VALUES * is_passing, VALUES)])
    monkeypatch.setattr(voxel_backprojection, "BACKPROJECTION_CHECK", check)
    implementations = mock.Mock()
    for name in "backproject_with_triton", "backproject_reference":
        monkeypatch.setattr(voxel_backprojection, name, getattr(implementations, name))
    with contextlib.nullcontext() if is_passing else pytest.warns(RuntimeWarning):
        voxel_backprojection.backproject_voxels(mock.Mock(device=CUDA), VALUES, dr.Volume((4, 5)))
    assert implementations.backproject_with_triton.called == is_passing
    assert implementations.backproject_reference.called != is_passing


def test_graphed_function_calls_function_directly_if_check_fails(monkeypatch):
    monkeypatch.setattr(cuda_graph, "REPLAY_CHECK", create_check(side_effect=RuntimeError("capture failed")))
    with pytest.warns(RuntimeWarning, match="capture failed"):
        function = cuda_graph.GraphedFunction(lambda batch: {"output": 2 * batch["input"]}, CUDA)
    assert [function({"input": value})["output"] for value in torch.arange(6)] == [0, 2, 4, 6, 8, 10]


@pytest.mark.parametrize("uses_traced_projector", [False, True])
def test_function_is_captured_unless_it_uses_traced_projector(monkeypatch, uses_traced_projector):
    cuda = mock.MagicMock()
    for name in "device", "Stream", "stream", "current_stream", "CUDAGraph", "graph":
        monkeypatch.setattr(torch.cuda, name, getattr(cuda, name))
    monkeypatch.setattr(cuda_graph, "REPLAY_CHECK", create_check(return_value=[(VALUES, VALUES)]))
    projector = dr.Projector(dr.ParallelBeam(4), [0.0], dr.Volume((1, 4)))
    take_step = mock.Mock(side_effect=lambda batch: {"views": projector(VALUES[None])} if uses_traced_projector else {})
    function = cuda_graph.GraphedFunction(take_step, CUDA)
    for _ in range(8):
        function({})
    assert take_step.call_count == (8 if uses_traced_projector else 4)
    assert cuda.CUDAGraph().replay.call_count == (0 if uses_traced_projector else 5)


def test_replay_check_passes_for_direct_calls_and_fails_for_stale_inputs(monkeypatch):
    def create_stale_runner(function, device):
        batches = []

        def run_step(batch):
            batches.append(batch)
            return function(batches[min(len(batches) - 1, cuda_graph._WARM_UP_CALL_COUNT)])

        return run_step

    monkeypatch.setattr(cuda_graph, "_GraphRunner", lambda function, device: function)
    assert find_check_failure(cuda_graph.REPLAY_CHECK, CPU) is None
    monkeypatch.setattr(cuda_graph, "_GraphRunner", create_stale_runner)
    assert "relative error" in find_check_failure(cuda_graph.REPLAY_CHECK, CPU)
