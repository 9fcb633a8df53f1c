"""Lazily read stacks of frames, and the limits on their size."""

import copy
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dynrecon.utils.chunks import find_contiguous_ranges, split_into_chunks
from dynrecon.utils.errors import InputError, format_option_name
from dynrecon.utils.lazy_array import READ_CHUNK_SIZE, Indices
from dynrecon.utils.validation import validate_real_array

MAX_VIEW_COUNT = 1 << 20
MAX_VALUE_COUNT = 1 << 36
_MAX_CELLS_PER_AXIS = 1 << 14
_AXIS_LABELS = ("time", "theta", "y", "x")
_DEFAULT_AXES_BY_NDIM = {2: ("theta", "x"), 3: ("theta", "y", "x"), 4: _AXIS_LABELS}

type Axes = str | Sequence[str] | None


@dataclass(frozen=True)
class FrameStack:
    """An array of shape (views, rows, columns). `read_frames(view_indices, rows)` returns a slice of those views."""

    shape: tuple[int, int, int]
    dtype: np.dtype
    read_frames: Callable[[Indices, slice], NDArray[Any]]
    time_step_count: int = 1  # the length of the file's time axis, along which the angles repeat
    paths: tuple[Path, ...] = ()  # the files that contain the frames

    def __post_init__(self) -> None:
        if self.dtype.kind not in "biuf":
            raise InputError(f"The frames must contain real numbers, not {self.dtype}.")
        if min(self.shape) <= 0:
            raise InputError(f"The scan is empty: its frames have shape {self.shape}.")
        if self.shape[0] > MAX_VIEW_COUNT or max(self.shape[1:]) > _MAX_CELLS_PER_AXIS:
            raise InputError(
                f"The file claims frames of shape {self.shape}, above the limits of {MAX_VIEW_COUNT:,} views and "
                f"{_MAX_CELLS_PER_AXIS:,} cells per axis. Its header may be damaged."
            )

    def __len__(self) -> int:
        return self.shape[0]

    def select_views(self, view_indices: Indices) -> FrameStack:
        """Return a lazy stack of the views at `view_indices`."""

        def read_frames(chunk_indices: Indices, rows: slice) -> NDArray[Any]:
            return self.read_frames(view_indices[chunk_indices], rows)

        return copy.replace(
            self, shape=(len(view_indices), *self.shape[1:]), read_frames=read_frames, time_step_count=1
        )

    def flip_axes(self, flip_rows: bool, flip_columns: bool) -> FrameStack:
        """Return a lazy stack whose rows, columns or both are in reverse order."""
        if not flip_rows and not flip_columns:
            return self
        row_count = self.shape[1]

        def read_frames(view_indices: Indices, rows: slice) -> NDArray[Any]:
            if flip_rows:
                start, stop, _ = rows.indices(row_count)
                rows = slice(row_count - stop, row_count - start)
            return self.read_frames(view_indices, rows)[:, :: -1 if flip_rows else 1, :: -1 if flip_columns else 1]

        return copy.replace(self, read_frames=read_frames)

    def get_chunk_indices(self, rows: slice) -> list[Indices]:
        """Return all view indices, in chunks whose `rows` contain about `READ_CHUNK_SIZE` values."""
        view_count, row_count, column_count = self.shape
        view_shape = (len(range(row_count)[rows]), column_count)
        return split_into_chunks(np.arange(view_count), view_shape, READ_CHUNK_SIZE)

    @classmethod
    def from_opener(
        cls, open_array: Callable[[], AbstractContextManager[Any]], axes: Axes = None, path: Path | None = None
    ) -> FrameStack:
        """Wrap the array that `open_array` yields. Each read reopens it, so that no file handle stays open."""
        with open_array() as array:
            shape = tuple(array.shape)
            dtype = np.dtype(array.dtype).newbyteorder("=")
        labels = parse_axes(axes, shape)
        sizes = dict.fromkeys(_AXIS_LABELS, 1) | dict(zip(labels, shape, strict=True))
        axis_order = np.argsort([_AXIS_LABELS.index(label) for label in labels])
        views_per_step = sizes["theta"]

        def read_frames(view_indices: Indices, rows: slice) -> NDArray[Any]:
            row_count = len(range(sizes["y"])[rows])
            frames = np.empty((len(view_indices), row_count, sizes["x"]), dtype)
            stop = 0
            with open_array() as array:
                if tuple(array.shape) != shape:
                    raise InputError(f"The scan's file changed after loading: its shape is {array.shape}, not {shape}.")
                for view_range in find_contiguous_ranges(view_indices, period=views_per_step):
                    start = stop
                    stop += len(view_range)
                    step_index, angle_index = divmod(view_range.start, views_per_step)
                    slices = {
                        "time": slice(step_index, step_index + 1),
                        "theta": slice(angle_index, angle_index + len(view_range)),
                        "y": rows,
                        "x": slice(None),
                    }
                    block = np.asarray(array[tuple(slices[label] for label in labels)])
                    frames[start:stop] = block.transpose(axis_order).reshape(frames[start:stop].shape)
            return frames

        stack_shape = (sizes["time"] * views_per_step, sizes["y"], sizes["x"])
        return cls(stack_shape, dtype, read_frames, sizes["time"], (path,) if path else ())

    @classmethod
    def from_array(cls, name: str, values: Any, axes: Axes = None) -> FrameStack:
        """Wrap an in-memory array. `name` identifies it in error messages."""
        array = validate_real_array(name, values)
        return cls.from_opener(lambda: nullcontext(array), axes)


