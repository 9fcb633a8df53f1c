"""The frames of EDF files, as a lazy stack. fabio parses the headers, once."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from dynrecon.io.formats.scanner_settings import parse_number
from dynrecon.io.stack import FrameStack
from dynrecon.utils.decoder_errors import convert_decoder_errors, create_damaged_file_error
from dynrecon.utils.errors import InputError
from dynrecon.utils.lazy_array import Indices

_FORMAT_NAME = "EDF"


class Frame(NamedTuple):
    path: Path
    byte_offset: int
    shape: tuple[int, int]
    dtype: np.dtype  # in the file's byte order
    time: float | None  # the Unix time at which it was written


def list_frames(path: Path) -> list[Frame]:
    from fabio.edfimage import EdfImage  # takes 0.1 s, which other formats do not need

    with convert_decoder_errors(path, _FORMAT_NAME), EdfImage() as image:
        image.read(str(path))
        is_truncated = image.incomplete_file
        layouts = [(frame.header, frame.start, frame.blobsize, frame.shape, frame.dtype) for frame in image.frames()]
    frames = []
    for raw_header, byte_offset, byte_count, shape, dtype in layouts:
        header = {key.lower(): value for key, value in raw_header.items()}
        if not header.get("compression", "none").lower().startswith("no") or "edf_binaryfilename" in header:
            raise InputError(f"{path} is compressed, or refers to an external file. Save it as uncompressed EDF.")
        if is_truncated or len(shape) != 2 or byte_count < shape[0] * shape[1] * dtype.itemsize:
            raise create_damaged_file_error(path, _FORMAT_NAME, f"a frame of shape {shape} is truncated or not 2D")
        dtype = dtype.newbyteorder(">" if header.get("byteorder") == "HighByteFirst" else "<")
        time = parse_number(header["time_of_day"], "time_of_day", path) if "time_of_day" in header else None
        frames.append(Frame(path.absolute(), byte_offset, shape, dtype, time))
    return frames


def create_frame_stack(frames: list[Frame]) -> FrameStack:
    row_count, column_count = shape = frames[0].shape
    for frame in frames:
        if frame.shape != shape:
            raise InputError(f"{frame.path} has a frame of shape {frame.shape}, but {frames[0].path.name} has {shape}.")
    dtype = np.result_type(*{frame.dtype.newbyteorder("=") for frame in frames})

    def read_frames(view_indices: Indices, rows: slice) -> np.ndarray:
        row_indices = range(row_count)[rows]
        chunk = np.empty((len(view_indices), len(row_indices), column_count), dtype)
        for image, view_index in zip(chunk, view_indices, strict=True):
            frame = frames[view_index]
            byte_offset = frame.byte_offset + row_indices.start * column_count * frame.dtype.itemsize
            with convert_decoder_errors(frame.path, _FORMAT_NAME):
                image[:] = np.fromfile(frame.path, frame.dtype, image.size, offset=byte_offset).reshape(image.shape)
        return chunk

    paths = tuple(dict.fromkeys(frame.path for frame in frames))
    return FrameStack((len(frames), *shape), dtype, read_frames, paths=paths)
