"""The trajectories of material points, with their error bars."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dynrecon.measurements.motion_analysis import MotionAnalysis
from dynrecon.scans.geometry import Floats


@dataclass(frozen=True, eq=False)
class Tracks:
    """Each array has one row for each time."""

    times: Floats
    positions: Floats  # (times, ..., d), along the image's axes
    error: Floats  # (times, ...): the RMS length of the error in the displacement since the first time
    is_valid: NDArray[np.bool_]  # (times, ...): whether the data support that displacement


def measure_tracks(analysis: MotionAnalysis, points: ArrayLike, times: Floats) -> Tracks:
    """Follow the material that is at (..., d) `points` at `times[0]`."""
    positions = analysis.source.track(points, times)
    displacements = analysis.iterate_displacements(analysis.lattice, times)
    samples = [
        analysis.estimate_error(times[0], time, displacement).sample_points(positions[0])
        for time, displacement in zip(times, displacements, strict=True)
    ]
    errors, masks = zip(*samples, strict=True)
    return Tracks(times, positions, np.stack(errors), np.stack(masks))
