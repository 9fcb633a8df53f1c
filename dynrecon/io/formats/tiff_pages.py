"""The pages of one TIFF file, as a lazy stack of frames."""

import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile

from dynrecon.io.stack import FrameStack
from dynrecon.utils.decoder_errors import convert_decoder_errors, create_damaged_file_error
from dynrecon.utils.errors import InputError
from dynrecon.utils.lazy_array import Indices

_FORMAT_NAME = "TIFF"
# The values of the orientation tag. The flips follow the transposition.
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
_ROW_FLIP_ORIENTATIONS = (3, 4, 7, 8)
_COLUMN_FLIP_ORIENTATIONS = (2, 3, 6, 7)


class _PageLayout(NamedTuple):
    header_offset: int
    shape: tuple[int, ...]
    data_offset: int
    raw_type_code: str | None  # None unless the values are stored contiguously and uncompressed


def create_page_stack(path: Path) -> FrameStack:
    """Validate the structure of the file at `path`, and return its frames as its orientation tag displays them."""
    with _open_file(path) as file:
        pages = _create_stored_stack(file, path)
        with convert_decoder_errors(path, _FORMAT_NAME):
            orientation = int(file.pages.first.tags.valueof("Orientation", 1))
    if orientation in _TRANSPOSED_ORIENTATIONS:
        pages = _transpose_frames(pages)
    return pages.flip_axes(orientation in _ROW_FLIP_ORIENTATIONS, orientation in _COLUMN_FLIP_ORIENTATIONS)


def _transpose_frames(pages: FrameStack) -> FrameStack:
    def read_frames(view_indices: Indices, rows: slice) -> np.ndarray:
        return pages.read_frames(view_indices, slice(None)).swapaxes(1, 2)[:, rows]

    view_count, row_count, column_count = pages.shape
    return FrameStack((view_count, column_count, row_count), pages.dtype, read_frames)


def _create_stored_stack(file: tifffile.TiffFile, path: Path) -> FrameStack:
    with convert_decoder_errors(path, _FORMAT_NAME):
        first_page = file.pages.first
        page_layouts = [_read_page_layout(page) for page in file.pages if not _is_thumbnail(page, first_page)]
        frame_shape = (int(first_page.imagelength), int(first_page.imagewidth))
        dtype = np.dtype(first_page.dtype)
        plane_count = int(first_page.samplesperpixel)  # tifffile saves three or four frames as planes of one page
        imagej_metadata = file.imagej_metadata or {}
        imagej_frame_count = int(imagej_metadata.get("images", 1))
    if plane_count > 1 and first_page.planarconfig != tifffile.PLANARCONFIG.SEPARATE:
        raise InputError(f"{path} is in colour. Projections must have one value per pixel, not {plane_count}.")
    _validate_not_truncated(file, path)
    page_shapes = {layout.shape for layout in page_layouts}
    if len(page_shapes) > 1:
        raise InputError(f"{path} has pages of different shapes: {sorted(page_shapes, key=str)}.")
    if len(page_layouts) == 1 and imagej_frame_count > 1:
        # Above 4 GB, ImageJ writes a header for the first page only, and the other frames follow it contiguously.
        shape = (imagej_frame_count, *frame_shape)
        return _create_contiguous_stack(path, dtype.newbyteorder(file.byteorder), first_page.dataoffsets[0], shape)
    if plane_count == 1 and all(layout.raw_type_code == dtype.char for layout in page_layouts):
        data_offsets = [layout.data_offset for layout in page_layouts]
        return _create_raw_stack(path, dtype.newbyteorder(file.byteorder), data_offsets, frame_shape)

    def read_frames(view_indices: Indices, rows: slice) -> np.ndarray:
        row_count = len(range(frame_shape[0])[rows])
        frames = np.empty((len(view_indices), row_count, frame_shape[1]), dtype)
        with _open_file(path) as file:
            for frame, view_index in zip(frames, view_indices.tolist(), strict=True):
                page_index, plane_index = divmod(view_index, plane_count)
                page_offset = page_layouts[page_index].header_offset
                with convert_decoder_errors(path, _FORMAT_NAME):
                    file.filehandle.seek(page_offset)  # faster than traversing the linked list of pages again
                    pixels = tifffile.TiffPage(file, index=page_index).asarray(maxworkers=1)
                if pixels.size != plane_count * frame_shape[0] * frame_shape[1]:
                    cause = f"page {page_index} has shape {pixels.shape}, not {frame_shape}"
                    raise create_damaged_file_error(path, _FORMAT_NAME, cause)
                frame[:] = pixels.reshape(plane_count, *frame_shape)[plane_index, rows]
        return frames

    return FrameStack((len(page_layouts) * plane_count, *frame_shape), dtype, read_frames)


