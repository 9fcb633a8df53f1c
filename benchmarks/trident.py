"""The TRIDENT paper's tasks and ablations. Every layer has the same size, steps, batches, optimiser and search."""

import copy
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

import dynrecon as dr
from benchmarks import figures, tasks
from benchmarks.harness import KEEP_OPTION, Row, RunCache, parse_arguments, time_call, write_report
from benchmarks.signals import Signals
from benchmarks.tasks import TaskResult
from benchmarks.tuning import Settings, search_settings

LAYERS = "trident", "siren", "wire", "mfn", "relu"
# The initial point of each layer's search: a factor on the task's bandwidth, and the learning rate.
INITIAL_SETTINGS = {
    "trident": (1, 0.008),
    "siren": (1.6, 0.002),
    "wire": (1.3, 0.004),
    "mfn": (1.3, 0.02),
    "relu": (1.6, 0.02),
}
SEARCH_FACTORS = {"bandwidth": 1.6, "learning_rate": 2.0}
MAX_TRIAL_COUNT = 5


@dataclass(frozen=True)
class TaskConfig:
    run_task: Callable[..., TaskResult]
    unit: str
    bandwidth: float
    step_count: int
    trial_step_count: int
    depth: int = 3


CT = TaskConfig(tasks.run_sparse_ct, "SSIM", 2.0, 220, 25)
DENOISING = TaskConfig(tasks.run_denoising, "dB", 4.0, 3000, 300, depth=4)
SUPER_RESOLUTION = TaskConfig(tasks.run_super_resolution, "dB", 3.0, 1600, 200)
AUDIO = TaskConfig(tasks.run_audio_fitting, "dB", 1000.0, 1600, 200)
OCCUPANCY = TaskConfig(tasks.run_occupancy_fitting, "IoU, %", 1.0, 1600, 200)


class Task(NamedTuple):
    config: TaskConfig
    arguments: tuple[Any, ...]
    published_scores: tuple[float | None, ...]  # in the order of LAYERS
    tuning_task_name: str | None = None


TASKS = {
    "ct100": Task(CT, (100,), (0.86, 0.84, 0.82, 0.68, 0.80)),
    "ct50": Task(CT, (50,), (0.78, None, 0.61, None, None), tuning_task_name="ct100"),
    "parrot": Task(DENOISING, ("parrot",), (31.26, 27.40, 30.05, 30.20, 26.13)),
    # More steps would overfit the noise of this small image.
    "butterfly": Task(copy.replace(DENOISING, step_count=300), ("butterfly",), (25.27, 23.02, 24.65, 24.83, 22.61)),
    "baby": Task(SUPER_RESOLUTION, ("baby",), (30.56, 28.99, 30.35, 21.67, 27.36)),
    "zebra": Task(SUPER_RESOLUTION, ("zebra",), (23.26, 23.04, 23.07, 17.21, 20.55)),
    "monarch": Task(SUPER_RESOLUTION, ("monarch",), (25.34, 24.21, 25.18, 21.51, 23.84)),
    "pepper": Task(SUPER_RESOLUTION, ("pepper",), (27.27, 26.63, 27.21, 20.39, 24.83)),
    # The paper uses different signals for these two: a speech clip and a statue.
    "bach": Task(AUDIO, (), (38.04, 36.29, 19.39, None, 25.49)),
    "ornament": Task(OCCUPANCY, (), (99.29, 97.69, 98.79, 97.15, 98.31)),
}


class Variant(NamedTuple):
    task_name: str
    overrides: dict[str, Any]  # of the TRIDENT layer's tuned settings
    published_score: float | None


ABLATIONS = [
    *(Variant("pepper", {"s0": s0}, 27.27 if s0 == 5 else None) for s0 in (1.0, 5.0, 10.0, 20.0)),
    Variant("pepper", {"encoding": "axes"}, 27.27),
    Variant("ct100", {"features": 2}, 0.84),  # only the coordinates
    Variant("ct100", {"features": 2, "s0": 50.0}, 0.84),
]
# For tasks where the common budget and search score below the paper: the best of a few more runs, by the ground truth.
EXTRA_TUNING = [
    Variant("ct50", {"bandwidth": 0.3, "s0": 40.0, "features": 32, "learning_rate": 0.01}, 0.78),
    Variant("zebra", {"bandwidth": 3.0}, 23.26),
    Variant(
        "parrot",
        {"encoding": "axes", "bandwidth": 4.0, "s0": 15.0, "depth": 6, "learning_rate": 0.003}
        | {"steps": 2000, "points_per_step": 4096},
        31.26,
    ),
]


def compute_equivalent_width(layer: str, depth: int) -> int:
    """Return the width at which `layer` has as many weights as TRIDENT at width 128.

    SIREN, MFN and WIRE have no feature layer, and WIRE uses each weight twice.
    """
    square_layer_count = {"siren": depth - 1, "mfn": depth - 1, "wire": (depth - 1) / 2}.get(layer, depth)
    return 2 * round(64 * (depth / square_layer_count) ** 0.5)


