"""The decision whether a GPU feature is used: it must first reproduce the CPU's result on a tiny problem."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

_MAX_RELATIVE_ERROR = 1e-3

_synchronising_operations: ContextVar[set[str] | None] = ContextVar("synchronising_operations", default=None)


class DeviceCheck(NamedTuple):
    """A test of one GPU feature. `feature_name` and `fallback_description` are for the warning if it fails."""

    feature_name: str
    fallback_description: str
    run: Callable[..., Sequence[tuple[Tensor, Tensor]]]  # (device, *variant) -> pairs of its result and the CPU's


def make_test_values(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Return reproducible values in [0, 1) on the CPU, without using torch's global generator."""
    return torch.rand(shape, generator=torch.Generator().manual_seed(0), dtype=dtype, device="cpu")


@functools.cache
def passes_device_check(check: DeviceCheck, device: torch.device, *variant: Hashable) -> bool:
    """Return whether `device` is a GPU on which the feature works. If it fails there, warn with the cause.

    `variant` is passed to `check.run`, and selects the specialisation of a kernel, so that no unused one is compiled.
    Each check runs once in a process for each device and variant.
    """
    if device.type != "cuda":
        return False
    cause = find_check_failure(check, device, *variant)
    if cause is not None:
        message = f"{check.feature_name} cannot be used on {device}: {cause}. {check.fallback_description}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return cause is None


def find_check_failure(check: DeviceCheck, device: torch.device, *variant: Hashable) -> str | None:
    """Run `check`, and return the cause of its failure, or None if it passes."""
    try:
        with torch.inference_mode(False):  # the CPU's reference may need autograd
            errors = [_compute_relative_error(*pair) for pair in check.run(device, *variant)]
    except torch.OutOfMemoryError:  # says nothing about the feature, so it must not be cached
        raise
    except Exception as error:  # Triton, its C compiler and the driver have no common exception class
        if isinstance(error, ModuleNotFoundError) and error.name == "triton":
            return "Triton is not installed"
        return f"it raised {type(error).__name__} ({' '.join(str(error).split())})"
    for relative_error in errors:
        if not relative_error <= _MAX_RELATIVE_ERROR:  # includes NaN
            return f"its relative error against the CPU is {relative_error:.2g}, above {_MAX_RELATIVE_ERROR:g}"
    return None


def report_synchronisation(operation_name: str) -> None:
    """Declare that the running operation, such as a fallback, waits for the device. A CUDA graph cannot capture it."""
    if (operation_names := _synchronising_operations.get()) is not None:
        operation_names.add(operation_name)


@contextlib.contextmanager
def record_synchronisations(operation_names: set[str]) -> Iterator[None]:
    """Add to `operation_names` each name that is passed to `report_synchronisation` in the block."""
    token = _synchronising_operations.set(operation_names)
    try:
        yield
    finally:
        _synchronising_operations.reset(token)


def _compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.detach().cpu() - expected.detach()).norm() / expected.detach().norm())
