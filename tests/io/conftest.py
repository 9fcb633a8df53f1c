import pytest


@pytest.fixture
def scan_path(tmp_path):
    return tmp_path / "scan.h5"
