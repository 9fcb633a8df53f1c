import copy

import numpy as np
import pytest

import dynrecon as dr
import phantoms
from tests.helpers import TIMES, make_drifting_disc, run_reconstruction
from tests.output.helpers import replace_scan_metadata


@pytest.fixture(scope="package")
def result_2d(scan):
    """A result whose model is the ground truth frames and velocity, which avoids a long reconstruction."""
    result = run_reconstruction(scan, dr.Grid(motion=False, iterations=2))
    units = result.units
    scaled_domain = result.domain.scale_lengths(1 / units.length)
    images = make_drifting_disc().image(TIMES, result.domain) / units.attenuation
    velocity = np.array([-0.3, 0.5]) / units.speed
    velocities = np.zeros((len(TIMES), 2, *scaled_domain.shape)) + velocity[:, None, None]
    tensors = [result.model.images.new_tensor(array) for array in (images, velocities)]
    result = copy.replace(result, model=dr.Frames(scaled_domain, TIMES, *tensors))
    return replace_scan_metadata(result, length_unit="um", time_unit="ms")


@pytest.fixture(scope="package")
def scan_3d():
    geometry = dr.ConeBeam((6, 16), 0.25, 3, 2)
    return dr.simulate(phantoms.moving_balls(), geometry, "golden", TIMES[:12], rays_per_cell=1)


@pytest.fixture(scope="package")
def result_3d(scan_3d):
    return dr.reconstruct(scan_3d, dr.FBP(window=8), progress=False)
