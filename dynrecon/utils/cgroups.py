"""The memory limits of Linux control groups, v1 and v2, as set by containers and job schedulers."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_PROCESS_DIRECTORY = Path("/proc/self")
_V1_FILE_SYSTEM = "cgroup"
_V2_FILE_SYSTEM = "cgroup2"


class _MemoryInterface(NamedTuple):
    limit_file: str
    usage_file: str
    page_cache_keys: tuple[str, ...]  # in memory.stat; they include the descendant cgroups, as the usage does


_MEMORY_INTERFACES = {
    _V1_FILE_SYSTEM: _MemoryInterface(
        "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
    ),
    _V2_FILE_SYSTEM: _MemoryInterface("memory.max", "memory.current", ("active_file", "inactive_file")),
}


def get_cgroup_free_memory() -> int | None:
    """Return the bytes that this process can allocate before its cgroup, or an ancestor, reaches its limit.

    Return None if no limit can be read. For an unlimited cgroup, v1 reports a limit of nearly 2**63 bytes.
    """
    try:
        cgroups = list(_iterate_memory_cgroups())
    except OSError, ValueError:  # not Linux, or /proc is not readable
        return None
    free_byte_counts = [_read_free_memory(directory, interface) for directory, interface in cgroups]
    return min((byte_count for byte_count in free_byte_counts if byte_count is not None), default=None)


def _read_lines(path: Path) -> list[str]:
    return [os.fsdecode(line) for line in path.read_bytes().splitlines()]


def _read_cgroup_paths() -> dict[str, PurePosixPath]:
    """Return this process's path in each hierarchy that can limit memory, by file system type."""
    paths = {}
    for line in _read_lines(_PROCESS_DIRECTORY / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers:
            paths[_V2_FILE_SYSTEM] = PurePosixPath(path)
        elif "memory" in controllers.split(","):
            paths[_V1_FILE_SYSTEM] = PurePosixPath(path)
    return paths


def _unescape_path(field: str) -> str:
    """Decode the octal escapes that mountinfo uses for whitespace and backslashes."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _iterate_memory_cgroups() -> Iterator[tuple[Path, _MemoryInterface]]:
    """Yield the directories of this process's cgroup and of its mounted ancestors."""
    cgroup_paths = _read_cgroup_paths()
    for line in _read_lines(_PROCESS_DIRECTORY / "mountinfo"):
        mount_fields, _, file_system_fields = line.partition(" - ")
        file_system, *_, options = file_system_fields.split(" ")
        if file_system not in cgroup_paths:
            continue
        if file_system == _V1_FILE_SYSTEM and "memory" not in options.split(","):
            continue
        # A container usually mounts only its own subtree, so the mount's root is not always "/".
        mount_root, mount_point = map(_unescape_path, mount_fields.split(" ")[3:5])
        cgroup_path = cgroup_paths[file_system]
        if not cgroup_path.is_relative_to(mount_root) or ".." in cgroup_path.parts:
            continue
        relative_path = cgroup_path.relative_to(mount_root)
        for path in relative_path, *relative_path.parents:
            yield Path(mount_point, path), _MEMORY_INTERFACES[file_system]


def _read_free_memory(directory: Path, interface: _MemoryInterface) -> int | None:
    """Return one cgroup's limit minus its usage, or None if it has no limit."""
    try:
        limit = int((directory / interface.limit_file).read_bytes())
        usage = int((directory / interface.usage_file).read_bytes())
    except OSError, ValueError:  # the memory controller is disabled, or the limit is "max"
        return None
    statistics = _read_statistics(directory)
    # Only v1 reports this value, which includes the limits of ancestors that are not mounted.
    limit = min(limit, statistics.get("hierarchical_memory_limit", limit))
    # The usage includes the page cache, which the kernel reclaims on demand. Reading a large scan fills it.
    page_cache_size = sum(statistics.get(key, 0) for key in interface.page_cache_keys)
    unreclaimable_usage = max(0, usage - page_cache_size)
    return max(0, limit - unreclaimable_usage)


def _read_statistics(directory: Path) -> dict[str, int]:
    try:
        return {key: int(value) for key, value in map(str.split, _read_lines(directory / "memory.stat"))}
    except OSError, ValueError:
        return {}
