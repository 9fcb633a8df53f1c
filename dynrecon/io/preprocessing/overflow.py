"""Recovery of unsigned counts that were stored in a signed integer type."""

import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dynrecon.io.raw import RawScan
from dynrecon.io.stack import FrameStack

_SAMPLE_FRAME_COUNT = 5
_MAX_SAMPLE_GROUP_COUNT = 8


def undo_signed_overflow(raw: RawScan) -> RawScan:
    """Return `raw`, with signed frames reinterpreted as unsigned if their values wrapped around."""
    group_stride = len(raw.flats) // _MAX_SAMPLE_GROUP_COUNT + 1
    stacks = [raw.frames, *(group.frames for group in raw.flats[::group_stride])]
    overflowed_dtypes = {stack.dtype for stack in stacks if _has_overflow(stack)}
    if not overflowed_dtypes:
        return raw
    dtype_names = " and ".join(sorted(map(str, overflowed_dtypes)))
    raw.notes.append(f"The counts overflowed {dtype_names}, so they are read as unsigned.")
    reference_stacks = [group.frames for group in (*raw.flats, *raw.darks)]
    converted = {
        stack: _reinterpret_as_unsigned(stack) if stack.dtype in overflowed_dtypes else stack
        for stack in (raw.frames, *reference_stacks)
    }
    return copy.replace(
        raw,
        frames=converted[raw.frames],
        flats=[group._replace(frames=converted[group.frames]) for group in raw.flats],
        darks=[group._replace(frames=converted[group.frames]) for group in raw.darks],
    )


def _has_overflow(stack: FrameStack) -> bool:
    """Return whether a sample of `stack` has negative values, and is at least as smooth when read as unsigned."""
    if stack.dtype.kind != "i" or stack.dtype.itemsize == 8:
        return False
    for frame_index in np.unique(np.linspace(0, len(stack) - 1, _SAMPLE_FRAME_COUNT).astype(int)):
        frame = stack.read_frames(np.array([frame_index]), slice(None))
        unsigned_frame = frame.view(_get_unsigned_dtype(stack.dtype))
        # A closed shutter can give a frame of small negative values, which are not an overflow.
        has_large_negative_value = frame.min() < np.iinfo(stack.dtype).min // 64
        if has_large_negative_value and _compute_variation(unsigned_frame) <= _compute_variation(frame):
            return True
    return False


def _compute_variation(frames: NDArray[Any]) -> int:
    return np.abs(np.diff(frames.astype(np.int64))).sum()


def _get_unsigned_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"u{dtype.itemsize}")


def _reinterpret_as_unsigned(stack: FrameStack) -> FrameStack:
    dtype = _get_unsigned_dtype(stack.dtype)
    return copy.replace(
        stack, dtype=dtype, read_frames=lambda indices, rows: stack.read_frames(indices, rows).astype(dtype)
    )
