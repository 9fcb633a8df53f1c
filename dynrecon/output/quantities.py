"""The table of the quantities that files and figures show: their components, units and rendering."""

import enum
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from dynrecon.measurements.strain import Strain
from dynrecon.output.frames import get_unit_names
from dynrecon.result import Result
from dynrecon.scans.geometry import Floats, Volume
from dynrecon.utils.errors import format_option_name
from dynrecon.utils.validation import validate_choice, validate_float


class TimeDependence(enum.Enum):
    INSTANT = enum.auto()  # the value at t1, at fixed positions
    INTERVAL = enum.auto()  # the value from t0 to t1, at the material's position at t0
    NONE = enum.auto()  # one value for the scan, at the material's position at its start


class Layout(enum.Enum):
    SCALAR = enum.auto()
    VECTOR = enum.auto()  # one component for each of the image's axes
    TENSOR = enum.auto()  # symmetric, in the order of `list_tensor_indices`
    EIGENVALUES = enum.auto()  # descending


@dataclass(frozen=True, eq=False)
class FrameRequest:
    """The arguments of one frame. All quantities that are rendered from it share one strain computation."""

    result: Result
    t0: float
    t1: float
    volume: Volume
    gauge_length: float | None = None

    @cached_property
    def strain(self) -> Strain:
        return self.result.measure_strain(self.t0, self.t1, self.volume, self.gauge_length)


@dataclass(frozen=True)
class Quantity:
    label: str
    render: Callable[[FrameRequest], Sequence[np.ndarray]]  # returns a (*volume.shape) array for each component
    layout: Layout = Layout.SCALAR
    time_dependence: TimeDependence = TimeDependence.INTERVAL
    unit_template: str = ""  # a format string of `length` and `time`; empty if the quantity is dimensionless
    is_signed: bool = False  # whether 0 is the centre of its range
    is_masked: bool = True  # whether it is meaningful only where the data support the motion
    has_gauge_length: bool = False
    dtype: type[np.number] = np.float32

    def get_component_names(self, ndim: int) -> list[str]:
        """Return names such as "strain zz". The axes are the image's, so y increases with the row index."""
        return [f"{self.label} {suffix}".strip() for suffix in self.get_component_suffixes(ndim)]

    def get_component_suffixes(self, ndim: int) -> list[str]:
        axis_names = get_axis_names(ndim)
        suffixes = {
            Layout.SCALAR: [""],
            Layout.VECTOR: list(axis_names),
            Layout.TENSOR: [axis_names[j] + axis_names[i] for i, j in list_tensor_indices(ndim)],
            Layout.EIGENVALUES: [str(index + 1) for index in range(ndim)],
        }
        return suffixes[self.layout]

    def get_unit(self, result: Result) -> str | None:
        """Return a unit such as "mm/s", or None if the quantity is dimensionless or the scan's units are unknown."""
        length_unit, time_unit = get_unit_names(result)
        known_units = {name: unit for name, unit in [("length", length_unit), ("time", time_unit)] if unit}
        try:
            return self.unit_template.format_map(known_units) or None
        except KeyError:
            return None

    def get_configuration_time(self, request: FrameRequest) -> float:
        """Return the time of the image that is aligned with the rendered values."""
        times = {TimeDependence.INSTANT: request.t1, TimeDependence.INTERVAL: request.t0}
        return times.get(self.time_dependence, request.result.units.start)

    def compute_mask(self, request: FrameRequest) -> NDArray[np.bool_]:
        """Return where the data support the rendered values."""
        result = request.result
        if not self.is_masked:
            return np.ones(request.volume.shape, bool)
        if self.time_dependence is TimeDependence.INTERVAL:
            return result.compute_validity_mask(request.t0, request.t1, request.volume)
        farthest_time = max(result.times[[0, -1]].tolist(), key=lambda time: abs(time - request.t1))
        return result.compute_validity_mask(request.t1, farthest_time, request.volume)


def resolve_reference_time(result: Result, reference_time: float | None, times: Floats) -> float:
    """Return the t0 of frames at `times`. It defaults to the first of several times, or else to the scan's start."""
    if reference_time is None:
        return float(times[0] if len(times) > 1 else result.times[0])
    name = format_option_name("reference_time")
    return result.validate_times(validate_float(name, reference_time), name).item()


def format_with_unit(name: str, unit: str | None) -> str:
    return f"{name} ({unit})" if unit else name


def get_axis_names(ndim: int) -> str:
    return "zyx"[-ndim:]


def list_tensor_indices(ndim: int) -> list[tuple[int, int]]:
    """Return the indices of a symmetric tensor's independent components: the diagonal, then the shears."""
    return [(axis, axis) for axis in range(ndim)] + list(itertools.combinations(range(ndim), 2))


QUANTITIES = {
    "image": Quantity(
        "attenuation",
        lambda request: list(request.result.image(request.t1, request.volume)),
        time_dependence=TimeDependence.INSTANT,
        unit_template="1/{length}",
        is_masked=False,
    ),
    "velocity": Quantity(
        "velocity",
        lambda request: list(request.result.velocity(request.t1, request.volume)[0]),
        Layout.VECTOR,
        TimeDependence.INSTANT,
        unit_template="{length}/{time}",
        is_signed=True,
    ),
    "displacement": Quantity(
        "displacement",
        lambda request: list(request.result.displacement(request.t0, request.t1, request.volume)),
        Layout.VECTOR,
        unit_template="{length}",
        is_signed=True,
    ),
    "displacement_error": Quantity(
        "displacement error",
        lambda request: [request.result.estimate_displacement_error(request.t0, request.t1, request.volume)],
        unit_template="{length}",
        is_masked=False,
    ),
    "strain": Quantity(
        "strain",
        lambda request: [request.strain.tensor[index] for index in list_tensor_indices(request.volume.ndim)],
        Layout.TENSOR,
        is_signed=True,
        has_gauge_length=True,
    ),
    "volumetric_strain": Quantity(
        "volumetric strain", lambda request: [request.strain.volumetric], is_signed=True, has_gauge_length=True
    ),
    "equivalent_strain": Quantity(
        "equivalent strain", lambda request: [request.strain.equivalent], has_gauge_length=True
    ),
    "principal_strain": Quantity(
        "principal strain",
        lambda request: list(request.strain.principal),
        Layout.EIGENVALUES,
        is_signed=True,
        has_gauge_length=True,
    ),
    "change_times": Quantity(
        "change time",
        lambda request: [request.result.get_change_times(request.volume)],
        time_dependence=TimeDependence.NONE,
        unit_template="{time}",
        is_masked=False,
        dtype=np.float64,  # float32 resolves a Unix time only to 128 s
    ),
}


def get_quantity(name: str) -> Quantity:
    """Return the entry of `QUANTITIES`. Raise `InputError` if `name` is unknown."""
    validate_choice("quantity", name, QUANTITIES)
    return QUANTITIES[name]
