"""A user's `nn.Module` as a coordinate network: its construction, its validation and its calling convention."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from dynrecon.utils.errors import InputError

type NetworkFactory = Callable[[int, int], nn.Module]

_PROBE_POINT_COUNT = 17  # differs from every input and output count, so that a transposed output is detected


@contextlib.contextmanager
def isolate_random_state(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's default generators for the CPU and for `device`, and restore their states on exit."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        generators.append(torch.cuda.default_generators[index])
    states = [generator.get_state() for generator in generators]
    try:
        for generator in generators:
            generator.manual_seed(seed)
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


class CustomNetwork(nn.Module):
    """Calls `module` on (n, input_count) points in the dtype of its parameters, and returns the dtype of the input."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        tensors = itertools.chain(module.parameters(), module.buffers())
        real_dtypes = (tensor.dtype for tensor in tensors if tensor.is_floating_point())
        self.input_dtype = next(real_dtypes, torch.float32)

    def forward(self, x: Tensor) -> Tensor:
        output = self.module(x.reshape(-1, x.shape[-1]).to(self.input_dtype, copy=True))  # it may write to its input
        return output.to(x.dtype).reshape(*x.shape[:-1], output.shape[-1])


def build_custom_network(
    option_name: str, factory: NetworkFactory, input_count: int, output_count: int, device: torch.device
) -> tuple[CustomNetwork, Tensor]:
    """Return a validated copy of the factory's module, and its outputs at fixed points, which identify it.

    The factory and the module may use torch's default generators, so call this within `isolate_random_state`.
    """
    call = f"{option_name}({input_count}, {output_count})"
    with _convert_errors(call):
        module = factory(input_count, output_count)
    if not isinstance(module, nn.Module):
        raise InputError(f"{call} must return a torch.nn.Module, not {type(module).__name__}.")
    with _convert_errors(f"Copying the module from {call}"):
        network = CustomNetwork(copy.deepcopy(module)).to(device).eval()
    generator = torch.Generator().manual_seed(0)
    points = torch.rand(_PROBE_POINT_COUNT, input_count, generator=generator, dtype=torch.float32)
    description = f"For points of shape {tuple(points.shape)}, the module from {call}"
    with _convert_errors(description):
        output = network.module(points.to(device, network.input_dtype))
    expected_shape = _PROBE_POINT_COUNT, output_count
    if not isinstance(output, Tensor) or output.shape != expected_shape:
        actual = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
        raise InputError(f"{description} must return a tensor of shape {expected_shape}, but it returned {actual}.")
    if not output.is_floating_point() or not output.isfinite().all():
        raise InputError(f"{description} must return finite real floating-point values.")
    if not output.requires_grad and any(parameter.requires_grad for parameter in network.parameters()):
        raise InputError(f"{description} returned a tensor with no gradient. Compute it with torch's functions.")
    with _convert_errors(f"Copying the module from {call}"):  # a result holds a copy that is taken after training
        copy.deepcopy(network)
    return network.train(), output.detach().float()


@contextlib.contextmanager
def _convert_errors(description: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(f"{description} raised {type(error).__name__}: {error}") from error
