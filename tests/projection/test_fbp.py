import numpy as np
import pytest
import torch

import dynrecon as dr
from dynrecon.projection import fbp
from dynrecon.projection.voxel_backprojection import backproject_voxels
from phantoms import ellipse
from tests.helpers import VOLUME, compute_relative_error


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("geometry", [dr.ParallelBeam(12, 0.2), dr.ConeBeam((5, 12), 0.3, 3.0, 2.0)], ids=repr)
def test_chunked_filtering_matches_single_chunk(monkeypatch, geometry, dtype):
    random = np.random.default_rng(0)
    angles = np.linspace(0, 4.5, 21)
    projections = torch.from_numpy(random.random((len(angles), *geometry.detector_shape))).to(dtype)
    weights = torch.from_numpy(random.random(projections.shape) > 0.1).to(dtype)
    weights[3] = 0
    projections[weights == 0] = torch.nan
    arguments = projections, weights, geometry, angles, geometry.default_volume(), "hann"
    expected = fbp.reconstruct_fbp(*arguments)

    chunk_sizes = []

    def record_chunk(views, *other_arguments):
        chunk_sizes.append(len(views))
        return backproject_voxels(views, *other_arguments)

    monkeypatch.setattr(fbp, "backproject_voxels", record_chunk)
    monkeypatch.setattr(fbp, "_CPU_CHUNK_SIZE", 700)
    torch.testing.assert_close(fbp.reconstruct_fbp(*arguments), expected)
    assert sum(chunk_sizes) == 20
    assert max(chunk_sizes) <= 10


DEGREES = np.arange(0, 360, 3.0)
PHANTOM = ellipse((0, 0), 0.8, 1) + ellipse((0.35, 0.2), 0.2, 1)


def compute_fbp_error(geometry, degrees):
    """Return the relative error in the inscribed circle of `VOLUME`."""
    angles = np.radians(degrees)
    projections = torch.from_numpy(dr.simulate(PHANTOM, geometry, angles, 0 * angles, 0, rays_per_cell=2).projections)
    actual = fbp.reconstruct_fbp(projections, None, geometry, angles, VOLUME, "ramp").numpy()
    mask = np.hypot(*np.indices(VOLUME.shape) - 15.5) < 15
    return compute_relative_error(actual[mask], PHANTOM.image([0], VOLUME)[0][mask])


@pytest.mark.parametrize("geometry", [dr.ParallelBeam(32, 2 / 32), dr.FanBeam(32, 3.6 / 32, 3, 2)], ids=repr)
@pytest.mark.parametrize(
    "degrees",
    [
        np.delete(DEGREES, np.r_[10:23, 40:50]),
        np.delete(DEGREES, np.r_[10:15, 70:75]),
        np.r_[np.arange(0, 180, 1.5), np.arange(180, 360, 9)],
        np.tile(DEGREES[::2], 3) + np.random.default_rng(0).normal(0, 0.01, 180),
    ],
    ids=["two gaps", "opposite gaps", "dense and sparse", "near repeats"],
)
def test_gaps_in_angles_do_not_increase_error(geometry, degrees):
    assert compute_fbp_error(geometry, degrees) < 1.3 * compute_fbp_error(geometry, DEGREES)


@pytest.mark.parametrize("offset", [-7.3, 7.3])
@pytest.mark.parametrize("geometry", [dr.ParallelBeam(20, 2 / 32), dr.FanBeam(20, 3.6 / 32, 3, 2)], ids=repr)
def test_half_acquisition_is_reconstructed(geometry, offset):
    geometry = geometry.changed(detector_offset=offset * geometry.cell_size)
    assert geometry.default_volume().shape == (34, 34)
    assert compute_fbp_error(geometry, DEGREES) < 0.07
