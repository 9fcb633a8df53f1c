"""The writer of a VTK series: NAME.vti is the last frame, NAME.frames has the others, and NAME.pvd lists them all."""

import copy
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from dynrecon.output.frame_series import FrameSeries, create_validity_field
from dynrecon.output.quantities import QUANTITIES, FrameRequest, Quantity, TimeDependence
from dynrecon.output.staging import create_staging_directory
from dynrecon.output.vtk_image import FILE_HEADER, write_vtk_image
from dynrecon.utils import storage
from dynrecon.utils.errors import InputError

_FRAME_NAME_PATTERN = re.compile(r"\d{5}\.vti")


class SeriesPaths(NamedTuple):
    collection: Path
    last_frame: Path
    frame_directory: Path


def get_series_paths(path: Path) -> SeriesPaths:
    """Return the paths of the series whose .vti or .pvd file is `path`."""
    suffixes = ".pvd", ".vti", ".frames"
    return SeriesPaths(*(path if path.suffix.lower() == suffix else path.with_suffix(suffix) for suffix in suffixes))


def check_series_writable(path: Path) -> None:
    """Raise `InputError` if the series would replace a file, other than `path`, that dynrecon did not write."""
    storage.check_writable(path)
    paths = get_series_paths(path)
    if paths.frame_directory.exists() and not paths.frame_directory.is_dir():
        raise InputError(f"Cannot write {path}: {paths.frame_directory} is not a directory. Choose another name.")
    for other_path in paths.collection, paths.last_frame, *_list_frame_files(paths.frame_directory):
        if other_path != path and other_path.exists() and not _has_file_header(other_path):
            raise InputError(
                f"Cannot write {path}: its series would replace {other_path}, which dynrecon did not write. "
                "Choose another name."
            )


def write_vtk_series(path: Path, series: FrameSeries) -> None:
    """Write the series at `path`. An existing series is replaced after the last frame is written."""
    series = series.add_fields(_get_display_fields(series.quantity))
    series.check_resources(path)
    paths = get_series_paths(path)
    times = list(dict.fromkeys(series.times.tolist()))  # ParaView merges the frames of one time
    frame_paths = [paths.frame_directory / f"{index:05}.vti" for index in range(len(times) - 1)] + [paths.last_frame]
    with create_staging_directory(path) as staging_directory:
        staged_paths = {target: staging_directory / str(index) for index, target in enumerate(frame_paths)}
        for time, staged_path in zip(times, staged_paths.values(), strict=True):
            write_vtk_image(staged_path, series, time)
        staged_paths[paths.collection] = staging_directory / "collection"
        file_names = [frame_path.relative_to(path.parent).as_posix() for frame_path in frame_paths]
        staged_paths[paths.collection].write_bytes(_encode_collection(times, file_names))
        check_series_writable(path)
        _replace_series(paths, staged_paths)


def _get_display_fields(quantity: Quantity) -> dict[str, Quantity]:
    """Return the fields with which ParaView can show `quantity` on the deformed sample."""
    image = QUANTITIES["image"]

    def render_aligned_image(request: FrameRequest) -> Sequence[np.ndarray]:
        return image.render(copy.replace(request, t1=quantity.get_configuration_time(request)))

    fields = {"attenuation": copy.replace(image, render=render_aligned_image)}
    if quantity.is_masked:
        fields["valid"] = create_validity_field(quantity)
    if quantity.time_dependence is TimeDependence.INTERVAL:
        fields["displacement"] = QUANTITIES["displacement"]
    if quantity is QUANTITIES["strain"]:
        fields |= {name: field for name, field in QUANTITIES.items() if field.has_gauge_length}
    return fields


def _encode_collection(times: list[float], file_names: list[str]) -> bytes:
    root = ElementTree.Element("VTKFile", type="Collection", version="1.0", byte_order="LittleEndian")
    collection = ElementTree.SubElement(root, "Collection")
    for time, file_name in zip(times, file_names, strict=True):
        ElementTree.SubElement(collection, "DataSet", timestep=repr(time), part="0", file=file_name)
    ElementTree.indent(root)
    return FILE_HEADER + ElementTree.tostring(root) + b"\n"


def _replace_series(paths: SeriesPaths, staged_paths: dict[Path, Path]) -> None:
    """Remove the collection first and add it last, so that it never lists the frames of two exports."""
    if any(target.parent == paths.frame_directory for target in staged_paths):
        paths.frame_directory.mkdir(exist_ok=True)
    for old_path in paths.collection, *_list_frame_files(paths.frame_directory):
        old_path.unlink(missing_ok=True)
    for target, staged_path in staged_paths.items():
        staged_path.replace(target)
    if paths.frame_directory.is_dir() and not any(paths.frame_directory.iterdir()):
        paths.frame_directory.rmdir()


def _list_frame_files(directory: Path) -> list[Path]:
    return [path for path in directory.glob("*.vti") if _FRAME_NAME_PATTERN.fullmatch(path.name)]


def _has_file_header(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(FILE_HEADER)) == FILE_HEADER
