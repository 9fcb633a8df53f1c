"""What `Template` finds in samples that are static, change in place, flow or move repeatedly."""

import copy

import numpy as np
import pytest

import dynrecon as dr
from dynrecon.solvers.template import slabs
from dynrecon.utils import scratch_array
from phantoms import ellipse, shift, stretch
from phantoms.rock import Rock
from tests.helpers import compute_psnr, run_reconstruction
from tests.representations.test_template import make_sample, make_squeezed_sample

TIMES = np.linspace(0, 1, 160)
VOLUME = dr.Volume((40, 40), 0.05)
GEOMETRY = dr.ParallelBeam(40, 0.05)
VOID = ellipse((0.3, -0.05), 0.09)
STEP_TIMES = np.repeat(np.linspace(0, 1, 8), 12)


def reconstruct(scan, method=None, **options):
    method = method or dr.Template()
    options = {"volume": VOLUME, "effort": 0.35, "objective": dr.Objective()} | options
    return run_reconstruction(scan, method, **options)


def simulate_scan(phantom, times=TIMES, angles="golden", noise=0.01, **options):
    return dr.simulate(phantom, GEOMETRY, angles, times, noise=noise, **options)


def score_image(result, phantom, times=(0.0, 0.2, 0.8, 1.0)):
    return compute_psnr(result.image(times), phantom.image(times, VOLUME))


def make_cracking_sample(jump_time=0.6):
    return make_sample() + ellipse((0.3, -0.05), 0.09, lambda time: -0.5 * (time > jump_time))


def make_sliding_sample():
    """Return two columns of discs that slide past each other."""
    left, right = (sum((ellipse((x, y), 0.13) for y in (0.0, 0.4)), ellipse((x, -0.4), 0.1, 0.6)) for x in (-0.2, 0.2))
    return left.moved(shift(lambda t: (0, 0.6 * t - 0.3))) + right.moved(shift(lambda t: (0, 0.3 - 0.6 * t)))


@pytest.mark.slow
@pytest.mark.parametrize(("angles", "noise"), [("golden", 0.003), (np.arange(160) * 0.2, 0.05)])
def test_static_sample_has_no_motion_and_no_change(angles, noise):
    result = reconstruct(simulate_scan(make_sample(), angles=angles, noise=noise))
    assert not result.findings.has_motion
    assert np.isnan(result.get_change_times()).all()
    assert "No motion was found.\nNo change in place was found." in str(result.findings)


@pytest.mark.slow
def test_half_turn_is_not_called_still():
    result = reconstruct(simulate_scan(make_sample(), angles=np.arange(160) * np.pi / 160))
    assert "cannot tell" in str(result.findings)
    assert not result.findings.has_change


@pytest.mark.slow
def test_moving_half_turn_is_not_reconstructed_as_static():
    phantom = make_sample().moved(stretch(lambda time: (1 - 0.25 * time, 1 - 0.25 * time)))
    result = reconstruct(simulate_scan(phantom, angles=np.arange(160) * np.pi / 160))
    assert result.findings.has_motion or result.findings.has_change  # a half turn cannot tell them apart
    assert "one turn or less" in str(result.findings)


def test_jump_has_its_time_and_no_motion(tmp_path):
    phantom = make_cracking_sample()
    result = reconstruct(copy.replace(simulate_scan(phantom), times=100 + 50 * TIMES))
    change_times = result.get_change_times()
    coverage = VOID.image([0], VOLUME)[0]
    np.testing.assert_allclose(change_times[coverage > 0.9], 130, atol=2.5)
    assert np.isfinite(change_times[coverage == 0]).mean() < 0.01
    assert not result.findings.has_motion
    assert 0.01 < result.findings.changed_fraction < 0.05  # the void is 1.9% of the sample

    result.save(tmp_path / "result.h5")
    np.testing.assert_array_equal(dr.load_result(tmp_path / "result.h5").get_change_times(), change_times)


@pytest.mark.slow
def test_gradual_change_is_followed():
    phantom = make_sample() + ellipse((0.3, -0.05), 0.15, lambda time: 0.4 * time)
    result = reconstruct(simulate_scan(phantom))
    is_inside = VOID.image([0], VOLUME)[0] > 0.9
    actual, expected = (images[:, is_inside].mean(1) for images in (result.image(TIMES), phantom.image(TIMES, VOLUME)))
    np.testing.assert_allclose(actual, expected, atol=0.1)


@pytest.mark.slow
def test_sample_moves_and_cracks_at_once():
    phantom = make_cracking_sample().moved(stretch(lambda time: (1, 1 - 0.15 * time)))
    result = reconstruct(simulate_scan(phantom), effort=1)
    assert np.median(result.get_change_times()[VOID.image([0], VOLUME)[0] > 0.9]) == pytest.approx(0.6, abs=0.05)
    assert result.findings.max_displacement == pytest.approx(0.15 * 0.65, rel=0.15)


@pytest.mark.slow
def test_repeated_motion_is_found_with_its_rate():
    def compute_scales(time):
        return 1, 1 - 0.15 * np.sin(np.pi * (9 * time + 0.1 * np.sin(5 * time))) ** 2

    phantom = make_sample().moved(stretch(compute_scales))
    scan = dr.simulate(phantom, dr.FanBeam(40, 0.08, 4.0, 2.0), np.arange(160) * np.pi / 80, TIMES, noise=0.01)
    result = reconstruct(copy.replace(scan, times=3 * TIMES), effort=0.6)
    assert result.findings.cycle_rate == pytest.approx(3, rel=0.05)
    assert compute_psnr(result.image(3 * TIMES[::7]), phantom.image(TIMES[::7], VOLUME)) > 30


