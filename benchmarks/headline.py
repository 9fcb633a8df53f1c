"""The README's figures: the untuned default beside peers that are tuned against the ground truth, on one thread.

The comparisons with spam and ROOSTER require the packages spam and itk-rtk.
"""

import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

import dynrecon as dr
from benchmarks import figures
from benchmarks.cases import CASES, Case
from benchmarks.errors import Estimate, Metric, compute_error
from benchmarks.harness import (
    Row,
    measure_cpu_time,
    parse_arguments,
    parse_positive_integer,
    write_report,
)
from benchmarks.peer_dvc import measure_displacements
from benchmarks.peer_methods import reconstruct_mace4d, reconstruct_tv
from benchmarks.peer_rooster import reconstruct_rooster
from benchmarks.rock_case import RockCase
from benchmarks.tuning import Settings, search_settings

_WARM_UP_PIXEL_COUNT = 16
_WARM_UP_EFFORT = 0.002


class Peer(NamedTuple):
    label: str
    estimate: Callable[..., Estimate]  # takes a case and the settings
    search_factors: Settings
    trial_overrides: Settings  # shorten the trials of a search
    warm_up_overrides: Settings  # for an untimed run that imports and compiles the peer


class Comparison(NamedTuple):
    case: Case | RockCase
    peer: Peer
    metrics: tuple[Metric, ...]  # the search minimises the first
    settings: Settings  # the best that a search found; at 32³ for ROOSTER and MACE4D


class Run(NamedTuple):
    errors: dict[Metric, float]
    seconds: float
    display_image: np.ndarray


def _wrap_frames(reconstruct_frames: Callable[..., np.ndarray]) -> Callable[..., Estimate]:
    return lambda case, **settings: Estimate(reconstruct_frames(case, **settings))


DVC = Peer(
    "FDK and spam's DVC",
    measure_displacements,
    search_factors={"smoothing": 3, "half_window": 1.3, "blur": 1.4},
    trial_overrides={},
    warm_up_overrides={"half_window": 10},
)
ROOSTER = Peer(
    "RTK's 4D ROOSTER",
    _wrap_frames(reconstruct_rooster),
    search_factors={"gamma_time": 3, "gamma_space": 3, "frame_count": 1.5},
    trial_overrides={"iterations": 10},
    warm_up_overrides={"iterations": 1, "cg_iterations": 1},
)
MACE4D = Peer(
    "mbirtorch's MACE4D",
    _wrap_frames(reconstruct_mace4d),
    search_factors={"snr": 1.5, "time_weight": 3, "sigma_x": 2, "frame_count": 3},
    trial_overrides={"iterations": 12},
    warm_up_overrides={"iterations": 1},
)
TV = Peer(
    "space-time TV",
    _wrap_frames(reconstruct_tv),
    search_factors={"alpha": 2, "gamma": 2, "frame_count": 1.5},
    trial_overrides={},
    warm_up_overrides={},
)

_MOTION_METRICS = Metric.DISPLACEMENT, Metric.STRAIN
_EVENT_METRICS = Metric.IMAGE, Metric.CHANGE
_MACE4D_SETTINGS = {"frame_count": 6, "overlap": 1, "time_weight": 1, "sigma_x": 0.02, "iterations": 20}
COMPARISONS = {
    "spam_squeeze": Comparison(
        RockCase("squeeze", 64), DVC, _MOTION_METRICS, {"blur": 1.26, "half_window": 6, "smoothing": 33}
    ),
    "spam_creep": Comparison(
        RockCase("creep", 64), DVC, _MOTION_METRICS, {"blur": 1.76, "half_window": 8, "smoothing": 33000}
    ),
    "rooster_breathe": Comparison(
        RockCase("breathe", 48),
        ROOSTER,
        (Metric.IMAGE,),
        {"frame_count": 6, "gamma_space": 0.012, "gamma_time": 0.03, "iterations": 15, "cg_iterations": 4},
    ),
    "mace4d_squeeze": Comparison(
        RockCase("squeeze", 48),
        MACE4D,
        (Metric.IMAGE,),
        _MACE4D_SETTINGS | {"snr": 27},
    ),
    "mace4d_drain": Comparison(RockCase("drain", 48), MACE4D, _EVENT_METRICS, _MACE4D_SETTINGS | {"snr": 30}),
    "mace4d_crack": Comparison(
        RockCase("crack", 48), MACE4D, _EVENT_METRICS, _MACE4D_SETTINGS | {"snr": 20, "time_weight": 3}
    ),
    "tv_squares": Comparison(CASES["squares"], TV, (Metric.IMAGE,), {"alpha": 4e-4, "gamma": 4e-4, "frame_count": 40}),
}


