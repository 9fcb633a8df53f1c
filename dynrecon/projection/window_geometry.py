"""The geometry of a window in each view, with the origin at the centre of a region."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from dynrecon.projection.footprints import DetectorWindows
from dynrecon.scans.geometry import Floats, Geometry, ViewVectors

_ANGLE_STRIDE = 4 * np.pi  # between the views of a `WindowGeometry`


@dataclass(frozen=True, eq=False, repr=False)
class WindowGeometry(Geometry):
    """The windows of a `scanner`, with the origin at `origin`.

    Entry i of `angles` is view i's angle plus whole turns, so that an angle within an exposure identifies its window.
    """

    beam = "windows"
    _supported_detector_ndims = (1, 2)
    _cells_description = "a number or (rows, columns)"

    cells: Any
    cell_size: Any
    scanner: Geometry
    scanner_angles: Floats
    window_centres: Floats  # (views, d - 1), in the scanner's cells from the centre of its detector
    origin: Floats  # in the scanner's coordinates
    detector_offset: float = 0.0

    @classmethod
    def from_windows(
        cls, scanner: Geometry, angles: Floats, windows: DetectorWindows, origin: ArrayLike
    ) -> WindowGeometry:
        centres = windows.starts + np.subtract(windows.shape, scanner.detector_shape) / 2
        return cls(windows.shape, scanner.pitch, scanner, angles, centres, np.array(origin))

    @property
    def angles(self) -> Floats:
        return self.scanner_angles % (2 * np.pi) + _ANGLE_STRIDE * np.arange(len(self.scanner_angles))

    @property
    def magnification(self) -> float:
        return self.scanner.magnification

    @property
    def axis_position(self) -> Floats:
        return -self.origin

    def get_view_vectors(self, angles: ArrayLike) -> ViewVectors:
        angles = np.atleast_1d(np.asarray(angles, float))
        view_indices = ((angles + np.pi) // _ANGLE_STRIDE).astype(int).clip(0, len(self.scanner_angles) - 1)
        scanner_angles = self.scanner_angles[view_indices] + (angles - self.angles[view_indices])
        source, centre, steps, is_parallel = self.scanner.get_view_vectors(scanner_angles).translate(-self.origin)
        centre = centre + (self.window_centres[view_indices, None] @ steps)[:, 0]
        return ViewVectors(source, centre, steps * (self.pitch / self.scanner.pitch)[:, None], is_parallel)

    def scale_lengths(self, factor: float) -> Self:
        scanner = self.scanner.scale_lengths(factor)
        return self.changed(cell_size=self.pitch * factor, scanner=scanner, origin=self.origin * factor)
