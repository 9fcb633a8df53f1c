import copy
import json

import h5py
import numpy as np
import pytest
from typer.testing import CliRunner

import dynrecon as dr
from dynrecon.cli.app import app
from dynrecon.solvers.checkpoint import Checkpoint
from dynrecon.utils import storage
from tests.helpers import TIMES, run_reconstruction


def rewrite_as_release(path, release, format_version=1):
    """Make the checkpoint at `path` look like one of `release`. None removes the version, as in 0.1.0's files."""
    with h5py.File(path, "r+") as file:
        settings = json.loads(file.attrs["settings"])
        assert settings.pop("dynrecon") == dr.__version__
        if release is not None:
            settings["dynrecon"] = release
        settings["fingerprint"] = "0" * 64  # the release is part of the fingerprint
        file.attrs.update(settings=json.dumps(settings), version=format_version)


@pytest.mark.parametrize(
    "method",
    [
        pytest.param(dr.Grid(alternations=3, iterations=10, batches=2), id="grid"),
        pytest.param(dr.Transport(steps=12), id="transport-short"),
        pytest.param(dr.NeuralField(steps=100), id="field", marks=pytest.mark.slow),
        pytest.param(dr.Transport(steps=50), id="transport", marks=pytest.mark.slow),
    ],
)
def test_resumed_run_equals_uninterrupted_run(scan, method, tmp_path, monkeypatch):
    monkeypatch.setattr(Checkpoint, "is_due", lambda self: True)
    path = tmp_path / "run.ckpt"
    expected = run_reconstruction(scan, method)

    def interrupt_run(result):
        if result.history["step"][-1] > 0.6 * expected.history["step"][-1]:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_reconstruction(scan, method, checkpoint=path, callbacks=[interrupt_run])
    intermediate_results = []
    resumed = run_reconstruction(scan, method, checkpoint=path, callbacks=[intermediate_results.append])
    assert len(intermediate_results) < 0.6 * len(expected.history["step"])
    for actual in resumed, run_reconstruction(scan, method, checkpoint=path):
        np.testing.assert_array_equal(actual.image(TIMES), expected.image(TIMES))
        np.testing.assert_array_equal(actual.history["data"], expected.history["data"])
    with pytest.raises(dr.InputError, match="another scan"):
        run_reconstruction(copy.replace(scan, angles=-scan.angles), method, checkpoint=path)


@pytest.mark.parametrize(
    ("stored_release", "format_version", "expected_release"),
    [(None, 1, "0.1.0"), ("7.1.0", 1, "7.1.0"), ("9.0.0", 99, "9.0.0")],
)
def test_checkpoint_of_another_release_is_rejected_and_unchanged(
    scan, tmp_path, stored_release, format_version, expected_release
):
    path = tmp_path / "run.ckpt"
    run_reconstruction(scan, dr.FBP(window=20), checkpoint=path, interrupted=lambda: True)
    rewrite_as_release(path, stored_release, format_version)
    contents = path.read_bytes()
    with pytest.raises(dr.InputError, match=f"Finish the run with dynrecon {expected_release}"):
        run_reconstruction(scan, dr.FBP(window=20), checkpoint=path)
    assert path.read_bytes() == contents


def test_command_keeps_checkpoint_of_another_release(scan, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scan.save("scan.h5")
    path = tmp_path / "result.h5.ckpt"
    run_reconstruction(scan, dr.FBP(), checkpoint=path)
    rewrite_as_release(path, None)
    contents = path.read_bytes()
    arguments = ["reconstruct", "scan.h5", "--output", "result.h5", "--method", "fbp", "--overwrite"]
    with pytest.raises(dr.InputError, match=r"Finish the run with dynrecon 0\.1\.0"):
        CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert path.read_bytes() == contents


def test_checkpoint_of_another_device_is_rejected(scan, tmp_path):
    path = tmp_path / "run.ckpt"
    run_reconstruction(scan, dr.FBP(), checkpoint=path, device="cpu")
    with storage.open_file(path) as file:
        settings = storage.read_settings(file, "checkpoint")
        arrays = storage.read_arrays(file)
    storage.write_file(path, "checkpoint", settings | {"device": "cuda"}, arrays)
    with pytest.raises(dr.InputError, match="Resume it with --device cuda"):
        run_reconstruction(scan, dr.FBP(), checkpoint=path, device="cpu")
