"""The flats and darks that the options specify."""

import numbers
import os
from pathlib import Path

import numpy as np

from dynrecon.io import hdf
from dynrecon.io.formats import arrays, exchange, nexus, tiff, tiff_files
from dynrecon.io.options import ScanOptions
from dynrecon.io.raw import RawScan, ReferenceGroup
from dynrecon.io.stack import FrameStack, infer_reference_axes
from dynrecon.utils.errors import InputError, format_option_name


def apply_reference_options(raw: RawScan, options: ScanOptions) -> None:
    """Replace the file's flats and darks in `raw` with those that `options` specifies."""
    times = raw.interpolation_times
    start_time = -0.5 if times is None else times.min()
    end_time = len(raw.frames) - 0.5 if times is None else times.max()
    if options.darks is not None:
        raw.darks = [ReferenceGroup(start_time, _load_frames("darks", raw, options))]
    if options.flats is not None:
        raw.flats = [ReferenceGroup(start_time, _load_frames("flats", raw, options))]
    if options.flats_after is not None:
        raw.flats = [group for group in raw.flats if group.time < end_time]
        raw.flats.append(ReferenceGroup(end_time, _load_frames("flats_after", raw, options)))


def _load_frames(option_name: str, raw: RawScan, options: ScanOptions) -> FrameStack:
    """Return the flats or darks that an option specifies: a constant intensity, an array, or a path."""
    source = getattr(options, option_name)
    projections = raw.frames
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        if path.suffix.lower() == ".npy":
            return arrays.create_npy_stack(path, infer_reference_axes(arrays.map_npy(path).shape, projections))
        if path.is_file() and path.suffix.lower() not in tiff.SUFFIXES and hdf.is_hdf5(path):
            return _load_hdf5_frames(path, "darks" if option_name == "darks" else "flats", raw, options)
        if tiff_paths := tiff_files.list_files(path):
            return tiff.create_frame_stack(tiff_paths)
        text = os.fspath(source)
        try:
            source = float(text)
        except ValueError:
            raise InputError(
                f"{format_option_name(option_name)} must be a TIFF, HDF5 or .npy file or a number, not {text!r}."
            ) from None
    if isinstance(source, numbers.Real):
        source = np.full((1, *projections.shape[1:]), source)
    return FrameStack.from_array(option_name, source, infer_reference_axes(np.shape(source), projections))


def _load_hdf5_frames(path: Path, frame_type: str, raw: RawScan, options: ScanOptions) -> FrameStack:
    """Return the frames that a separate HDF5 file labels as "flats" or "darks", or else all its frames."""
    option_name = f"{frame_type}_path"
    with hdf.open_root_group(path) as root:
        dataset_path = getattr(options, option_name) or exchange.find_reference_path(root, frame_type)
        if dataset_path is None:
            return nexus.read_reference_frames(root, frame_type, raw)
        axes = infer_reference_axes(root.get_dataset(dataset_path, option_name).shape, raw.frames)
        return hdf.create_frame_stack(root, dataset_path, axes)
