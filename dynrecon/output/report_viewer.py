"""The data of the report's viewer: for each plane and time, one picture that holds all slices in a column."""

import base64
import math
from typing import Any, NamedTuple

import numpy as np
from matplotlib.colors import to_hex
from PIL import Image

from dynrecon.output import frames
from dynrecon.output.arrow_field import ARROWS_PER_WIDTH, ArrowField
from dynrecon.output.colour_scale import ColourScale, create_grey_scale
from dynrecon.output.encoding import encode_image_url
from dynrecon.output.overlay import Overlay, format_attenuation_label
from dynrecon.output.quantities import FrameRequest, get_axis_names
from dynrecon.output.slices import SliceStack, create_slice_stacks, format_slice_labels, select_nearest
from dynrecon.result import Result
from dynrecon.scans.geometry import Floats, Volume

type Json = dict[str, Any]

MAX_IMAGE_SIZE = 640
MAX_SLICE_COUNT = 17
_MIN_SLICE_COUNT = 5
_MAX_LOSSLESS_PIXEL_COUNT = 1 << 23
_MAX_STRAIN_SIZE = {2: 256, 3: 64}  # by ndim
_STRAIN_QUANTITIES = "strain", "volumetric_strain", "equivalent_strain"
_COLOUR_COUNT = 255  # in a palette, whose last index is transparent
_GRADIENT_STOP_COUNT = 17
_MAX_INT8 = 127


class Layout(NamedTuple):
    """The slices of `volume` that the viewer shows."""

    volume: Volume
    image_size: int  # pixels along the longest axis
    slice_count: int  # at most, in each plane

    def create_stacks(self, max_size: int = MAX_IMAGE_SIZE) -> list[SliceStack]:
        return create_slice_stacks(self.volume, min(self.image_size, max_size), self.slice_count)

    def count_pixels(self) -> int:
        """Return the pixel count of all slices at one time."""
        return sum(math.prod(stack.shape) for stack in self.create_stacks())


def plan_layout(volume: Volume, time_count: int, max_pixel_count: int) -> Layout:
    """Return the layout whose frames have at most `max_pixel_count` pixels. It omits slices before it omits detail."""
    layout = Layout(volume, min(max(volume.shape), MAX_IMAGE_SIZE), MAX_SLICE_COUNT)
    while time_count * layout.count_pixels() > max_pixel_count and layout.image_size > 1:
        if volume.ndim == 3 and layout.slice_count > _MIN_SLICE_COUNT:
            layout = layout._replace(slice_count=layout.slice_count - 2)  # an odd count includes the centre
        else:
            layout = layout._replace(image_size=layout.image_size * 15 // 16)
    return layout


def describe_planes(result: Result, layout: Layout) -> list[Json]:
    """Return each plane's name, its extent, the labels of its slices and its scale bar."""
    planes = []
    for stack in layout.create_stacks():
        down_name, across_name = (get_axis_names(stack.ndim)[axis] for axis in stack.plane_axes)
        bar_length = frames.choose_scale_bar_length(stack.plane_extent[1])
        plane = {
            "name": f"{across_name} across, {down_name} down",
            "extent": stack.plane_extent.tolist(),
            "sliceLabels": format_slice_labels(result, stack) or [""],
            "barLength": bar_length,
            "barLabel": frames.format_length(result, bar_length),
        }
        planes.append(plane)
    return planes


def encode_images(result: Result, layout: Layout, times: Floats, limits: tuple[float, float] | None) -> Json:
    """Return the layer of the image at `times`."""
    stacks = layout.create_stacks()
    series = [result.image(times, stack) for stack in stacks]
    scale = create_grey_scale(series, limits)
    is_lossless = sum(images.size for images in series) <= _MAX_LOSSLESS_PIXEL_COUNT
    urls = [
        [encode_image_url(_convert_to_grey(_join_slices(stack, image), scale), is_lossless) for image in images]
        for stack, images in zip(stacks, series, strict=True)
    ]
    return _describe_layer(stacks, urls, scale, format_attenuation_label(result))


def encode_strains(
    result: Result, layout: Layout, start_time: float, end_times: Floats, gauge_length: float | None
) -> list[Json]:
    """Return a layer for each measure of the strain from `start_time` to `end_times`."""
    ndim = layout.volume.ndim
    stacks = layout.create_stacks(_MAX_STRAIN_SIZE[ndim])
    overlays = [Overlay.select(name, ndim) for name in _STRAIN_QUANTITIES]
    requests = [FrameRequest(result, start_time, time, stack, gauge_length) for time in end_times for stack in stacks]
    layers = []
    for overlay in overlays:
        fields = [overlay.render(request) for request in requests]
        scale = overlay.create_scale(requests, fields)
        urls = [
            [_encode_field(stack, field, scale) for field in fields[index :: len(stacks)]]
            for index, stack in enumerate(stacks)
        ]
        layers.append(_describe_layer(stacks, urls, scale, overlay.format_label(requests[0])))
    return layers


def encode_map(layout: Layout, values: np.ndarray, volume: Volume, scale: ColourScale, label: str) -> Json:
    """Return the layer of `values` on `volume`, which do not depend on the time."""
    stacks = layout.create_stacks(max(volume.shape))
    urls = [[_encode_field(stack, select_nearest(values, volume, stack), scale)] for stack in stacks]
    return _describe_layer(stacks, urls, scale, label)


def encode_arrows(arrow_field: ArrowField) -> list[Json]:
    """Return each plane's arrows: Base64 bytes shaped (times, slices, rows, columns, 2), and their unit of length."""
    planes = []
    for stack, velocities in zip(arrow_field.stacks, arrow_field.velocities, strict=True):
        vectors = np.nan_to_num(np.moveaxis(velocities, 1, -1)) * (_MAX_INT8 / arrow_field.reference_speed)
        plane = {
            "vectors": base64.b64encode(vectors.round().astype(np.int8).tobytes()).decode(),
            "shape": vectors.shape,
            "spacing": stack.pixel_size,
            "unit": float(stack.plane_extent.max()) / ARROWS_PER_WIDTH / _MAX_INT8,
        }
        planes.append(plane)
    return planes


def _join_slices(stack: SliceStack, values: np.ndarray) -> np.ndarray:
    return np.concatenate(stack.split_slices(values))


def _convert_to_grey(values: np.ndarray, scale: ColourScale) -> Image.Image:
    return frames.convert_to_greyscale(scale.normalise(values), 1)


def _encode_field(stack: SliceStack, values: np.ndarray, scale: ColourScale) -> str:
    indices = (scale.normalise(_join_slices(stack, values)) * (_COLOUR_COUNT - 1)).round()
    image = Image.fromarray(np.nan_to_num(indices, nan=_COLOUR_COUNT).astype(np.uint8))
    colours = scale.colour_map(np.append(np.linspace(0, 1, _COLOUR_COUNT), np.nan), bytes=True)
    image.putpalette(colours.tobytes(), "RGBA")
    return encode_image_url(image)


def _describe_layer(stacks: list[SliceStack], urls: list[list[str]], scale: ColourScale, label: str) -> Json:
    digit_count = 3 + max(0, round(math.log10(max(abs(scale.low), abs(scale.high)) / (scale.high - scale.low))))
    return {
        "urls": urls,
        "extents": [stack.plane_extent.tolist() for stack in stacks],
        "label": label,
        "ticks": [f"{value:.{digit_count}g}" for value in np.linspace(scale.low, scale.high, 3)],
        "colours": [to_hex(colour) for colour in scale.colour_map(np.linspace(0, 1, _GRADIENT_STOP_COUNT))],
    }
