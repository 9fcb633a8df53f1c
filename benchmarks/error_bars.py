"""The calibration of the displacement's error bars on the textured rock, with the default method."""

import itertools

import numpy as np
from matplotlib.figure import Figure

import dynrecon as dr
from benchmarks.harness import Row, parse_arguments, parse_positive_integer, time_call, write_report
from benchmarks.rock import DISPLACEMENT_TIMES, build_geometry
from phantoms.rock import Rock

_SCENES = "squeeze", "creep"
_PIXEL_COUNTS = {2: 128, 3: 64}  # by ndim
_QUICK_PIXEL_COUNT = 16
_QUICK_EFFORT = 0.02


def measure_calibration(rock: Rock, effort: float) -> tuple[Row, np.ndarray]:
    """Return the statistics inside the sample, and the ratios of the true errors to their bars. 3D has a cone beam."""
    is_divergent = rock.ndim == 3
    projections = rock.simulate_projections(is_divergent)
    scan = dr.Scan(projections, rock.angles, rock.times, build_geometry(rock, is_divergent))
    volume = dr.Volume(rock.shape, rock.pixel_size)
    result, fit_seconds = time_call(dr.reconstruct, scan, volume=volume, effort=effort, progress=False)
    bars, bar_seconds = time_call(result.estimate_displacement_error, *DISPLACEMENT_TIMES)
    mask = rock.compute_interior_mask(DISPLACEMENT_TIMES[0])
    differences = result.displacement(*DISPLACEMENT_TIMES) - rock.compute_displacement(*DISPLACEMENT_TIMES)
    errors = np.linalg.norm(differences, axis=0)[mask]
    ratios = errors / bars[mask]
    row = {
        "RMS error, px": round(float(np.sqrt(np.mean(errors**2))) / rock.pixel_size, 3),
        "median bar, px": round(float(np.median(bars[mask])) / rock.pixel_size, 3),
        "within two bars, %": round(100 * float(np.mean(ratios < 2)), 1),
        "median bar outside, px": round(float(np.median(bars[~mask])) / rock.pixel_size, 2),
        "share of the time, %": round(100 * bar_seconds / fit_seconds, 1),
    }
    return row, ratios


def main() -> None:
    args = parse_arguments(
        __doc__,
        seeds={"type": parse_positive_integer, "default": 2, "help": "the number of rocks of each kind"},
        ndim={"type": int, "nargs": "+", "choices": (2, 3), "default": [2, 3], "help": "the dimensions to run"},
    )
    cases = list(itertools.product(args.ndim, _SCENES, range(args.seeds)))
    figure = Figure(layout="constrained")
    axes = figure.add_subplot(xlabel="true error / error bar", ylabel="cumulative fraction", xlim=(0, 4))
    rows = []
    for ndim, scene, seed in cases[:1] if args.quick else cases:
        rock = Rock(scene, _QUICK_PIXEL_COUNT if args.quick else _PIXEL_COUNTS[ndim], ndim, seed=seed)
        row, ratios = measure_calibration(rock, _QUICK_EFFORT if args.quick else 1.0)
        rows.append({"scene": scene, "ndim": ndim, "seed": seed} | row)
        axes.ecdf(ratios, label=f"{scene}, {ndim}D, seed {seed}")
    axes.legend()
    write_report("error_bars", rows, figure, args)


if __name__ == "__main__":
    main()
