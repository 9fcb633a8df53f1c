from pathlib import Path

import hypothesis
import numpy as np
import pytest
import torch

import dynrecon as dr
import phantoms
from tests.helpers import TIMES, VOLUME, make_drifting_disc

hypothesis.settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("requires a CUDA device")


@pytest.fixture(scope="session")
def scan():
    return dr.simulate(make_drifting_disc(), dr.FanBeam(32, 3.5 / 32, 3.0, 2.0), "golden", TIMES)


@pytest.fixture(scope="session")
def result(scan):
    return dr.reconstruct(scan, dr.NeuralField(steps=600), volume=VOLUME, progress=False)


@pytest.fixture(scope="session")
def squares():
    geometry = dr.FanBeam(64, 3.5 / 64, 3.0, 2.0)
    return dr.simulate(phantoms.two_squares(), geometry, "random", np.linspace(0, 1, 100))


@pytest.fixture(scope="session")
def public_data():
    data_directory = Path(__file__).parents[2] / "shared" / "data"
    if not data_directory.is_dir():
        pytest.skip(f"the public data directory {data_directory} does not exist")
    return data_directory
