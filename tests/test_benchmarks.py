import json
import runpy
import subprocess
import sys
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dynrecon as dr
import phantoms
from benchmarks import arratia, memory, peer_methods, rock, trident
from benchmarks.cases import Case, make_static_phantom
from benchmarks.harness import RunCache
from benchmarks.runs import RunResult
from benchmarks.tuning import search_settings

ROOT = Path(__file__).parents[1]
SLOW_SCRIPTS = (
    "accuracy",
    "arratia",
    "peers",
    "trident",
    "field_speed",
    "memory",
    "streaming",
    "rock",
    "error_bars",
    "headline",
)
MULTIPROCESS_SCRIPTS = "memory", "streaming", "rock"
EXTRA_ARGUMENTS = {
    "trident": ["--tasks", "ct100", "parrot", "pepper", "bach", "ornament", "--layers", "trident", "wire"],
}

requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's memory statistics")


@pytest.fixture(autouse=True)
def _disable_compilation():
    with torch.compiler.set_stance("force_eager"):  # mbirtorch would compile for a minute
        yield


@pytest.mark.filterwarnings("ignore::dynrecon.FitWarning")
@pytest.mark.parametrize(
    "name", ["projector_speed", *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_SCRIPTS)]
)
def test_quick_mode_writes_table_figure_settings_and_hardware(name, tmp_path, monkeypatch):
    arguments = ["--quick", "--output", str(tmp_path), *EXTRA_ARGUMENTS.get(name, [])]
    if name not in MULTIPROCESS_SCRIPTS:
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(ROOT / "benchmarks" / f"{name}.py"), run_name="__main__")
    elif sys.platform == "linux":
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *arguments], check=True, cwd=ROOT)
    else:
        pytest.skip("reads Linux's memory statistics")
    paths = list(tmp_path.glob("*.json"))
    assert paths
    for path in paths:
        report = json.loads(path.read_text())
        assert report["settings"]["quick"]
        assert report["hardware"]["processor"]
        assert all(column in path.with_suffix(".md").read_text("utf-8") for column in report["rows"][0])
        assert matplotlib.image.imread(path.with_suffix(".png")).std() > 0.02


@requires_linux
def test_rock_benchmark_scores_method_and_reuses_cached_scan(tmp_path, monkeypatch):
    called_functions = []

    def run_in_process(function, *args):
        called_functions.append(function)
        return function(*args)

    monkeypatch.setattr(rock, "run_in_subprocess", run_in_process)
    arguments = ["--scene", "creep", "--pixels", "48", "--cone", "--methods", "fbp", "--device", "cpu"]
    monkeypatch.setattr(sys, "argv", ["rock", "--output", str(tmp_path), *arguments])
    rock.main()
    rock.main()
    assert called_functions == [rock.write_dataset, rock.evaluate_method, rock.evaluate_method]

    [row] = json.loads((tmp_path / "rock_creep_48_2d_cone_seed0.json").read_text())["rows"]
    phantom = rock.Rock("creep", 48)
    # FBP reports no motion, so its error is the RMS length of the true displacement.
    lengths = np.linalg.norm(phantom.compute_displacement(0.9, 0.1), axis=0)[phantom.compute_interior_mask(0.9)]
    assert row["displacement error, px"] == pytest.approx(np.sqrt(np.mean(lengths**2)) * 24, rel=1e-4)
    assert row["PSNR"] > 18


def test_grid_against_field_uses_case_size_effort_and_seeds(tmp_path, monkeypatch):
    calls = []

    def reconstruct_case(case_name, method, effort, seed, objective, timeout, size, scan_seed):
        calls.append((case_name, size, effort, seed, scan_seed))
        return RunResult(30.0 + seed, 10.0 * seed, np.eye(size), dr.Objective(), [])

    monkeypatch.setattr(arratia, "reconstruct_case", reconstruct_case)
    arguments = ["--cases", "squares", "--size", "8", "--effort", "0.5", "--seeds", "1", "3", "5"]
    monkeypatch.setattr(sys, "argv", ["arratia", "--output", str(tmp_path), *arguments])
    arratia.main()
    assert calls == [("squares", 8, 0.5, seed, seed + 1) for seed in (1, 3, 5) for _ in range(4)]
    assert {path.name for path in tmp_path.iterdir()} == {
        f"arratia_grid_against_field.{suffix}" for suffix in ("json", "md", "png")
    }
    [row] = json.loads((tmp_path / "arratia_grid_against_field.json").read_text())["rows"]
    assert row["field, defaults"] == "33.0 ± 2.0 (30 s)"
    assert row["paper's field"] is None  # published for 64 pixels only


