"""The X-ray transform of arrays, as a linear operator."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from dynrecon.kernels.strided_copy import copy_frames
from dynrecon.projection.frame_projector import FrameProjector, create_frame_projector, get_default_rays_per_cell
from dynrecon.projection.linear import LinearMap
from dynrecon.scans.geometry import Geometry, Volume
from dynrecon.utils.errors import InputError
from dynrecon.utils.validation import validate_integer, validate_real_array, validate_type, validate_vector


class Projector:
    """`A(x)` maps (..., *volume.shape) to (..., views, *detector), and `A.T(y)` is its exact transpose.

    Both accept NumPy arrays or tensors, preserve a floating-point dtype and the device, and are differentiable.
    A cell is the mean of `rays_per_cell` rays along each of its axes: by default, about one for each pixel it covers.
    """

    def __init__(self, geometry: Geometry, angles: ArrayLike, volume: Volume, rays_per_cell: int | None = None) -> None:
        validate_type("geometry", geometry, Geometry, "a ParallelBeam, FanBeam or ConeBeam")
        validate_type("volume", volume, Volume, "a Volume")
        self.geometry = geometry
        self.angles = validate_vector("angles", angles)
        self.volume = volume
        if not len(self.angles):
            raise InputError("angles is empty. Pass at least one angle.")
        geometry.validate_volume(volume, self.angles)
        if rays_per_cell is None:
            rays_per_cell = get_default_rays_per_cell(geometry, volume)
        self.rays_per_cell = validate_integer("rays_per_cell", rays_per_cell)
        self.domain_shape = volume.shape
        self.range_shape = (len(self.angles), *geometry.detector_shape)
        self._frame_projectors: dict[tuple[torch.device, torch.dtype], FrameProjector] = {}

    def __call__[Array: (np.ndarray, Tensor)](self, x: Array) -> Array:
        return self._apply_operator(x, is_transposed=False)

    def T[Array: (np.ndarray, Tensor)](self, y: Array) -> Array:  # noqa: N802
        """Backproject `y`: the transpose with respect to unweighted sums over pixels and cells."""
        return self._apply_operator(y, is_transposed=True)

    def _apply_operator(self, array: Any, is_transposed: bool) -> Any:
        if not isinstance(array, Tensor):
            array = validate_real_array("The projector's input", array)
            dtype = np.float64 if array.dtype.kind == "f" and array.itemsize >= 8 else np.float32
            tensor = torch.from_numpy(np.require(array, dtype, ["C_CONTIGUOUS", "WRITEABLE"]))
            return self._apply_operator(tensor, is_transposed).numpy()

        input_shape = self.range_shape if is_transposed else self.domain_shape
        output_shape = self.domain_shape if is_transposed else self.range_shape
        if array.shape[-len(input_shape) :] != input_shape or array.is_complex():
            raise InputError(
                f"The projector's input must be real, with a shape that ends in {input_shape}, "
                f"but it has shape {tuple(array.shape)} and dtype {array.dtype}."
            )
        batch = (array if array.dtype == torch.float64 else array.float()).reshape(-1, *input_shape)
        view_count = len(self.angles)
        pair_indices = torch.arange(len(batch) * view_count, device=array.device)
        operator = self.get_paired_operator(pair_indices // view_count, pair_indices % view_count, len(batch))
        output = operator.T(batch.flatten(0, 1)) if is_transposed else operator(batch)
        output = output.contiguous().view(*array.shape[: -len(input_shape)], *output_shape)
        return output.to(array.dtype) if array.is_floating_point() else output

    def get_paired_operator(self, frame_indices: Tensor, view_indices: Tensor, frame_count: int) -> LinearMap:
        """Return the map from (frame_count, *shape) to (pairs, *detector).

        Pair i is the projection of frame `frame_indices[i]` in view `view_indices[i]`. `frame_indices` must be sorted.
        """

        def project_frames(frames: Tensor) -> Tensor:
            projector = self._get_frame_projector(frames)
            padded_frames = projector.allocate_frames(frame_count)
            _copy_frames(frames, padded_frames.interior)
            return projector.project(padded_frames, frame_indices, view_indices).contiguous()

        def backproject_views(projections: Tensor) -> Tensor:
            projector = self._get_frame_projector(projections)
            padded_frames = projector.allocate_frames(frame_count)
            projector.backproject(projections, frame_indices, view_indices, padded_frames)
            interior = padded_frames.interior
            return interior if self.volume.ndim == 2 else _copy_frames(interior, interior.new_empty(interior.shape))

        return LinearMap(project_frames, backproject_views)

    def _get_frame_projector(self, like: Tensor) -> FrameProjector:
        key = like.device, like.dtype
        if key not in self._frame_projectors:
            arguments = self.geometry, self.angles, self.volume, self.rays_per_cell
            self._frame_projectors[key] = create_frame_projector(*arguments, *key)
        return self._frame_projectors[key]


def _copy_frames(source: Tensor, destination: Tensor) -> Tensor:
    """Copy `source` to `destination`, and return it. In 3D, their axes are stored in different orders."""
    if destination.ndim != 4 or destination.device.type != "cpu":
        return destination.copy_(source)
    copy_frames(source.expand_as(destination).numpy(force=True), destination.numpy())
    return destination
