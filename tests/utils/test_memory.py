"""The free memory under cgroup limits, on a mock /proc and /sys/fs/cgroup."""

from types import SimpleNamespace

import psutil
import pytest
import torch

import dynrecon as dr
from dynrecon.utils import cgroups
from dynrecon.utils.memory import check_memory, get_free_memory

CPU = torch.device("cpu")
HOST_FREE_BYTES = 100_000
V1_UNLIMITED = 9223372036854771712


class MockCgroups:
    """The /proc files of one process, and one mounted cgroup hierarchy."""

    def __init__(self, directory, version):
        self.process_directory = directory
        self.mount_point = directory / "cgroup mount"
        self.version = version

    def mount_hierarchy(self, cgroup_path, mount_root="/"):
        if self.version == 1:
            memberships = f"5:cpu:/other\n4:memory:{cgroup_path}\n0::/\n"
            file_system = "cgroup cgroup rw,memory"
        else:
            memberships = f"0::{cgroup_path}\n"
            file_system = "cgroup2 cgroup2 rw"
        mount_point = str(self.mount_point).replace(" ", r"\040")
        (self.process_directory / "cgroup").write_text(memberships)
        (self.process_directory / "mountinfo").write_text(
            "27 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
            f"40 27 0:36 {mount_root} {mount_point} rw,relatime shared:9 - {file_system}\n"
        )

    def write_cgroup(self, path, limit, usage, active_cache=0, inactive_cache=0):
        directory = self.mount_point / path
        directory.mkdir(parents=True, exist_ok=True)
        if self.version == 1:
            files = {
                "memory.limit_in_bytes": limit or V1_UNLIMITED,
                "memory.usage_in_bytes": usage,
                "memory.stat": f"total_active_file {active_cache}\ntotal_inactive_file {inactive_cache}",
            }
        else:
            files = {
                "memory.max": limit or "max",
                "memory.current": usage,
                "memory.stat": f"active_file {active_cache}\ninactive_file {inactive_cache}",
            }
        for name, content in files.items():
            (directory / name).write_text(f"{content}\n")


@pytest.fixture(params=[1, 2], ids=["v1", "v2"])
def mock_cgroups(request, tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_PROCESS_DIRECTORY", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=HOST_FREE_BYTES))
    return MockCgroups(tmp_path, request.param)


@pytest.mark.parametrize(
    ("cgroup_values", "expected"),
    [
        pytest.param({"limit": 5000, "usage": 1000}, 4000, id="limited"),
        pytest.param({"limit": 5000, "usage": 5000, "active_cache": 1000, "inactive_cache": 2000}, 3000, id="cache"),
        pytest.param({"limit": 5000, "usage": 6000}, 0, id="usage above limit"),
        pytest.param({"limit": 10 * HOST_FREE_BYTES, "usage": 1000}, HOST_FREE_BYTES, id="limit above host"),
        pytest.param({"limit": None, "usage": 1000}, HOST_FREE_BYTES, id="unlimited"),
    ],
)
def test_free_memory_respects_cgroup_limit(mock_cgroups, cgroup_values, expected):
    mock_cgroups.mount_hierarchy("/")
    mock_cgroups.write_cgroup(".", **cgroup_values)
    assert get_free_memory(CPU) == expected


def test_ancestor_with_least_free_memory_applies(mock_cgroups):
    mock_cgroups.mount_hierarchy("/job/step/task")
    mock_cgroups.write_cgroup("job", limit=8000, usage=7000)
    mock_cgroups.write_cgroup("job/step", limit=None, usage=1000)
    mock_cgroups.write_cgroup("job/step/task", limit=5000, usage=1000)
    assert get_free_memory(CPU) == 1000


def test_cgroup_path_is_relative_to_mount_root(mock_cgroups):
    mock_cgroups.mount_hierarchy("/docker/container/worker", mount_root="/docker/container")
    mock_cgroups.write_cgroup("worker", limit=5000, usage=1000)
    assert get_free_memory(CPU) == 4000


def test_mount_of_unrelated_cgroup_is_ignored(mock_cgroups):
    mock_cgroups.mount_hierarchy("/job", mount_root="/other")
    mock_cgroups.write_cgroup(".", limit=5000, usage=1000)
    assert get_free_memory(CPU) == HOST_FREE_BYTES


@pytest.mark.parametrize("mock_cgroups", [1], indirect=True)
def test_limit_of_unmounted_ancestor_applies_in_v1(mock_cgroups):
    mock_cgroups.mount_hierarchy("/pod/container", mount_root="/pod/container")
    mock_cgroups.write_cgroup(".", limit=None, usage=1000)
    (mock_cgroups.mount_point / "memory.stat").write_text("hierarchical_memory_limit 3000\n")
    assert get_free_memory(CPU) == 2000


def test_limit_applies_without_statistics_file(mock_cgroups):
    mock_cgroups.mount_hierarchy("/")
    mock_cgroups.write_cgroup(".", limit=5000, usage=1000)
    (mock_cgroups.mount_point / "memory.stat").unlink()
    assert get_free_memory(CPU) == 4000


def test_host_memory_applies_without_cgroup_files(mock_cgroups):
    assert get_free_memory(CPU) == HOST_FREE_BYTES
    mock_cgroups.mount_hierarchy("/")
    assert get_free_memory(CPU) == HOST_FREE_BYTES


def test_job_above_cgroup_limit_raises_input_error(mock_cgroups):
    mock_cgroups.mount_hierarchy("/")
    mock_cgroups.write_cgroup(".", limit=4096, usage=2048)
    with pytest.raises(dr.InputError, match=r"Grid needs about 10 KiB of memory, and cpu has 2\.0 KiB free"):
        check_memory(CPU, 10_240, "Grid", "Use fewer frames.")