def _read_page_layout(page: Any) -> _PageLayout:
    return _PageLayout(page.offset, page.shape, page.dataoffsets[0], page.dtype.char if page.is_final else None)


def _create_raw_stack(path: Path, dtype: np.dtype, data_offsets: list[int], frame_shape: tuple[int, int]) -> FrameStack:
    """Return pages that need no decoding. Only the requested rows are read."""
    row_count, column_count = frame_shape
    expected_byte_count = path.stat().st_size

    def read_frames(view_indices: Indices, rows: slice) -> np.ndarray:
        start, stop, step = rows.indices(row_count)
        frames = np.empty((len(view_indices), stop - start, column_count), dtype)
        with convert_decoder_errors(path, _FORMAT_NAME), path.open("rb") as file:
            for frame, view_index in zip(frames, view_indices.tolist(), strict=True):
                file.seek(data_offsets[view_index] + start * column_count * dtype.itemsize)
                if file.readinto(frame.data) < frame.nbytes:
                    raise EOFError(f"page {view_index} ends after the end of the file")
            byte_count = file.seek(0, os.SEEK_END)
        if byte_count != expected_byte_count:
            raise InputError(f"{path} changed after loading: it has {byte_count:,} bytes, not {expected_byte_count:,}.")
        return frames[:, ::step].astype(dtype.newbyteorder("="), copy=False)

    return FrameStack((len(data_offsets), *frame_shape), dtype.newbyteorder("="), read_frames)


def _is_thumbnail(page: Any, first_page: tifffile.TiffPage) -> bool:
    return page.shape != first_page.shape and page.is_reduced


def _open_file(path: Path) -> tifffile.TiffFile:
    with convert_decoder_errors(path, _FORMAT_NAME):
        return tifffile.TiffFile(path)


def _create_contiguous_stack(path: Path, dtype: np.dtype, byte_offset: int, shape: tuple[int, ...]) -> FrameStack:
    def map_frames() -> np.ndarray:
        with convert_decoder_errors(path, _FORMAT_NAME):
            return np.memmap(path, dtype, "r", byte_offset, shape)

    return FrameStack.from_opener(lambda: nullcontext(map_frames()))


def _validate_not_truncated(file: tifffile.TiffFile, path: Path) -> None:
    """Reject a broken list of pages and missing strips, both of which tifffile accepts without an error."""
    with convert_decoder_errors(path, _FORMAT_NAME):
        last_page = file.pages[-1]
        strip_offsets = list(map(int, last_page.dataoffsets))
        strip_byte_counts = list(map(int, last_page.databytecounts))
        value_count = int(last_page.size)
        bits_per_value = int(file.pages.first.bitspersample)
        file.filehandle.seek(file.pages.next_page_offset or 0)
        next_page_pointer = file.filehandle.read(file.tiff.offsetsize)
    if not strip_offsets or len(strip_offsets) != len(strip_byte_counts):
        cause = f"its last page has {len(strip_offsets)} strip offsets and {len(strip_byte_counts)} byte counts"
        raise create_damaged_file_error(path, _FORMAT_NAME, cause)
    file_size = file.filehandle.size
    has_null_terminator = next_page_pointer == bytes(file.tiff.offsetsize)
    data_end = max(map(sum, zip(strip_offsets, strip_byte_counts, strict=True)))
    is_uncompressed = last_page.compression == tifffile.COMPRESSION.NONE
    has_missing_values = is_uncompressed and sum(strip_byte_counts) * 8 < value_count * bits_per_value
    if not has_null_terminator or data_end > file_size or has_missing_values:
        raise InputError(f"Cannot read {path}: it is truncated, or its header claims more than {file_size:,} bytes.")
