"""Shared benchmark infrastructure: options, timing, memory measurement, cached runs and reports."""

import argparse
import functools
import hashlib
import json
import multiprocessing
import os
import pickle
import platform
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cpuinfo
import psutil
import torch
from matplotlib.figure import Figure

import dynrecon as dr
from dynrecon.output.table import format_markdown_table

type Row = dict[str, Any]

GIB = 2**30
KEEP_OPTION = {"type": Path, "help": "a cache directory of finished runs, to resume from; clear it after code changes"}


def parse_arguments(description: str | None, **extra_options: dict[str, Any]) -> argparse.Namespace:
    """Parse `--quick`, `--output`, and one option for each keyword, whose value is passed to `add_argument`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="run a smoke test instead of the benchmark")
    parser.add_argument("--output", type=Path, default=Path("benchmarks/results"), help="the output directory")
    for name, settings in extra_options.items():
        parser.add_argument(f"--{name}", **settings)
    return parser.parse_args()


def parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive integer, not {text!r}")
    return int(text)


def time_call[T](function: Callable[..., T], *args: Any, repeat_count: int = 1, **kwargs: Any) -> tuple[T, float]:
    """Return the value of `function(*args, **kwargs)`, and its minimum seconds over `repeat_count` calls."""
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        value = function(*args, **kwargs)
        durations.append(time.perf_counter() - start_time)
    return value, min(durations)


def measure_cpu_time[T](function: Callable[..., T], *args: Any, **kwargs: Any) -> tuple[T, float]:
    """Return the value of `function(*args, **kwargs)` and its CPU seconds, with those of its child processes."""
    start_time = sum(os.times()[:4])
    value = function(*args, **kwargs)
    return value, sum(os.times()[:4]) - start_time


def run_in_subprocess[T](function: Callable[..., T], *args: Any) -> T:
    """Return `function(*args)` from a new process, whose peak memory is independent of earlier runs."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *args).result()


def read_process_memory(field: str) -> int:
    """Return a field of Linux's /proc/self/status in bytes: "VmRSS" is the resident size, and "VmHWM" its peak."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", status)[0])


@dataclass(frozen=True)
class RunCache:
    """Caches return values in `directory`, keyed by the function's name and the `repr` of its arguments."""

    directory: Path | None = None  # None disables the cache

    def __call__[T](self, function: Callable[..., T], *args: Any) -> T:
        if self.directory is None:
            return function(*args)
        digest = hashlib.sha256(repr(args).encode()).hexdigest()[:16]
        path = self.directory / f"{function.__name__}-{digest}.pickle"
        if not path.exists():
            self.directory.mkdir(parents=True, exist_ok=True)
            temporary_path = path.with_suffix(f".{os.getpid()}")
            temporary_path.write_bytes(pickle.dumps(function(*args)))
            temporary_path.replace(path)
        return pickle.loads(path.read_bytes())


@functools.cache
def get_hardware_info() -> Row:
    return {
        "processor": cpuinfo.get_cpu_info().get("brand_raw", platform.machine()),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "memory, GiB": round(psutil.virtual_memory().total / GIB),
        "GPU": torch.cuda.get_device_name() if torch.cuda.is_available() else "none",
        "torch": torch.__version__,
        "dynrecon": dr.__version__,
    }


def write_report(name: str, rows: list[Row], figure: Figure, args: argparse.Namespace, /, **settings: Any) -> None:
    """Print `rows` as a table, and write `name`.md, .json and .png with the options, `settings` and the hardware."""
    table = format_markdown_table(rows)
    print(f"## {name}\n\n{table}\n", flush=True)
    options = {option: value for option, value in vars(args).items() if option not in ("output", "keep")}
    context = {"settings": options | settings, "hardware": get_hardware_info()}
    context_json = json.dumps(context, indent=1, default=str)
    page = f"## {name}\n\n{table}\n\n![{name}]({name}.png)\n\n```json\n{context_json}\n```\n"
    args.output.mkdir(parents=True, exist_ok=True)
    (args.output / f"{name}.md").write_text(page, encoding="utf-8")
    (args.output / f"{name}.json").write_text(json.dumps(context | {"rows": rows}, default=str), encoding="utf-8")
    figure.savefig(args.output / f"{name}.png", dpi=50 if args.quick else 110)
