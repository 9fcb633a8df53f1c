"""A scan's projections and weights in scaled units, read in chunks from memory or disk."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dynrecon.projection.binning import bin_projections
from dynrecon.scans.geometry import Geometry
from dynrecon.utils import storage
from dynrecon.utils.scratch_array import allocate_scratch_array


def divide_on_host(values: NDArray[Any], unit: float) -> Tensor:
    """Return the float64 quotient rounded to float32. NumPy converts in small buffers, without a float64 copy."""
    quotients = np.empty(values.shape, np.float32)
    return torch.from_numpy(np.divide(values, unit, out=quotients, dtype=np.float64))


def divide_on_device(values: NDArray[Any], unit: float, device: torch.device) -> Tensor:
    """Return the same bits as `divide_on_host`, computed on `device`, which must support float64."""
    transfer_dtype = np.float32 if np.can_cast(values.dtype, np.float32) else np.float64
    tensor = torch.from_numpy(np.require(values, transfer_dtype, ["C_CONTIGUOUS", "WRITEABLE", "ALIGNED"]).ravel())
    # For a Python scalar, CUDA would multiply by the reciprocal, which rounds differently.
    divisor = torch.full((1,), unit, dtype=torch.float64, device=device)
    return (tensor.to(device).double() / divisor).float().view(values.shape)


@dataclass(frozen=True, eq=False)
class Measurements:
    """`projections` and `weights`, which are divided by `unit` and `weight_unit` when read."""

    projections: Any  # any array that can be sliced along its view axis
    weights: Any = None
    unit: float = 1.0
    weight_unit: float = 1.0
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    def iterate_chunks(self, view_indices: np.ndarray) -> Iterator[tuple[np.ndarray, Tensor, Tensor | None]]:
        """Yield (view indices, projections, weights) for each chunk of the sorted `view_indices`.

        Projections are 0 where the weight is 0.
        """
        for chunk_view_indices in storage.split_indices(view_indices, self.projections.shape):
            projections = self._read_scaled_views(self.projections, chunk_view_indices, self.unit)
            weights = None
            if self.weights is not None:
                weights = self._read_scaled_views(self.weights, chunk_view_indices, self.weight_unit)
                projections.masked_fill_(weights == 0, 0)
            yield chunk_view_indices, projections, weights

    def _read_scaled_views(self, array: Any, view_indices: np.ndarray, unit: float) -> Tensor:
        values = storage.read_rows(array, view_indices)
        if self.device.type == "cuda":
            return divide_on_device(values, unit, self.device)
        return divide_on_host(values, unit).to(self.device)

    @cached_property
    def tensors(self) -> tuple[Tensor, Tensor | None]:
        """The projections and weights of all views, in memory."""
        projections = torch.empty(tuple(self.projections.shape), dtype=torch.float32, device=self.device)
        weights = None if self.weights is None else torch.empty_like(projections)
        for chunk_view_indices, chunk_projections, chunk_weights in self.iterate_chunks(np.arange(len(projections))):
            chunk = slice(chunk_view_indices[0], chunk_view_indices[-1] + 1)
            projections[chunk] = chunk_projections
            if weights is not None and chunk_weights is not None:
                weights[chunk] = chunk_weights
        return projections, weights

    def bin_views(
        self, geometry: Geometry, detector_shape: tuple[int, ...], view_indices: np.ndarray
    ) -> tuple[Geometry, Measurements]:
        """Return the views at `view_indices` binned to `detector_shape`, in memory. All other views are 0."""
        shape = self.projections.shape[0], *detector_shape
        projections = allocate_scratch_array(shape)
        weights = None if self.weights is None else allocate_scratch_array(shape)
        for chunk_view_indices, chunk_projections, chunk_weights in self.iterate_chunks(view_indices):
            binned_geometry, binned_projections, binned_weights = bin_projections(
                geometry, chunk_projections, chunk_weights, detector_shape
            )
            projections[chunk_view_indices] = binned_projections.cpu().numpy()
            if weights is not None:
                weights[chunk_view_indices] = binned_weights.cpu().numpy()
        return binned_geometry, Measurements(projections, weights, device=self.device)
