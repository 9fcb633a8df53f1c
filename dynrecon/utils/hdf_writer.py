"""Writing HDF5 files whose metadata and data have checksums, and that close cleanly after a failed write."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import DTypeLike, NDArray

_FILE_FORMAT_VERSION = "v110"  # the first HDF5 format in which the chunk index has checksums
_MAX_CHUNK_BYTES = 1 << 16


class _ErrorDeferringFile(io.FileIO):
    """A file that stores its first write error, and discards the writes after it.

    HDF5 cannot close a file whose writes fail, and then crashes when the interpreter exits.
    """

    write_error: OSError | None = None

    def write(self, data: Any) -> int:
        remaining_data = memoryview(data).cast("B")
        byte_count = len(remaining_data)
        with self._defer_error():
            while remaining_data and self.write_error is None:
                remaining_data = remaining_data[super().write(remaining_data) :]
        return byte_count

    def truncate(self, size: int | None = None) -> int:
        with self._defer_error():
            super().truncate(size)
        return size or 0

    @contextmanager
    def _defer_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.write_error = self.write_error or error

    def raise_write_error(self) -> None:
        if self.write_error is not None:
            raise self.write_error


class HDFWriter:
    """Adds datasets to `file`. HDF5 verifies their checksums in every program that reads them."""

    def __init__(self, file: h5py.File, stream: _ErrorDeferringFile) -> None:
        self.file = file
        self._stream = stream

    def write_dataset(
        self, name: str, shape: tuple[int, ...], dtype: DTypeLike, blocks: Iterable[tuple[Any, NDArray[Any]]]
    ) -> h5py.Dataset:
        """Create the dataset `name`, and fill it from `blocks` of (index expression, values)."""
        dataset = self.file.create_dataset(name, shape, dtype, **_get_layout_options(shape, np.dtype(dtype).itemsize))
        for index, values in blocks:
            dataset[index] = values
            self._stream.raise_write_error()
        return dataset


@contextmanager
def open_writer(path: Path) -> Iterator[HDFWriter]:
    """Create the file `path`. A failed write raises its `OSError`, at the latest on exit."""
    with _ErrorDeferringFile(path, "w+") as stream:
        try:
            with h5py.File(stream, "w", libver=(_FILE_FORMAT_VERSION,) * 2, track_order=True) as file:
                yield HDFWriter(file, stream)
        finally:
            stream.raise_write_error()


def _get_layout_options(shape: tuple[int, ...], item_bytes: int) -> dict[str, Any]:
    if not shape or 0 in shape:  # these cannot have chunks; compact data is covered by the header's checksum
        properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        properties.set_layout(h5py.h5d.COMPACT)
        return {"dcpl": properties}
    # Fletcher-32 accepts a chunk that is overwritten with zeros. Deflate rejects it, and does not compress at level 0.
    filters = {"fletcher32": True, "compression": "gzip", "compression_opts": 0}
    return filters | {"chunks": _get_chunk_shape(shape, max(1, _MAX_CHUNK_BYTES // item_bytes))}


def _get_chunk_shape(shape: tuple[int, ...], max_value_count: int) -> tuple[int, ...]:
    """Return a contiguous block of at most `max_value_count` values, which divides `shape` with little padding."""
    chunk_shape: list[int] = []
    for size in reversed(shape):
        chunk_count = -(-size // max_value_count)
        chunk_shape.insert(0, -(-size // chunk_count))
        max_value_count = max_value_count // size if chunk_count == 1 else 1
    return tuple(chunk_shape)