def parse_axes(axes: Axes, shape: tuple[int, ...]) -> Sequence[str]:
    """Return the label of each axis of `shape`."""
    if axes is None:
        if len(shape) not in _DEFAULT_AXES_BY_NDIM:
            raise InputError(f"Projections must have 2 to 4 axes, but this array has shape {shape}.")
        return _DEFAULT_AXES_BY_NDIM[len(shape)]
    labels = re.split(r"[:, ]+", axes.strip()) if isinstance(axes, str) else axes
    valid_labels = set(labels) & set(_AXIS_LABELS)
    if len(labels) != len(shape) or len(valid_labels) != len(shape) or "x" not in labels:
        raise InputError(
            f"The axes {':'.join(labels)!r} do not match an array of shape {shape}. "
            f"Set {format_option_name('axes')} to an order of time, theta, y and x."
        )
    return labels


def concatenate_stacks(stacks: Sequence[FrameStack]) -> FrameStack:
    """Return the views of all `stacks`, whose frames have one shape, as one lazy stack."""
    start_indices = np.cumsum([0, *map(len, stacks)])
    shape = (int(start_indices[-1]), *stacks[0].shape[1:])
    dtype = np.result_type(*{stack.dtype for stack in stacks})

    def read_frames(view_indices: Indices, rows: slice) -> NDArray[Any]:
        stack_indices = np.searchsorted(start_indices, view_indices, side="right") - 1
        local_indices = view_indices - start_indices[stack_indices]
        split_indices = np.flatnonzero(np.diff(stack_indices)) + 1
        blocks = zip(stack_indices[[0, *split_indices]], np.split(local_indices, split_indices), strict=True)
        frames = np.empty((len(view_indices), len(range(shape[1])[rows]), shape[2]), dtype)
        for (stack_index, indices), start in zip(blocks, [0, *split_indices], strict=True):
            frames[start : start + len(indices)] = stacks[stack_index].read_frames(indices, rows)
        return frames

    return FrameStack(shape, dtype, read_frames, paths=tuple(path for stack in stacks for path in stack.paths))


def infer_reference_axes(shape: tuple[int, ...], projections: FrameStack) -> str | None:
    """Return the axes of an array of flats or darks, which may be one frame or several. None selects the default."""
    if len(shape) == 1:
        return "x"
    if len(shape) == 2:
        return "y:x" if projections.shape[1] > 1 else "theta:x"
    return None
