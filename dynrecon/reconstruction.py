"""The entry point: validate the inputs, scale them, run the solve loop, and return the result in the scan's units."""

import copy
import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from dynrecon import __version__
from dynrecon.models import ensemble
from dynrecon.models.rescaled import RescaledModel
from dynrecon.objective.terms import Objective
from dynrecon.problem.model_protocol import Model
from dynrecon.problem.negative_contrast import warn_about_negative_contrast
from dynrecon.problem.preparation import prepare_problem
from dynrecon.problem.prior import Prior, RenderedPrior
from dynrecon.problem.prior_source import render_prior_source, validate_same_sample, validate_same_unit
from dynrecon.problem.problem import Problem
from dynrecon.problem.region_plan import is_aligned, plan_coarse_volume, validate_region
from dynrecon.problem.size_estimates import validate_volume_shape
from dynrecon.projection.prediction import ScanExposure
from dynrecon.representations.auto import Auto
from dynrecon.representations.protocol import Representation
from dynrecon.representations.region import select_region_methods
from dynrecon.representations.template import Template
from dynrecon.result import Result, list_inputs
from dynrecon.scans.calibration.axis import calibrate_scan
from dynrecon.scans.geometry import Geometry, Volume
from dynrecon.scans.metadata import validate_about
from dynrecon.scans.scan import Scan
from dynrecon.solvers.base import Solver, adapt_solver
from dynrecon.solvers.checkpoint import Checkpoint, compute_fingerprint
from dynrecon.solvers.fit_validation import FittedModel, validate_fit, warn_about_residual_structure
from dynrecon.solvers.loop import SolveLoop, StopReason
from dynrecon.solvers.region_solver import RegionSolver
from dynrecon.solvers.residual_sample import ResidualSample, sample_residuals
from dynrecon.utils import storage
from dynrecon.utils.distributed import Ranks
from dynrecon.utils.errors import DivergenceError, InputError
from dynrecon.utils.memory import resolve_device
from dynrecon.utils.validation import validate_float, validate_integer, validate_type

type Callback = Callable[[Result], Any]

_INITIAL_PROBE_SIZE = 8  # pixels along the longest axis


