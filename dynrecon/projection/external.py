"""ASTRA's and tomosipo's operators, as replacements for the built-in `Projector`."""

import importlib
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from dynrecon.projection.bridges import to_astra
from dynrecon.projection.linear import LinearMap
from dynrecon.projection.projector import Projector
from dynrecon.scans.geometry import Floats, Geometry, Volume
from dynrecon.utils.errors import InputError
from dynrecon.utils.validation import validate_choice

type ArrayFunction = Callable[[np.ndarray], np.ndarray]
type OperatorPair = tuple[ArrayFunction, ArrayFunction]  # the projection and the backprojection

_INSTALL_COMMANDS = {
    "astra": "pip install astra-toolbox",
    "tomosipo": "pip install git+https://github.com/ahendriksen/tomosipo",
}
_MAX_CACHED_OPERATOR_COUNT = 4096  # there is one operator for each set of views
_TEST_BLOB_CENTRE = (0.3, -0.2, 0.4)  # in half extents of the volume
_TEST_VIEW_COUNT = 5
_MAX_TEST_RELATIVE_ERROR = 0.25


def _import_package(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(f"projector={name!r} needs that package ({error}). Run: {_INSTALL_COMMANDS[name]}") from error


class _ExternalProjector(Projector):
    """A `Projector` that delegates to another package, on float32 arrays in host memory."""

    package_name: str

    def __init__(self, geometry: Geometry, angles: ArrayLike, volume: Volume, rays_per_cell: int | None = None) -> None:
        super().__init__(geometry, angles, volume, rays_per_cell)
        self.package = _import_package(self.package_name)
        if self.uses_3d_operator and not _import_package("astra").use_cuda():
            raise InputError(f"{self.package_name} has no {volume.ndim}D operator without CUDA. Omit projector=.")
        self._operator_cache: dict[tuple[int, ...], OperatorPair] = {}
        self._validate_convention()

    @property
    def uses_3d_operator(self) -> bool:
        return self.volume.ndim == 3

    def create_operators(self, projection_geometry: dict[str, Any], volume_geometry: dict[str, Any]) -> OperatorPair:
        """Return the package's projection and backprojection for two ASTRA dicts."""
        raise NotImplementedError

    def _validate_convention(self) -> None:
        """Compare with the built-in projector on an off-centre blob, which detects a different axis convention."""
        blob = np.ones((), np.float32)
        centred_volume = Volume(self.volume.shape, self.volume.pixel_size)
        axes = zip(centred_volume.centres(), centred_volume.half_extent, _TEST_BLOB_CENTRE, strict=False)
        for coordinates, half_extent, centre in axes:
            profile = np.exp(-8 * (coordinates / half_extent - centre) ** 2).astype(np.float32)
            blob = np.multiply.outer(blob, profile)
        view_indices = np.unique(np.linspace(0, len(self.angles) - 1, _TEST_VIEW_COUNT).astype(int))
        expected = Projector(self.geometry, self.angles[view_indices], self.volume, self.rays_per_cell)(blob)
        project_image, _ = self._get_operators(tuple(view_indices.tolist()))
        error_norm = np.linalg.norm(project_image(blob) - expected)
        if error_norm > _MAX_TEST_RELATIVE_ERROR * np.linalg.norm(expected):
            raise InputError(
                f"{self.package_name}'s projections differ from the built-in projector's by more than "
                f"{_MAX_TEST_RELATIVE_ERROR:.0%} in this geometry. Omit projector=."
            )

    def _get_operators(self, view_indices: tuple[int, ...]) -> OperatorPair:
        if view_indices not in self._operator_cache:
            if len(self._operator_cache) >= _MAX_CACHED_OPERATOR_COUNT:
                self._operator_cache.clear()
            self._operator_cache[view_indices] = self._adapt_operators(self.angles[list(view_indices)])
        return self._operator_cache[view_indices]

    def _adapt_operators(self, angles: Floats) -> OperatorPair:
        """Return operators in dynrecon's layout and units. The package gets lengths in pixels, and one cell per ray."""
        pixel_size = self.volume.pixel_size
        rays_per_cell = self.rays_per_cell
        shape = self.volume.shape
        detector_shape = self.geometry.detector_shape

        geometry = self.geometry.scale_lengths(1 / pixel_size)
        ray_counts = [rays_per_cell * size for size in detector_shape]
        geometry = geometry.changed(cells=ray_counts, cell_size=geometry.pitch / rays_per_cell)
        projection_geometry = to_astra(geometry, angles, vectors=True)
        if self.uses_3d_operator and len(shape) == 2:
            projection_geometry = _embed_in_3d(projection_geometry)
        external_shape = (1, *shape)[-3:] if self.uses_3d_operator else shape
        external_centre = np.divide((0, *self.volume.centre)[-len(external_shape) :], pixel_size)
        volume_geometry = to_astra(Volume(external_shape, 1.0, external_centre))
        project_external, backproject_external = self.create_operators(projection_geometry, volume_geometry)

        # (views, cells, rays_per_cell) in 2D, and (views, rows, rays_per_cell, columns, rays_per_cell) in 3D.
        ray_shape = (len(angles), *(size for cell_count in detector_shape for size in (cell_count, rays_per_cell)))
        subcell_axes = tuple(range(2, len(ray_shape), 2))

        # In 3D, ASTRA's row index increases along +y, and its projections are (row, angle, column).
        def project_image(image: np.ndarray) -> np.ndarray:
            if self.uses_3d_operator:
                image = image.reshape(external_shape)[:, ::-1]
            ray_values = project_external(np.ascontiguousarray(image, np.float32))
            if self.uses_3d_operator:
                ray_values = ray_values.swapaxes(0, 1)
            return ray_values.reshape(ray_shape).mean(subcell_axes) * pixel_size

        def backproject_views(projections: np.ndarray) -> np.ndarray:
            scaled_projections = projections * (pixel_size / rays_per_cell ** len(detector_shape))
            ray_values = np.broadcast_to(np.expand_dims(scaled_projections, subcell_axes), ray_shape)
            ray_values = ray_values.reshape(len(angles), -1, ray_counts[-1])
            ray_values = ray_values.swapaxes(0, 1) if self.uses_3d_operator else ray_values[:, 0]
            image = backproject_external(np.array(ray_values, np.float32, order="C"))
            if self.uses_3d_operator:
                image = image[:, ::-1]
            return image.reshape(shape)

        return project_image, backproject_views

    def get_paired_operator(self, frame_indices: Tensor, view_indices: Tensor, frame_count: int) -> LinearMap:
        frame_array = frame_indices.cpu().numpy()
        view_array = view_indices.cpu().numpy()
        groups = []
        for frame in np.unique(frame_array):
            pair_indices = np.flatnonzero(frame_array == frame)
            groups.append((frame, pair_indices, self._get_operators(tuple(view_array[pair_indices].tolist()))))

        def project_frames(frames: Tensor) -> Tensor:
            images = frames.cpu().numpy()
            output = np.zeros((len(view_array), *self.range_shape[1:]), np.float32)
            for frame, pair_indices, (project_image, _) in groups:
                output[pair_indices] = project_image(images[frame])
            return torch.from_numpy(output).to(frames)

        def backproject_pairs(projections: Tensor) -> Tensor:
            values = projections.cpu().numpy()
            output = np.zeros((frame_count, *self.domain_shape), np.float32)
            for frame, pair_indices, (_, backproject_views) in groups:
                output[frame] = backproject_views(values[pair_indices])
            return torch.from_numpy(output).to(projections)

        return LinearMap(project_frames, backproject_pairs)


def _embed_in_3d(projection_geometry: dict[str, Any]) -> dict[str, Any]:
    """Return a 2D ASTRA vector geometry as a 3D one with a single detector row."""
    vectors = np.pad(projection_geometry["Vectors"].reshape(-1, 3, 2), ((0, 0), (0, 1), (0, 1)))
    vectors[:, 3, 2] = 1  # the row step is +z
    return {
        "type": {"parallel_vec": "parallel3d_vec", "fanflat_vec": "cone_vec"}[projection_geometry["type"]],
        "DetectorRowCount": 1,
        "DetectorColCount": projection_geometry["DetectorCount"],
        "Vectors": vectors.reshape(len(vectors), -1),
    }


class AstraProjector(_ExternalProjector):
    """In 2D, ASTRA's CPU projectors, whose transposes are exact. In 3D, its CUDA projector."""

    package_name = "astra"

    def create_operators(self, projection_geometry: dict[str, Any], volume_geometry: dict[str, Any]) -> OperatorPair:
        astra = self.package
        cpu_projector_types = {"parallel_vec": "linear", "fanflat_vec": "line_fanflat"}
        projector_type = cpu_projector_types.get(projection_geometry["type"], "cuda3d")
        projector_id = astra.create_projector(projector_type, projection_geometry, volume_geometry)
        operator = astra.OpTomo(projector_id)
        registry = astra.projector3d if self.uses_3d_operator else astra.projector
        weakref.finalize(operator, registry.delete, projector_id)
        return operator.FP, operator.BP


class TomosipoProjector(_ExternalProjector):
    """tomosipo's operator, which is always 3D and requires CUDA."""

    package_name = "tomosipo"
    uses_3d_operator = True

    def create_operators(self, projection_geometry: dict[str, Any], volume_geometry: dict[str, Any]) -> OperatorPair:
        tomosipo = self.package
        operator = tomosipo.operator(tomosipo.from_astra(volume_geometry), tomosipo.from_astra(projection_geometry))
        return operator, operator.T


PROJECTORS: dict[str | None, type[Projector]] = {
    None: Projector,
    "astra": AstraProjector,
    "tomosipo": TomosipoProjector,
}


def validate_projector(name: str | None, batch: str) -> None:
    """Validate a field's `projector` option. External packages project arrays, which only `batch="frames"` renders."""
    validate_choice("projector", name, PROJECTORS)
    if name and batch != "frames":
        raise InputError(
            f"projector={name!r} needs whole frames, but batch={batch!r}. "
            'Use NeuralField.published(), or batch="frames".'
        )
