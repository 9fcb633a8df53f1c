"""Peak memory for 100 frames, each run in a new process: allocated on CUDA, or RSS above the imports on Linux."""

import copy
import os
import pkgutil
import sys
import tempfile
import warnings
from concurrent.futures.process import BrokenProcessPool

import torch

import dynrecon as dr
import phantoms
from benchmarks import figures
from benchmarks.cases import Case
from benchmarks.harness import (
    GIB,
    Row,
    parse_arguments,
    parse_positive_integer,
    read_process_memory,
    run_in_subprocess,
    write_report,
)
from dynrecon.output.table import format_markdown_table

_RAY_BATCH_FIELD = dr.NeuralField(width=128, depth=3, steps=60)
_PUBLISHED_FIELD = dr.NeuralField.published(steps=2)
# Every stage runs, with few steps: peak memory does not depend on the step count.
METHODS: dict[str, dr.Representation] = {
    "Grid": dr.Grid(frames=100, alternations=1, iterations=2),
    "Transport": dr.Transport(steps=60),
    "NeuralField, defaults": dr.NeuralField(steps=60),
    "NeuralField, ours, rate 0": copy.replace(_RAY_BATCH_FIELD, sampling_rate=0),
    "NeuralField, ours, rate 0.1": copy.replace(_RAY_BATCH_FIELD, sampling_rate=0.1, steps=12),
    "NeuralField, published recipe, rate 0": copy.replace(_PUBLISHED_FIELD, sampling_rate=0),
    "NeuralField, published recipe, rate 0.1": _PUBLISHED_FIELD,
}
SIZES = 64, 128, 256, 512, 1024
PUBLISHED_MEMORY = {  # GiB on a GPU at each of SIZES, from the slides of Arratia et al., for a similar problem
    "Arratia et al., grid": (0.073, 0.264, 1.039, 4.109),
    "Arratia et al., field, rate 0": (0.030, 0.063, 0.204, 0.77, 3.02),
    "Arratia et al., field, rate 0.1": (0.033, 0.073, 0.245, 0.928, 3.66),
}


def load_representation(method_name: str) -> dr.Representation:
    """Return an entry of `METHODS`, or for `module:attribute` that representation, or what calling it returns."""
    if method_name in METHODS:
        return METHODS[method_name]
    if ":" not in method_name:
        raise SystemExit(f"--methods takes module:attribute or one of {list(METHODS)}, not {method_name!r}.")
    try:
        attribute = pkgutil.resolve_name(method_name)
    except (ImportError, AttributeError, ValueError) as error:
        raise SystemExit(f"Cannot import {method_name}: {error}.") from error
    is_factory = isinstance(attribute, type) or (callable(attribute) and not isinstance(attribute, dr.Representation))
    representation = attribute() if is_factory else attribute
    if not isinstance(representation, dr.Representation):
        raise SystemExit(f"{method_name} must be a representation, or a callable that returns one, not {attribute!r}.")
    return representation


def measure_peak_memory(method_name: str, scan: dr.Scan, volume: dr.Volume) -> float:
    """Return the peak GiB of one reconstruction in this process."""
    reconstruct = dr.reconstruct  # triggers the lazy imports
    representation = load_representation(method_name)
    baseline_memory = read_process_memory("VmRSS")
    with warnings.catch_warnings(action="ignore", category=dr.FitWarning):
        reconstruct(scan, representation, volume=volume, progress=False)
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / GIB
    return (read_process_memory("VmHWM") - baseline_memory) / GIB


def measure_in_subprocess(
    method_name: str, scan: dr.Scan, volume: dr.Volume, include_compilation: bool
) -> float | None:
    """Return the peak GiB, or print the cause and return None if the run is refused or runs out of memory."""
    with tempfile.TemporaryDirectory() as empty_directory:
        if include_compilation:
            os.environ["NUMBA_CACHE_DIR"] = empty_directory
        try:
            return round(run_in_subprocess(measure_peak_memory, method_name, scan, volume), 3)
        except (dr.InputError, MemoryError, torch.OutOfMemoryError, BrokenProcessPool) as error:
            print(f"{method_name} failed on a volume of {volume.shape}: {error!r}", file=sys.stderr, flush=True)
            return None


def main() -> None:
    args = parse_arguments(
        __doc__,
        sizes={"nargs": "+", "type": parse_positive_integer, "help": f"the pixels across; by default {SIZES}"},
        methods={"nargs": "+", "help": f"module:attribute for your own, or any of {list(METHODS)}; by default all"},
        compiling={"action": "store_true", "help": "compile the kernels in each run, as at their first use"},
    )
    sizes = args.sizes or (SIZES[:1] if args.quick else SIZES)
    method_names = args.methods or (["NeuralField, defaults"] if args.quick else METHODS)
    representations = {name: load_representation(name) for name in method_names}
    cases = {f"{size}²": Case(phantoms.two_squares, pixel_count=size) for size in sizes}
    scans = {column: case.simulate_scan() for column, case in cases.items()}
    rows: list[Row] = []
    for name in representations:
        row: Row = {"GiB": name}
        for column, case in cases.items():
            row[column] = measure_in_subprocess(name, scans[column], case.volume, args.compiling)
        table_lines = format_markdown_table([row]).splitlines()
        print(*(table_lines[-1:] if rows else table_lines), sep="\n", flush=True)
        rows.append(row)
    print()
    for name, values in PUBLISHED_MEMORY.items():
        values_by_size = dict(zip(SIZES, values, strict=False))
        rows.append({"GiB": name} | {column: values_by_size.get(case.pixel_count) for column, case in cases.items()})
    curves = {row["GiB"]: (sizes, [row[f"{size}²"] for size in sizes]) for row in rows}
    figure = figures.plot_curves(curves, xscale="log", yscale="log", xlabel="pixels across", ylabel="peak memory, GiB")
    write_report("memory", rows, figure, args, sizes=sizes, representations=representations)


if __name__ == "__main__":
    main()
