"""Replay of a solver step as a CUDA graph, so that its many small kernels need one launch."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from dynrecon.utils.device_check import DeviceCheck, make_test_values, passes_device_check, record_synchronisations

type Tensors = dict[str, Tensor]

_WARM_UP_CALL_COUNT = 3  # capture requires some earlier calls on a side stream


def _get_shapes(tensors: Tensors) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}


class _GraphRunner:
    """Captures `function` after some warm-up calls, and replays it from then on."""

    def __init__(self, function: Callable[[Tensors], Tensors], device: torch.device) -> None:
        self.function = function
        self.device = device
        self.call_count = 0
        self.graph: torch.cuda.CUDAGraph | None = None
        self.inputs: Tensors = {}
        self.outputs: Tensors = {}
        self.synchronising_operations: set[str] = set()

    def __call__(self, batch: Tensors) -> Tensors:
        if self.synchronising_operations:
            return self.function(batch)
        self.call_count += 1
        with torch.cuda.device(self.device):
            if self.call_count <= _WARM_UP_CALL_COUNT:
                return self._call_on_side_stream(batch)
            if self.graph is None or _get_shapes(batch) != _get_shapes(self.inputs):
                self.inputs = {name: value.clone() for name, value in batch.items()}
                self.graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(self.graph):
                    self.outputs = self.function(self.inputs)
            if batch:  # `_foreach_copy_` rejects empty lists
                torch._foreach_copy_([self.inputs[name] for name in batch], list(batch.values()))
            self.graph.replay()
            return self.outputs

    def _call_on_side_stream(self, batch: Tensors) -> Tensors:
        side_stream = torch.cuda.Stream()
        side_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side_stream), record_synchronisations(self.synchronising_operations):
            outputs = self.function(batch)
        torch.cuda.current_stream().wait_stream(side_stream)
        return outputs


def _run_replay_check(device: torch.device) -> list[tuple[Tensor, Tensor]]:
    """Take a few gradient steps, whose result depends on each step's input and on the state that it updates."""
    inputs = make_test_values((_WARM_UP_CALL_COUNT + 3, 4, 5), torch.float32)
    expected = make_test_values((5,), torch.float32)
    actual = expected.to(device, copy=True)

    @torch.enable_grad()
    def take_step(state: Tensor, batch: Tensors) -> Tensors:
        parameters = state.detach().requires_grad_()
        loss = (batch["input"] * parameters).sin().sum()
        state.sub_(torch.autograd.grad(loss, parameters)[0], alpha=0.1)
        return {"loss": loss.detach()}

    runner = _GraphRunner(functools.partial(take_step, actual), device)
    losses = [
        (runner({"input": values.to(device)})["loss"].clone(), take_step(expected, {"input": values})["loss"])
        for values in inputs
    ]
    return [*losses, (actual, expected)]


REPLAY_CHECK = DeviceCheck("CUDA graph replay", "Steps run without graphs, which is slower.", _run_replay_check)


class GraphedFunction:
    """Calls `function`, which must update its state in place. The graph is recaptured when an input changes shape.

    It is called directly if graph replay does not work on `device`, or if it uses a fallback that waits for the device.
    """

    def __init__(self, function: Callable[[Tensors], Tensors], device: torch.device) -> None:
        self._call = _GraphRunner(function, device) if passes_device_check(REPLAY_CHECK, device) else function

    def __call__(self, batch: Tensors) -> Tensors:
        return self._call(batch)
