"""`compare`: scores, held-out views, checkpoints and failures."""

import copy

import numpy as np
import pytest

import dynrecon as dr
from phantoms import blob
from tests.helpers import TIMES, VOLUME, compute_disc_psnr, make_drifting_disc

MARKUP_NAME = "a|b $x^"  # has Markdown and mathtext syntax
METHODS = {"static": dr.SIRT(), MARKUP_NAME: dr.Grid(alternations=6)}


def test_scores_against_ground_truth_rank_methods(scan):
    comparison = dr.compare(scan, METHODS, truth=make_drifting_disc(), volume=VOLUME, progress=False)
    static_scores, dynamic_scores = comparison.scores.values()
    assert dynamic_scores["PSNR"] == pytest.approx(compute_disc_psnr(comparison.results[MARKUP_NAME]), abs=0.3)
    assert static_scores["SSIM"] < dynamic_scores["SSIM"] < 1
    assert dynamic_scores["velocity error"] < 0.4
    assert static_scores["velocity error"] == pytest.approx(1)
    assert comparison.table().splitlines()[-1].startswith(r"| a\|b $x^ | ")
    comparison.plot().draw_without_rendering()


@pytest.mark.filterwarnings("ignore::dynrecon.FitWarning")
def test_table_shows_weights_of_each_method(scan):
    objective = dr.Objective(alpha=3e-4, terms=[dr.Term("speed", 2e-5, lambda u, v: v.value)], data=dr.Huber(0.5))
    comparison = dr.compare(scan, ["template", "fbp"], objective=objective, effort=0.005, progress=False)
    assert "| alpha 0.0003, " in comparison.table()
    assert "speed 2e-05, Huber(threshold=0.5) |" in comparison.table()
    assert list(comparison.failures) == ["fbp"]


def test_held_out_error_ranks_methods(scan):
    comparison = dr.compare(scan, METHODS, volume=VOLUME, progress=False)
    static_error, dynamic_error = (scores["held-out RMS"] for scores in comparison.scores.values())
    assert 0.01 < dynamic_error < static_error / 2


def test_held_out_views_are_excluded_from_fit(scan):
    comparison = dr.compare(scan, {"overfitted": dr.SIRT(window=4)}, volume=VOLUME, progress=False)
    assert comparison.scores["overfitted"]["held-out RMS"] > 5 * comparison.results["overfitted"].residual


def test_held_out_error_of_fly_scan_includes_exposure():
    geometry = dr.ParallelBeam(32, 2 / 32)
    scan = dr.simulate(blob((0.5, 0.2), 0.1), geometry, 0.9 * np.arange(40), TIMES, noise=0.002, exposure=TIMES[1])
    methods = {"grid": dr.Grid(motion=False, frames=2)}
    scores = dr.compare(scan, methods, volume=VOLUME, progress=False).scores["grid"]
    assert scores["held-out RMS"] < 2 * 0.002


def test_scan_with_too_few_views_is_rejected(scan):
    short_scan = copy.replace(scan, projections=scan.projections[:9], angles=scan.angles[:9], times=np.arange(9))
    with pytest.raises(dr.InputError, match="too few"):
        dr.compare(short_scan)


def test_truth_arrays_and_phantom_give_equal_scores(scan):
    phantom = make_drifting_disc()
    times = np.linspace(0, 1, 21)

    def compute_scores(**truth_options):
        comparison = dr.compare(scan, {"grid": dr.Grid(alternations=3)}, volume=VOLUME, progress=False, **truth_options)
        return comparison.scores["grid"] | {"seconds": 0}

    actual = compute_scores(truth=phantom.image(times, VOLUME), true_velocity=phantom.velocity(times, VOLUME))
    assert actual == pytest.approx(compute_scores(truth=phantom))
    assert "velocity error" in actual


