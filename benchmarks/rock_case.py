"""Cone-beam scans of the 3D rock with their ground truth. The interface for images is that of `cases.Case`."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

import dynrecon as dr
from benchmarks.cases import get_central_slice
from benchmarks.rock import build_geometry
from phantoms.rock import Rock


@dataclass(frozen=True)
class RockCase:
    scene: str
    pixel_count: int

    @cached_property
    def rock(self) -> Rock:
        return Rock(self.scene, self.pixel_count, ndim=3)

    @property
    def volume(self) -> dr.Volume:
        return dr.Volume(self.rock.shape, self.rock.pixel_size)

    @property
    def truth_times(self) -> np.ndarray:
        """The central times of a scan's six turns, at which a reconstruction of each turn is most accurate."""
        return np.linspace(0.085, 0.915, 6)

    @cached_property
    def truth(self) -> np.ndarray:
        return np.stack([self.rock.render_image(time) for time in self.truth_times])

    @cached_property
    def displacements(self) -> np.ndarray:
        """The (5, 3, *shape) displacements from the first of `truth_times` to each later one."""
        return np.stack([self.rock.compute_displacement(self.truth_times[0], time) for time in self.truth_times[1:]])

    @cached_property
    def interior_mask(self) -> np.ndarray:
        return self.rock.compute_interior_mask(self.truth_times[0])

    @cached_property
    def _projections(self) -> np.ndarray:
        return self.rock.simulate_projections(is_divergent=True)

    def simulate_scan(self) -> dr.Scan:
        geometry = build_geometry(self.rock, is_divergent=True)
        return dr.Scan(self._projections, self.rock.angles, self.rock.times, geometry)

    def get_display_image(self, frames: np.ndarray) -> np.ndarray:
        """Return an axial section of the last frame."""
        return get_central_slice(frames[-1], axis=1)
