"""The writer of one frame as VTK XML image data, in the scanner's right-handed (x, y, z).

The image's axes are (z, -y, x), so the rows are reversed, and a component is negated once for each index along y.
"""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple
from xml.etree import ElementTree

import numpy as np

from dynrecon.output.frame_series import FrameSeries
from dynrecon.output.quantities import Layout, Quantity
from dynrecon.utils.chunks import get_chunk_slices

FILE_HEADER = b'<?xml version="1.0"?>\n<!-- Written by dynrecon. -->\n'

_COMPONENT_NAMES = {Layout.VECTOR: ("X", "Y", "Z"), Layout.TENSOR: ("XX", "YY", "ZZ", "XY", "YZ", "XZ")}  # VTK's order
_ATTRIBUTE_TYPES = {Layout.SCALAR: "Scalars", Layout.VECTOR: "Vectors", Layout.TENSOR: "Tensors"}
_TYPE_NAMES = {"uint8": "UInt8", "float32": "Float32", "float64": "Float64"}
_BLOCK_HEADER_SIZE = 8  # bytes, for header_type="UInt64"
_CHUNK_SIZE = 1 << 18  # values
# With expat 2.6 or later, ParaView 5.11 parses one 4 KiB buffer past the AppendedData tag, and fails on binary data.
_APPENDED_DATA_PADDING = b" " * 8192


class _Component(NamedTuple):
    name: str
    source_index: int | None  # into the rendered components; None for one out of the plane of a 2D image
    is_negated: bool


def write_vtk_image(path: Path, series: FrameSeries, time: float) -> None:
    """Write the frame at `time`, with one array of point data for each field."""
    request = series.create_request(time)
    with path.open("wb") as file:
        file.write(FILE_HEADER)
        file.write(b'<VTKFile type="ImageData" version="1.0" byte_order="LittleEndian" header_type="UInt64">\n')
        file.write(ElementTree.tostring(_build_image_element(series, time)))
        file.write(b'\n<AppendedData encoding="raw">' + _APPENDED_DATA_PADDING + b"_")
        for field in series.fields.values():
            file.write(_get_byte_count(field, series.volume.shape).to_bytes(_BLOCK_HEADER_SIZE, "little"))
            _write_values(file, field, field.render(request))
        file.write(b"\n</AppendedData>\n</VTKFile>\n")
        file.flush()
        os.fsync(file.fileno())


def _list_components(field: Quantity, ndim: int) -> list[_Component]:
    source_names = [suffix.upper() for suffix in field.get_component_suffixes(ndim)]
    return [
        _Component(name, source_names.index(name) if name in source_names else None, name.count("Y") == 1)
        for name in _COMPONENT_NAMES.get(field.layout, source_names)
    ]


def _get_byte_count(field: Quantity, shape: tuple[int, ...]) -> int:
    return np.dtype(field.dtype).itemsize * len(_list_components(field, len(shape))) * math.prod(shape)


def _write_values(file: BinaryIO, field: Quantity, arrays: Sequence[np.ndarray]) -> None:
    """Write the components of each point consecutively, with x varying fastest."""
    components = _list_components(field, arrays[0].ndim)
    arrays = [np.flip(array, -2) for array in arrays]
    for chunk_slice in get_chunk_slices((*arrays[0].shape, len(components)), _CHUNK_SIZE):
        chunk = np.zeros((*arrays[0][chunk_slice].shape, len(components)), np.dtype(field.dtype).newbyteorder("<"))
        for index, component in enumerate(components):
            if component.source_index is not None:
                values = arrays[component.source_index][chunk_slice]
                chunk[..., index] = -values if component.is_negated else values
        file.write(chunk.data)


def _build_image_element(series: FrameSeries, time: float) -> ElementTree.Element:
    volume = series.volume
    *slice_positions, row_positions, column_positions = volume.centres()
    origin = column_positions[0], -row_positions[-1], slice_positions[0][0] if slice_positions else 0.0
    extent = " ".join(f"0 {size - 1}" for size in (*volume.shape[::-1], 1)[:3])
    image = ElementTree.Element(
        "ImageData",
        WholeExtent=extent,
        Origin=_format_numbers(origin),
        Spacing=_format_numbers([volume.pixel_size] * 3),
    )
    image.append(_build_field_data_element({"TimeValue": time, **series.metadata}))
    ElementTree.SubElement(image, "Piece", Extent=extent).append(_build_point_data_element(series))
    ElementTree.indent(image)
    return image


def _build_field_data_element(metadata: Mapping[str, str | float]) -> ElementTree.Element:
    field_data = ElementTree.Element("FieldData")
    for name, value in metadata.items():
        array = ElementTree.SubElement(field_data, "Array", Name=name, NumberOfTuples="1", format="ascii")
        if isinstance(value, str):  # VTK stores the codes of a null-terminated string
            array.set("type", "String")
            array.text = " ".join(map(str, f"{value}\0".encode(errors="replace")))
        else:
            array.set("type", "Float64")
            array.text = _format_numbers([value])
    return field_data


def _build_point_data_element(series: FrameSeries) -> ElementTree.Element:
    point_data = ElementTree.Element("PointData")
    if series.quantity.layout is not Layout.SCALAR:
        point_data.set("Scalars", "attenuation")
    offset = 0
    for name, field in series.fields.items():
        components = _list_components(field, series.volume.ndim)
        array = ElementTree.SubElement(point_data, "DataArray", type=_TYPE_NAMES[field.dtype.__name__], Name=name)
        array.attrib.update(NumberOfComponents=str(len(components)), format="appended", offset=str(offset))
        if len(components) > 1:
            array.attrib.update({f"ComponentName{index}": item.name for index, item in enumerate(components)})
        if unit := field.get_unit(series.result):
            ElementTree.SubElement(array, "InformationKey", name="UNITS_LABEL", location="vtkDataArray").text = unit
        if field.layout in _ATTRIBUTE_TYPES:  # otherwise the first field of each type is the active one
            point_data.attrib.setdefault(_ATTRIBUTE_TYPES[field.layout], name)
        offset += _BLOCK_HEADER_SIZE + _get_byte_count(field, series.volume.shape)
    return point_data


def _format_numbers(values: Sequence[float]) -> str:
    return " ".join(repr(float(value)) for value in values)