def test_truth_with_one_frame_per_time_uses_nonuniform_times():
    times = np.linspace(0, 1, 30) ** 3
    scan = dr.simulate(make_drifting_disc(), dr.ParallelBeam(32, 2 / 32), "golden", times[::-1])
    frames = dr.reconstruct(scan, dr.SIRT(window=8), progress=False).image(times)
    assert dr.compare(scan, "sirt", truth=frames, window=8, progress=False).scores["sirt"]["PSNR"] > 100


def test_low_effort_does_not_change_sirt_score(scan):
    actual = dr.compare(scan, ["sirt"], effort=0.01, progress=False).scores["sirt"]
    expected = dr.compare(scan, ["sirt"], effort=1, progress=False).scores["sirt"]
    assert actual["held-out RMS"] == expected["held-out RMS"]


def test_failing_method_does_not_stop_other_methods(scan):
    class UnavailableMethod:
        def start(self, problem):
            raise dr.InputError("It is unavailable.")

    comparison = dr.compare(scan, {"first": UnavailableMethod(), "fbp": dr.FBP()}, progress=False)
    assert list(comparison.scores) == ["fbp"]
    assert "first did not run. It is unavailable." in comparison.table()
    with pytest.raises(dr.InputError, match="unavailable"):
        dr.compare(scan, {"first": UnavailableMethod()}, progress=False)


def test_fit_warning_is_prefixed_with_method_name(scan):
    with pytest.warns(dr.FitWarning, match="^unconverged: The fit misses"):
        dr.compare(scan, {"unconverged": dr.Grid(motion=False, iterations=3)}, progress=False)


@pytest.mark.filterwarnings("ignore::dynrecon.FitWarning")
def test_each_method_resumes_from_its_own_checkpoint(scan, tmp_path):
    methods = {"grid": dr.Grid(alternations=3), "field": dr.NeuralField(steps=5)}
    options = {"checkpoint": tmp_path / "run.ckpt", "progress": False}
    interrupted = dr.compare(scan, methods, interrupted=lambda: True, **options)
    resumed = dr.compare(scan, dict(reversed(methods.items())), **options)
    uninterrupted = dr.compare(scan, methods, progress=False)
    assert not resumed.failures
    for name in methods:
        assert interrupted.results[name].stop_reason == "interrupted"
        assert resumed.results[name].history["seconds"][0] == interrupted.results[name].history["seconds"][0]
        np.testing.assert_array_equal(resumed.results[name].image(TIMES), uninterrupted.results[name].image(TIMES))


@pytest.mark.filterwarnings("ignore::dynrecon.FitWarning")
def test_checkpoint_file_names_are_safe_and_distinct(scan, tmp_path):
    names = ["a/b", "a_b", "A_B", "../up", "", "nul\0", "网格", "x" * 300, "x" * 301]
    directory = tmp_path / "checkpoints"
    directory.mkdir()
    comparison = dr.compare(scan, dict.fromkeys(names, dr.FBP()), checkpoint=directory / "run.ckpt", progress=False)
    assert list(comparison.results) == names
    assert len({path.name.lower() for path in directory.glob("run.*.ckpt")}) == len(names)
    assert list(tmp_path.iterdir()) == [directory]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"truth": np.ones((5, 31, 32))}, r"shape \(5, 31, 32\)"),
        ({"truth": np.zeros((5, 32, 32))}, "no peak"),
        ({"truth": np.full((32, 32), np.nan)}, "NaN"),
        ({"truth": np.ones((5, 32, 32)), "true_velocity": np.ones((5, 32, 32, 2))}, r"needs \(5, 2, 32, 32\)"),
        ({"true_velocity": np.ones((5, 2, 32, 32))}, "Give the truth"),
        ({"methods": ["art"]}, "one of 'fbp'"),
        ({"methods": []}, "empty"),
        ({"window": 0}, "window"),
        ({"checkpoint": "."}, "is a directory"),
    ],
)
def test_invalid_input_is_rejected_before_reconstruction(scan, options, message):
    with pytest.raises(dr.InputError, match=message):
        dr.compare(scan, volume=VOLUME, callbacks=[pytest.fail], **options)
