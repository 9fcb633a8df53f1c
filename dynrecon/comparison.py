"""Several methods on one scan, scored against a ground truth or on held-out views."""

import hashlib
import re
import sys
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from dynrecon.metrics import FrameSource, GroundTruth, score_held_out_views
from dynrecon.output.frames import compute_white_level, format_time_label, get_central_slice_volume, render_slices
from dynrecon.output.result_summary import format_weights
from dynrecon.output.table import format_markdown_table
from dynrecon.problem.frame_selection import subsample_values
from dynrecon.problem.holdout import select_held_out_views
from dynrecon.reconstruction import reconstruct
from dynrecon.representations.auto import Auto
from dynrecon.representations.direct import FBP, SIRT
from dynrecon.representations.grid import Grid
from dynrecon.representations.neural_field import NeuralField
from dynrecon.representations.protocol import Representation
from dynrecon.representations.template import Template
from dynrecon.representations.transport import Transport
from dynrecon.result import Result
from dynrecon.scans.calibration.axis import find_axis
from dynrecon.scans.geometry import Volume
from dynrecon.scans.scan import Scan
from dynrecon.utils import storage
from dynrecon.utils.errors import DivergenceError, FitWarning, InputError
from dynrecon.utils.validation import validate_choice, validate_integer, validate_type

_MAX_PLOTTED_FRAME_COUNT = 4
_MAX_PLOTTED_SIZE = 512  # pixels along a panel's longest axis
_PANEL_INCHES = 2.2
_TITLE_INCHES = 0.6
_MAX_SLUG_LENGTH = 32
_DIGEST_LENGTH = 12


