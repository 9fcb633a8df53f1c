"""A time series of frames that are rendered on demand, so that a writer holds one frame in memory at a time."""

import copy
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from dynrecon.measurements.strain import resolve_gauge_length
from dynrecon.output.frames import get_unit_names
from dynrecon.output.quantities import QUANTITIES, FrameRequest, Quantity, TimeDependence, get_quantity
from dynrecon.result import Result
from dynrecon.scans.geometry import Floats, Volume
from dynrecon.utils import disk_space, memory

_MAX_INTERVAL_VARIATION = 0.01  # for uniform spacing: the range of the frame intervals, relative to their mean
_FRAME_COPY_COUNT = 3  # in memory, while a frame is rendered


@dataclass(frozen=True, eq=False)
class FrameSeries:
    """The frames of one quantity. A frame has several fields, and each component of a field is a channel."""

    result: Result
    quantity_name: str
    fields: dict[str, Quantity]  # by name, starting with the quantity itself
    times: Floats
    reference_time: float
    volume: Volume
    gauge_length: float | None

    @property
    def quantity(self) -> Quantity:
        return QUANTITIES[self.quantity_name]

    @property
    def length_unit(self) -> str | None:
        return get_unit_names(self.result)[0]

    @property
    def time_unit(self) -> str | None:
        return get_unit_names(self.result)[1]

    @property
    def channels(self) -> dict[str, str | None]:
        """The unit of each channel, by name."""
        return {
            name: field.get_unit(self.result)
            for field in self.fields.values()
            for name in field.get_component_names(self.volume.ndim)
        }

    @property
    def frame_interval(self) -> float | None:
        """The time between frames, or None unless the times increase uniformly."""
        intervals = np.diff(self.times)
        if len(intervals) == 0 or intervals.min() <= 0:
            return None
        mean_interval = float(intervals.mean())
        return mean_interval if np.ptp(intervals) < _MAX_INTERVAL_VARIATION * mean_interval else None

    @property
    def metadata(self) -> dict[str, str | float]:
        """The parameters that every volume file states. Those that are unknown or do not apply are omitted."""
        is_interval = self.quantity.time_dependence is TimeDependence.INTERVAL
        metadata = {
            "quantity": self.quantity_name,
            "reference_time": self.reference_time if is_interval else None,
            "strain_measure": "Green-Lagrange" if self.quantity.has_gauge_length else None,
            "gauge_length": self.gauge_length,
            "length_unit": self.length_unit,
            "time_unit": self.time_unit,
        }
        return {name: value for name, value in metadata.items() if value is not None}

    @property
    def byte_count(self) -> int:
        """The uncompressed size of the series."""
        value_count = len(self.times) * len(self.channels) * math.prod(self.volume.shape)
        return np.dtype(self.quantity.dtype).itemsize * value_count

    def add_fields(self, fields: dict[str, Quantity]) -> FrameSeries:
        """Return the series with `fields` after its own."""
        return copy.replace(self, fields=self.fields | fields)

    def check_resources(self, path: Path) -> None:
        """Raise `InputError` if the series does not fit on the disk of `path`, or a frame does not fit in memory."""
        disk_space.check_disk_space(path, self.byte_count)
        frame_bytes = _FRAME_COPY_COUNT * self.byte_count / len(self.times)
        memory.check_memory(torch.device("cpu"), frame_bytes, f"A frame of {path}", "Export fewer pixels.")

    def create_request(self, time: float) -> FrameRequest:
        return FrameRequest(self.result, self.reference_time, time, self.volume, self.gauge_length)

    def render_channels(self, time: float) -> list[np.ndarray]:
        """Return a (*volume.shape) array for each of `channels`."""
        request = self.create_request(time)
        components = (component for field in self.fields.values() for component in field.render(request))
        return [component.astype(self.quantity.dtype, copy=False) for component in components]


def create_validity_field(quantity: Quantity) -> Quantity:
    """Return the field that is 1 where the data support `quantity`, and 0 elsewhere."""
    return Quantity("valid", lambda request: [quantity.compute_mask(request)], dtype=np.uint8)


def create_frame_series(
    result: Result, quantity_name: str, times: Floats, reference_time: float, volume: Volume, gauge_length: float | None
) -> FrameSeries:
    """Return the series of a quantity. A displacement or a strain is followed by its error and its validity."""
    quantity = get_quantity(quantity_name)
    fields = {"attenuation" if quantity_name == "image" else quantity_name: quantity}
    if quantity.time_dependence is TimeDependence.INTERVAL:
        fields["displacement_error"] = QUANTITIES["displacement_error"]
        fields["valid"] = create_validity_field(QUANTITIES["displacement"])
    if quantity.time_dependence is TimeDependence.NONE:
        times = np.array([result.units.start])
    gauge_length = resolve_gauge_length(gauge_length, result.volume) if quantity.has_gauge_length else None
    return FrameSeries(result, quantity_name, fields, times, reference_time, volume, gauge_length)
