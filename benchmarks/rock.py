"""PSNR, displacement error, seconds and peak memory of each method on the textured rock phantom. Requires Linux.

Each method runs in a new process. The scan and its ground truth are cached in the output directory.
"""

import contextlib
import cProfile
import math
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

import dynrecon as dr
from benchmarks import figures
from benchmarks.cases import compute_psnr, get_central_slice
from benchmarks.harness import (
    GIB,
    Row,
    parse_arguments,
    read_process_memory,
    run_in_subprocess,
    time_call,
    write_report,
)
from phantoms.rock import DETECTOR_DISTANCE, SCENES, SOURCE_DISTANCE, Rock

SCORE_TIMES = 0.1, 0.3, 0.5, 0.7, 0.9
DISPLACEMENT_TIMES = 0.9, 0.1
_DISPLAY_INDEX = -1  # in SCORE_TIMES
# Each function takes the number of views in the shortest complete angular range.
METHODS = {
    "fbp": lambda window: dr.FBP(window=window, filter="hann"),
    "sirt": lambda window: dr.SIRT(window=window),
    "tv": lambda _: dr.Grid(motion=False),
    "grid": lambda _: dr.Grid(),
    "field": lambda _: dr.NeuralField(),
    "transport": lambda _: dr.Transport(),
    "template": lambda _: dr.Template(),
    "default": lambda _: dr.Auto(),
}
_KERNEL_LABELS = {
    "Warp.apply": "warp",
    "Warp.backpropagate": "warp gradients",
    "FrameProjector.project": "projection",
    "FrameProjector.backproject": "backprojection",
    "VoxelOptimiser.update": "prior and step",
}


def build_geometry(rock: Rock, is_divergent: bool) -> dr.Geometry:
    cell_size = rock.get_cell_size(is_divergent)
    panel_shape = rock.pixel_count, rock.pixel_count
    if not is_divergent:
        return dr.ParallelBeam(rock.pixel_count if rock.ndim == 2 else panel_shape, cell_size)
    if rock.ndim == 2:
        return dr.FanBeam(rock.pixel_count, cell_size, SOURCE_DISTANCE, DETECTOR_DISTANCE)
    return dr.ConeBeam(panel_shape, cell_size, SOURCE_DISTANCE, DETECTOR_DISTANCE)


