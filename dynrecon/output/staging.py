"""The temporary directory in which an output of several files is completed before it replaces another."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dynrecon.utils import storage


@contextmanager
def create_staging_directory(path: Path) -> Iterator[Path]:
    """Yield a hidden directory beside `path`, and remove it on exit. An `OSError` from the block names `path`."""
    with storage.describe_write_errors(path), tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as directory:
        yield Path(directory)
