"""Decorators that compile kernels with numba, and run the parallel ones on torch's thread count."""

import functools
import os
import threading
import types
from collections.abc import Callable
from typing import Any

import numba
import torch

type Kernel = Callable[..., Any]

# Operations may be fused but not reordered: a reordered kernel rounds differently when it is loaded from the cache.
_FAST_MATH_FLAGS = {"contract", "nsz"}

_launch_lock = threading.Lock()  # numba's workqueue threading layer aborts on concurrent launches
_has_inherited_thread_pool = False

compile_inline = numba.njit(inline="always", fastmath=_FAST_MATH_FLAGS, error_model="numpy")


def _compile_kernel(function: Kernel, **extra_options: bool) -> Kernel:
    """Compile `function` on first call, with an on-disk cache if one of numba's cache directories is writable."""
    options = {"nogil": True, "fastmath": _FAST_MATH_FLAGS, "error_model": "numpy", **extra_options}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError as error:
        if "no locator available" not in str(error):
            raise
        # Cache files contain executable code, so a shared temporary directory is not a safe fallback.
        return numba.njit(cache=False, **options)(function)


def compile_serial(function: Kernel) -> Kernel:
    """Compile a single-threaded kernel, which other kernels may call."""
    return _compile_kernel(function)


def compile_leaf(function: Kernel) -> Kernel:
    """Compile a single-threaded kernel that allocates nothing, without the atomic reference counts of its arrays."""
    return _compile_kernel(function, _nrt=False)


def compile_parallel(function: Kernel) -> Kernel:
    """Compile a kernel whose `numba.prange` loops run on `torch.get_num_threads()` threads."""
    parallel_kernel = _compile_kernel(function, parallel=True)

    @functools.wraps(function)
    def launch_kernel(*arguments: Any) -> Any:
        if _has_inherited_thread_pool:
            return _compile_serial_variant(function)(*arguments)
        thread_count = torch.get_num_threads()
        with _launch_lock:
            previous_thread_count = numba.get_num_threads()
            numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))
            try:
                return parallel_kernel(*arguments)
            finally:
                numba.set_num_threads(previous_thread_count)
                if torch.get_num_threads() != thread_count:  # starting numba's pool resets OpenMP's thread count
                    torch.set_num_threads(thread_count)

    return launch_kernel


@functools.cache
def _compile_serial_variant(function: Kernel) -> Kernel:
    """Compile a parallel kernel without threads, under another name: numba's cache key omits the `parallel` flag."""
    variant = types.FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    variant.__qualname__ = f"{function.__qualname__}_serial"
    return compile_serial(variant)


def _disable_inherited_thread_pools() -> None:
    """Make a forked child single-threaded if its parent has started numba's thread pool.

    A child inherits GNU OpenMP's pool state but not its threads. numba's OpenMP layer then terminates the child at
    the first parallel loop, even on one thread, and torch deadlocks at the first one on several threads.
    """
    global _launch_lock, _has_inherited_thread_pool
    _launch_lock = threading.Lock()  # another thread of the parent may have held it
    try:
        numba.threading_layer()
    except ValueError:  # the pool has not been started
        return
    _has_inherited_thread_pool = True
    torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_disable_inherited_thread_pools)
