"""Text formatting of geometries and volumes. It imports no torch, so that `dynrecon info` starts quickly."""

from collections.abc import Iterable

from dynrecon.scans.geometry import Geometry, VectorBeam, Volume

_GEOMETRY_LENGTH_ATTRIBUTES = ("source_origin", "origin_detector", "detector_offset")


def format_dimensions(dimensions: Iterable[float]) -> str:
    return " x ".join(f"{dimension:g}" for dimension in dimensions)


def format_volume(volume: Volume, length_unit: str | None) -> str:
    return f"{format_dimensions(volume.shape)} pixels of {volume.pixel_size:.6g} {length_unit or ''}".strip()


def format_geometry(geometry: Geometry, length_unit: str | None) -> str:
    beam = "given view by view" if isinstance(geometry, VectorBeam) else f"{geometry.beam} beam"
    distinct_cell_sizes = dict.fromkeys(geometry.pitch)
    lengths = [f"cell size {format_dimensions(distinct_cell_sizes)}"]
    for name in _GEOMETRY_LENGTH_ATTRIBUTES:
        if hasattr(geometry, name):
            lengths.append(f"{name.replace('_', ' ')} {getattr(geometry, name):g}")
    unit_suffix = f" ({length_unit})" if length_unit else ""
    return f"{beam}, {format_dimensions(geometry.detector_shape)} cells; {', '.join(lengths)}{unit_suffix}"
