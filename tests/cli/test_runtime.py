import signal
from unittest.mock import Mock, call

import pytest
import torch

from dynrecon.cli import runtime
from dynrecon.utils import memory
from dynrecon.utils.distributed import Ranks


@pytest.fixture
def torch_mock(monkeypatch):
    """A mock of CUDA and the process group, for local rank 2 of 4 under torchrun. It records the order of calls."""
    mock = Mock()
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
    monkeypatch.setenv("LOCAL_RANK", "2")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", mock.set_device)
    monkeypatch.setattr(torch.distributed, "init_process_group", mock.init_process_group)
    monkeypatch.setattr(torch.distributed, "destroy_process_group", mock.destroy_process_group)
    monkeypatch.setattr(memory, "resolve_device", torch.device)
    monkeypatch.setattr(Ranks, "from_process_group", lambda: Ranks(2, 4))
    return mock


@pytest.mark.parametrize(
    ("device", "expected_device", "expected_backend"),
    [(None, "cuda:2", "cpu:gloo,cuda:nccl"), ("cuda", "cuda:2", "cpu:gloo,cuda:nccl"), ("cuda:1", "cuda:1", "gloo")],
)
def test_gpu_rank_sets_current_device_before_joining_group(torch_mock, device, expected_device, expected_backend):
    with runtime.join_process_group(device) as (_, actual_device):
        assert actual_device == expected_device
    assert torch_mock.mock_calls == [
        call.set_device(torch.device(expected_device)),
        call.init_process_group(expected_backend),
        call.destroy_process_group(),
    ]


def test_cpu_rank_sets_no_cuda_device(torch_mock):
    with runtime.join_process_group("cpu") as (_, actual_device):
        assert actual_device == "cpu"
    assert torch_mock.mock_calls == [call.init_process_group("gloo"), call.destroy_process_group()]


def test_second_ctrl_c_aborts_and_handlers_are_restored():
    previous_handler = signal.getsignal(signal.SIGINT)
    with runtime.defer_interrupt() as is_interrupted:
        assert not is_interrupted()
        signal.raise_signal(signal.SIGINT)
        assert is_interrupted()
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    assert signal.getsignal(signal.SIGINT) == previous_handler


@pytest.mark.parametrize(("signal_number", "is_torchrun"), [(signal.SIGTERM, False), (signal.SIGINT, True)])
def test_repeated_signal_is_deferred(monkeypatch, capsys, signal_number, is_torchrun):
    if is_torchrun:
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
    with runtime.defer_interrupt() as is_interrupted:
        for _ in range(3):
            signal.raise_signal(signal_number)
        assert is_interrupted()
    assert capsys.readouterr().err.count("Interrupted") == 1
