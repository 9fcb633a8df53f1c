"""A detector response as the rows of a sparse matrix, so that one ray can be predicted without its whole view."""

import math
import warnings

import torch
from torch import Tensor

from dynrecon.projection.binning import DetectorResponse
from dynrecon.utils.errors import FitWarning

_INITIAL_RADIUS = 2  # cells
_MAX_RELATIVE_ERROR = 3e-3  # allows for a GPU's reduced-precision convolutions
_MAX_ENTRY_COUNT = 1 << 26
_MAX_PROBE_VALUE_COUNT = 1 << 31
_PROBE_CHUNK_SIZE = 16  # views; a binned response expands each to the full detector


class ResponseRows:
    """The rows of `response` for the sorted flat `cell_indices` of a detector, each limited to a window of cells.

    A probe view has an impulse in every window, so a local response needs few probes on a detector of any size. The
    window is doubled until the rows reproduce `response` on test views.
    """

    @torch.no_grad()
    def __init__(self, response: DetectorResponse, detector_shape: tuple[int, ...], cell_indices: Tensor) -> None:
        self.cell_indices = cell_indices
        test_views = _create_test_views(detector_shape).to(cell_indices.device)
        expected = response(test_views.clone()).flatten(1)[:, cell_indices]
        max_window_size = min(_MAX_ENTRY_COUNT / len(cell_indices), _MAX_PROBE_VALUE_COUNT / math.prod(detector_shape))
        radius = _INITIAL_RADIUS
        while True:
            window_shape = _get_window_shape(radius, detector_shape)
            self.source_indices, entries = _probe_rows(response, detector_shape, cell_indices, window_shape)
            actual = torch.stack([(view.flatten()[self.source_indices] * entries).sum(1) for view in test_views])
            error = float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).nan_to_num(0).max())
            if error <= _MAX_RELATIVE_ERROR or window_shape == detector_shape:
                break
            radius *= 2
            if math.prod(_get_window_shape(radius, detector_shape)) > max_window_size:
                warnings.warn(
                    f"detector_response couples cells beyond a window of {window_shape} on a detector of "
                    f"{detector_shape}. Single rays use its approximation within that window, whose relative error is "
                    f"{error:.1%}. Grid and Template fit it exactly.",
                    FitWarning,
                    stacklevel=2,
                )
                break
        self.is_negative = entries < 0
        self.cumulative_magnitudes = entries.abs_().cumsum_(1)

    def sample_sources(self, cell_indices: Tensor, quantiles: Tensor) -> tuple[Tensor, Tensor]:
        """Map (rays, n) uniform `quantiles` to source cells and weights, in proportion to the entries of each row.

        The mean of weight * view[source cell] is the response to the view at (rays,) `cell_indices`.
        """
        row_indices = torch.searchsorted(self.cell_indices, cell_indices)
        cumulative_magnitudes = self.cumulative_magnitudes[row_indices]
        row_norms = cumulative_magnitudes[:, -1:]
        column_indices = torch.searchsorted(cumulative_magnitudes, quantiles * row_norms, right=True)
        entry_indices = row_indices[:, None], column_indices.clamp_max_(cumulative_magnitudes.shape[1] - 1)
        return self.source_indices[entry_indices], torch.where(self.is_negative[entry_indices], -row_norms, row_norms)


def _get_window_shape(radius: int, detector_shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(min(2 * radius + 1, size) for size in detector_shape)


def _create_test_views(detector_shape: tuple[int, ...]) -> Tensor:
    """Return white noise, and a random walk, which reveals a wide response of low amplitude."""
    generator = torch.Generator().manual_seed(0)
    noise, walk = torch.randn(2, *detector_shape, generator=generator, dtype=torch.float32, device="cpu")
    for axis in range(walk.ndim):
        walk = walk.cumsum(axis)
    return torch.stack([noise, walk])


def _probe_rows(
    response: DetectorResponse, detector_shape: tuple[int, ...], cell_indices: Tensor, window_shape: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    """Return the (rows, window size) flat source indices, in ascending order, and the entries at them."""
    device = cell_indices.device
    window_size = math.prod(window_shape)
    # The probe with index p has an impulse in each cell whose position modulo `window_shape` has the flat index p.
    probe_indices = cell_indices.new_zeros(())
    source_indices = cell_indices.new_zeros(len(cell_indices), 1)
    cell_positions = torch.unravel_index(cell_indices, detector_shape)
    for size, period, positions in zip(detector_shape, window_shape, cell_positions, strict=True):
        probe_indices = probe_indices[..., None] * period + torch.arange(size, device=device) % period
        window_starts = (positions - period // 2).clamp(0, size - period)
        source_positions = window_starts[:, None] + torch.arange(period, device=device)
        source_indices = (source_indices[..., None] * size + source_positions[:, None]).flatten(1)

    responses = torch.empty(window_size, len(cell_indices), dtype=torch.float32, device=device)
    for chunk_indices in torch.arange(window_size, device=device).split(_PROBE_CHUNK_SIZE):
        probes = probe_indices == chunk_indices.view(-1, *[1] * len(detector_shape))
        responses[chunk_indices] = response(probes.float()).flatten(1)[:, cell_indices]
    return source_indices, responses.T.gather(1, probe_indices.flatten()[source_indices])