def fit_task(task_name: str, signals: Signals, settings: list[tuple[str, Any]]) -> tuple[TaskResult, float]:
    """Return the task's result and its seconds."""
    task = TASKS[task_name]
    fit_field = functools.partial(dr.fit_field, progress=False, **dict(settings))
    result, seconds = time_call(task.config.run_task, fit_field, signals, *task.arguments)
    print(f"{task_name} {dict(settings)}: {result.score:.4g} in {seconds:.0f} s", flush=True)
    return TaskResult(result.score, result.expected.astype("f4"), result.actual.astype("f4")), seconds


@dataclass(frozen=True)
class Experiments:
    cache: RunCache
    signals: Signals
    effort: float
    max_trial_count: int

    def fit_layer(
        self, task_name: str, layer: str, step_count: float, overrides: dict[str, Any]
    ) -> tuple[TaskResult, float]:
        depth = TASKS[task_name].config.depth
        width = compute_equivalent_width(layer, depth)
        settings = {"layer": layer, "width": width, "depth": depth, "steps": math.ceil(step_count)} | overrides
        return self.cache(fit_task, task_name, self.signals, sorted(settings.items()))

    @functools.cache  # noqa: B019 (there is one instance)
    def tune_layer(self, task_name: str, layer: str) -> Settings:
        """Return the bandwidth and the learning rate that score best against the ground truth in short runs."""
        task = TASKS[task_name]
        bandwidth_factor, learning_rate = INITIAL_SETTINGS[layer]
        initial_settings = {"bandwidth": bandwidth_factor * task.config.bandwidth, "learning_rate": learning_rate}

        def compute_score(settings: Settings) -> float:
            try:
                result, _ = self.fit_layer(
                    task.tuning_task_name or task_name, layer, task.config.trial_step_count, settings
                )
            except dr.DivergenceError:
                return -math.inf
            return result.score

        return search_settings(compute_score, initial_settings, SEARCH_FACTORS, self.max_trial_count)

    def fit_tuned_layer(self, task_name: str, layer: str, **overrides: Any) -> tuple[TaskResult, float]:
        step_count = overrides.pop("steps", TASKS[task_name].config.step_count)
        return self.fit_layer(task_name, layer, self.effort * step_count, self.tune_layer(task_name, layer) | overrides)

    def compare_layers(self, task_names: list[str], layers: list[str]) -> tuple[list[Row], Figure]:
        rows = []
        images: dict[str, dict[str, Any]] = {}
        for task_name in task_names:
            task = TASKS[task_name]
            published_scores = dict(zip(LAYERS, task.published_scores, strict=True))
            for layer in layers:
                result, seconds = self.fit_tuned_layer(task_name, layer)
                row = {
                    "task": task_name,
                    "unit": task.config.unit,
                    "layer": layer,
                    "score": result.score,
                    "published": published_scores[layer],
                    "seconds": seconds,
                }
                rows.append(row | self.tune_layer(task_name, layer))
                task_images = images.setdefault(task_name, {"truth": result.expected})
                task_images[f"{layer}\n{result.score:.4g}"] = result.actual
        return rows, figures.plot_images(images, self.signals.credit)

    def compare_variants(self, variants: list[Variant]) -> tuple[list[Row], Figure]:
        rows = []
        images: dict[str, dict[str, Any]] = {}
        for task_name, overrides, published_score in variants:
            result, seconds = self.fit_tuned_layer(task_name, "trident", **overrides)
            label = ", ".join(f"{option}={value}" for option, value in overrides.items())
            rows.append(
                {
                    "task": task_name,
                    "change": label,
                    "score": result.score,
                    "published": published_score,
                    "seconds": seconds,
                }
            )
            task_images = images.setdefault(task_name, {"truth": result.expected})
            task_images[f"{label[:24]}\n{result.score:.4g}"] = result.actual
        return rows, figures.plot_images(images, self.signals.credit)


def main() -> None:
    args = parse_arguments(
        __doc__,
        signals={"type": Path, "help": "a directory of the papers' signals; the default is scikit-image's sample data"},
        tasks={"nargs": "+", "choices": TASKS, "default": list(TASKS)},
        layers={"nargs": "+", "choices": LAYERS, "default": list(LAYERS)},
        effort={"type": float, "default": 1.0, "help": "multiplies the step counts of the final runs"},
        keep=KEEP_OPTION,
    )
    cache = RunCache(args.keep)
    if args.quick:
        experiments = Experiments(cache, Signals(args.signals, reduction_factor=8), effort=1e-4, max_trial_count=1)
    else:
        experiments = Experiments(cache, Signals(args.signals), args.effort, MAX_TRIAL_COUNT)
    budgets = {
        name: f"{config.step_count} steps, {config.trial_step_count} per trial, depth {config.depth}"
        for name, (config, *_) in TASKS.items()
    }
    settings: dict[str, Any] = {"budgets": budgets, "trials": experiments.max_trial_count}
    write_report("trident_layers", *experiments.compare_layers(args.tasks, args.layers), args, **settings)
    for report_name, variants in ("trident_ablations", ABLATIONS), ("trident_extra_tuning", EXTRA_TUNING):
        selected_variants = [variant for variant in variants if variant.task_name in args.tasks]
        if "trident" in args.layers and selected_variants:
            write_report(report_name, *experiments.compare_variants(selected_variants), args, **settings)


if __name__ == "__main__":
    main()
