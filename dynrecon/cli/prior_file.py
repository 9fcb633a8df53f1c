"""Reading the argument of --prior: an image, an earlier result or a scan."""

from pathlib import Path
from typing import Any

import numpy as np

import dynrecon as dr
from dynrecon.cli.option_parsing import read_array
from dynrecon.utils import storage
from dynrecon.utils.errors import InputError

_IMAGE_SUFFIXES = {".npy", ".tif", ".tiff"}
# These describe one acquisition. The other scan options describe the instrument and the processing.
_ACQUISITION_OPTIONS = {
    *("angles", "angle_step", "views", "table_columns", "table_rows", "conditions"),
    *("times", "time_step", "views_per_step", "static", "exposure", "sweep"),
    *("flats", "flats_after", "darks"),
}


def read_prior(path: Path | None, scan_options: dict[str, Any]) -> np.ndarray | dr.Result | dr.Scan | None:
    """Read `path`. An instrument's scan is read with those `scan_options` that are not specific to one acquisition."""
    if path is None or (path.suffix.lower() in _IMAGE_SUFFIXES and path.is_file()):
        return read_array("--prior", path)
    if storage.is_file_of_kind(path, "result"):
        return dr.load_result(path)
    options = {name: value for name, value in scan_options.items() if name not in _ACQUISITION_OPTIONS}
    if storage.is_file_of_kind(path, "scan"):  # it is already cropped, binned and corrected
        options = {}
    try:
        return dr.load_scan(path, **options)
    except InputError as error:
        raise InputError(
            f"--prior {path}: {error} If this scan needs options of its own, reconstruct it and pass the result."
        ) from error
