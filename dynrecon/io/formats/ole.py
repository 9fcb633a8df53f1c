"""The streams of an OLE compound file, and stacks of frames with one stream each."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import olefile
from numpy.typing import NDArray

from dynrecon.io.stack import FrameStack
from dynrecon.utils.decoder_errors import convert_decoder_errors, create_damaged_file_error
from dynrecon.utils.errors import InputError
from dynrecon.utils.lazy_array import Indices


@contextmanager
def open_file(path: Path, format_name: str) -> Iterator[OleFile]:
    with convert_decoder_errors(path, format_name):
        container = olefile.OleFileIO(str(path))
    with container:
        yield OleFile(container, path.absolute(), format_name)


class OleFile:
    """An open file. A stream is named as "Storage/Stream", in any case."""

    def __init__(self, container: olefile.OleFileIO, path: Path, format_name: str) -> None:
        self._container = container
        self.path = path
        self._format_name = format_name

    def create_error(self, cause: str) -> InputError:
        return create_damaged_file_error(self.path, self._format_name, cause)

    def has_stream(self, name: str) -> bool:
        return self._find_entry(name) is not None

    def _find_entry(self, name: str) -> Any:
        entry = self._container.root
        for part in name.lower().split("/"):
            entry = entry and entry.kids_dict.get(part)
        return entry

    def read_bytes(self, name: str) -> bytes:
        """Return the stream `name`, which is empty if the file has none."""
        if not self.has_stream(name):
            return b""
        with convert_decoder_errors(self.path, self._format_name):
            return self._container.openstream(name).read()

    def read_array(self, name: str, dtype: str, count: int, default: float | None = None) -> NDArray[Any]:
        """Return the first `count` values of the stream `name`, which is required unless there is a `default`."""
        data = self.read_bytes(name)
        if not data and default is not None:
            return np.full(count, default, dtype)
        if len(data) < count * np.dtype(dtype).itemsize:
            raise self.create_error(f"{name} has {len(data)} bytes, too few for {count} values")
        values = np.frombuffer(data, dtype, count)
        if not np.isfinite(values).all():
            raise self.create_error(f"{name} is not finite")
        return values

    def read_integer(self, name: str, default: int | None = None) -> int:
        return int(self.read_array(name, "<u4", 1, default)[0])

    def read_float(self, name: str, default: float | None = None) -> float:
        return float(self.read_array(name, "<f4", 1, default)[0])

    def create_frame_stack(self, names: Sequence[str], frame_shape: tuple[int, int], dtype: np.dtype) -> FrameStack:
        """Return the streams `names` as frames. Reads use byte offsets, since olefile needs seconds to open a scan."""
        row_byte_count = frame_shape[1] * dtype.itemsize
        byte_count = frame_shape[0] * row_byte_count
        for name in names:
            if not self.has_stream(name) or self._find_entry(name).size < byte_count:
                raise self.create_error(f"{name} is missing, or has fewer than {byte_count:,} bytes")
        if byte_count < self._container.minisectorcutoff:  # small streams are packed into one, and have no sectors
            arrays = [self.read_array(name, dtype.str, math.prod(frame_shape)).reshape(frame_shape) for name in names]
            return FrameStack.from_array("The frames", arrays)
        extents = [self._find_extents(name, byte_count) for name in names]
        path = self.path
        format_name = self._format_name

        def read_frames(view_indices: Indices, rows: slice) -> NDArray[Any]:
            row_indices = range(frame_shape[0])[rows]
            frames = np.empty((len(view_indices), len(row_indices), frame_shape[1]), dtype)
            with convert_decoder_errors(path, format_name):
                file = path.open("rb")
            with file:
                for frame, view_index in zip(frames, view_indices, strict=True):
                    buffer = frame.reshape(-1).view(np.uint8)
                    for offset, chunk in _split_buffer(buffer, row_indices.start * row_byte_count, extents[view_index]):
                        file.seek(offset)
                        if file.readinto(chunk.data) != len(chunk):
                            raise create_damaged_file_error(path, format_name, f"{names[view_index]} is truncated")
            return frames

        return FrameStack((len(names), *frame_shape), dtype, read_frames, paths=(path,))

    @cached_property
    def _extent_end_sectors(self) -> Indices:
        """The sectors whose stream does not continue in the next sector, followed by the file's last sector."""
        next_sectors = np.asarray(self._container.fat)
        is_end = next_sectors != np.arange(1, len(next_sectors) + 1, dtype=next_sectors.dtype)
        is_end[-1:] = True
        return np.flatnonzero(is_end)

    def _find_extents(self, name: str, byte_count: int) -> Indices:
        """Return the file offset and the length in bytes of each contiguous part of a stream, shaped (parts, 2)."""
        sector_size = self._container.sectorsize
        sector = self._find_entry(name).isectStart
        extents = []
        while byte_count > 0:
            if sector >= len(self._container.fat):
                raise self.create_error(f"{name} is truncated")
            end_sector = self._extent_end_sectors[self._extent_end_sectors.searchsorted(sector)]
            length = (end_sector + 1 - sector) * sector_size
            extents.append(((sector + 1) * sector_size, length))  # the header takes the first sector
            byte_count -= length
            sector = self._container.fat[end_sector]
        return np.array(extents)


def _split_buffer(buffer: NDArray[Any], start: int, extents: Indices) -> Iterator[tuple[int, NDArray[Any]]]:
    """Yield a file offset and a chunk of `buffer` for each extent that it overlaps, from byte `start` of the stream."""
    for offset, length in extents.tolist():
        skipped_byte_count = min(start, length)
        start -= skipped_byte_count
        chunk = buffer[: length - skipped_byte_count]
        buffer = buffer[len(chunk) :]
        if len(chunk):
            yield offset + skipped_byte_count, chunk
