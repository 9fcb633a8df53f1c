"""The exceptions and warnings of dynrecon."""

import re

# How torch, CUDA, C++, the dynamic loader and `threading` report a failed allocation. None raises `MemoryError`.
_OUT_OF_MEMORY_PATTERN = re.compile(
    "(can't|cannot) allocate memory|out of memory|bad_alloc|failed to map segment|cannot map zero-fill"
    "|can't start new thread",
    re.IGNORECASE,
)


class InputError(ValueError):
    """An input is invalid. The message names the cause and how to correct it."""


class FitWarning(UserWarning):
    """The residual is far above the scan's noise level, which usually indicates an incorrect geometry."""


class DivergenceError(RuntimeError):
    """The solver produced NaN or infinite values, or a residual far above that of a zero image."""


class ScanWarning(UserWarning):
    """The projections are inconsistent with the scan's geometry. The message names the correction."""


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether `error`, or an exception that caused it, reports a failed allocation."""
    if error is None:
        return False
    has_matching_message = _OUT_OF_MEMORY_PATTERN.search(str(error)) is not None
    return isinstance(error, MemoryError) or has_matching_message or is_out_of_memory(error.__cause__)


def format_option_name(name: str) -> str:
    """Format the option `name` as both a command-line flag and a Python keyword argument."""
    return f"--{name.replace('_', '-')} ({name}=)"
