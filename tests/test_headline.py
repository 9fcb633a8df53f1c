import sys

import numpy as np
import pytest

from benchmarks import headline, peer_dvc
from benchmarks.errors import Estimate, Metric, compute_error
from benchmarks.peer_rooster import reconstruct_rooster
from benchmarks.rock_case import RockCase


def test_static_estimate_has_change_error_of_one():
    case = RockCase("drain", 12)
    frames = np.broadcast_to(case.truth[0], case.truth.shape)
    assert compute_error(Metric.CHANGE, case, Estimate(frames)) == pytest.approx(1)
    assert compute_error(Metric.CHANGE, case, Estimate(case.truth + 0.1)) == pytest.approx(0, abs=1e-6)
    assert compute_error(Metric.IMAGE, case, Estimate(case.truth + 0.1)) == pytest.approx(0.1)


def test_translation_is_displacement_error_and_stretch_is_strain_error():
    case = RockCase("still", 12)
    translation = np.zeros_like(case.displacements)
    translation[:, 1:] = case.volume.pixel_size
    assert compute_error(Metric.DISPLACEMENT, case, Estimate(case.truth, translation)) == pytest.approx(2**0.5)
    assert compute_error(Metric.STRAIN, case, Estimate(case.truth, translation)) == pytest.approx(0, abs=1e-6)

    stretch = np.zeros_like(case.displacements)
    stretch[:, 2] = 0.1 * case.volume.centres()[2]
    assert compute_error(Metric.STRAIN, case, Estimate(case.truth, stretch)) == pytest.approx(0.105, rel=1e-4)


def test_node_interpolation_extrapolates_affine_field():
    rng = np.random.default_rng(0)
    nodes = rng.uniform(3, 9, (20, 3))
    gradient = rng.normal(size=(3, 3))
    actual = peer_dvc.interpolate_nodes(nodes, nodes @ gradient.T + 1, size=13, smoothing=10)
    np.testing.assert_allclose(actual, np.tensordot(gradient, np.indices((13,) * 3), 1) + 1, atol=1e-8)


def test_ratios_are_dynrecon_over_peer():
    runs = {
        "peer": headline.Run({Metric.IMAGE: 0.1}, 10.0, np.eye(2)),
        "dynrecon": headline.Run({Metric.IMAGE: 0.01}, 30.0, np.eye(2)),
    }
    error_row, psnr_row, time_row = headline.build_rows("case", runs)
    assert (error_row["dynrecon / peer"], time_row["dynrecon / peer"]) == pytest.approx((0.1, 3))
    assert (psnr_row["peer"], psnr_row["dynrecon"]) == pytest.approx((20, 40))


def test_tune_option_prints_settings_with_smallest_error(monkeypatch, capsys):
    def estimate_with_offset(case, offset):
        return Estimate(case.truth + abs(offset - 4))

    peer = headline.Peer("peer", estimate_with_offset, {"offset": 2}, {}, {})
    comparison = headline.Comparison(RockCase("still", 64), peer, (Metric.IMAGE,), {"offset": 1})
    monkeypatch.setattr(headline, "COMPARISONS", {"case": comparison})
    monkeypatch.setattr(sys, "argv", ["headline", "--pixels", "4", "--tune", "9"])
    headline.main()
    assert "Best settings for case: {'offset': 4.0}" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # spam forks, and warns about its optional dependencies
def test_spam_displacement_has_correct_axes_and_sign():
    pytest.importorskip("spam.DIC")
    case = RockCase("still", 32)
    shift = 1, -2, 0
    frames = np.array([case.truth[0], np.roll(case.truth[0], shift, axis=(0, 1, 2))])
    [(nodes, displacements)] = peer_dvc.correlate_frames(frames, case.interior_mask, half_window=6)
    np.testing.assert_allclose(displacements, np.broadcast_to(shift, nodes.shape), atol=0.01)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # ITK's wrappers emit DeprecationWarning
def test_rooster_receives_correct_geometry():
    pytest.importorskip("itk")
    case = RockCase("breathe", 24)
    frames = reconstruct_rooster(case, frame_count=4, gamma_space=1e-3, gamma_time=1e-3, iterations=2, cg_iterations=4)
    incorrect_frames = [frames.swapaxes(2, 3), *(np.flip(frames, axis) for axis in (1, 2, 3)), 0.6 * frames]
    error, *incorrect_errors = (compute_error(Metric.IMAGE, case, Estimate(x)) for x in (frames, *incorrect_frames))
    assert error < 0.5 * min(incorrect_errors)