@requires_linux
def test_memory_benchmark_prints_rows_of_user_representations_as_they_end(tmp_path, monkeypatch, capsys):
    outputs_before_runs = []

    def run_in_process(function, method_name, *args):
        outputs_before_runs.append(capsys.readouterr().out)
        if method_name == "Grid":
            raise MemoryError
        return function(method_name, *args)

    (tmp_path / "user_methods.py").write_text("import dynrecon as dr\nMETHOD = dr.FBP(window=50)\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(memory, "run_in_subprocess", run_in_process)
    arguments = ["--sizes", "16", "--methods", "user_methods:METHOD", "Grid", "dynrecon:FBP"]
    monkeypatch.setattr(sys, "argv", ["memory", "--output", str(tmp_path), *arguments])
    memory.main()
    assert "| user_methods:METHOD |" in outputs_before_runs[1]
    assert outputs_before_runs[2] == "| Grid |  |\n"
    report = json.loads((tmp_path / "memory.json").read_text())
    assert [row["16²"] is None for row in report["rows"][:3]] == [False, True, False]
    assert "window=50" in report["settings"]["representations"]["user_methods:METHOD"]
    assert (tmp_path / "memory.png").exists()


@pytest.mark.parametrize(
    ("method_name", "expected_message"),
    [("Best", "module:attribute"), ("dynrecon:Best", "Cannot import"), ("math:pi", "must be a representation")],
)
def test_memory_benchmark_rejects_invalid_method(method_name, expected_message):
    with pytest.raises(SystemExit, match=expected_message):
        memory.load_representation(method_name)


def make_asymmetric_phantom():
    return phantoms.ellipse((0.3, 0.2, 0.35), 0.35) + phantoms.box((-0.3, 0.1, -0.3), 0.4, 0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_phantom", "is_fan_beam", "iteration_count"),
    [(make_static_phantom, True, 30), (make_static_phantom, False, 8), (make_asymmetric_phantom, True, 8)],
)
def test_peers_receive_correct_geometry(make_phantom, is_fan_beam, iteration_count):
    case = Case(make_phantom, "golden", view_count=60, pixel_count=20, is_fan_beam=is_fan_beam)
    results = [
        peer_methods.reconstruct_mace4d(
            case, overlap=1, snr=20, time_weight=1, sigma_x=0.05, iterations=iteration_count, frame_count=2
        )
    ]
    if case.volume.ndim == 2:
        results.append(peer_methods.reconstruct_astra_sirt(case, window=40, iterations=30))
    for frames in results:
        flipped_frames = [np.flip(frames, axis) for axis in range(1, frames.ndim)]
        incorrect_frames = [frames.swapaxes(-1, -2), *flipped_frames, 0.6 * frames]
        assert case.score_frames(frames) > max(map(case.score_frames, incorrect_frames)) + 4


@pytest.mark.parametrize("depth", [3, 4])
def test_layers_have_equal_weight_counts(depth):
    def count_weights(layer):
        width = trident.compute_equivalent_width(layer, depth)
        field = dr.fit_field(np.eye(2), np.ones((2, 3)), steps=1, progress=False, layer=layer, depth=depth, width=width)
        return sum(parameter.numel() for parameter in field.network.parameters())

    actual = [count_weights(layer) for layer in trident.LAYERS]
    assert actual == pytest.approx([count_weights("trident")] * 5, rel=0.07)


@given(st.integers(-4, 4), st.integers(-4, 4), st.integers(1, 30))
def test_search_returns_best_settings_within_max_trial_count(exponent_a, exponent_b, max_trial_count):
    optimum = {"a": 2**exponent_a, "b": 3**exponent_b, "c": 7}
    trials = []

    def compute_score(settings):
        return -abs(np.log(settings["a"] / optimum["a"])) - abs(np.log(settings["b"] / optimum["b"]))

    def run_trial(settings):
        trials.append(settings)
        return compute_score(settings)

    best_settings = search_settings(run_trial, {"a": 1, "b": 1, "c": 7}, {"a": 2, "b": 3}, max_trial_count)
    assert len(trials) <= max_trial_count
    assert all(compute_score(best_settings) >= compute_score(settings) for settings in trials)
    assert max_trial_count < 16 or best_settings == pytest.approx(optimum, rel=0.01)


def test_cached_runs_are_not_repeated(tmp_path):
    calls = []

    def compute_square(x):
        calls.append(x)
        return x * x

    assert [RunCache(tmp_path)(compute_square, x) for x in (2, 3, 2)] == [4, 9, 4]
    assert RunCache()(compute_square, 2) == 4
    assert calls == [2, 3, 2]
