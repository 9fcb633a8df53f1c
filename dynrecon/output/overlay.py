"""A quantity as one scalar field that is drawn over the image, with its label."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from dynrecon.output.colour_scale import ColourScale, create_colour_scale, estimate_limits, estimate_time_limits
from dynrecon.output.frames import format_length
from dynrecon.output.quantities import FrameRequest, Layout, Quantity, TimeDependence, format_with_unit, get_quantity
from dynrecon.result import Result
from dynrecon.utils.errors import InputError
from dynrecon.utils.validation import validate_choice


@dataclass(frozen=True)
class Overlay:
    quantity: Quantity
    component_index: int | None  # None for the length of a vector
    name: str

    @classmethod
    def select(cls, quantity_name: str, ndim: int, component: str | int | None = None) -> Self:
        """Return `component`, such as "zz", of a quantity. The default is a vector's length, or else the first."""
        quantity = get_quantity(quantity_name)
        names = quantity.get_component_names(ndim)
        if component is None:
            is_vector = quantity.layout is Layout.VECTOR
            return cls(quantity, None, f"{quantity.label} magnitude") if is_vector else cls(quantity, 0, names[0])
        if quantity.layout is Layout.SCALAR:
            raise InputError(f"The quantity {quantity_name!r} is a scalar, so it has no component {component!r}.")
        suffixes = quantity.get_component_suffixes(ndim)
        suffix = "".join(sorted(str(component)))  # a symmetric tensor's zx is its xz
        validate_choice("component", suffix if suffix in suffixes else component, suffixes)
        return cls(quantity, suffixes.index(suffix), names[suffixes.index(suffix)])

    @property
    def is_signed(self) -> bool:
        return self.quantity.is_signed and self.component_index is not None

    def render(self, request: FrameRequest) -> np.ndarray:
        """Return the values on `request.volume`, with NaN where the data do not support them."""
        components = render_masked(self.quantity, request)
        return np.linalg.norm(components, axis=0) if self.component_index is None else components[self.component_index]

    def create_scale(
        self, requests: Sequence[FrameRequest], fields: Sequence[np.ndarray], limits: tuple[float, float] | None = None
    ) -> ColourScale:
        """Return one scale for the `fields` that were rendered for `requests`."""
        return create_colour_scale(*(limits or self._estimate_limits(requests, fields)), self.is_signed)

    def _estimate_limits(self, requests: Sequence[FrameRequest], fields: Sequence[np.ndarray]) -> tuple[float, float]:
        result = requests[0].result
        if self.quantity.time_dependence is TimeDependence.INTERVAL:  # an error bar is unmasked, and large in air
            masks = [result.compute_validity_mask(request.t0, request.t1, request.volume) for request in requests]
            fields = [field[mask] for field, mask in zip(fields, masks, strict=True)]
        values = np.concatenate(fields, axis=None)
        if self.quantity.time_dependence is TimeDependence.NONE:
            return estimate_time_limits(values, result.units.start, result.units.duration)
        return estimate_limits(values, self.is_signed)

    def format_label(self, request: FrameRequest) -> str:
        """Return the name with its unit, or with the gauge length of `request`."""
        if self.quantity.has_gauge_length:
            return f"{self.name} (gauge length {format_length(request.result, request.strain.gauge_length)})"
        return append_unit(self.name, self.quantity, request.result)


def render_masked(quantity: Quantity, request: FrameRequest) -> np.ndarray:
    """Return the (components, *shape) values, with NaN where the data do not support them."""
    return np.where(quantity.compute_mask(request), quantity.render(request), np.nan)


def format_unit(quantity: Quantity, result: Result) -> str:
    return quantity.get_unit(result) or "scan units"


def append_unit(name: str, quantity: Quantity, result: Result) -> str:
    return format_with_unit(name, format_unit(quantity, result))


def format_attenuation_label(result: Result) -> str:
    return append_unit("attenuation", get_quantity("image"), result)
