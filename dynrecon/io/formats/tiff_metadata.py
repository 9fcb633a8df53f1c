"""The axes, the pixel size and the times that an ImageJ or OME TIFF file declares."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import tifffile

from dynrecon.io import units
from dynrecon.scans.geometry import Floats
from dynrecon.utils.decoder_errors import convert_decoder_errors


@dataclass
class TiffMetadata:
    axes: str = ""  # tifffile's letter for each axis along which the pages are arranged, the slowest first
    shape: tuple[int, ...] = ()  # the lengths of those axes
    cell_size: tuple[float, float] | None = None
    length_unit: str | None = None
    times: Floats | None = field(default=None, repr=False)  # of each page, in seconds


def read_metadata(path: Path, page_count: int) -> TiffMetadata:
    """Return the metadata of the file at `path`. Axes and times are left out unless they cover `page_count` pages."""
    metadata = TiffMetadata()
    with convert_decoder_errors(path, "TIFF"), tifffile.TiffFile(path) as file:
        series = file.series[0] if page_count > 1 and (file.is_imagej or file.is_ome or file.is_shaped) else None
        imagej_unit = (file.imagej_metadata or {}).get("unit")
        resolution = file.pages.first.resolution
        pixels = ElementTree.fromstring(file.ome_metadata).find(".//{*}Pixels") if file.ome_metadata else None
        if pixels is not None:
            ome_size = [float(pixels.get(f"PhysicalSize{axis}", 0)) for axis in "YX"]
            planes = [dict(plane.attrib) for plane in pixels.findall("{*}Plane") if plane.get("DeltaT")]
            plane_indices = [[int(plane.get(f"The{axis}", 0)) for axis in "TZC"] for plane in planes]
            plane_times = [float(plane["DeltaT"]) for plane in planes]
    if series is not None and math.prod(series.shape[:-2]) == page_count and series.axes.endswith("YX"):
        metadata.axes = series.axes[:-2]
        metadata.shape = series.shape[:-2]
    if pixels is None:
        unit = units.get_unit_symbol(str(imagej_unit).replace("\\u00B5", "u"))  # ImageJ escapes the micro sign
        if unit in units.METRES_PER_UNIT and min(resolution) > 0:
            metadata.cell_size = (1 / resolution[1], 1 / resolution[0])
            metadata.length_unit = unit
        return metadata
    if ome_size[1] > 0:
        metadata.cell_size = (ome_size[0] or ome_size[1], ome_size[1])
        metadata.length_unit = units.get_unit_symbol(pixels.get("PhysicalSizeXUnit", "um"))
    if len(planes) == page_count and metadata.axes and set(metadata.axes) <= set("TZC"):
        sort_keys = [np.array(plane_indices)[:, "TZC".index(axis)] for axis in reversed(metadata.axes)]
        seconds_per_unit = units.SECONDS_PER_UNIT.get(units.get_unit_symbol(planes[0].get("DeltaTUnit", "s")) or "")
        if seconds_per_unit and np.ptp(plane_times) > 0:
            metadata.times = np.array(plane_times)[np.lexsort(sort_keys)] * seconds_per_unit
    return metadata
