"""Conversion of a raw scan to line integrals and weights: the order of the steps in `preprocessing`."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import median_filter

from dynrecon.io.options import ScanOptions
from dynrecon.io.preprocessing.blocked_views import find_lost_views, find_shadowed_views
from dynrecon.io.preprocessing.flux import estimate_flux_offsets
from dynrecon.io.preprocessing.overflow import undo_signed_overflow
from dynrecon.io.preprocessing.phase_retrieval import PhaseRetrieval
from dynrecon.io.preprocessing.view_reader import CountsReader, ViewReader
from dynrecon.io.preprocessing.view_statistics import ViewStatistics
from dynrecon.io.raw import RawScan
from dynrecon.io.scanner import DetectorWindow
from dynrecon.io.stack import MAX_VALUE_COUNT
from dynrecon.scans.geometry import Floats, Geometry
from dynrecon.scans.phase_filter import FILTER_LENGTHS_KEY
from dynrecon.utils.chunks import find_contiguous_ranges, split_into_chunks
from dynrecon.utils.errors import InputError, format_option_name
from dynrecon.utils.lazy_array import READ_CHUNK_SIZE, Indices, LazyArray
from dynrecon.utils.validation import validate_integer

_MAX_IN_MEMORY_VALUE_COUNT = 1 << 26  # a larger scan stays in its file, and is corrected on each read
_MAX_SATURATED_FRACTION = 0.05
_MIN_FULL_WEIGHT_FLUX = 0.25  # relative to the median; below it, a view's weight is proportional to its flux
_MIN_STARVED_NOISE = 0.1  # on the darkest rays
_MIN_STARVED_NOISE_RATIO = 3  # of the darkest rays to the brightest
_MAX_LISTED_RANGE_COUNT = 8


class CorrectedProjections(NamedTuple):
    """In-memory or lazy arrays of shape (views, rows, columns)."""

    projections: Any
    weights: Any  # None if all weights are 1
    mean_profile: Floats  # (columns,): the mean over views and rows, before flux and ring correction


class _ScanCorrections(NamedTuple):
    """The corrections that depend on all views."""

    view_weights: Floats
    flux_offsets: Floats
    stripes: Floats | None
    phase_retrieval: PhaseRetrieval | None
    has_count_weights: bool

    def apply(self, values: NDArray[Any], weights: NDArray[Any], indices: Indices) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the corrected line integrals and weights of the views at `indices`. The arguments may be modified."""
        if self.flux_offsets.any():
            values -= self.flux_offsets[indices, None, None].astype(values.dtype)
        if self.stripes is not None:
            values -= self.stripes
        if self.phase_retrieval is not None:
            values = self.phase_retrieval.filter_views(values)
        weights = self.crop_cells(weights)
        if self.has_count_weights:
            weights = weights * np.exp(-values.clip(0))
        view_weights = self.view_weights[indices]
        if (view_weights < 1).any():
            values[view_weights == 0] = 0
            weights = weights * view_weights[:, None, None].astype(values.dtype)
        return values, weights

    def crop_cells(self, frames: NDArray[Any]) -> NDArray[Any]:
        """Return `frames` without the margin that phase retrieval reads."""
        return frames if self.phase_retrieval is None else frames[self.phase_retrieval.crop]


