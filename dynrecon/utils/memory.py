"""Device selection, and checking the free memory before a job starts."""

import sys

import psutil
import torch

from dynrecon.utils.cgroups import get_cgroup_free_memory
from dynrecon.utils.disk_space import format_byte_count
from dynrecon.utils.errors import InputError


def get_free_memory(device: torch.device) -> int:
    """Return the bytes that this process can allocate on `device`. On the CPU, container and process limits apply."""
    if device.type == "cuda":
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached_bytes
    host_bytes = psutil.virtual_memory().available
    limits = [host_bytes, get_cgroup_free_memory(), *_get_free_bytes_under_rlimits()]
    return min(limit for limit in limits if limit is not None)


def _get_free_bytes_under_rlimits() -> list[int]:
    """Return the bytes left under each of `ulimit -v` and `ulimit -d` that is set."""
    if sys.platform != "linux":
        return []
    process = psutil.Process()
    usage = process.memory_info()
    free_bytes = []
    for resource, used_bytes in (psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data):
        soft_limit, _ = process.rlimit(resource)
        if soft_limit != psutil.RLIM_INFINITY:
            free_bytes.append(max(0, soft_limit - used_bytes))
    return free_bytes


def check_memory(device: torch.device, required_bytes: float, job_name: str, error_hint: str) -> None:
    """Raise `InputError` if `device` has less than `required_bytes` free."""
    free_bytes = get_free_memory(device)
    if required_bytes > free_bytes:
        raise InputError(
            f"{job_name} needs about {format_byte_count(required_bytes)} of memory, and {device} has "
            f"{format_byte_count(free_bytes)} free. {error_hint}"
        )


def resolve_device(name: torch.device | str | None) -> torch.device:
    """Return the device called `name`. The default is a GPU if one is available, and otherwise the CPU."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"The device {name!r} cannot be used ({cause}). Use 'cpu'.") from error
