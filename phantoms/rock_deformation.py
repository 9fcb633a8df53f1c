"""The rock's deformation and boundary, defined once for torch, numba and Triton.

Each function uses only operators and its own arguments, so that numba and Triton can compile it unchanged.
Coordinates are (axial, middle, lateral): the image's first, second and last axes. In 2D, `middle` is 0.
"""

import typing  # Triton resolves annotations, and accepts `typing.Any` only as a module's attribute
from typing import NamedTuple


class Deformation(NamedTuple):
    """The coefficients of `map_to_reference` at one time."""

    axial_scale: float
    axial_offset: float
    expansion: float  # the uniform transverse strain
    barrelling: float  # the additional transverse strain at a reference height of 0
    band_normal_axial: float  # the shear band's unit normal, divided by the band's half width
    band_normal_lateral: float
    slip_axial: float  # the slip vector far from the band
    slip_lateral: float
    bulge: float = 0.0  # the axial displacement at the centre of a bell-shaped profile


class Boundary(NamedTuple):
    """The undeformed rock's shape: a disc if `axial_weight` is 1, and a cylinder if it is 0."""

    axial_weight: float
    radius: float
    half_height: float


def map_to_reference(
    axial: typing.Any, middle: typing.Any, lateral: typing.Any, deformation: Deformation
) -> typing.Any:
    """Return the undeformed coordinates of the material at a point."""
    axial_scale, axial_offset, expansion, barrelling, normal_axial, normal_lateral, slip_axial, slip_lateral, bulge = (
        deformation
    )
    # tanh(8 x) to within 1e-7: the [3/3] Pade approximant of exp(2 x), squared three times. It vectorises.
    x = (normal_axial * axial + normal_lateral * lateral) * 0.125
    even_terms = 1 + x * x * 0.4
    odd_terms = x + x * x * x * (1 / 15)
    numerator = (even_terms + odd_terms) * (even_terms + odd_terms)
    denominator = (even_terms - odd_terms) * (even_terms - odd_terms)
    numerator = (numerator * numerator) * (numerator * numerator)
    denominator = (denominator * denominator) * (denominator * denominator)
    slip_fraction = (numerator - denominator) / (numerator + denominator)

    # (1 + r² / 2.8)^-8, which is close to exp(-r² / 0.35), around the point (0.2, 0, 0).
    profile = 2.8 / (2.8 + (axial - 0.2) * (axial - 0.2) + middle * middle + lateral * lateral)
    profile = (profile * profile) * (profile * profile)

    reference_axial = (axial + slip_fraction * slip_axial - bulge * profile * profile) * axial_scale + axial_offset
    transverse_scale = 1 / (1 + expansion + barrelling * (1 - reference_axial * reference_axial))
    return reference_axial, middle * transverse_scale, (lateral + slip_fraction * slip_lateral) * transverse_scale


def is_inside_boundary(axial: typing.Any, middle: typing.Any, lateral: typing.Any, boundary: Boundary) -> typing.Any:
    """Return whether a point in undeformed coordinates is in the rock."""
    axial_weight, radius, half_height = boundary
    squared_radius = axial_weight * axial * axial + lateral * lateral + middle * middle
    return (squared_radius < radius * radius) & (axial * axial < half_height * half_height)
