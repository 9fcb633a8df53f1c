"""Each method gives about the same result on a GPU as on the CPU. Warnings are errors, so a fallback fails the test."""

import numpy as np
import pytest
import torch

import dynrecon as dr
from dynrecon.projection import frame_projector, voxel_backprojection
from dynrecon.solvers.cuda_graph import REPLAY_CHECK
from dynrecon.utils.device_check import find_check_failure
from phantoms import ellipse, shift
from tests.helpers import TIMES, VOLUME, compute_psnr, compute_relative_error, make_drifting_disc, run_reconstruction

pytestmark = pytest.mark.cuda


@pytest.fixture(scope="module", params=["fan", "cone"])
def case(request, scan):
    """A scan, a volume, and the true frames at `TIMES`."""
    if request.param == "fan":
        return scan, VOLUME, make_drifting_disc().image(TIMES, VOLUME)
    ball = ellipse((-0.2, -0.1, 0), 0.3, 0.7).moved(shift(lambda t: (0.3 * t, 0.2 * t, 0.1 * t)))
    phantom = ellipse((0, 0, 0), (0.8, 0.7, 0.6), 0.3) + ball
    volume = dr.Volume((16, 20, 20), 0.1)
    geometry = dr.ConeBeam((18, 22), 0.16, 4.0, 2.0)
    return dr.simulate(phantom, geometry, "golden", TIMES), volume, phantom.image(TIMES, volume)


def reconstruct_on_both_devices(case, method, **options):
    scan, volume, _ = case
    results = [run_reconstruction(scan, method, volume=volume, device=device, **options) for device in ("cuda", "cpu")]
    return [np.asarray(result.image(TIMES)) for result in results]


@pytest.mark.parametrize("method", [dr.FBP(), dr.FBP(window=30), dr.SIRT(iterations=20)], ids=repr)
def test_deterministic_method_matches_cpu(case, method):
    assert compute_relative_error(*reconstruct_on_both_devices(case, method)) < 1e-3


@pytest.mark.parametrize("name", ["Grid", "NeuralField", "Transport", "Template", "default"])
def test_iterative_method_reaches_cpu_psnr(case, name):
    method = None if name == "default" else getattr(dr, name)()
    actual, expected = reconstruct_on_both_devices(case, method, effort=0.2)
    assert compute_psnr(actual, case[2]) > compute_psnr(expected, case[2]) - 1


@pytest.mark.parametrize("method", [dr.FBP(), dr.SIRT(iterations=20)], ids=repr)
def test_torch_fallback_matches_cpu(case, method, monkeypatch):
    for module in frame_projector, voxel_backprojection:
        monkeypatch.setattr(module, "passes_device_check", lambda *arguments: False)
    assert compute_relative_error(*reconstruct_on_both_devices(case, method)) < 1e-3


def test_graph_replay_check_passes():
    assert find_check_failure(REPLAY_CHECK, torch.device("cuda")) is None
