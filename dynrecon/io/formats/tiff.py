"""TIFF scans: one multi-page file, or a series of files."""

import copy
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from dynrecon.io import file_names
from dynrecon.io.formats.tiff_metadata import TiffMetadata, read_metadata
from dynrecon.io.formats.tiff_pages import create_page_stack
from dynrecon.io.options import ScanOptions
from dynrecon.io.raw import RawScan, ReferenceGroup
from dynrecon.io.stack import FrameStack, concatenate_stacks
from dynrecon.utils.errors import InputError, format_option_name
from dynrecon.utils.lazy_array import Indices

SUFFIXES = (".tif", ".tiff")
_HYPERSTACK_ORDERS = {"time:theta:y:x": (0, 1), "theta:time:y:x": (1, 0)}


@dataclass
class ScanFiles:
    """The files of one scan."""

    projections: list[Path]
    references: dict[str, list[Path]] = field(default_factory=dict)  # by type: "flat", "dark after" and so on
    table_path: Path | None = None

    def get_pattern(self) -> str:
        """Return the projections' path, with an asterisk in place of the last counter of a series."""
        path = self.projections[0]
        prefix = path.stem.rstrip("0123456789")
        return str(path if len(self.projections) == 1 else path.with_name(f"{prefix}*{path.suffix}"))


def read_scan(path: Path, options: ScanOptions) -> RawScan:
    return read_files(ScanFiles([path.absolute()]), options)


def read_files(files: ScanFiles, options: ScanOptions) -> RawScan:
    paths = files.projections
    stacks = _create_page_stacks(paths)
    reference_paths = [path for type_paths in files.references.values() for path in type_paths]
    raw = RawScan(
        "TIFF",
        concatenate_stacks(stacks),
        table_path=files.table_path,
        input_paths=paths + reference_paths,
        file_names=[path.name for path in paths],
    )
    metadata = read_metadata(paths[0], len(stacks[0]))
    if metadata.cell_size:
        raw.geometry["cell_size"] = metadata.cell_size
        raw.length_unit = metadata.length_unit
    if len(paths) == 1 and len(metadata.shape) > 1:
        _arrange_hyperstack(paths[0], metadata, options.axes, raw)
    elif len(raw.frames) == 1 or options.axes not in (None, "theta:y:x"):
        raw.frames = _apply_axes(raw.frames, options.axes)
        raw.geometry = {"cell_size": metadata.cell_size[1]} if metadata.cell_size else {}  # the rows are not lengths
    elif len(paths) == 1:
        raw.times = metadata.times
    else:
        raw.file_view_counts = list(map(len, stacks))
        _find_missing_files(paths, reference_paths, raw)
    if raw.times is not None:
        raw.time_unit = "s"

    def create_references(frame_type: str) -> list[ReferenceGroup]:
        time_by_type = {frame_type: -0.5, f"{frame_type} after": len(raw.frames) - 0.5}
        return [
            ReferenceGroup(time, create_frame_stack(files.references[name]))
            for name, time in time_by_type.items()
            if name in files.references
        ]

    raw.flats = create_references("flat")
    raw.darks = create_references("dark")
    return raw


def _find_missing_files(paths: list[Path], reference_paths: list[Path], raw: RawScan) -> None:
    """Set `raw.acquisition_indices` if the numbers of equally long files have gaps."""
    file_indices = file_names.find_acquisition_indices(paths, reference_paths)
    if file_indices is None or len(set(raw.file_view_counts[:-1])) > 1:
        return
    page_count = raw.file_view_counts[0]
    view_indices = np.arange(len(raw.frames))
    skipped_counts = (file_indices - np.arange(len(paths))) * page_count
    raw.acquisition_indices = view_indices + np.repeat(skipped_counts, raw.file_view_counts)
    gap_index = np.flatnonzero(np.diff(file_indices) > 1)[0]
    raw.notes.append(
        f"Numbers missing from the series of files: {file_indices[-1] + 1 - len(paths)}, the first after "
        f"{paths[gap_index].name}. The other views keep their angles."
    )


def _arrange_hyperstack(path: Path, metadata: TiffMetadata, user_axes: str | None, raw: RawScan) -> None:
    """Order the pages of a file with two axes of pages as (time, theta)."""
    axis_order = _HYPERSTACK_ORDERS.get(user_axes or "")
    if user_axes is None and "C" not in metadata.axes:
        axis_order = (1, 0) if metadata.axes.endswith("T") else (0, 1)
    if axis_order is None or len(metadata.shape) > 2:
        raise InputError(
            f"{path} arranges its pages along the axes {metadata.axes}, of lengths {metadata.shape}. Save one channel, "
            f"or set {format_option_name('axes')} to {' or '.join(_HYPERSTACK_ORDERS)}."
        )
    page_indices = np.arange(len(raw.frames)).reshape(metadata.shape).transpose(axis_order)
    raw.frames = copy.replace(raw.frames.select_views(page_indices.ravel()), time_step_count=len(page_indices))
    raw.times = None if metadata.times is None else metadata.times[page_indices.ravel()]


def _apply_axes(pages: FrameStack, axes: str | None) -> FrameStack:
    """Return `pages` in the order (views, rows, columns). A single page is the sinogram of a 2D scan."""
    page_indices = np.arange(len(pages))
    if len(pages) == 1 and (axes is None or axes.count(":") == 1):
        return FrameStack.from_array("The sinogram", pages.read_frames(page_indices, slice(None))[0], axes)
    if axes == "theta:y:x":
        return pages
    if axes != "y:theta:x":
        raise InputError(
            f"For a stack of TIFF pages, {format_option_name('axes')} must be theta:y:x or y:theta:x, not {axes!r}."
        )

    def read_frames(view_indices: Indices, rows: slice) -> np.ndarray:
        start = int(view_indices.min())
        stop = int(view_indices.max()) + 1
        sinograms = pages.read_frames(page_indices[rows], slice(start, stop))
        return sinograms.swapaxes(0, 1)[view_indices - start]

    row_count, view_count, column_count = pages.shape
    return FrameStack((view_count, row_count, column_count), pages.dtype, read_frames, paths=pages.paths)


def _create_page_stacks(paths: list[Path]) -> list[FrameStack]:
    stacks = [copy.replace(create_page_stack(path), paths=(path,)) for path in paths]
    frame_shape = stacks[0].shape[1:]
    for path, stack in zip(paths, stacks, strict=True):
        if stack.shape[1:] != frame_shape:
            raise InputError(f"{path} has frames of shape {stack.shape[1:]}, but {paths[0].name} has {frame_shape}.")
    return stacks


def create_frame_stack(paths: list[Path]) -> FrameStack:
    """Concatenate the pages of the files at `paths`."""
    return concatenate_stacks(_create_page_stacks(paths))
