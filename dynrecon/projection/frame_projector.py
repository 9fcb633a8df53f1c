"""Joseph's method on padded frames, by the fastest kernel for the device, the data type and the geometry."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dynrecon.kernels import upright_joseph
from dynrecon.kernels.joseph import PADDING
from dynrecon.kernels.simd import LANE_COUNT
from dynrecon.projection import joseph
from dynrecon.projection.rays import Beam
from dynrecon.scans.geometry import ConeBeam, FanBeam, Floats, Geometry, ParallelBeam, Volume
from dynrecon.utils.device_check import DeviceCheck, make_test_values, passes_device_check, report_synchronisation

_RAY_CHUNK_SIZE = 1 << 18
_MAX_CACHED_RAY_COUNT = 1 << 22  # beyond this, paths are traced again at each call, to bound the memory
_UPRIGHT_RAY_CHUNK_SIZE = 1 << 22
_MAX_TILT = 1e-5  # voxels, by which a column's rays may differ in (y, x) and still count as upright


class PaddedFrames(NamedTuple):
    """Frames with a zero border, which spares the kernels all bounds checks. In 3D, z is the fastest axis."""

    storage: Tensor  # (frames, y, x, z) or (frames, y, x)
    interior: Tensor  # a view, shaped (frames, *volume.shape)

    def take_leading(self, frame_count: int) -> PaddedFrames:
        return PaddedFrames(self.storage[:frame_count], self.interior[:frame_count])


class FrameProjector:
    """Pair i projects frame `frame_indices[i]`, which are sorted, along the rays of view `view_indices[i]`.

    A cell is the mean of `rays_per_cell` rays along each of its axes. Subclasses project those rays.
    """

    def __init__(
        self,
        geometry: Geometry,
        angles: Floats,
        volume: Volume,
        rays_per_cell: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.geometry = geometry.changed(
            cells=tuple(size * rays_per_cell for size in geometry.detector_shape),
            cell_size=geometry.pitch / rays_per_cell,
        )
        self.angles = angles
        self.volume = volume
        self.rays_per_cell = rays_per_cell
        self.device = device
        self.dtype = dtype

    def allocate_frames(self, frame_count: int) -> PaddedFrames:
        *heights, row_count, column_count = self.volume.shape
        padded_heights = [(math.ceil(height / LANE_COUNT) + 1) * LANE_COUNT for height in heights]
        shape = (frame_count, row_count + 2 * PADDING, column_count + 2 * PADDING, *padded_heights)
        # A vector load may extend past the last voxel.
        values = torch.zeros(math.prod(shape) + 2 * LANE_COUNT, dtype=self.dtype, device=self.device)
        storage = values[: math.prod(shape)].view(shape)
        padded = storage.movedim(-1, 1) if heights else storage
        return PaddedFrames(storage, padded[:, *(slice(PADDING, PADDING + size) for size in self.volume.shape)])

    def project(self, frames: PaddedFrames, frame_indices: Tensor, view_indices: Tensor) -> Tensor:
        """Return the (pairs, *detector) line integrals."""
        rays = self._project_rays(frames, frame_indices, view_indices)
        if self.rays_per_cell == 1:
            return rays
        for axis in range(1, rays.ndim):
            rays = rays.unflatten(axis, (-1, self.rays_per_cell)).mean(axis + 1)
        return rays

    def backproject(self, values: Tensor, frame_indices: Tensor, view_indices: Tensor, frames: PaddedFrames) -> None:
        """Add the transpose of `project` to `frames`. Their border receives meaningless values."""
        if self.rays_per_cell > 1:
            for axis in range(1, values.ndim):
                values = (values / self.rays_per_cell).repeat_interleave(self.rays_per_cell, dim=axis)
        self._backproject_rays(values, frame_indices, view_indices, frames)

    def _project_rays(self, frames: PaddedFrames, frame_indices: Tensor, view_indices: Tensor) -> Tensor:
        raise NotImplementedError

    def _backproject_rays(
        self, rays: Tensor, frame_indices: Tensor, view_indices: Tensor, frames: PaddedFrames
    ) -> None:
        raise NotImplementedError


class TracedProjector(FrameProjector):
    """Takes any geometry, from a table of the rays' paths. A CPU runs numba kernels, and other devices torch."""

    @cached_property
    def _path_cache(self) -> dict[int, joseph.Paths]:
        return {}

    def _iterate_chunks(self, view_indices: Tensor) -> Iterator[tuple[joseph.Paths, Tensor | slice, Tensor]]:
        """Yield the paths of a chunk of views, the pairs that use them, and each pair's view within the chunk."""
        report_synchronisation("TracedProjector")
        ray_count = math.prod(self.geometry.detector_shape)
        chunk_size = max(1, _RAY_CHUNK_SIZE // ray_count)
        chunk_indices = view_indices // chunk_size
        for chunk_index in chunk_indices.unique().tolist():
            first = chunk_index * chunk_size
            paths = self._path_cache.get(first)
            if paths is None:
                beam = Beam(self.geometry, self.angles[first : first + chunk_size], self.device)
                paths = joseph.trace_rays(beam.get_all_rays(slice(None)), self.volume)
                if (first + 1) * ray_count <= _MAX_CACHED_RAY_COUNT:
                    self._path_cache[first] = paths
            pairs = slice(None) if chunk_size >= len(self.angles) else (chunk_indices == chunk_index).nonzero()[:, 0]
            yield paths, pairs, view_indices[pairs] - first

    def _project_rays(self, frames: PaddedFrames, frame_indices: Tensor, view_indices: Tensor) -> Tensor:
        rays = frames.storage.new_empty(len(view_indices), math.prod(self.geometry.detector_shape))
        for paths, pairs, views in self._iterate_chunks(view_indices):
            rays[pairs] = joseph.project_pairs(*frames, paths, frame_indices[pairs], views)
        return rays.unflatten(1, self.geometry.detector_shape)

    def _backproject_rays(
        self, rays: Tensor, frame_indices: Tensor, view_indices: Tensor, frames: PaddedFrames
    ) -> None:
        for paths, pairs, views in self._iterate_chunks(view_indices):
            joseph.backproject_pairs(rays[pairs].flatten(1), paths, frame_indices[pairs], views, *frames)


class _VectorProjector(FrameProjector):
    """The base of the kernels that compute each ray from its view's vectors."""

    @cached_property
    def _is_cone(self) -> bool:
        return not self.geometry.get_view_vectors(self.angles[:1]).parallel

    @cached_property
    def _ray_shape(self) -> tuple[int, ...]:
        """(columns, rows), where a 2D detector has one row."""
        return (*self.geometry.detector_shape[::-1], 1)[:2]

    @cached_property
    def _vectors(self) -> Floats:
        """(views, 4, 3), in padded voxel indices: the first ray's direction, a point on it, and the two steps."""
        views = self.geometry.get_view_vectors(self.angles)
        source, centre, steps, _ = views.translate(np.negative(self.volume.centre))
        if self._is_cone:
            # A detector that is moved along the rays to the volume keeps float32 accurate at any distance.
            scale = np.linalg.norm(source, axis=1, keepdims=True) / np.linalg.norm(
                centre - source, axis=1, keepdims=True
            )
            centre = source + (centre - source) * scale
            steps = steps * scale[:, None]
        else:
            centre = centre - (centre * source).sum(1, keepdims=True) * source
        first_cell = centre - (np.array(self.geometry.detector_shape) - 1) / 2 @ steps
        vectors = np.zeros((len(self.angles), 4, 3))
        ndim = self.volume.ndim
        vectors[:, 0, -ndim:] = first_cell - source if self._is_cone else source
        vectors[:, 1, -ndim:] = first_cell + self.volume.half_extent + (PADDING - 0.5) * self.volume.pixel_size
        vectors[:, 2 : 1 + ndim, -ndim:] = steps[:, ::-1]
        return vectors / self.volume.pixel_size

    def _to_detector_order(self, rays: Tensor) -> Tensor:
        """Convert the kernels' (pairs, columns, rows) integrals, which are in voxels of length."""
        return rays.mul_(self.volume.pixel_size).mT.view(len(rays), *self.geometry.detector_shape)

    def _to_kernel_order(self, rays: Tensor) -> Tensor:
        return (rays.reshape(len(rays), *self._ray_shape[::-1]).mT * self.volume.pixel_size).contiguous()


class UprightProjector(_VectorProjector):
    """The vectorised CPU kernels, for float32 in 3D where `is_applicable`."""

    @cached_property
    def _is_descending(self) -> bool:
        """Whether the rows run along -z. The kernels then take them in reverse order."""
        return bool(self._vectors[0, 3, 0] < 0)

    @cached_property
    def _ascending_vectors(self) -> Floats:
        vectors = self._vectors.copy()
        if self._is_descending:
            last_row_offsets = (self._ray_shape[1] - 1) * vectors[:, 3]
            vectors[:, 0] += self._is_cone * last_row_offsets
            vectors[:, 1] += last_row_offsets
            vectors[:, 3] *= -1
        return vectors

    @property
    def is_applicable(self) -> bool:
        if np.abs(self._vectors[:, 3, 1:]).max() * self._ray_shape[1] >= _MAX_TILT:
            return False
        frame_shape = tuple(size + 2 * PADDING for size in self.volume.shape[1:])
        return upright_joseph.supports_views(self._ascending_vectors, self._is_cone, frame_shape, *self._ray_shape)

    def _project_rays(self, frames: PaddedFrames, frame_indices: Tensor, view_indices: Tensor) -> Tensor:
        rays = frames.storage.new_empty(len(view_indices), *self._ray_shape)
        vectors = self._ascending_vectors[view_indices.numpy()]
        indices = frame_indices.contiguous().numpy()
        upright_joseph.project_pairs(
            frames.storage.numpy(), self.volume.shape[0], vectors, self._is_cone, indices, rays.numpy()
        )
        return self._to_detector_order(rays.flip(2) if self._is_descending else rays)

    def _backproject_rays(
        self, rays: Tensor, frame_indices: Tensor, view_indices: Tensor, frames: PaddedFrames
    ) -> None:
        chunk_size = max(1, _UPRIGHT_RAY_CHUNK_SIZE // math.prod(self._ray_shape))
        for chunk, indices, views in zip(
            *(tensor.split(chunk_size) for tensor in (rays, frame_indices, view_indices)), strict=True
        ):
            bounds = np.searchsorted(indices.numpy(), np.arange(len(frames.storage) + 1))
            vectors = self._ascending_vectors[views.numpy()]
            values = self._to_kernel_order(chunk.flip(1) if self._is_descending else chunk).numpy()
            upright_joseph.backproject_pairs(
                frames.storage.numpy(), self.volume.shape[0], vectors, self._is_cone, bounds, values
            )


class TritonProjector(_VectorProjector):
    """The GPU kernels, for any geometry. They never wait for the device, so a CUDA graph can capture them."""

    @cached_property
    def _device_vectors(self) -> Tensor:
        return torch.from_numpy(self._vectors).to(self.device, self.dtype)

    def _launch_kernel(
        self, frames: PaddedFrames, frame_indices: Tensor, view_indices: Tensor, rays: Tensor, is_transpose: bool
    ) -> None:
        from dynrecon.kernels.gpu.joseph import launch_joseph

        vectors = self._device_vectors[view_indices]
        indices = frame_indices.contiguous()
        with torch.cuda.device_of(rays):  # Triton launches on the current device
            launch_joseph(frames.storage, self.volume.shape, vectors, self._is_cone, indices, rays, is_transpose)

    def _project_rays(self, frames: PaddedFrames, frame_indices: Tensor, view_indices: Tensor) -> Tensor:
        rays = frames.storage.new_empty(len(view_indices), *self._ray_shape)
        self._launch_kernel(frames, frame_indices, view_indices, rays, is_transpose=False)
        return self._to_detector_order(rays)

    def _backproject_rays(
        self, rays: Tensor, frame_indices: Tensor, view_indices: Tensor, frames: PaddedFrames
    ) -> None:
        self._launch_kernel(frames, frame_indices, view_indices, self._to_kernel_order(rays), is_transpose=True)


def _run_projector_check(
    device: torch.device, ndim: int, is_cone: bool, dtype: torch.dtype
) -> list[tuple[Tensor, Tensor]]:
    volume = Volume((7, 10, 9)[-ndim:], 0.2)
    cells: Any = (35, 6) if ndim == 3 else 131  # more than one tile of rays
    cell_size: Any = (0.07, 0.4) if ndim == 3 else 0.02
    geometry: Geometry = ParallelBeam(cells, cell_size)
    if is_cone:
        geometry = (ConeBeam if ndim == 3 else FanBeam)(cells, cell_size, 3.0, 1.0)
    angles = np.array([0.3, 1.9, 4.1])
    indices = torch.tensor([0, 1, 1]), torch.arange(3)
    images = make_test_values((2, *volume.shape), dtype)
    paths = joseph.trace_rays(Beam(geometry, angles).get_all_rays(slice(None)), volume)
    expected_rays = joseph.project_reference(images, paths, *indices)
    expected_images = images.clone()
    joseph.backproject_reference(expected_rays, paths, *indices, expected_images)

    projector = TritonProjector(geometry, angles, volume, 1, device, dtype)
    frames = projector.allocate_frames(2)
    frames.interior.copy_(images)
    frame_indices, view_indices = (tensor.to(device) for tensor in indices)
    rays = projector.project(frames, frame_indices, view_indices)
    projector.backproject(rays, frame_indices, view_indices, frames)
    return [(rays.flatten(1), expected_rays), (frames.interior, expected_images)]


PROJECTOR_CHECK = DeviceCheck(
    "The Triton projector", "Projection uses torch operations instead, which are much slower.", _run_projector_check
)


def get_default_rays_per_cell(geometry: Geometry, volume: Volume) -> int:
    """Return about one ray for each pixel that a cell covers."""
    covered_pixel_count = geometry.pitch.max() / geometry.magnification / volume.pixel_size
    return min(max(1, round(covered_pixel_count)), max(volume.shape))


def create_frame_projector(
    geometry: Geometry,
    angles: Floats,
    volume: Volume,
    rays_per_cell: int | None,
    device: torch.device,
    dtype: torch.dtype,
) -> FrameProjector:
    arguments = geometry, angles, volume, rays_per_cell or get_default_rays_per_cell(geometry, volume), device, dtype
    is_cone = not geometry.get_view_vectors(angles[:1]).parallel
    if passes_device_check(PROJECTOR_CHECK, device, volume.ndim, is_cone, dtype):
        return TritonProjector(*arguments)
    if device.type == "cpu" and dtype == torch.float32 and volume.ndim == 3:
        upright = UprightProjector(*arguments)
        if upright.is_applicable:
            return upright
    return TracedProjector(*arguments)