def resize_case(case: Case | RockCase, pixel_count: int) -> Case | RockCase:
    return dataclasses.replace(case, pixel_count=pixel_count)


def estimate_with_default(case: Case | RockCase, effort: float, has_motion: bool) -> Estimate:
    with warnings.catch_warnings(action="ignore", category=dr.FitWarning):  # the table shows a poor fit
        result = dr.reconstruct(case.simulate_scan(), effort=effort, device="cpu", progress=False)
    times = case.truth_times
    frames = result.image(times, case.volume)
    if not has_motion:
        return Estimate(frames)
    return Estimate(frames, np.array([result.displacement(times[0], time, case.volume) for time in times[1:]]))


def score_estimate(comparison: Comparison, estimate: Estimate, seconds: float) -> Run:
    errors = {metric: compute_error(metric, comparison.case, estimate) for metric in comparison.metrics}
    summary = ", ".join(f"{metric} {error:.4g}" for metric, error in errors.items())
    print(f"  {summary}, in {seconds:.1f} s", flush=True)
    return Run(errors, seconds, comparison.case.get_display_image(estimate.frames))


def run_peer(comparison: Comparison, settings: Settings) -> Run:
    print(f"{comparison.peer.label}, {settings}", flush=True)
    return score_estimate(comparison, *measure_cpu_time(comparison.peer.estimate, comparison.case, **settings))


def tune_peer(comparison: Comparison, max_trial_count: int) -> Settings:
    """Return the best settings of a search that starts from the stored ones."""
    peer = comparison.peer

    def compute_score(settings: Settings) -> float:
        return -run_peer(comparison, settings | peer.trial_overrides).errors[comparison.metrics[0]]

    return search_settings(compute_score, comparison.settings, peer.search_factors, max_trial_count)


def run_comparison(comparison: Comparison, effort: float) -> dict[str, Run]:
    """Return the runs of the peer and of the default. Untimed runs first simulate the scan and load the code."""
    case, peer, metrics, settings = comparison
    has_motion = Metric.DISPLACEMENT in metrics
    peer.estimate(case, **settings | peer.warm_up_overrides)
    peer_run = run_peer(comparison, settings)
    estimate_with_default(resize_case(case, _WARM_UP_PIXEL_COUNT), _WARM_UP_EFFORT, has_motion)
    print("dynrecon", flush=True)
    default_run = score_estimate(comparison, *measure_cpu_time(estimate_with_default, case, effort, has_motion))
    return {"peer": peer_run, "dynrecon": default_run}


def build_rows(name: str, runs: dict[str, Run]) -> list[Row]:
    """Return one row for each error, the PSNR and the time. A ratio below 1 favours dynrecon."""

    def build_row(quantity: str, values: dict[str, float], has_ratio: bool = True) -> Row:
        ratio = values["dynrecon"] / values["peer"] if has_ratio else None
        return {"comparison": name, "quantity": quantity, **values, "dynrecon / peer": ratio}

    rows = []
    for metric in runs["peer"].errors:
        errors = {key: run.errors[metric] for key, run in runs.items()}
        rows.append(build_row(str(metric), errors))
        if metric is Metric.IMAGE:
            psnr = {key: -20 * math.log10(error) for key, error in errors.items()}
            rows.append(build_row("PSNR, dB", psnr, has_ratio=False))
    return [*rows, build_row("CPU seconds", {key: run.seconds for key, run in runs.items()})]


def main() -> None:
    args = parse_arguments(
        __doc__,
        comparisons={"nargs": "+", "choices": COMPARISONS, "default": list(COMPARISONS)},
        pixels={"type": parse_positive_integer, "help": "pixels along each axis, in place of each comparison's own"},
        tune={"type": parse_positive_integer, "metavar": "TRIALS", "help": "only search for the peers' settings"},
    )
    torch.set_num_threads(1)
    if args.quick:
        args.comparisons = ["tv_squares"]
        args.pixels = _WARM_UP_PIXEL_COUNT
    rows = []
    images = {}
    for name in args.comparisons:
        comparison = COMPARISONS[name]
        case = resize_case(comparison.case, args.pixels or comparison.case.pixel_count)
        comparison = comparison._replace(case=case)
        if args.tune:
            print(f"Best settings for {name}: {tune_peer(comparison, args.tune)}", flush=True)
            continue
        runs = run_comparison(comparison, _WARM_UP_EFFORT if args.quick else 1.0)
        rows += build_rows(name, runs)
        images[name] = {"truth": case.get_display_image(case.truth)} | {
            key: run.display_image for key, run in runs.items()
        }
    if rows:
        peer_settings = {name: COMPARISONS[name].settings for name in args.comparisons}
        write_report("headline", rows, figures.plot_images(images), args, peers=peer_settings)


if __name__ == "__main__":
    main()
