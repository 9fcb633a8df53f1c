"""The numbered image files beside a scanner's settings file."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dynrecon.io.formats import tiff
from dynrecon.io.raw import ReferenceGroup
from dynrecon.io.stack import FrameStack
from dynrecon.utils.errors import InputError


def find_numbered_files(
    directory: Path, prefixes: Sequence[str], suffixes: Sequence[str] = tiff.SUFFIXES
) -> dict[int, Path]:
    """Return the files named prefix + number, sorted by number, for the first of `prefixes` that has any."""
    directory_paths = directory.absolute().iterdir() if directory.is_dir() else ()
    paths = [path for path in directory_paths if path.suffix.lower() in suffixes]
    for prefix in prefixes:
        pattern = re.compile(re.escape(prefix) + "([0-9]+)", re.IGNORECASE)
        if path_by_number := {int(match[1]): path for path in paths if (match := pattern.fullmatch(path.stem))}:
            return dict(sorted(path_by_number.items()))
    return {}


def select_files(path_by_number: dict[int, Path], numbers: range, settings_path: Path) -> list[Path]:
    """Return the files with `numbers`. A missing file is an error, because it would shift the later angles."""
    if not path_by_number:
        raise InputError(f"{settings_path} has no projections: no numbered image file has the name that it gives.")
    missing_number = next((number for number in numbers if number not in path_by_number), None)
    if missing_number is not None:
        example_name = next(iter(path_by_number.values())).name
        raise InputError(
            f"{settings_path} describes images {numbers[0]} to {numbers[-1]}, but the series of {example_name} has no "
            f"image {missing_number}."
        )
    return [path_by_number[number] for number in numbers]


def create_projection_stack(paths: list[Path], expected_shape: tuple[int, int], settings_path: Path) -> FrameStack:
    """Return one frame for each of the TIFF files `paths`. The geometry holds only for frames of `expected_shape`."""
    frames = tiff.create_frame_stack(paths)
    if frames.shape != (len(paths), *expected_shape):
        raise InputError(
            f"{settings_path} describes projections of shape {(len(paths), *expected_shape)}, but the TIFF files have "
            f"{frames.shape}. If they were cropped or binned, load them by a pattern, with the geometry as options."
        )
    return frames


def create_constant_flats(white_level: float, frames: FrameStack) -> list[ReferenceGroup]:
    """Return the flats of frames that the scanner has normalised to `white_level`, or none if that is not positive."""
    if white_level <= 0:
        return []
    flat = np.broadcast_to(np.float32(white_level), (1, *frames.shape[1:]))
    return [ReferenceGroup(0, FrameStack.from_array("The white level", flat))]