@pytest.mark.slow
def test_remounted_sample_is_found_by_the_motion():
    phantom = make_sample().moved(shift(lambda time: (0.2 * (time > 0.5), -0.1 * (time > 0.8))))
    result = reconstruct(simulate_scan(phantom, np.repeat(np.linspace(0, 1, 4), 40)), effort=1)
    path = result.track([0.0, 0.0], np.linspace(0, 1, 4))
    np.testing.assert_allclose(path, [[0, 0], [0, 0], [0, 0.2], [0.1, 0.2]], atol=0.02)


@pytest.mark.slow
def test_sliding_parts_select_keyframes_and_beat_tv(tmp_path):
    phantom = make_sliding_sample()
    scan = simulate_scan(phantom, STEP_TIMES)
    result = reconstruct(scan, effort=1)
    times = np.unique(STEP_TIMES)
    assert result.findings.keyframe_count == 8
    assert (
        score_image(result, phantom, times)
        > score_image(reconstruct(scan, dr.Grid(motion=False), effort=1), phantom, times) + 2
    )
    start, end = result.track([[0.3, -0.2], [-0.3, 0.2]], [0, 1])
    np.testing.assert_allclose(end - start, [[-0.6, 0], [0.6, 0]], atol=0.06)

    result.save(tmp_path / "result.h5")
    loaded = dr.load_result(tmp_path / "result.h5")
    np.testing.assert_array_equal(loaded.image([0.3]), result.image([0.3]))
    np.testing.assert_array_equal(loaded.displacement(0.9, 0.2), result.displacement(0.9, 0.2))


@pytest.mark.slow
def test_windows_of_keyframes_in_a_file_match_one_window(monkeypatch):
    phantom = make_sliding_sample()
    scan = simulate_scan(phantom, STEP_TIMES)
    expected = score_image(reconstruct(scan, dr.Template(keyframes=8)), phantom)
    monkeypatch.setattr(slabs, "_WINDOW_SIZE_RANGE", (2, 5))
    monkeypatch.setattr(scratch_array, "_MAX_RESIDENT_BYTES", 0)
    assert score_image(reconstruct(scan, dr.Template(keyframes=8)), phantom) > expected - 1


@pytest.mark.parametrize("stop_step", [5, 17, 40])
def test_keyframes_resume_in_any_window(monkeypatch, tmp_path, stop_step):
    monkeypatch.setattr(slabs, "_WINDOW_SIZE_RANGE", (2, 3))
    scan = simulate_scan(make_sliding_sample(), STEP_TIMES)
    method = dr.Template(keyframes=5)
    options = {"effort": 0.01, "checkpoint": tmp_path / "run.ckpt"}
    stopped = reconstruct(scan, method, callbacks=[lambda result: result.history["step"][-1] >= stop_step], **options)
    assert stopped.stop_reason == "callback"
    expected = reconstruct(scan, method, effort=0.01)
    np.testing.assert_array_equal(reconstruct(scan, method, **options).image([0.3]), expected.image([0.3]))


def test_user_term_acts_on_the_links_of_keyframes():
    scan = simulate_scan(make_squeezed_sample(), STEP_TIMES)
    objective = dr.Objective(terms=[dr.Term("speed", 1.0, lambda u, v: v.value)])
    free, held = (
        reconstruct(scan, dr.Template(keyframes=4), effort=0.2, **options) for options in ({}, {"objective": objective})
    )
    assert held.findings.max_displacement < 0.1 * free.findings.max_displacement


@pytest.mark.slow
def test_missed_event_gives_a_warning_with_its_position_and_time():
    phantom = make_sample() + ellipse((0.3, -0.05), 0.12, lambda time: 0.8 * (time > 0.88))
    with pytest.warns(
        dr.FitWarning, match=r"structure in time: near the position \(0\.0\d*, 0\.[23]\d*\).* 0\.8\d* and 1,"
    ):
        reconstruct(simulate_scan(phantom, noise=0.02), dr.Template(motion=False, change=False), effort=1, strict=True)


@pytest.mark.slow
def test_cell_offsets_cost_little_accuracy():
    rock = Rock("squeeze", 128, 2)
    projections = rock.simulate_projections()
    errors = []
    for offsets in 0, np.random.default_rng(0).normal(0, 0.02, 128):
        scan = dr.Scan(projections + offsets, rock.angles, rock.times, dr.ParallelBeam(128, rock.pixel_size))
        result = reconstruct(scan, dr.Template(change=False), volume=None, effort=0.6)
        errors.append(np.mean((result.image([0.5])[0] - rock.render_image(0.5)) ** 2))
    assert 10 * np.log10(errors[1] / errors[0]) < 0.5


def test_negative_contrast_is_kept():
    phantom = ellipse((-0.3, 0), 0.3, 1.0) + ellipse((0.35, 0.1), 0.25, -0.8)
    result = reconstruct(simulate_scan(phantom, np.zeros(60)), strict=True)
    assert score_image(result, phantom, [0]) > 30