def reconstruct(
    scan: Scan,
    representation: Representation | None = None,
    *,
    volume: Volume | None = None,
    objective: Objective | None = None,
    support: ArrayLike | None = None,
    prior: Prior | Scan | Result | ArrayLike | None = None,
    effort: float = 1.0,
    seed: int = 0,
    device: torch.device | str | None = None,
    distributed: bool = False,
    progress: bool = True,
    checkpoint: storage.PathLike | None = None,
    callbacks: Sequence[Callback] = (),
    interrupted: Callable[[], bool] | None = None,
    initial: Result | None = None,
) -> Result:
    """Reconstruct the image and its motion.

    - `representation` defaults to `Auto()`.
    - `volume` defaults to one pixel for each detector cell. A small part of the sample is a region, around which the
      sample is fitted coarsely.
    - Weights that `objective` leaves unset are derived from the data.
    - `support` has the volume's shape, and is true wherever there may be material.
    - `prior` shows the sample at one time: an image, a scan of the static sample, or the last frame of a result.
    - `effort` multiplies the amount of computation.
    - `device` defaults to a GPU if one is available.
    - With `distributed`, all ranks of the process group make this call, and the rays are partitioned among them.
    - `checkpoint` is the path of a file to which the run is saved periodically, and from which it resumes.
    - Each of `callbacks` receives the intermediate result about 200 times a run, and stops the run by returning True.
      Any other return value is ignored.
    - `interrupted` is polled equally often, and also stops the run.
    - `initial` is a result of any method and resolution, from which the run starts.
    """
    validate_type("scan", scan, Scan, "a Scan (to read a file, use load_scan)")
    representation = Auto() if representation is None else representation
    if isinstance(representation, type) or not isinstance(representation, Representation):
        raise InputError(f"representation must be an instance, such as NeuralField(), not {representation!r}.")
    prior_source = prior.image if isinstance(prior, Prior) else prior
    inputs = list_inputs(scan.projections, scan.weights, support, prior_source, initial)
    if prior is not None and not isinstance(prior, Prior):
        prior = Prior(prior)
    ranks = Ranks.from_process_group() if distributed else Ranks()
    scan = _calibrate_on_first_rank(scan, ranks)
    volume = scan.geometry.default_volume() if volume is None else volume  # it depends on the detector's offset
    validate_type("volume", volume, Volume, "a Volume")
    validate_volume_shape("volume", volume.shape)
    about = validate_about(scan.about)  # the dict may have been modified since the scan was constructed
    scan.geometry.validate_volume(volume, scan.angles)
    validate_region(volume, scan.geometry, scan.angles)
    objective = Objective() if objective is None else objective
    validate_type("objective", objective, Objective, "an Objective")
    for term in objective.get_user_terms():
        term.get_residual_function()
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise InputError(f"callbacks must be a list of functions that take a Result, not {callbacks!r}.")
    effort = validate_float("effort", effort, greater_than=0)
    seed = validate_integer("seed", seed, min_value=0)
    if ranks.size > 1 and not getattr(representation, "supports_distributed", False):
        raise InputError(
            f"{type(representation).__name__} runs in one process, but the process group has {ranks.size} ranks. "
            "Use the default method, or one rank."
        )
    prior_contents = None if checkpoint is None else _get_prior_contents(prior)
    if prior is not None and not isinstance(prior.image, np.ndarray):

        def reconstruct_static(static_scan: Scan, static_volume: Volume) -> Result:
            options: dict[str, Any] = {"effort": effort, "seed": seed, "device": device, "distributed": distributed}
            return reconstruct(static_scan, Template(motion=False), volume=static_volume, progress=progress, **options)

        parts = render_prior_source(prior.image, prior.volume, scan, volume, reconstruct_static)
        (prior_image, prior_volume), *corrections = parts
        prior = RenderedPrior(prior_image, prior.time, prior_volume, prior.weight, corrections)

    problem, units, checksums, scaled_support = prepare_problem(
        scan, volume, resolve_device(device), ranks, support, prior, user_objective=objective, effort=effort, seed=seed
    )
    warn_about_negative_contrast(problem, representation)
    region = volume.scale_lengths(1 / units.length)
    coarse_volume = plan_coarse_volume(region, problem.volume, problem.geometry)
    is_region = coarse_volume is not None or not is_aligned(region, problem.volume)
    if scaled_support is not None and not is_region:
        problem = copy.replace(problem, support=scaled_support.render_mask(problem.volume))
    if initial is not None:
        _validate_initial(initial, problem.volume.scale_lengths(units.length), about)
        problem = copy.replace(problem, initial=RescaledModel(initial.model, initial.units, units, problem.device))
    settings: dict[str, Any] = {
        "representation": _describe_representation(representation),
        "effort": effort,
        "seed": seed,
        "dynrecon": __version__,
    }
    checkpoint_file = None
    if checkpoint is not None:
        other_inputs = [checksums, settings, representation, prior_contents, _get_contents(initial)]
        fingerprint = compute_fingerprint(problem, *other_inputs, *([region, scaled_support] if is_region else []))
        checkpoint_file = Checkpoint(checkpoint, fingerprint, ranks, problem.device.type)
        settings["fingerprint"] = fingerprint
    settings |= {"scan": about, "view_count": len(scan), "inputs": inputs}
    settings["is_single_rotation"] = problem.is_single_rotation
    if scan.detector_response is not None:
        settings["has_detector_response"] = True
    exposure = ScanExposure.from_scan(scan)

    def build_result(loop: SolveLoop) -> tuple[Result, list[FittedModel]]:
        solver = loop.solver
        model = solver.model()
        fitted_models = (
            solver.list_fitted_models(model) if isinstance(solver, RegionSolver) else [FittedModel(problem, model)]
        )
        fitted_problem, fitted_model = fitted_models[-1]
        unit = fitted_problem.projection_unit
        result = Result(
            model=model,
            units=units,
            volume=volume,
            domain=Volume(problem.volume.shape, volume.pixel_size),
            geometry=scan.geometry,
            times=np.unique(scan.times),
            objective=solver.objective or problem.objective,
            history=loop.history,
            stop_reason=loop.stop_reason,
            noise=fitted_problem.noise * unit,
            # Few callbacks read the residual, so it is computed on demand, from this rank's views.
            residual_source=lambda: sample_residuals(fitted_problem, fitted_model).compute_rms() * unit,
            held_out_error=None if solver.held_out_error is None else solver.held_out_error * units.projection,
            choices=dict(solver.choices),
            settings=settings | ({} if solver.resolution is None else {"resolution": float(solver.resolution)}),
            exposure=exposure,
            detector_response=scan.detector_response,
        )
        return result, fitted_models

    def start_solver() -> Solver:
        if is_region:
            return RegionSolver(problem, region, coarse_volume, scaled_support, select_region_methods(representation))
        return adapt_solver(representation.start(problem), objective)

    def run_solver() -> tuple[Result, list[FittedModel], bool]:
        loop = SolveLoop(start_solver(), checkpoint_file)

        def poll_stop_reason() -> StopReason | None:
            local_reason = None
            if callbacks and _run_callbacks(callbacks, build_result(loop)[0]):
                local_reason = StopReason.CALLBACK
            if interrupted and interrupted():
                local_reason = StopReason.INTERRUPTED
            return next((reason for reason in ranks.all_gather(local_reason) if reason), None)

        loop.run_steps(poll_stop_reason, show_progress=progress and ranks.index == 0)
        return *build_result(loop), loop.solver.checks_residual_structure

    with torch.inference_mode(False), torch.enable_grad():
        result, fitted_models, checks_structure = run_solver()  # it releases the solver's memory
        samples = [_gather_residuals(*fitted) for fitted in fitted_models]
    fitted_problem, fitted_model = fitted_models[-1]
    if result.stop_reason.finished and "data" in result.history:
        for sample, fitted in zip(samples, fitted_models, strict=True):
            validate_fit(sample, result.history["data"], fitted.problem)
        if checks_structure:
            warn_about_residual_structure(fitted_problem, fitted_model, units)
    return copy.replace(result, residual_source=samples[-1].compute_rms() * fitted_problem.projection_unit)


