"""Process-level setup for a reconstruction: the torchrun process group, and signal handling."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from dynrecon.cli import console

if TYPE_CHECKING:
    from dynrecon.utils.distributed import Ranks


def _is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


@contextmanager
def join_process_group(device: str | None) -> Iterator[tuple[Ranks, str | None]]:
    """Join torchrun's process group, if torchrun started this process. Yield the ranks and this rank's device.

    If `device` is None or "cuda", each rank uses the GPU whose index is `LOCAL_RANK`.
    """
    import torch
    from torch import distributed

    from dynrecon.utils import memory
    from dynrecon.utils.distributed import Ranks

    if not _is_under_torchrun():
        yield Ranks(), device
        return
    has_gpu_per_rank = device in (None, "cuda") and torch.cuda.is_available()
    if has_gpu_per_rank:
        device = f"cuda:{os.environ['LOCAL_RANK']}"
    local_device = memory.resolve_device(device)
    if local_device.type == "cuda":
        # Collectives, streams and CUDA graphs use the current device, which is cuda:0 by default on every rank.
        torch.cuda.set_device(local_device)
    # With an explicit device index, a node's ranks share one GPU, which NCCL does not support.
    distributed.init_process_group("cpu:gloo,cuda:nccl" if has_gpu_per_rank else "gloo")
    try:
        yield Ranks.from_process_group(), device
    finally:
        distributed.destroy_process_group()


@contextmanager
def defer_interrupt() -> Iterator[Callable[[], bool]]:
    """Yield a function that returns True after SIGINT or SIGTERM. A further Ctrl-C raises `KeyboardInterrupt`.

    Other repeated signals are ignored, because schedulers and torchrun send one request to stop more than once.
    """
    interrupt_event = threading.Event()

    def handle_signal(signal_number: int, _: object) -> None:
        if not interrupt_event.is_set():
            interrupt_event.set()
            console.print_message("Interrupted: saving the partial result.")
        elif signal_number == signal.SIGINT and not _is_under_torchrun():
            raise KeyboardInterrupt

    previous_handlers = {
        signal_number: signal.signal(signal_number, handle_signal) for signal_number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield interrupt_event.is_set
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
