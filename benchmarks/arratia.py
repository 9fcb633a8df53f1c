"""The three experiments of Arratia et al.: the motion regulariser, batches in time, and the grid against the field."""

import argparse
import math
import statistics
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

import dynrecon as dr
from benchmarks import figures
from benchmarks.cases import ALL_CASES, get_case
from benchmarks.harness import KEEP_OPTION, Row, RunCache, parse_arguments, parse_positive_integer, write_report
from benchmarks.runs import RunResult, get_comparison_images, reconstruct_case

# Converts a weight from the paper's scaling to dynrecon's. The paper's data term sums over 64 cells and its
# regularisers integrate over a domain of measure 4, whereas dynrecon's terms are means.
WEIGHT_CONVERSION_FACTOR = 4 / 64
PAPER_GAMMAS = 0.0, 1e-4, 1e-3, 1e-2, 1e-1, 1.0
BEST_PAPER_GAMMA = 1e-2
PAPER_STEP_COUNT = 150_000
FRAME_COUNT = ALL_CASES["squares"].view_count
DEFAULT_CASE_NAMES = "squares", "squares_sequential", "beating", "beating_sequential"
# The published PSNR of the grid and of the field, by case and size. The paper's second phantom differs from "beating".
PUBLISHED_PSNR = {
    ("squares", 64): (27.09, 32.92),
    ("squares_sequential", 64): (22.65, 26.42),
    ("beating", 64): (17.55, 28.88),
}
DEFAULT_OPTIONS: Row = {"cases": DEFAULT_CASE_NAMES, "seeds": [0], "effort": 1.0, "seconds": 300.0}
QUICK_OPTIONS: Row = {"cases": ["squares"], "seeds": [0], "effort": 0.001, "seconds": 0.01, "size": 12}


def build_flow_objective(paper_gamma: float) -> dr.Objective:
    """Return an objective whose only regulariser is the optical flow term."""
    return dr.Objective(alpha=0, beta=0, gamma=WEIGHT_CONVERSION_FACTOR * paper_gamma, coherence=0, smoothness=0)


@dataclass(frozen=True)
class Experiments:
    cache: RunCache
    effort: float
    timeout: float  # seconds for each run of the published field, which would otherwise take hours
    paper_gammas: tuple[float, ...]
    case_names: tuple[str, ...]
    large_batch_size: int
    size: int | None  # pixels and detector cells across; None is each case's own
    seeds: tuple[int, ...]

    def run_method(
        self,
        case_name: str,
        method: dr.Representation,
        seed: int = 0,
        objective: dr.Objective | None = None,
        timeout: float | None = None,
    ) -> RunResult:
        """`seed` determines the method's random numbers, and the scan's noise and random angles."""
        scan_seed = seed + 1
        return self.cache(
            reconstruct_case, case_name, method, self.effort, seed, objective, timeout, self.size, scan_seed
        )

    def run_default_field(self, case_name: str, objective: dr.Objective | None = None, seed: int = 0) -> RunResult:
        return self.run_method(case_name, dr.NeuralField(), seed, objective, math.inf)

    def run_published_field(
        self, case_name: str, gamma: float = BEST_PAPER_GAMMA, batch_size: int = 1, seed: int = 0
    ) -> RunResult:
        method = dr.NeuralField.published(
            frames_per_step=batch_size, steps=PAPER_STEP_COUNT // batch_size, sampling_rate=0.1 if gamma else 0.0
        )
        return self.run_method(case_name, method, seed, build_flow_objective(gamma), self.timeout)

    def compare_regularisers(self) -> tuple[list[Row], Figure]:
        """Run the default solver with only the flow term, at each gamma, and then with all default terms."""
        runs = {
            f"paper's gamma {gamma:g}": self.run_default_field("squares", build_flow_objective(gamma))
            for gamma in self.paper_gammas
        }
        runs["default terms"] = self.run_default_field("squares")
        rows = [
            {
                "terms": "all" if run.objective.alpha else "flow" if run.objective.gamma else "none",
                "gamma, paper's scaling": (run.objective.gamma or 0) / WEIGHT_CONVERSION_FACTOR,
                "gamma, dynrecon's scaling": run.objective.gamma,
                "PSNR": run.psnr,
                "maximum PSNR": max(sample.psnr for sample in run.progress),
            }
            for run in runs.values()
        ]
        return rows, _plot_progress(runs, "step")

    def compare_batch_sizes(self) -> tuple[list[Row], Figure]:
        """Run the published configuration with one frame per step and with all, and the default, which samples rays."""
        runs = {
            f"{label}, N_B = {batch_size}": self.run_published_field("squares", gamma, batch_size)
            for label, gamma in [("unregularised", 0.0), ("regularised", BEST_PAPER_GAMMA)]
            for batch_size in (1, self.large_batch_size)
        }
        runs["default, 128 rays"] = self.run_default_field("squares")
        deadlines = self.timeout / 10, self.timeout / 3, self.timeout
        rows = [
            {"run": name, "steps": int(run.progress[-1].step)}
            | {f"best by {deadline:g} s": _get_max_psnr(run, deadline) for deadline in deadlines}
            for name, run in runs.items()
        ]
        return rows, _plot_progress(runs, "seconds")

    def run_grids_and_fields(self, case_name: str, seed: int) -> dict[str, RunResult]:
        return {
            "grid, as published": self.run_method(case_name, dr.Grid.published(), seed),
            "field, as published": self.run_published_field(case_name, seed=seed),
            "grid, defaults": self.run_method(case_name, dr.Grid(), seed),
            "field, defaults": self.run_default_field(case_name, seed=seed),
        }

    def compare_grid_and_field(self) -> tuple[list[Row], Figure]:
        """Return a row for each case, with statistics over the seeds, and a figure of the first seed."""
        rows = []
        images = {}
        for case_name in self.case_names:
            runs_by_seed = [self.run_grids_and_fields(case_name, seed) for seed in self.seeds]
            size = get_case(case_name, self.size).pixel_count
            grid_psnr, field_psnr = PUBLISHED_PSNR.get((case_name, size), (None, None))
            row: Row = {"case": case_name, "size": size, "paper's grid": grid_psnr, "paper's field": field_psnr}
            rows.append(row | {name: format_runs([runs[name] for runs in runs_by_seed]) for name in runs_by_seed[0]})
            images[case_name] = get_comparison_images(case_name, runs_by_seed[0], self.size)
        return rows, figures.plot_images(images)


