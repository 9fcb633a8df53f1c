"""Errors of an estimate against a case's ground truth."""

import math
from enum import StrEnum
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.cases import Case
from benchmarks.rock import compute_displacement_error
from benchmarks.rock_case import RockCase
from dynrecon.measurements.strain import compute_strain

_GAUGE_LENGTH = 8  # pixels
_MIN_CHANGE = 0.2


class Estimate(NamedTuple):
    """A method's estimates of a case's `truth` and, if it measures motion, of its `displacements`."""

    frames: np.ndarray
    displacements: np.ndarray | None = None


class Metric(StrEnum):
    IMAGE = "image error"  # RMS over all pixels and frames
    DISPLACEMENT = "displacement error, px"  # the RMS length, inside the sample
    STRAIN = "strain error"  # the RMS Frobenius norm of the Green-Lagrange tensor, inside the sample
    CHANGE = "change error"  # relative, of the large changes since the first frame; a static estimate has 1


def compute_error(metric: Metric, case: Case | RockCase, estimate: Estimate) -> float:
    if metric is Metric.IMAGE:
        return math.sqrt(np.square(estimate.frames - case.truth).mean(dtype=float))
    if metric is Metric.CHANGE:
        actual, expected = (frames[1:] - frames[0] for frames in (estimate.frames, case.truth))
        mask = np.abs(expected) > _MIN_CHANGE
        return float(np.linalg.norm((actual - expected)[mask]) / np.linalg.norm(expected[mask]))

    assert isinstance(case, RockCase)
    assert estimate.displacements is not None
    compute_field = _compute_strain_components if metric is Metric.STRAIN else _convert_to_pixels
    errors = [
        compute_displacement_error(compute_field(actual, case), compute_field(expected, case), case.interior_mask)
        for actual, expected in zip(estimate.displacements, case.displacements, strict=True)
    ]
    return math.sqrt(np.mean(np.square(errors)))


def _convert_to_pixels(displacement: np.ndarray, case: RockCase) -> np.ndarray:
    return displacement / case.volume.pixel_size


def _compute_strain_components(displacement: np.ndarray, case: RockCase) -> np.ndarray:
    volume = case.volume
    strain = compute_strain(torch.from_numpy(displacement).float(), volume, volume, _GAUGE_LENGTH * volume.pixel_size)
    return strain.tensor.reshape(-1, *volume.shape)
