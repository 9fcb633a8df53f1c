"""The shifts by which a scanner aligns its views, applied to counts."""

import copy
import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dynrecon.io.raw import RawScan, ReferenceGroup
from dynrecon.io.stack import FrameStack
from dynrecon.scans.geometry import Floats
from dynrecon.utils.errors import InputError
from dynrecon.utils.lazy_array import Indices


def shift_views(raw: RawScan, shifts: Floats) -> FrameStack:
    """Return the frames with the sample's image moved by `shifts`, (views, 2) in rows and columns.

    The flats and darks belong to the detector, and must not move. The transmission is therefore shifted, and then
    converted back to counts. Cells that a shift uncovers are NaN.
    """
    frames = raw.frames
    row_count = frames.shape[1]
    row_margin = math.ceil(np.abs(shifts[:, 0]).max())
    flats = list(raw.flats)
    darks = list(raw.darks)

    @functools.lru_cache(maxsize=1)
    def read_references(start: int, stop: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the dark and the open beam's counts above it, which are NaN in dead cells."""
        dark = _average_references(darks, frames, slice(start, stop), default=0)
        gain = _average_references(flats, frames, slice(start, stop), default=1) - (dark if flats else 0)
        return dark, np.where(gain > 0, gain, np.nan)

    def read_frames(view_indices: Indices, rows: slice) -> NDArray[Any]:
        row_indices = range(row_count)[rows]
        start = max(row_indices.start - row_margin, 0)
        stop = min(row_indices.stop + row_margin, row_count)
        dark, gain = read_references(start, stop)
        stored_frames = frames.read_frames(view_indices, slice(start, stop))
        counts = np.empty(stored_frames.shape, np.float32)
        buffer = np.empty_like(counts[0])
        for frame, stored_frame, shift in zip(counts, stored_frames, shifts[view_indices].tolist(), strict=True):
            np.subtract(stored_frame, dark, out=frame)
            frame /= gain
            _shift_rows(frame, shift[0], buffer)
            _shift_rows(buffer.T, shift[1], frame.T)
            frame *= gain
            frame += dark
        return counts[:, row_indices.start - start : row_indices.stop - start]

    return copy.replace(frames, dtype=np.dtype(np.float32), read_frames=read_frames)


def _average_references(groups: list[ReferenceGroup], frames: FrameStack, rows: slice, default: float) -> NDArray[Any]:
    stacks = [group.frames for group in groups]
    if not stacks:
        return np.array(default, np.float32)
    for stack in stacks:
        if stack.shape[1:] != frames.shape[1:]:
            raise InputError(f"The flats or darks have shape {stack.shape[1:]}, not {frames.shape[1:]}.")
    chunks = (stack.read_frames(indices, rows) for stack in stacks for indices in stack.get_chunk_indices(rows))
    total = sum(chunk.sum(0, dtype=np.float64) for chunk in chunks)
    return np.asarray(total / sum(map(len, stacks)), np.float32)


def _shift_rows(image: NDArray[Any], shift: float, output: NDArray[Any]) -> None:
    """Write `image` to `output`, moved towards higher rows with linear interpolation."""
    lower_shift = math.floor(shift)
    upper_shift = math.ceil(shift)
    start = max(upper_shift, 0)
    stop = max(len(image) + min(lower_shift, 0), 0)
    output[:start] = np.nan
    output[stop:] = np.nan
    if start >= stop:
        return
    lower = image[start - lower_shift : stop - lower_shift]
    upper = image[start - upper_shift : stop - upper_shift]
    interior = output[start:stop]
    np.subtract(upper, lower, out=interior)
    interior *= shift - lower_shift
    interior += lower