def format_runs(runs: list[RunResult]) -> str:
    """Return the mean PSNR, its sample standard deviation if there are several `runs`, and the mean seconds."""
    psnr_values = [run.psnr for run in runs]
    deviation = f" ± {np.std(psnr_values, ddof=1):.1f}" if len(runs) > 1 else ""
    return f"{statistics.mean(psnr_values):.1f}{deviation} ({statistics.mean(run.seconds for run in runs):.0f} s)"


def _get_max_psnr(run: RunResult, deadline: float) -> float:
    """Return the running maximum of the PSNR, interpolated at `deadline` seconds."""
    _, seconds, psnr = np.transpose(run.progress)
    return float(np.interp(deadline, seconds, np.maximum.accumulate(psnr)))


def _plot_progress(runs: dict[str, RunResult], x_field: str) -> Figure:
    curves = {
        name: ([getattr(sample, x_field) for sample in run.progress], [sample.psnr for sample in run.progress])
        for name, run in runs.items()
    }
    return figures.plot_curves(curves, xlabel=x_field, ylabel="PSNR, dB", ylim=(15, None))


EXPERIMENTS = {
    "regularisation": Experiments.compare_regularisers,
    "batches": Experiments.compare_batch_sizes,
    "grid_against_field": Experiments.compare_grid_and_field,
}


def parse_options() -> argparse.Namespace:
    """Parse the command line. `--quick` changes only the defaults, and `--cases` and `--seeds` select an experiment."""
    args = parse_arguments(
        __doc__,
        experiments={"nargs": "+", "choices": EXPERIMENTS},
        cases={"nargs": "+", "choices": ALL_CASES, "help": "for grid_against_field: the scans"},
        seeds={"nargs": "+", "type": int, "help": "for grid_against_field: one scan and one run for each seed"},
        size={"type": parse_positive_integer, "help": "the pixels and detector cells across; by default the case's"},
        effort={"type": float, "help": "the effort of every run; by default 1"},
        seconds={"type": float, "help": "the timeout of each run of the published field; by default 300"},
        keep=KEEP_OPTION,
    )
    if args.cases or args.seeds:
        if args.experiments not in (None, ["grid_against_field"]):
            raise SystemExit("--cases and --seeds apply only to --experiments grid_against_field.")
        args.experiments = ["grid_against_field"]
    defaults = {"experiments": list(EXPERIMENTS), **(QUICK_OPTIONS if args.quick else DEFAULT_OPTIONS)}
    vars(args).update({name: value for name, value in defaults.items() if getattr(args, name) is None})
    return args


def main() -> None:
    args = parse_options()
    experiments = Experiments(
        RunCache(args.keep),
        effort=args.effort,
        timeout=args.seconds,
        paper_gammas=PAPER_GAMMAS[:1] if args.quick else PAPER_GAMMAS,
        case_names=tuple(args.cases),
        large_batch_size=2 if args.quick else FRAME_COUNT,
        size=args.size,
        seeds=tuple(dict.fromkeys(args.seeds)),
    )
    for name in args.experiments:
        rows, figure = EXPERIMENTS[name](experiments)
        write_report(f"arratia_{name}", rows, figure, args, weight_conversion_factor=WEIGHT_CONVERSION_FACTOR)


if __name__ == "__main__":
    main()
