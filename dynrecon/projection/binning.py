"""Binning of projections onto a coarser detector."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from dynrecon.scans.geometry import Geometry
from dynrecon.utils.binning import compute_overlaps, compute_weighted_means

type DetectorResponse = Callable[[Tensor], Tensor]  # linear, from (views, *detector) to the same shape


def bin_projections(
    geometry: Geometry, projections: Tensor, weights: Tensor | None, cells: tuple[int, ...]
) -> tuple[Geometry, Tensor, Tensor]:
    """Return a geometry of the same extent with `cells`, the weighted mean projections, and the mean weights."""
    binned_pitch = geometry.pitch * geometry.detector_shape / cells
    binned_geometry = geometry.changed(cells=cells, cell_size=binned_pitch)
    if weights is None:
        means = _average_cells(projections, cells)
        return binned_geometry, means, torch.ones_like(means)
    means, mean_weights = compute_weighted_means(projections, weights, lambda values: _average_cells(values, cells))
    return binned_geometry, means, mean_weights


def _average_cells(values: Tensor, detector_shape: tuple[int, ...]) -> Tensor:
    """Resample (views, *detector) `values` to (views, *detector_shape), weighting each cell by its overlap."""
    for new_size in detector_shape:
        old_size = values.shape[1]
        values = values.movedim(1, -1)
        if old_size != new_size:
            values = values @ _get_binning_matrix(old_size, new_size, values.dtype, values.device)
    return values


@functools.lru_cache(maxsize=4)  # the matrix can be as large as a chunk of views, and every chunk needs it
def _get_binning_matrix(old_size: int, new_size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    edges = torch.linspace(0, old_size, new_size + 1, dtype=torch.float64, device="cpu").numpy()
    matrix = compute_overlaps(old_size, edges) * (new_size / old_size)
    with torch.inference_mode(False):  # a later caller may differentiate through it
        return torch.from_numpy(matrix).to(device, dtype)


def bin_detector_response(
    response: DetectorResponse | None, geometry: Geometry, cells: tuple[int, ...]
) -> DetectorResponse | None:
    """Return the approximation of `response`, which acts on `geometry`'s detector, on a detector of `cells`."""
    if response is None or cells == geometry.detector_shape:
        return response

    def apply_response(views: Tensor) -> Tensor:
        mode = "linear" if len(cells) == 1 else "bilinear"
        upsampled = torch.nn.functional.interpolate(views[:, None], geometry.detector_shape, mode=mode)[:, 0]
        return views + bin_projections(geometry, response(upsampled) - upsampled, None, cells)[1]

    return apply_response