@dataclass(frozen=True, eq=False)
class Comparison:
    """The outcome of `compare`. Each dictionary is keyed by method name."""

    results: dict[str, Result]
    scores: dict[str, dict[str, float]]
    failures: dict[str, str]  # the error message of each method that has no result

    def table(self) -> str:
        """Return each method's scores and weights as a Markdown table, followed by the failures."""
        rows = [
            {"method": name} | scores | {"weights": format_weights(self.results[name].objective)}
            for name, scores in self.scores.items()
        ]
        table = format_markdown_table(rows)
        failure_lines = [f"{name} did not run. {message}" for name, message in self.failures.items()]
        return "\n\n".join([table, *failure_lines])

    def plot(self) -> Figure:
        """Return a figure with one column of frames for each method, on a common grey scale."""
        first_result = next(iter(self.results.values()))
        times = subsample_values(first_result.times, _MAX_PLOTTED_FRAME_COUNT)
        volume = get_central_slice_volume(first_result.volume, _MAX_PLOTTED_SIZE)
        frames_by_method = [render_slices(result, times, volume) for result in self.results.values()]
        white_level = np.median([compute_white_level(frames) for frames in frames_by_method])

        figure_size = (_PANEL_INCHES * len(self.results), _PANEL_INCHES * len(times) + _TITLE_INCHES)
        figure = Figure(figsize=figure_size, layout="constrained")
        panels = figure.subplots(len(times), len(self.results), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
        for (time_index, method_index), panel in np.ndenumerate(panels):
            panel.imshow(frames_by_method[method_index][time_index], cmap="gray", vmin=0, vmax=white_level)
        for panel, (name, scores) in zip(panels[0], self.scores.items(), strict=True):
            metric_name, score = next(iter(scores.items()))
            panel.set_title(f"{name}\n{metric_name} {score:.4g}", fontsize=10, parse_math=False)
        for panel, frame_time in zip(panels[:, 0], times, strict=True):
            panel.set_ylabel(format_time_label(first_result, frame_time), parse_math=False)
        return figure


def compare(
    scan: Scan,
    methods: Mapping[str, Representation] | Sequence[str] | None = None,
    *,
    truth: FrameSource | ArrayLike | None = None,
    true_velocity: ArrayLike | None = None,
    window: int | None = None,
    **options: Any,
) -> Comparison:
    """Run `methods` on `scan`, with the `options` of `reconstruct`. A method that fails does not stop the others.

    `methods` maps names to representations, or lists some of fbp, sirt, tv, grid, field, transport, template and
    default. `window` applies to fbp and sirt.
    With `truth`, all views are used. Otherwise 10% are removed from the scan, and each method is scored on them.
    With `checkpoint`, each method has its own file, whose name is derived from that path and the method's name.
    """
    validate_type("scan", scan, Scan, "a Scan (to read a file, use load_scan)")
    if scan.geometry.detector_offset == "auto":  # the default volume depends on the offset
        scan = find_axis(scan)
    volume = options.get("volume") or scan.geometry.default_volume()
    validate_type("volume", volume, Volume, "a Volume")
    if truth is None:
        if true_velocity is not None:
            raise InputError("true_velocity is scored at the edges of the true frames. Give the truth too.")
        ground_truth = None
        held_out_indices = _select_held_out_indices(scan, options.get("seed", 0))
        training_scan = scan.select_views(np.setdiff1d(np.arange(len(scan)), held_out_indices))
    else:
        ground_truth = GroundTruth.from_arguments(truth, true_velocity, np.unique(scan.times), volume)
        training_scan = scan
    representations = methods if isinstance(methods, Mapping) else _create_builtin_methods(scan, window, methods)
    if not representations:
        raise InputError("methods is empty. Name at least one method.")
    base_checkpoint = options.pop("checkpoint", None)
    if base_checkpoint is not None and Path(base_checkpoint).is_dir():
        raise InputError(f"checkpoint must be a file name, but {base_checkpoint} is a directory.")

    comparison = Comparison(results={}, scores={}, failures={})
    errors = []
    for name, representation in representations.items():
        if options.get("progress", True):
            print(name, file=sys.stderr)
        checkpoint = None if base_checkpoint is None else _get_checkpoint_path(Path(base_checkpoint), str(name))
        start_time = time.perf_counter()
        try:
            with warnings.catch_warnings(record=True) as caught_warnings:
                warnings.simplefilter("always", FitWarning)
                result = reconstruct(training_scan, representation, checkpoint=checkpoint, **options)
        except (InputError, DivergenceError) as error:
            errors.append(error)
            comparison.failures[name] = str(error)
            continue
        elapsed_seconds = time.perf_counter() - start_time
        if ground_truth is None:
            scores = score_held_out_views(result, scan, held_out_indices)
        else:
            scores = ground_truth.score_result(result)
        comparison.results[name] = result
        comparison.scores[name] = scores | {"seconds": elapsed_seconds}
        for warning in caught_warnings:
            message = FitWarning(f"{name}: {warning.message}") if warning.category is FitWarning else warning.message
            warnings.warn(message, stacklevel=2)
    if not comparison.results:
        raise errors[0]
    return comparison


def _get_checkpoint_path(base_path: Path, method_name: str) -> Path:
    """Return STEM.SLUG-DIGEST.SUFFIX in the directory of `base_path`.

    `method_name` is arbitrary text. The slug is safe in a file name, and the digest separates names with equal slugs.
    """
    slug = re.sub(r"[^a-z0-9]+", "_", method_name.lower())[:_MAX_SLUG_LENGTH]
    digest = hashlib.sha256(method_name.encode(errors="surrogatepass")).hexdigest()[:_DIGEST_LENGTH]
    return base_path.with_name(f"{base_path.stem}.{slug}-{digest}{base_path.suffix}")


def _get_default_window(scan: Scan) -> int:
    """Return the smaller of 1/6 of the views and half the detector's columns, but at least the views of one time."""
    max_simultaneous_view_count = int(np.unique(scan.times, return_counts=True)[1].max())
    column_count = scan.geometry.detector_shape[-1]
    return max(max_simultaneous_view_count, min(len(scan) // 6, column_count // 2))


def _create_builtin_methods(scan: Scan, window: int | None, names: Sequence[str] | None) -> dict[str, Representation]:
    """Return the built-in methods in `names`, or all of them if `names` is None."""
    if window is None:
        window = _get_default_window(scan)
    builtin_methods: dict[str, Representation] = {
        "fbp": FBP(window, "hann"),
        "sirt": SIRT(window),
        "tv": Grid(motion=False),
        "grid": Grid(),
        "field": NeuralField(),
        "transport": Transport(),
        "template": Template(),
        "default": Auto(),
    }
    if names is None:
        return builtin_methods
    if isinstance(names, str):
        names = [names]
    for name in names:
        validate_choice("Each name in methods", name, builtin_methods)
    return {name: builtin_methods[name] for name in names}


def _select_held_out_indices(scan: Scan, seed: int) -> np.ndarray:
    """Return the indices of the held-out views, selected among the views with nonzero weight."""
    view_indices = np.arange(len(scan))
    if scan.weights is not None:
        has_weight = [chunk.reshape(len(chunk), -1).any(1) for _, chunk in storage.iterate_chunks(scan.weights)]
        view_indices = view_indices[np.concatenate(has_weight)]
    held_out_indices = select_held_out_views(scan.times, view_indices, validate_integer("seed", seed, min_value=0))
    if not len(held_out_indices):
        raise InputError(
            f"scan has {len(view_indices)} views with nonzero weight, too few to hold any out. "
            "Pass truth, or a scan with more views."
        )
    return held_out_indices
