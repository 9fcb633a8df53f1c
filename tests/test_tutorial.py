"""Runs the commands of docs/tutorial.md as they are written, and compares the exported strain with the phantom's."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
from scipy.ndimage import uniform_filter

from phantoms.rock import Rock
from phantoms.rock_experiment import DURATION, FIELD_OF_VIEW
from tests.output.test_vtk import TO_SCANNER, get_array, read_collection
from tests.test_docs import ROOT, list_code_blocks

pytestmark = pytest.mark.slow

PAGE = ROOT / "docs" / "tutorial.md"
ROCK = Rock("squeeze", 48, ndim=3)
VOXEL_SIZE = FIELD_OF_VIEW / ROCK.pixel_count
GAUGE_VOXEL_COUNT = 5
PROGRAMS = {"python": [sys.executable], "dynrecon": [sys.executable, "-m", "dynrecon"]}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("tutorial")


@pytest.fixture(scope="module")
def output(directory):
    """The standard output of all the page's commands."""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    outputs = []
    for command_line in list_code_blocks(PAGE, "sh"):
        program, *arguments = command_line.split()
        command = PROGRAMS[program] + arguments
        process = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        assert "warning" not in process.stderr.lower()
        outputs.append(process.stdout)
    return "".join(outputs)


@pytest.fixture(scope="module")
def frames(directory, output):
    return read_collection(directory / "strain.pvd")


def get_interior_values(image, name):
    """Return a VTK array at the voxels inside the rock, in the order of the phantom's arrays."""
    values = get_array(image, name)
    values = values.reshape(*ROCK.shape, *values.shape[1:])[:, ::-1]
    return values[ROCK.compute_interior_mask(0)]


def compute_true_motion(time):
    """Return the displacement in mm and the Green-Lagrange strain inside the rock, along VTK's (x, y, z)."""
    displacement = ROCK.compute_displacement(0, time / DURATION) * VOXEL_SIZE / ROCK.pixel_size
    gradient = np.array([np.gradient(component, VOXEL_SIZE) for component in displacement])
    gradient = uniform_filter(gradient, GAUGE_VOXEL_COUNT, axes=(2, 3, 4))
    is_interior = ROCK.compute_interior_mask(0)
    deformation = np.eye(3) + TO_SCANNER[3] @ np.moveaxis(gradient[..., is_interior], -1, 0) @ TO_SCANNER[3].T
    strain = (deformation.mT @ deformation - np.eye(3)) / 2
    return displacement[:, is_interior].T @ TO_SCANNER[3].T, strain


def test_commands_print_what_the_page_shows(output):
    _, info_excerpt, summary = list_code_blocks(PAGE, "text")
    assert set(info_excerpt.splitlines()) <= set(output.splitlines())
    assert re.sub(r"\d[\d.]*", "0", summary) in re.sub(r"\d[\d.]*", "0", output)


def test_series_has_the_times_and_arrays_that_the_page_names(frames):
    assert list(frames) == [0, 15, 30, 45, 60]
    assert frames[60].GetSpacing() == pytest.approx([VOXEL_SIZE] * 3)
    assert frames[60].GetPointData().GetArray("strain").GetComponentName(2) == "ZZ"
    assert not get_array(frames[0], "strain").any()
    assert get_interior_values(frames[60], "valid").mean() > 0.9
    assert not get_array(frames[60], "valid")[: ROCK.pixel_count**2].any()  # the lowest slice is air
    assert np.median(get_interior_values(frames[60], "displacement_error")) < VOXEL_SIZE / 2


@pytest.mark.parametrize(("time", "max_rms_strain_error"), [(30, 0.04), (60, 0.03)])
def test_displacement_and_strain_match_the_phantom(frames, time, max_rms_strain_error):
    expected_displacement, expected_tensors = compute_true_motion(time)
    displacement_error = get_interior_values(frames[time], "displacement") - expected_displacement
    assert np.sqrt(np.mean(np.sum(displacement_error**2, 1))) < 0.4 * VOXEL_SIZE

    expected = expected_tensors[:, [0, 1, 2, 0, 1, 0], [0, 1, 2, 1, 2, 2]]  # XX, YY, ZZ, XY, YZ, XZ
    actual = get_interior_values(frames[time], "strain")
    np.testing.assert_allclose(actual.mean(0), expected.mean(0), atol=0.015)
    assert np.sqrt(np.mean((actual - expected) ** 2)) < max_rms_strain_error


def test_equivalent_strain_shows_the_shear_band(frames):
    _, expected_tensors = compute_true_motion(DURATION)
    lateral_strain = expected_tensors[:, 0, 0]
    is_in_band = lateral_strain > np.quantile(lateral_strain, 0.9)
    actual = get_interior_values(frames[60], "equivalent_strain")
    assert actual[is_in_band].mean() > 1.4 * np.median(actual)
