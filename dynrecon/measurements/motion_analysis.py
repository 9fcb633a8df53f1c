"""A result's displacement and error bars on a lattice, with a cache, since most uses need them for several volumes."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from dynrecon.measurements import lattice as lattices
from dynrecon.measurements.displacement_error import ErrorModel, compute_time_factor
from dynrecon.measurements.error_map import ErrorMap
from dynrecon.measurements.information import Acquisition, measure_information
from dynrecon.measurements.protocol import MovingImage
from dynrecon.measurements.registration import measure_misalignment
from dynrecon.scans.geometry import Floats, Volume

_TIME_CHUNK_SIZE = 8
_CACHE_SIZE = 16
_MAX_VALID_ERROR = 0.5  # pixels
_MAX_VALID_RELATIVE_ERROR = 0.2  # of a displacement that is larger than that allows


class MotionAnalysis:
    """Measures `source`, whose motion is unknown where its attenuation is below `material_threshold`.

    If it `is_aligned`, all its images are one image that the motion carries, so they cannot show any further motion.
    """

    def __init__(
        self, source: MovingImage, acquisition: Acquisition, material_threshold: float, is_aligned: bool
    ) -> None:
        self.source = source
        self.lattice = lattices.plan_lattice(source.volume)
        self._acquisition = acquisition
        self._material_threshold = material_threshold
        self._is_aligned = is_aligned
        self._cache: dict[tuple[object, ...], object] = {}

    def plan_lattice(self, volume: Volume) -> Volume:
        """Return `lattice` if it covers `volume`, and otherwise one that covers both."""
        return lattices.plan_lattice(self.source.volume, volume)

    def _get_cached[T](self, key: tuple[object, ...], compute_value: Callable[[], T]) -> T:
        value = self._cache.pop(key) if key in self._cache else compute_value()
        self._cache[key] = value  # the least recently used is first
        if len(self._cache) > _CACHE_SIZE:
            del self._cache[next(iter(self._cache))]
        return value  # type: ignore[return-value]

    def iterate_displacements(self, lattice: Volume, times: Sequence[float] | Floats) -> Iterator[Tensor]:
        """Yield the (d, *lattice.shape) displacement from `times[0]` to each of `times`."""
        positions = points = lattice.get_points()
        yield torch.zeros(lattice.ndim, *lattice.shape, dtype=torch.float32)
        for start in range(0, len(times) - 1, _TIME_CHUNK_SIZE):
            trajectory = self.source.track(positions, times[start : start + _TIME_CHUNK_SIZE + 1])
            for positions in trajectory[1:]:
                yield torch.from_numpy(positions - points).movedim(-1, 0).float()

    def get_displacement(self, lattice: Volume, start_time: float, end_time: float) -> Tensor:
        def compute_displacement() -> Tensor:
            _, displacement = self.iterate_displacements(lattice, [start_time, end_time])
            return displacement

        return self._get_cached(("displacement", lattice, start_time, end_time), compute_displacement)

    def get_error(self, start_time: float, end_time: float) -> ErrorMap:
        def compute_error() -> ErrorMap:
            return self.estimate_error(start_time, end_time, self.get_displacement(self.lattice, start_time, end_time))

        return self._get_cached(("error", start_time, end_time), compute_error)

    def _get_error_model(self, time: float) -> ErrorModel:
        def create_model() -> ErrorModel:
            pixel_size = self.source.volume.pixel_size
            information, means = measure_information(self.source, time, self.lattice, self._acquisition)
            return ErrorModel(information, means / self._material_threshold, self.lattice.pixel_size / pixel_size)

        return self._get_cached(("model", time), create_model)

    def estimate_error(self, start_time: float, end_time: float, displacement: Tensor) -> ErrorMap:
        """Return the error of the `displacement` on `lattice` between the two times."""
        pixel_size = self.source.volume.pixel_size
        model = self._get_error_model(start_time)
        time_factor = compute_time_factor(self.source.times, start_time, end_time)
        variance = model.compute_variance(displacement / pixel_size, time_factor)
        if not self._is_aligned:
            misalignment = measure_misalignment(self.source, start_time, end_time, self.lattice, displacement)
            variance += misalignment / pixel_size**2
        errors = (variance + model.extrapolation_error.square()).sqrt()
        limits = (_MAX_VALID_RELATIVE_ERROR * displacement.norm(dim=0) / pixel_size).clamp_min(_MAX_VALID_ERROR)
        criteria = [1 - errors / limits, 1 - model.extrapolation_error / _MAX_VALID_ERROR, model.closed_attenuation - 1]
        margins = torch.stack(criteria).amin(0).clamp_min(-1)
        return ErrorMap(self.lattice, (errors * pixel_size).float(), margins.float())
