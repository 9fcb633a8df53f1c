from types import SimpleNamespace

import pytest

import dynrecon as dr
from dynrecon.solvers import progress
from tests.helpers import run_reconstruction


@pytest.mark.parametrize(("seconds_per_step", "expected"), [(1, "0:01:37 left"), (120, "3:14:00 left")])
def test_bar_shows_time_left_however_long_a_step_takes(monkeypatch, capsys, seconds_per_step, expected):
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    monkeypatch.setenv("COLUMNS", "80")
    with progress.ProgressBar(100, 0, is_visible=True) as progress_bar:
        clock.seconds += 500  # compilation in the first step must not affect the estimate
        for step_count in 1, 2, 3:
            clock.seconds += seconds_per_step
            progress_bar.set_progress(step_count, 0.25)
    assert f"3% {expected}, data term 2.50e-01" in capsys.readouterr().err


def test_converged_run_ends_with_no_time_left(scan, capsys):
    result = run_reconstruction(scan, dr.Grid(motion=False, iterations=500, tolerance=0.5), progress=True)
    assert result.stop_reason == "converged"
    assert "100% 0:00:00 left" in capsys.readouterr().err


def test_bar_is_hidden_without_progress(scan, capsys):
    run_reconstruction(scan, dr.FBP(), progress=False)
    assert capsys.readouterr().err == ""