def write_dataset(rock: Rock, is_divergent: bool, path: Path) -> None:
    """Simulate the projections and the ground truth, and write them atomically to the .npz file `path`."""
    projections, seconds = time_call(rock.simulate_projections, is_divergent)
    print(f"Simulated {len(projections)} views in {seconds:.1f} s", flush=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(f".{os.getpid()}.npz")
    np.savez(
        temporary_path,
        projections=projections,
        frames=np.stack([rock.render_image(time) for time in SCORE_TIMES]),
        displacement=rock.compute_displacement(*DISPLACEMENT_TIMES),
        interior_mask=rock.compute_interior_mask(DISPLACEMENT_TIMES[0]),
    )
    temporary_path.replace(path)


def compute_displacement_error(actual: np.ndarray, expected: np.ndarray, mask: np.ndarray) -> float:
    """Return the RMS length of the difference between two (ndim, *shape) displacements, where `mask` is true."""
    squared_lengths = np.square(actual - expected).sum(0)
    return math.sqrt(squared_lengths[mask].mean(dtype=float))


def get_kernel_fractions(profile: cProfile.Profile, seconds: float) -> Row:
    """Return the percentage of `seconds` that each of Template's kernels took. A GPU runs them asynchronously."""
    durations = {getattr(entry.code, "co_qualname", ""): entry.totaltime for entry in profile.getstats()}
    return {f"{label}, %": 100 * durations.get(name, 0.0) / seconds for name, label in _KERNEL_LABELS.items()}


def evaluate_method(
    method_name: str, rock: Rock, is_divergent: bool, path: Path, effort: float, is_profiled: bool
) -> tuple[Row, np.ndarray]:
    """Return the table row and a display image for one reconstruction of the dataset at `path`."""
    reconstruct = dr.reconstruct  # triggers the lazy imports, which the memory figure excludes
    baseline_memory = read_process_memory("VmRSS")
    angular_range = 2 * math.pi if is_divergent else math.pi
    method = METHODS[method_name](max(1, round(angular_range / rock.angles[1])))
    volume = dr.Volume(rock.shape, rock.pixel_size)
    with np.load(path) as dataset:
        scan = dr.Scan(dataset["projections"], rock.angles, rock.times, build_geometry(rock, is_divergent))
        with warnings.catch_warnings(action="ignore", category=dr.FitWarning):  # the table shows a poor fit
            options: dict[str, Any] = {"volume": volume, "effort": effort, "device": rock.device, "progress": False}
            with cProfile.Profile(builtins=False) if is_profiled else contextlib.nullcontext() as profile:
                result, seconds = time_call(reconstruct, scan, method, **options)
        memory = {"peak RSS, GiB": (read_process_memory("VmHWM") - baseline_memory) / GIB}
        if torch.device(rock.device).type == "cuda":
            memory["peak GPU memory, GiB"] = torch.cuda.max_memory_allocated(rock.device) / GIB
        frames = result.image(SCORE_TIMES)
        psnr = compute_psnr(frames, dataset["frames"])
        displacement = result.displacement(*DISPLACEMENT_TIMES)
        error = compute_displacement_error(displacement, dataset["displacement"], dataset["interior_mask"])
    row = {"method": method_name, "PSNR": psnr, "displacement error, px": error / rock.pixel_size, "seconds": seconds}
    if profile is not None:
        row |= get_kernel_fractions(profile, seconds)
    return row | memory, get_central_slice(frames[_DISPLAY_INDEX], axis=1)


def main() -> None:
    args = parse_arguments(
        __doc__,
        scene={"choices": SCENES, "default": "squeeze"},
        pixels={"type": int, "default": 128, "help": "pixels along each axis; the scan has four times as many views"},
        ndim={"type": int, "choices": (2, 3), "default": 2},
        cone={"action": "store_true", "help": "use a fan or cone beam instead of a parallel beam"},
        methods={"nargs": "+", "choices": METHODS, "default": ["fbp", "tv", "template"]},
        profile={"action": "store_true", "help": "add each CPU kernel's percentage of the time"},
        effort={"type": float, "default": 1.0},
        seed={"type": int, "default": 0, "help": "the seed of the rock and of the noise"},
        device={"default": "cuda" if torch.cuda.is_available() else "cpu"},
    )
    if args.quick:
        args.pixels = 16
        args.methods = args.methods[:1]
        args.effort = 0.005
    try:
        rock = Rock(args.scene, args.pixels, args.ndim, args.seed, args.device)
    except (ValueError, RuntimeError) as error:  # torch raises RuntimeError for an unknown device
        raise SystemExit(str(error)) from None
    name = f"rock_{args.scene}_{args.pixels}_{args.ndim}d_{'cone' if args.cone else 'parallel'}_seed{args.seed}"
    path = args.output / f"{name}.npz"
    if not path.exists():
        run_in_subprocess(write_dataset, rock, args.cone, path)  # releases the texture and the CUDA context

    with np.load(path) as dataset:
        images = {"truth": get_central_slice(dataset["frames"][_DISPLAY_INDEX], axis=1).copy()}
    rows = []
    for method_name in args.methods:
        row, image = run_in_subprocess(evaluate_method, method_name, rock, args.cone, path, args.effort, args.profile)
        print(f"{method_name}: {row['PSNR']:.2f} dB in {row['seconds']:.1f} s", flush=True)
        rows.append(row)
        images[f"{method_name}\n{row['PSNR']:.1f} dB"] = image
    write_report(name, rows, figures.plot_images({args.scene: images}), args)


if __name__ == "__main__":
    main()
