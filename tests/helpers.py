import warnings

import numpy as np

import dynrecon as dr
from dynrecon.problem.measurements import Measurements
from phantoms import ellipse, shift

TIMES = np.linspace(0, 1, 40)
VOLUME = dr.Volume((32, 32), 2 / 32)


def make_drifting_disc():
    """Return a phantom of a disc that translates inside a static ellipse."""
    background = ellipse((0, 0), (0.8, 0.7), 0.3)
    disc = ellipse((-0.3, -0.1), 0.25, 0.7)
    return background + disc.moved(shift(lambda t: (0.5 * t, 0.3 * t)))


def compute_psnr(actual, expected):
    """Return the PSNR in dB, with peak 1."""
    assert actual.shape == expected.shape
    return -10 * np.log10(np.mean((actual - expected) ** 2))


def compute_disc_psnr(result):
    """Return the PSNR of `result` against the drifting disc, at `TIMES`."""
    return compute_psnr(result.image(TIMES), make_drifting_disc().image(TIMES, VOLUME))


def compute_relative_error(actual, expected):
    actual = np.asarray(actual, float)
    expected = np.asarray(expected, float)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def make_problem(scan, volume, projections, weights, **settings):
    """Return a `Problem` in the units of `scan`, without scaling."""
    measurements = Measurements(projections, weights)
    view_indices = np.arange(len(scan))
    return dr.Problem(
        measurements, scan.angles, scan.times, scan.geometry, volume, view_indices, projections.size, **settings
    )


def run_reconstruction(scan, representation, strict=False, **options):
    """Reconstruct `scan`. Test runs are too short to converge, so `FitWarning` is ignored unless `strict` is set."""
    with warnings.catch_warnings():
        if not strict:
            warnings.simplefilter("ignore", dr.FitWarning)
        return dr.reconstruct(scan, representation, **{"volume": VOLUME, "progress": False} | options)