def correct_projections(
    raw: RawScan,
    view_indices: Indices,
    window: DetectorWindow,
    options: ScanOptions,
    angles: Floats,
    full_geometry: Geometry,
) -> CorrectedProjections:
    """Return the line integrals and weights of `view_indices`, which have `angles` in radians, within `window`."""
    shape = (len(view_indices), *window.binned_shape)
    _validate_input(raw, options, math.prod(shape) * math.prod(window.bin_shape))
    stripe_width = None
    if options.rings is not None:
        stripe_width = min(validate_integer(format_option_name("rings"), options.rings), shape[2])
    phase_retrieval = None
    if options.delta_beta is not None:
        phase_retrieval = PhaseRetrieval(raw, options, full_geometry, window)
        window = phase_retrieval.input_window
        raw.about[FILTER_LENGTHS_KEY] = phase_retrieval.filter_lengths
    elif FILTER_LENGTHS_KEY in raw.about:  # a saved scan
        raw.about[FILTER_LENGTHS_KEY] = np.divide(raw.about[FILTER_LENGTHS_KEY], window.bin_shape).tolist()

    has_counts = raw.has_counts(options)
    if has_counts or not (options.line_integrals or raw.has_line_integrals):
        raw = undo_signed_overflow(raw)
    reader = CountsReader(raw, view_indices, window, angles) if has_counts else ViewReader(raw, view_indices, window)
    statistics = ViewStatistics(reader, has_cache=math.prod(reader.shape) <= _MAX_IN_MEMORY_VALUE_COUNT)
    if statistics.is_empty:
        raise InputError("No ray in the scan has a usable value: all are NaN, or no brighter than the dark.")
    view_weights = np.ones(len(view_indices))
    flux_offsets = np.zeros(len(view_indices))
    has_count_weights = False
    if isinstance(reader, CountsReader):
        _report_detector_defects(reader, options)
        view_weights, flux_offsets = _correct_beam(reader, statistics, angles, options)
        has_count_weights = phase_retrieval is None and _is_photon_starved(reader, view_weights)
    if has_count_weights:
        raw.notes.append("The rays are weighted by their transmission, because the darkest are very noisy.")
    if statistics.invalid_ray_count:
        raw.notes.append(
            f"Rays left out: {statistics.invalid_ray_count:,} "
            "(defective cells, zingers, counts at or below the dark, NaN or zero weight)."
        )
    stripes = None
    if stripe_width is not None:
        stripes = _estimate_stripes(statistics.mean_projection, stripe_width)
        raw.notes.append(f"Stripes up to {stripe_width} cell(s) wide are subtracted, to suppress rings.")
    corrections = _ScanCorrections(view_weights, flux_offsets, stripes, phase_retrieval, has_count_weights)
    projections, weights = _create_arrays(reader, statistics, corrections, shape)
    return CorrectedProjections(projections, weights, statistics.mean_profile)


def _validate_input(raw: RawScan, options: ScanOptions, value_count: int) -> None:
    if value_count > MAX_VALUE_COUNT:
        raise InputError(
            f"The scan has {value_count:,} values, above the limit of {MAX_VALUE_COUNT:,}. "
            f"Select a subset with {format_option_name('rows')} or {format_option_name('views')}."
        )
    for name in "energy", "propagation":
        if getattr(options, name) is not None and options.delta_beta is None:
            raise InputError(
                f"{format_option_name(name)} is for phase retrieval. Set {format_option_name('delta_beta')} too."
            )
    if raw.darks and not raw.has_counts(options) and not options.line_integrals:
        raise InputError(
            f"There are darks but no flats. Set {format_option_name('flats')} or {format_option_name('counts')}."
        )


def _report_detector_defects(reader: CountsReader, options: ScanOptions) -> None:
    """Note the defects that `reader` has found. Raise `InputError` if saturation hides the open beam."""
    saturated_fraction = np.median(reader.saturated_ray_counts) / reader.rays_per_view
    if saturated_fraction > _MAX_SATURATED_FRACTION and not options.keep_drift:
        raise InputError(
            f"The views are saturated: {saturated_fraction:.0%} of a typical view is clipped at "
            f"{reader.saturation_level:g}, so their flux is unknown. If the flats have the views' exposure and flux, "
            f"set {format_option_name('keep_drift')} to leave these rays out."
        )
    counts_by_description = {
        "Zingers left out of the flats and darks": sum(reader.flat_field.zinger_counts.values()),
        "Dead, hot or saturated cells in the flats and darks": reader.flat_field.count_defective_cells(),
        "Stuck cells": len(reader.stuck_rows),
        "Saturated rays or full-scale zingers in the views": reader.saturated_ray_counts.sum(),
        "Zingers in the views": reader.zinger_counts.sum(),
    }
    reader.raw.notes += [f"{description}: {count:,}." for description, count in counts_by_description.items() if count]


