"""The untuned default method against ASTRA's sliding-window SIRT and mbirtorch's MACE4D, tuned on the ground truth."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import dynrecon as dr
from benchmarks import figures, peer_methods
from benchmarks.cases import CASES, Case
from benchmarks.harness import KEEP_OPTION, RunCache, parse_arguments, time_call, write_report
from benchmarks.runs import RunResult, get_comparison_images, reconstruct_case
from benchmarks.tuning import Settings, search_settings


class Peer(NamedTuple):
    reconstruct_frames: Callable[..., np.ndarray]
    get_initial_settings: Callable[[Case], Settings]
    search_factors: Settings
    max_trial_count: int
    final_overrides: Settings  # applied to the best trial's settings, for the final run


PEERS = {
    "SIRT": Peer(
        peer_methods.reconstruct_astra_sirt,
        lambda case: {"window": case.view_count / 8, "iterations": min(200, 1 / case.noise)},
        search_factors={"iterations": 2, "window": 1.4},
        max_trial_count=14,
        final_overrides={},
    ),
    "MACE4D": Peer(
        peer_methods.reconstruct_mace4d,
        lambda case: {"overlap": 1, "snr": 8 / case.noise**0.5, "time_weight": 3, "sigma_x": 0.005, "iterations": 30},
        search_factors={"snr": 2, "time_weight": 3, "overlap": 2},
        max_trial_count=6,
        final_overrides={"iterations": 120},
    ),
}


def run_peer(peer_name: str, case_name: str, settings: Settings) -> RunResult:
    case = CASES[case_name]
    frames, seconds = time_call(lambda: PEERS[peer_name].reconstruct_frames(case, **settings))
    run = RunResult(case.score_frames(frames), seconds, case.get_display_image(frames), dr.Objective(), progress=[])
    print(f"{case_name}, {peer_name} {settings}: {run}", flush=True)
    return run


def tune_peer(cache: RunCache, peer_name: str, case_name: str, is_quick: bool) -> tuple[RunResult, Settings]:
    """Return the peer's best trial or its final run, whichever has the higher PSNR, with its settings."""
    peer = PEERS[peer_name]
    initial_settings = peer.get_initial_settings(CASES[case_name])
    if is_quick:
        return run_peer(peer_name, case_name, initial_settings | {"iterations": 1}), initial_settings

    @functools.cache
    def run_trial(**settings: float) -> RunResult:
        return cache(run_peer, peer_name, case_name, settings)

    def compute_score(settings: Settings) -> float:
        return run_trial(**settings).psnr

    trial_settings = search_settings(compute_score, initial_settings, peer.search_factors, peer.max_trial_count)
    best_settings = max(trial_settings, trial_settings | peer.final_overrides, key=compute_score)
    return run_trial(**best_settings), best_settings


def main() -> None:
    args = parse_arguments(
        __doc__,
        cases={"nargs": "+", "choices": CASES, "default": [name for name in CASES if name != "still"]},
        peers={"nargs": "+", "choices": PEERS, "default": list(PEERS)},
        keep=KEEP_OPTION,
    )
    cache = RunCache(args.keep)
    effort = 0.002 if args.quick else 1.0
    rows = []
    images = {}
    tuned_settings = {}
    for case_name in args.cases[:1] if args.quick else args.cases:
        runs = {}
        for peer_name in args.peers:
            if peer_name == "SIRT" and CASES[case_name].volume.ndim == 3:
                continue  # ASTRA requires a GPU in 3D
            runs[peer_name], settings = tune_peer(cache, peer_name, case_name, args.quick)
            tuned_settings[f"{case_name}, {peer_name}"] = settings
        best_peer_psnr = max((run.psnr for run in runs.values()), default=np.nan)
        runs["default"] = cache(reconstruct_case, case_name, dr.Auto(), effort, 0)
        error_ratio = 10 ** ((runs["default"].psnr - best_peer_psnr) / 10)
        scores = {name: str(run) for name, run in runs.items()}
        rows.append({"case": case_name, **scores, "squared error, best peer / default": error_ratio})
        images[case_name] = get_comparison_images(case_name, runs)
    write_report("peers", rows, figures.plot_images(images), args, tuned=tuned_settings)


if __name__ == "__main__":
    main()
