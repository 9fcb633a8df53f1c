import copy
import shutil
from types import SimpleNamespace
from unittest.mock import Mock

import h5py
import matplotlib.image
import numpy as np
import pytest

import dynrecon as dr
from dynrecon.cli.previews import format_preview_notes
from dynrecon.representations import grid
from tests.helpers import VOLUME, run_reconstruction
from tests.io.writers import write_exchange


@pytest.mark.filterwarnings("ignore::dynrecon.FitWarning")
def test_command_result_equals_library_result(run_command, scan):
    assert run_command("reconstruct scan.h5 -o out.h5 --effort 0.005 --size 32 --pixel-size 0.0625 --gamma 0.002") == 0
    actual = dr.load_result("out.h5")
    expected = dr.reconstruct(scan, volume=VOLUME, effort=0.005, objective=dr.Objective(gamma=0.002), progress=False)
    np.testing.assert_array_equal(actual.image([0.5]), expected.image([0.5]))
    assert matplotlib.image.imread("out.png").std() > 0.1


@pytest.mark.parametrize(
    ("options", "expected_data_term"),
    [
        ("--data-term least-squares", None),
        ("--data-term poisson --photon-count 30", dr.Poisson(30)),
        ("--huber-threshold 0.05", dr.Huber(0.05)),
    ],
)
def test_data_term_and_initial_result_are_passed_and_recorded(
    run_command, scan, tmp_path, monkeypatch, options, expected_data_term
):
    initial_result = run_reconstruction(scan, dr.FBP())
    initial_result.save("start.h5", times=[0])
    reconstruct_mock = Mock(return_value=initial_result)
    monkeypatch.setattr(dr, "reconstruct", reconstruct_mock)
    monkeypatch.setattr(dr, "export", Mock())
    assert (
        run_command(f"reconstruct scan.h5 -o out.h5 --checkpoint run.ckpt --frames 1 --initial start.h5 {options}") == 0
    )
    assert run_command("export out.h5 -o run.toml") == 0
    (tmp_path / "other").mkdir()
    (tmp_path / "run.toml").rename(tmp_path / "other" / "run.toml")
    assert run_command("reconstruct --config other/run.toml -o again.h5 --checkpoint run.ckpt") == 0
    assert reconstruct_mock.call_count == 2
    for _, arguments in reconstruct_mock.call_args_list:
        assert arguments["objective"].data == expected_data_term
        np.testing.assert_array_equal(arguments["initial"].image([0]), initial_result.image([0]))


@pytest.mark.filterwarnings("ignore::dynrecon.FitWarning")
@pytest.mark.parametrize(("min_preview_size", "is_reduced"), [(16, True), (32, False)])
def test_preview_reports_reduced_resolution(run_command, monkeypatch, capsys, min_preview_size, is_reduced):
    monkeypatch.setitem(grid._MIN_PREVIEW_SIZE, 2, min_preview_size)
    monkeypatch.setattr(dr, "export", Mock())
    assert (
        run_command("reconstruct scan.h5 -o out.h5 --method grid --size 32 --pixel-size 0.0625 --effort 0.04 -q") == 0
    )
    stderr = capsys.readouterr().err
    assert ("fitted on" in stderr) == is_reduced
    assert ("fitted on 16 x 16 pixels of 0.125, and is interpolated to 32 x 32" in stderr) == is_reduced


def test_preview_reports_resolution_recorded_by_solver(scan):
    result = run_reconstruction(scan, dr.FBP(), effort=0.1)
    assert not format_preview_notes(result)
    [note] = format_preview_notes(copy.replace(result, settings=result.settings | {"resolution": 7.9}))
    assert "fitted on 8 x 8 pixels" in note


def test_existing_files_are_replaced_only_with_overwrite(run_command, tmp_path):
    (tmp_path / "old.h5").write_text("user data")
    (tmp_path / "photo.png").write_text("user data")
    assert "old.h5 exists" in run_command("reconstruct scan.h5 -o old.h5")
    assert "photo.png exists" in run_command("reconstruct scan.h5 -o photo.h5")
    assert "also an input" in run_command("reconstruct scan.h5 -o scan.h5 --overwrite")
    assert "does not exist" in run_command("reconstruct scan.h5 -o missing/out.h5")
    assert "not HDF5" in run_command("reconstruct old.h5 -o out.h5")
    assert "not HDF5" in run_command("reconstruct scan.h5 -o out.h5 --checkpoint old.h5")
    assert (tmp_path / "old.h5").read_text() == "user data"
    assert run_command("reconstruct scan.h5 -o old.h5 --overwrite --effort 0.001 -q") == 0
    assert dr.load_result("old.h5").volume.shape == (32, 32)


@pytest.mark.parametrize("option_name", ["--support", "--prior"])
def test_input_image_is_not_overwritten(run_command, option_name):
    expected = np.ones((32, 32))
    np.save("input.npy", expected)
    assert "also an input" in run_command(f"reconstruct scan.h5 -o input.npy {option_name} input.npy --overwrite")
    np.testing.assert_array_equal(np.load("input.npy"), expected)


def test_data_exchange_file_requires_no_scan_options(run_command, tmp_path):
    write_exchange(tmp_path / "raw.h5", offset=3.0)
    assert run_command("reconstruct raw.h5 -o out.h5 --method fbp -q") == 0
    with h5py.File("out.h5") as file:
        assert file["image"].shape[1:] == (4, 48, 48)
    assert dr.load_result("out.h5").geometry.detector_offset == pytest.approx(3, abs=0.2)
    assert "rotation axis was found" in (tmp_path / "out.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--method best", "--method must be one of"),
        ("--window 5", "goes with --method fbp or sirt"),
        ("--data-term l1", "--data-term must be one of"),
        ("--data-term poisson", "requires --photon-count"),
        ("--photon-count 0", "--photon-count must be"),
        ("--photon-count 30 --huber-threshold 0.1", "--huber-threshold goes with --data-term huber, not poisson"),
        ("--data-term least-squares --photon-count 30", "--photon-count goes with --data-term poisson"),
        ("--initial scan.h5", "is a scan"),
        ("--initial out.h5 --overwrite", "also an input"),
        ("--frames many", "--frames is a count"),
        ("--config typo.toml", "Did you mean 'effort'"),
        ("--config scan.h5", "not TOML"),
        ("--frames 100000", "disk has 100 MiB free"),
    ],
)
def test_invalid_options_fail_before_reconstruction(run_command, tmp_path, monkeypatch, options, expected_message):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100 * 2**20))
    monkeypatch.setattr(dr, "reconstruct", lambda *_, **__: pytest.fail("reconstruct was called"), raising=False)
    (tmp_path / "typo.toml").write_text("efort = 2")
    assert expected_message in run_command(f"reconstruct scan.h5 -o out.h5 {options}")