def _gather_residuals(problem: Problem, model: Model) -> ResidualSample:
    sample = ResidualSample.concatenate(problem.ranks.all_gather(sample_residuals(problem, model)))
    if not math.isfinite(sample.compute_rms()):
        raise DivergenceError("The run diverged: its predicted projections are not finite. Lower the learning rate.")
    return sample


def _validate_initial(initial: Result, domain: Volume, about: dict[str, Any]) -> None:
    """Check that `initial` can show the same sample as a scan with `domain` and the metadata `about`."""
    validate_type("initial", initial, Result, "a Result (to read a file, use load_result)")
    initial_about = initial.settings.get("scan", {})
    initial_domain = initial.volume.scale_lengths(initial.units.length / initial.volume.half_extent.max())
    validate_same_sample("initial", initial_domain, initial_about, domain, about)
    validate_same_unit("initial", "time_unit", initial_about, about)
    try:
        for render_frames in initial.image, initial.velocity:
            render_frames(initial.times[[0, -1]], initial.domain.resampled(_INITIAL_PROBE_SIZE))
    except DivergenceError as error:
        raise InputError("initial has NaN or infinite values, because its run diverged.") from error


def _get_contents(result: Result | None) -> object:
    """Return what a warm start reads from `result`. For a built-in model it is the same after saving and loading."""
    if result is None:
        return None
    if not ensemble.is_serialisable(result.model):
        return result.units, result.model
    model_settings, tensors = ensemble.serialise_model(result.model)
    return result.units, model_settings, sorted(tensors.items())


def _get_prior_contents(prior: Prior | None) -> object:
    """Return what determines `prior`. For a scan that is its data, since a GPU does not repeat its image exactly."""
    if prior is None or isinstance(prior.image, np.ndarray):
        return prior
    source = prior.image
    if isinstance(source, Scan):
        arrays = [array for array in (source.projections, source.weights) if array is not None]
        acquisition = source.angles, source.geometry.to_dict(), source.get_exposure(), source.detector_response
        contents: object = list(map(storage.compute_checksum, arrays)), acquisition
    else:
        contents = _get_contents(source)
    return contents, prior.time, prior.volume, prior.weight


def _calibrate_on_first_rank(scan: Scan, ranks: Ranks) -> Scan:
    """Calibrate `scan` on rank 0. Only the geometry and the metadata are sent to the other ranks."""

    def compute_calibration() -> tuple[Geometry, Any]:
        calibrated_scan = calibrate_scan(scan)
        return calibrated_scan.geometry, calibrated_scan.about

    geometry, about = ranks.run_on_first(compute_calibration)
    return scan if geometry == scan.geometry else copy.replace(scan, geometry=geometry, about=about)


def _describe_representation(representation: Representation) -> str:
    """Return the class and the options. Memory addresses are removed, since they differ between processes."""
    if not dataclasses.is_dataclass(representation):
        return type(representation).__name__
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(representation))


def _run_callbacks(callbacks: Sequence[Callback], result: Result) -> bool:
    """Call every callback, and return whether any of them returned True."""
    return_values = [callback(result) for callback in callbacks]
    return any(map(_is_boolean_true, return_values))


def _is_boolean_true(value: object) -> bool:
    """Return whether `value` is a Python, NumPy or torch boolean True, as opposed to any other truthy value."""
    if isinstance(value, np.generic | np.ndarray | torch.Tensor) and all(size == 1 for size in value.shape):
        value = value.item()
    return value is True
