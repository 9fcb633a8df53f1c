import functools

import pytest

import dynrecon as dr

EXPECTED_FILE_NAMES = {"scan.h5", "result.h5", "result.png", "result.html"}


@pytest.fixture
def default_to_fbp(monkeypatch):
    """FBP replaces the default method, which takes several seconds on the demo's scans at any effort."""
    monkeypatch.setattr(dr, "reconstruct", functools.partial(dr.reconstruct, representation=dr.FBP()))


@pytest.mark.usefixtures("default_to_fbp")
def test_demo_writes_to_new_directory(run_command, tmp_path):
    (tmp_path / "dynrecon-demo").mkdir()
    assert run_command("demo -q") == 0
    assert {path.name for path in (tmp_path / "dynrecon-demo-2").iterdir()} == EXPECTED_FILE_NAMES


@pytest.mark.slow
@pytest.mark.usefixtures("default_to_fbp")
def test_rock_demo_writes_a_figure_of_the_strain(run_command, tmp_path, capsys):
    assert run_command("demo --sample rock --size 16 -q") == 0
    assert "A rock, 64 views" in capsys.readouterr().out
    assert {path.name for path in (tmp_path / "dynrecon-demo").iterdir()} == EXPECTED_FILE_NAMES | {"strain.png"}


@pytest.mark.slow
def test_demo_reaches_minimum_psnr(run_command, tmp_path, capsys):
    assert run_command("demo --effort 0.03 -q") == 0
    psnr = float(capsys.readouterr().out.split("PSNR ")[1].split()[0])
    assert psnr > 24
    assert {path.name for path in (tmp_path / "dynrecon-demo").iterdir()} == EXPECTED_FILE_NAMES
