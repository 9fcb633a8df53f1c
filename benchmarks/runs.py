"""One reconstruction of a case, scored against its ground truth."""

import functools
import warnings
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

import dynrecon as dr
from benchmarks.cases import get_case
from benchmarks.harness import time_call

_SCORING_INTERVAL = 2.0  # seconds


class ProgressSample(NamedTuple):
    step: float
    seconds: float
    psnr: float


class RunResult(NamedTuple):
    psnr: float
    seconds: float
    display_image: np.ndarray
    objective: dr.Objective
    progress: list[ProgressSample]

    def __str__(self) -> str:
        return f"{self.psnr:.1f} ({self.seconds:.0f} s)"


def get_comparison_images(
    case_name: str, runs: Mapping[str, RunResult], size: int | None = None
) -> dict[str, np.ndarray]:
    """Return the display images of the ground truth and of each run, keyed by title."""
    case = get_case(case_name, size)
    images = {f"{method_name}\n{run}": run.display_image for method_name, run in runs.items()}
    return {"truth": case.get_display_image(case.truth)} | images


def reconstruct_case(
    case_name: str,
    method: dr.Representation,
    effort: float = 1.0,
    seed: int = 0,
    objective: dr.Objective | None = None,
    timeout: float | None = None,
    size: int | None = None,
    scan_seed: int = 1,
) -> RunResult:
    """With a `timeout` in seconds, the PSNR is also recorded during the run, which stops at the timeout."""
    case = get_case(case_name, size)
    progress: list[ProgressSample] = []

    def record_progress(result: dr.Result) -> bool:
        seconds = result.history["seconds"][-1]
        has_timed_out = timeout is not None and bool(seconds >= timeout)
        is_due = not progress or seconds > progress[-1].seconds + _SCORING_INTERVAL
        if has_timed_out or is_due or result.stop_reason.finished:
            progress.append(ProgressSample(result.history["step"][-1], seconds, case.score_result(result)))
        return has_timed_out

    reconstruct = functools.partial(dr.reconstruct, volume=case.volume, objective=objective, effort=effort, seed=seed)
    scan = case.simulate_scan(scan_seed)
    callbacks = [record_progress] if timeout else []
    with warnings.catch_warnings(action="ignore", category=dr.FitWarning):  # some runs underfit deliberately
        result, seconds = time_call(reconstruct, scan, method, callbacks=callbacks, progress=False)
    frames = result.image(case.truth_times)
    if result.stop_reason.finished and timeout:
        record_progress(result)
    if progress:
        seconds = progress[-1].seconds  # excludes the time spent on scoring
    psnr = case.score_frames(frames)
    print(f"{case_name}, {type(method).__name__}: {psnr:.2f} dB in {seconds:.0f} s", flush=True)
    return RunResult(psnr, seconds, case.get_display_image(frames), result.objective, progress)
