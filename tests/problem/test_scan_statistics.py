"""Scans with negative contrast, photon counts as weights, a truncated view or a single turn."""

import copy

import numpy as np
import pytest

import dynrecon as dr
from phantoms import ellipse
from tests.helpers import VOLUME, compute_relative_error, run_reconstruction

GEOMETRY = dr.ParallelBeam(32, 2 / 32)
ANGLES = np.arange(60) * np.pi / 60
STATIC_TIMES = np.zeros(60)
PHANTOM = ellipse((0, 0), 0.6, 1) + ellipse((0.25, 0.15), 0.18, 1)


def compute_error(scan, method, phantom):
    return compute_relative_error(run_reconstruction(scan, method).image([0]), phantom.image([0], VOLUME))


@pytest.mark.parametrize("method", [dr.SIRT(iterations=40), dr.Grid(motion=False)], ids=["sirt", "tv"])
def test_negative_contrast_is_reconstructed(method):
    phantom = ellipse((-0.3, 0), 0.3, 1) + ellipse((0.35, 0.1), 0.25, -0.8)
    assert compute_error(dr.simulate(phantom, GEOMETRY, ANGLES, STATIC_TIMES), method, phantom) < 0.15


def test_noise_is_not_negative_contrast():
    scan = dr.simulate(PHANTOM, GEOMETRY, ANGLES, STATIC_TIMES, noise=0.3)
    assert run_reconstruction(scan, dr.SIRT(iterations=5)).image([0]).min() == 0


@pytest.mark.parametrize(("photon_count", "max_error_ratio"), [(1e5, 1.3), (1e3, 0.9)])
def test_counts_as_weights_suit_thick_sample(photon_count, max_error_ratio):
    phantom = ellipse((0, 0), 0.6, 3.4) + ellipse((0.25, 0.15), 0.18, 3.4)
    scan = dr.simulate(phantom, GEOMETRY, ANGLES, STATIC_TIMES, photons=photon_count)
    unweighted_error = compute_error(copy.replace(scan, weights=None), dr.Grid(motion=False), phantom)
    assert compute_error(scan, dr.Grid(motion=False), phantom) < max_error_ratio * unweighted_error


def test_tv_is_better_than_fbp_on_timed_half_turn():
    scan = dr.simulate(PHANTOM, GEOMETRY, ANGLES, np.arange(60))
    assert compute_error(scan, dr.Grid(motion=False), PHANTOM) < compute_error(scan, dr.FBP(), PHANTOM)


def test_sample_much_wider_than_view_has_no_bright_rim():
    scan = dr.simulate(ellipse((0, 0), 2.4, 1), GEOMETRY, ANGLES, STATIC_TIMES)
    image = run_reconstruction(scan, dr.Grid(motion=False)).image([0])[0]
    radii = np.hypot(*np.indices(VOLUME.shape) - 15.5)
    assert image[(radii > 14) & (radii < 16)].mean() == pytest.approx(image[radii < 5].mean(), rel=0.1)