def _correct_beam(
    reader: CountsReader, statistics: ViewStatistics, angles: Floats, options: ScanOptions
) -> tuple[Floats, Floats]:
    """Return each view's weight, which is 0 if the view is blocked, and its flux offset."""
    raw = reader.raw
    step_indices = np.zeros(len(angles)) if raw.step_indices is None else raw.step_indices[reader.view_indices]
    steps = np.split(np.arange(len(angles)), np.flatnonzero(np.diff(step_indices)) + 1)
    is_lost = find_lost_views(statistics.profiles, reader.starved_ray_counts / reader.rays_per_view)
    is_shadowed = np.concatenate(
        [find_shadowed_views(statistics.profiles[step], angles[step], is_lost[step]) for step in steps]
    )
    for mask, cause in (is_lost, "the beam is lost or blocked"), (is_shadowed, "a post or similar casts a shadow"):
        if mask.any():
            raw.notes.append(f"Views left out because {cause}: {_format_views(reader.view_indices[mask])}.")
    view_weights = np.where(is_lost | is_shadowed, 0.0, 1.0)
    if not view_weights.any():
        raise InputError("No view in the scan has a usable value: the beam is lost or blocked in all of them.")
    statistics.exclude_views(np.flatnonzero(view_weights == 0))
    if options.keep_drift:
        return view_weights, np.zeros(len(angles))

    offsets = estimate_flux_offsets(statistics, reader.flat_field, steps, raw.notes)
    relative_fluxes = np.exp(np.median(offsets[view_weights > 0]) - offsets)
    if (is_dim := (relative_fluxes < _MIN_FULL_WEIGHT_FLUX) & (view_weights > 0)).any():
        view_weights[is_dim] = relative_fluxes[is_dim] / _MIN_FULL_WEIGHT_FLUX
        raw.notes.append(f"Views with less weight for their low flux: {_format_views(reader.view_indices[is_dim])}.")
    return view_weights, offsets


def _is_photon_starved(reader: CountsReader, view_weights: Floats) -> bool:
    """Return whether weighting by counts lowers the error. With less noise, the discretisation error dominates."""
    noise = reader.estimate_noise_by_level(view_weights == 1)
    return bool(noise[-1] > max(_MIN_STARVED_NOISE, _MIN_STARVED_NOISE_RATIO * noise[0]))


def _format_views(view_indices: Indices) -> str:
    """Return the number of views and their first ranges, such as "4 (7, 60 to 62)"."""
    ranges = find_contiguous_ranges(view_indices)
    texts = [str(views[0]) if len(views) == 1 else f"{views[0]} to {views[-1]}" for views in ranges]
    suffix = " and others" if len(texts) > _MAX_LISTED_RANGE_COUNT else ""
    return f"{len(view_indices):,} (at index {', '.join(texts[:_MAX_LISTED_RANGE_COUNT])}{suffix})"


def _estimate_stripes(mean_projection: Floats, max_width: int) -> Floats:
    """Return the features of `mean_projection` that are at most `max_width` columns wide."""
    return mean_projection - median_filter(mean_projection, (1, 2 * max_width + 1), mode="nearest")


def _create_arrays(
    reader: ViewReader, statistics: ViewStatistics, corrections: _ScanCorrections, shape: tuple[int, ...]
) -> tuple[Any, Any]:
    """Return the projections and the weights: in memory if they fit, and otherwise lazy."""

    @functools.lru_cache(maxsize=1)  # a chunk's weights are often read directly after its values
    def read_chunk(chunk_indices: tuple[int, ...]) -> tuple[NDArray[Any], NDArray[Any]]:
        indices = np.array(chunk_indices)
        return corrections.apply(*reader.read_chunk(indices), indices)

    projections: Any
    weights: Any
    if statistics.cache is not None:
        projections, weights = corrections.apply(*statistics.cache, np.arange(shape[0]))
    elif math.prod(shape) <= _MAX_IN_MEMORY_VALUE_COUNT:  # only without the margin of phase retrieval
        chunks = split_into_chunks(np.arange(shape[0]), reader.shape[1:], READ_CHUNK_SIZE)
        projections, weights = np.empty((2, *shape), reader.dtype)
        for indices in chunks:
            projections[indices], weights[indices] = read_chunk(tuple(indices))
    else:
        projections = LazyArray(shape, reader.dtype, lambda indices: read_chunk(tuple(indices))[0])
        weights = LazyArray(shape, reader.dtype, lambda indices: read_chunk(tuple(indices))[1])
    if statistics.has_constant_weights and (corrections.view_weights == 1).all() and not corrections.has_count_weights:
        cell_weights = corrections.crop_cells(statistics.first_view_weights).astype(reader.dtype)
        weights = None if (cell_weights == 1).all() else np.broadcast_to(cell_weights, shape)
    return projections, weights
