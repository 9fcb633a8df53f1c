"""The formats of an export, by suffix, and the paths, times and options that each accepts."""

from collections.abc import Collection
from pathlib import Path

from numpy.typing import ArrayLike

from dynrecon.output import movie, ome_zarr, tiff, vtk_series
from dynrecon.output.encoding import FIGURE_SUFFIXES
from dynrecon.output.quantities import get_quantity
from dynrecon.problem import frame_selection
from dynrecon.result import Result
from dynrecon.scans.geometry import Floats
from dynrecon.utils import storage
from dynrecon.utils.errors import InputError, format_option_name

_VTK_SUFFIXES = (".vti", ".pvd")
# The first matching suffix is used, so ".ome.tif" must precede ".tif".
ARRAY_WRITERS = {
    ".ome.tif": tiff.write_ome_tiff,
    ".ome.tiff": tiff.write_ome_tiff,
    ".zarr": ome_zarr.write_ome_zarr,
    ".tif": tiff.write_imagej_tiff,
    ".tiff": tiff.write_imagej_tiff,
    **dict.fromkeys(_VTK_SUFFIXES, vtk_series.write_vtk_series),
}
MOVIE_WRITERS = {".gif": movie.write_gif, ".mp4": movie.write_mp4}
EXPORT_SUFFIXES = (*ARRAY_WRITERS, *MOVIE_WRITERS, *FIGURE_SUFFIXES, ".html", ".csv")
SUFFIXES_BY_OPTION = {
    "points": (".csv",),
    "labels": (".csv", ".html"),
    "names": (".csv",),
    "component": FIGURE_SUFFIXES,
    "grey_range": (*FIGURE_SUFFIXES, ".html"),
    "colour_range": FIGURE_SUFFIXES,
    "opacity": FIGURE_SUFFIXES,
}
_PATH_CHECKS = {".zarr": ome_zarr.check_store_writable} | dict.fromkeys(_VTK_SUFFIXES, vtk_series.check_series_writable)
_MAX_FRAME_COUNTS = {".gif": 2000, ".html": 1000}  # the formats whose frames are all held in memory


def validate_export_path(path: Path, quantity: str | None = None) -> str:
    """Return the suffix that selects the format. Raise `InputError` if `quantity` cannot be written to `path`."""
    if quantity is not None:
        get_quantity(quantity)
    suffix = next((candidate for candidate in EXPORT_SUFFIXES if path.name.lower().endswith(candidate)), None)
    if suffix is None:
        raise InputError(f"Cannot tell the format of {path}. Its suffix must be one of {', '.join(EXPORT_SUFFIXES)}.")
    _PATH_CHECKS.get(suffix, storage.check_writable)(path)
    if suffix == ".mp4":
        movie.import_ffmpeg()
    if suffix in MOVIE_WRITERS and quantity not in (None, "image"):
        raise InputError(
            f"A movie shows the image, so {path} cannot have quantity={quantity!r}. Write VTK, TIFF, Zarr or a figure."
        )
    return suffix


def validate_export_times(result: Result, times: ArrayLike, suffix: str) -> Floats:
    """Return `times` as a vector, if `result` covers them and the format `suffix` can hold that many frames."""
    frame_times = result.validate_times(times)
    if len(frame_times) == 0:
        raise InputError("There are no frames to export: times is empty. Pass at least one time.")
    max_count = _MAX_FRAME_COUNTS.get(suffix, frame_selection.MAX_FRAME_COUNT)
    frame_selection.validate_frame_count(f"--frames (times=) for {suffix}", len(frame_times), max_count)
    return frame_times


def validate_format_options(suffix: str, option_names: Collection[str]) -> None:
    """Raise `InputError` if the format `suffix` would ignore one of `option_names`, from `SUFFIXES_BY_OPTION`."""
    for name in option_names:
        if suffix not in SUFFIXES_BY_OPTION[name]:
            raise InputError(
                f"{format_option_name(name)} goes with a {' or '.join(SUFFIXES_BY_OPTION[name])} file, not {suffix}."
            )
    if "points" in option_names and "labels" in option_names:
        raise InputError("A table has either the tracks of points or the curves of labels. Export them separately.")
    if list(option_names) == ["names"]:
        raise InputError("names goes with points or labels, and neither is given.")


def list_output_paths(path: Path) -> list[Path]:
    """Return the paths that an export to `path` may replace."""
    return list(vtk_series.get_series_paths(path)) if path.suffix.lower() in _VTK_SUFFIXES else [path]
