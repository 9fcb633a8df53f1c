"""Exclusive use of an output path, among the processes that share its file system."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from dynrecon.utils.errors import InputError


@contextmanager
def lock_output_path(path: str | os.PathLike[str]) -> Iterator[None]:
    """Hold the lock of `path`, or raise `InputError` if another run holds it. A process that dies releases it."""
    target_path = Path(path).resolve()
    lock_path = target_path.with_name(f".{target_path.name}.lock")
    lock = filelock.FileLock(lock_path, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"Another run is writing {path}. Wait until it ends, or choose another path.") from None
    try:
        yield
    finally:
        # Unlinking before the release is safe, because filelock rejects a lock on an unlinked file.
        with suppress(OSError):
            lock_path.unlink()
        lock.release()
