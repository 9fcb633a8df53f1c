"""Paganin's phase retrieval for a sample of one material (J. Microsc. 206, 33, 2002)."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import constants, fft

from dynrecon.io import units
from dynrecon.io.options import ScanOptions
from dynrecon.io.raw import RawScan
from dynrecon.io.scanner import DetectorWindow
from dynrecon.scans.geometry import Geometry, VectorBeam
from dynrecon.scans.phase_filter import compute_transfer_function
from dynrecon.utils.errors import InputError, format_option_name
from dynrecon.utils.validation import validate_float

_WAVELENGTH_AT_1_KEV = constants.h * constants.c / (1e3 * constants.e)  # metres
_MARGIN_IN_FILTER_LENGTHS = 6
_MIN_TRANSMISSION = 1e-7  # the rounding error of the transform


class PhaseRetrieval:
    """A filter for frames of `input_window`, which extends the selected window by the filter's reach."""

    def __init__(self, raw: RawScan, options: ScanOptions, full_geometry: Geometry, window: DetectorWindow) -> None:
        length = _compute_filter_length(raw, options, full_geometry)
        pitches = full_geometry.pitch[[0, -1]] * window.bin_shape / full_geometry.magnification
        self.filter_lengths: list[float] = (length / pitches).tolist()  # in binned cells
        if self.filter_lengths[1] * window.bin_shape[1] > raw.frames.shape[2]:
            raise InputError(
                f"The phase retrieval would blur over {self.filter_lengths[1] * window.bin_shape[1]:.3g} cells, more "
                f"than the detector's width. Check that {format_option_name('energy')} is in keV, and that "
                f"{format_option_name('propagation')} and the cell size have the same unit."
            )
        axes = zip(
            (window.rows, window.columns), window.bin_shape, raw.frames.shape[1:], self.filter_lengths, strict=True
        )
        (rows, row_crop), (columns, column_crop) = (_extend_slice(*axis) for axis in axes)
        self.input_window = DetectorWindow(rows, columns, window.bin_shape)
        self.crop = (..., row_crop, column_crop)
        if self.input_window.binned_shape[0] == 1:
            self.filter_lengths[0] = 0.0
        self._gains = compute_transfer_function(self.input_window.binned_shape, self.filter_lengths).astype(np.float32)

    def filter_views(self, values: NDArray[Any]) -> NDArray[Any]:
        """Return the retrieved line integrals. The cosine transform mirrors each frame, so it needs no padding."""
        transmissions = np.exp(np.negative(values, out=values), out=values)
        spectra = fft.dctn(transmissions, axes=(1, 2), overwrite_x=True)
        spectra *= self._gains
        transmissions = fft.idctn(spectra, axes=(1, 2), overwrite_x=True)[self.crop]
        return -np.log(transmissions.clip(_MIN_TRANSMISSION))


def _extend_slice(cells: slice, bin_size: int, cell_count: int, filter_length: float) -> tuple[slice, slice]:
    """Return `cells` extended by whole bins, and the bins of the result that `cells` covers."""
    margin = math.ceil(_MARGIN_IN_FILTER_LENGTHS * filter_length)
    leading_bin_count = min(margin, cells.start // bin_size)
    trailing_bin_count = min(margin, (cell_count - cells.stop) // bin_size)
    extended_cells = slice(cells.start - leading_bin_count * bin_size, cells.stop + trailing_bin_count * bin_size)
    return extended_cells, slice(leading_bin_count, leading_bin_count + (cells.stop - cells.start) // bin_size)


def _compute_filter_length(raw: RawScan, options: ScanOptions, geometry: Geometry) -> float:
    """Return the decay length of the filter at the sample, in the scan's unit, and note the parameters."""
    delta_beta = validate_float(format_option_name("delta_beta"), options.delta_beta, greater_than=0)
    energy = _resolve_parameter("energy", options.energy, raw.energy)
    propagation = _resolve_parameter("propagation", options.propagation, raw.propagation or _get_distance(geometry))
    unit = units.get_unit_symbol(options.length_unit or raw.length_unit)
    if unit not in units.METRES_PER_UNIT or raw.length_unit == "cell":
        raise InputError(
            f"Phase retrieval needs lengths in a physical unit. Set {format_option_name('cell_size')} if the file has "
            f"none, and {format_option_name('length_unit')} to one of {', '.join(units.METRES_PER_UNIT)}."
        )
    raw.notes.append(
        f"The phase is retrieved by Paganin's method, for delta/beta = {delta_beta:g} at {energy:g} keV, "
        f"{propagation:g} {unit} of propagation and a magnification of {geometry.magnification:.4g}."
    )
    wavelength = _WAVELENGTH_AT_1_KEV / energy / units.METRES_PER_UNIT[unit]
    effective_distance = propagation / geometry.magnification  # the Fresnel scaling theorem
    return math.sqrt(delta_beta * wavelength * effective_distance / (4 * math.pi))


def _get_distance(geometry: Geometry) -> float | None:
    """Return the distance from the rotation axis to the detector of a point source."""
    if not isinstance(geometry, VectorBeam):
        return getattr(geometry, "origin_detector", None)
    vectors = geometry.changed(detector_offset=0.0).get_view_vectors(geometry.angles[:1])
    return None if vectors.parallel else float(vectors.centre[0] @ vectors.detector_normals[0])


def _resolve_parameter(name: str, user_value: float | None, file_value: float | None) -> float:
    if user_value is None and not file_value:
        raise InputError(f"Phase retrieval requires {format_option_name(name)}, which the file does not give.")
    return validate_float(format_option_name(name), file_value if user_value is None else user_value, greater_than=0)
