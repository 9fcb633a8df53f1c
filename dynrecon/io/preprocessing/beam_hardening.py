"""Correction of beam hardening, by a polynomial of the line integrals."""

import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dynrecon.io.preprocessing.cupping import Cupping, estimate_cupping
from dynrecon.scans.geometry import Floats
from dynrecon.scans.scan import Scan
from dynrecon.utils.chunks import get_chunk_slices
from dynrecon.utils.errors import InputError, format_option_name
from dynrecon.utils.lazy_array import READ_CHUNK_SIZE, LazyArray
from dynrecon.utils.validation import validate_vector

_OPTION = format_option_name("beam_hardening")
_MIN_CORRECTED_DEPTH = 0.01
_MIN_REPORTED_DEPTH = 0.05
_MIN_REPORTED_FRACTION = 0.35  # of the gradient in uniform material, which the correction must remove
_UNCORRECTED_NOTE_START = "Beam hardening is likely"


def correct_beam_hardening(scan: Scan, setting: Any) -> Scan:
    """Return `scan` corrected by `setting`: "auto" or coefficients. With None, only note strong hardening."""
    notes = scan.about.setdefault("notes", [])
    notes[:] = [note for note in notes if not str(note).startswith(_UNCORRECTED_NOTE_START)]  # of an earlier load
    if setting is None:
        cupping = estimate_cupping(scan)
        if cupping is not None and _is_strong(cupping):
            notes.append(
                f"{_UNCORRECTED_NOTE_START}: uniform material shows a cupping of {cupping.depth:.0%}. "
                f"To correct it, set {_OPTION} to auto."
            )
        return scan
    if isinstance(setting, str) and setting == "auto":
        cupping = estimate_cupping(scan)
        if cupping is None:
            raise InputError(
                f"{_OPTION} is auto, which needs a half turn or more, the whole sample in view, and some uniform "
                "material. Give coefficients instead, from a scan of a small piece of the same material."
            )
        if cupping.depth < _MIN_CORRECTED_DEPTH:
            notes.append("No beam hardening is detected, so none is corrected.")
            return scan
        coefficients = cupping.coefficients
    else:
        coefficients = _parse_coefficients(setting)
    notes.append(f"Beam hardening is corrected with the coefficients {','.join(f'{c:.4g}' for c in coefficients)}.")
    return copy.replace(scan, projections=_map_projections(scan.projections, coefficients))


def _is_strong(cupping: Cupping) -> bool:
    return cupping.depth > _MIN_REPORTED_DEPTH and cupping.explained_fraction > _MIN_REPORTED_FRACTION


def _parse_coefficients(setting: Any) -> Floats:
    syntax_message = (
        f"{_OPTION} must be auto, or two or more coefficients from the positive linear one, such as 1,0.2, "
        f"not {setting!r}."
    )
    try:
        numbers = [float(field) for field in setting.split(",")] if isinstance(setting, str) else setting
    except ValueError:
        raise InputError(syntax_message) from None
    coefficients = validate_vector(_OPTION, numbers)
    if len(coefficients) < 2 or coefficients[0] <= 0:
        raise InputError(syntax_message)
    return coefficients


def _map_projections(projections: Any, coefficients: Floats) -> Any:
    """Return the polynomial of `projections`, which is lazy if they are."""
    turning_points: Any = np.polynomial.Polynomial([0, *coefficients]).trim().deriv().roots()
    max_value = min((point.real for point in turning_points if point.imag == 0 and point.real > 0), default=np.inf)

    def evaluate_polynomial(values: NDArray[Any]) -> NDArray[Any]:
        if values.max() > max_value:
            raise InputError(
                f"The polynomial of {_OPTION} decreases above a line integral of {max_value:.3g}, "
                f"but the scan reaches {values.max():.3g}."
            )
        corrected = values * float(coefficients[-1])
        for coefficient in coefficients[-2::-1].tolist():
            corrected += coefficient
            corrected *= values
        return corrected

    if isinstance(projections, LazyArray):
        return copy.replace(projections, read=lambda indices: evaluate_polynomial(projections.read(indices)))
    corrected_projections = np.empty_like(projections)
    for chunk in get_chunk_slices(projections.shape, READ_CHUNK_SIZE):
        corrected_projections[chunk] = evaluate_polynomial(projections[chunk])
    return corrected_projections
