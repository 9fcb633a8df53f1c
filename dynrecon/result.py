"""The result of a reconstruction, in the user's units, and its file format."""

import copy
import itertools
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from dynrecon.findings import Findings
from dynrecon.measurements.information import Acquisition
from dynrecon.measurements.motion_analysis import MotionAnalysis
from dynrecon.measurements.regions import RegionCurves, measure_regions
from dynrecon.measurements.strain import Strain, compute_strain, resolve_gauge_length
from dynrecon.measurements.tracks import Tracks, measure_tracks
from dynrecon.models import ensemble
from dynrecon.models.findings import MATERIAL_THRESHOLD, measure_changes, measure_edge_width, measure_motion_extent
from dynrecon.models.frames import Frames
from dynrecon.models.keyframe_model import KeyframeModel
from dynrecon.models.region_model import RegionModel
from dynrecon.models.template_model import TemplateModel
from dynrecon.models.tracking import compute_displacement, track_points
from dynrecon.objective.terms import Objective
from dynrecon.problem import frame_selection
from dynrecon.problem.model_protocol import Model
from dynrecon.problem.problem import MODEL_ERROR
from dynrecon.problem.size_estimates import validate_volume_shape
from dynrecon.problem.units import Units
from dynrecon.projection.binning import DetectorResponse
from dynrecon.projection.prediction import ScanExposure, get_projection_volume, predict_model_views
from dynrecon.projection.rendering import split_into_slabs
from dynrecon.scans.calibration.axis import calibrate_scan
from dynrecon.scans.detector_response import validate_detector_response
from dynrecon.scans.exposure import Exposure
from dynrecon.scans.geometry import Floats, Geometry, Volume
from dynrecon.scans.scan import Scan, validate_views
from dynrecon.solvers.loop import StopReason
from dynrecon.solvers.template.cycles import count_cycles
from dynrecon.solvers.term_evaluation import evaluate_terms
from dynrecon.utils import input_protection, storage
from dynrecon.utils.errors import DivergenceError, InputError
from dynrecon.utils.hdf_writer import HDFWriter
from dynrecon.utils.unit_attributes import write_unit_attributes
from dynrecon.utils.validation import validate_real_array, validate_type, validate_vector

if TYPE_CHECKING:
    from matplotlib.figure import Figure


# Pixels across, by ndim, on which the changes are counted. A model other than a template is rendered at many times.
_TEMPLATE_FINDINGS_SIZE = {2: 1024, 3: 128}
_FINDINGS_SIZE = {2: 128, 3: 32}
_JSON_FIELD_NAMES = ("noise", "held_out_error", "choices", "settings")  # stored without conversion


@dataclass(frozen=True, eq=False)
class Result:
    """An image and its motion. A time outside the scan's range raises `InputError`, unless the scan has one time."""

    model: Model = field(repr=False)  # in scaled units
    units: Units = field(repr=False)
    volume: Volume
    domain: Volume = field(repr=False)  # `volume`, padded to contain the entire sample
    geometry: Geometry = field(repr=False)
    times: Floats = field(repr=False)  # the scan's distinct times, sorted
    objective: Objective
    history: dict[str, Floats] = field(repr=False)
    stop_reason: StopReason
    noise: float  # the estimated standard deviation of the noise in the projections
    residual_source: float | Callable[[], float] = field(repr=False)  # `residual`, or a function that computes it
    held_out_error: float | None  # the RMS residual on views excluded from a validation fit, if the method runs one
    choices: dict[str, float]  # the default method's ensemble weight for each candidate model
    settings: dict[str, Any] = field(repr=False)
    exposure: ScanExposure | None = field(default=None, repr=False)  # None for instantaneous views and 0.1.0 files
    detector_response: DetectorResponse | None = field(default=None, repr=False)  # None in a loaded result
    path: Path | None = field(default=None, repr=False)  # the file of a loaded result
    saved_directory: Path | None = field(default=None, repr=False)  # where that file was written

    @cached_property
    def residual(self) -> float:
        """The weighted RMS difference between predicted and measured projections, on a sample of the views."""
        return self.residual_source() if callable(self.residual_source) else self.residual_source

    def image(self, times: ArrayLike, volume: Volume | None = None) -> NDArray[np.float32]:
        """Return (len(times), *shape) frames, in attenuation per unit length."""
        return self._render_frames(self.model.image, (), self.units.attenuation, times, volume)

    def velocity(self, times: ArrayLike, volume: Volume | None = None) -> NDArray[np.float32]:
        """Return (len(times), d, *shape) velocities. Component i is along image axis i, in length per unit time."""
        frames = self._render_frames(self.model.velocity, (self.volume.ndim,), self.units.speed, times, volume)
        for frame, time in zip(frames, self.validate_times(times).tolist(), strict=True):
            frame *= self.units.get_clock_rate(time)
        return frames

    def project(
        self,
        angles: ArrayLike,
        times: ArrayLike,
        *,
        exposure: ArrayLike | None = None,
        sweep: ArrayLike | None = None,
        detector_response: DetectorResponse | None = None,
    ) -> NDArray[np.float32]:
        """Return the predicted projections, with one angle and one time for each view.

        By default each view has the exposure and sweep of the scan's view that is nearest in time. If `exposure` or
        `sweep` is given, the pair is interpreted as in `Scan` instead, so `exposure=0` gives instantaneous views.
        `detector_response` defaults to the scan's.
        """
        angles, times = validate_views(angles, times)
        # A view that was held out at either end of the scan is one interval outside its range.
        view_interval = float(np.median(np.diff(self.times))) if len(self.times) > 1 else 0.0
        self.validate_times(times, margin=view_interval)
        view_exposure = self._resolve_exposure(angles, times, exposure, sweep)
        if detector_response is not None:
            validate_detector_response(detector_response, self.geometry.detector_shape)
        volume = get_projection_volume(self.model, self.domain)
        response = self.resolve_detector_response(detector_response)
        return self.predict_views(volume, self.geometry, angles, times, view_exposure, response)

    @torch.no_grad()
    def predict_views(
        self,
        volume: Volume,
        geometry: Geometry,
        angles: Floats,
        times: Floats,
        exposure: Exposure | None,
        detector_response: DetectorResponse | None,
    ) -> NDArray[np.float32]:
        """Return the projections of the image on `volume`. Unlike `project`, it has no defaults and no validation."""
        units = self.units
        views = predict_model_views(
            self.model,
            self._scale_volume(volume),
            geometry.scale_lengths(1 / units.length),
            angles,
            units.scale_times(times),
            units.scale_exposure(exposure),
        ).cpu()
        if detector_response is not None:
            views = detector_response(views)
        return _validate_finite((views * units.projection).numpy())

    def resolve_detector_response(self, response: DetectorResponse | None) -> DetectorResponse | None:
        """Return `response`, or else the scan's. Warn if the scan had one that the result's file could not store."""
        response = self.detector_response if response is None else response
        if response is None and self.settings.get("has_detector_response"):
            warnings.warn(
                "The result was fitted with a detector_response, which is a function and is not stored in its file. "
                "These predicted views omit it. Pass detector_response to project, or a scan that has it.",
                stacklevel=3,
            )
        return response

    def evaluate_terms(self, scan: Scan, objective: Objective | None = None) -> dict[str, float]:
        """Return the unweighted data term and every regulariser of `objective`, which defaults to the result's own.

        The quadrature and the scaled units depend only on `scan` and `volume`, so the results of any methods compare.
        """
        validate_type("scan", scan, Scan, "a Scan (to read a file, use load_scan)")
        objective = self.objective if objective is None else objective
        validate_type("objective", objective, Objective, "an Objective")
        if scan.geometry.detector_offset == "auto":
            scan = calibrate_scan(scan)
        scan.geometry.validate_volume(self.volume, scan.angles)
        if (response := self.resolve_detector_response(scan.detector_response)) is not scan.detector_response:
            scan = copy.replace(scan, detector_response=response)
        return evaluate_terms(self.model, self.units, self.volume, scan, objective)

    def track(self, points: ArrayLike, times: ArrayLike) -> Floats:
        """Return the (len(times), ..., d) positions of the material that is at (..., d) `points` at `times[0]`.

        A position is a length from the origin along each image axis, as in `Volume.centres`.
        """
        positions = validate_real_array("points", points).astype(np.float64, order="C") / self.units.length
        if positions.shape[-1:] != (self.volume.ndim,) or not np.isfinite(positions).all():
            raise InputError(f"points must be finite, and shaped (..., {self.volume.ndim}), not {positions.shape}.")
        scaled_times = self._scale_times(times)
        if not len(scaled_times):
            raise InputError("times is empty. times[0] must be the time at which the material is at points.")
        domain = self._scale_volume(self.domain)
        trajectory = track_points(self.model, domain, torch.from_numpy(positions), scaled_times.tolist())
        return np.stack([position.numpy() for position in trajectory]) * self.units.length

    def displacement(self, t0: float, t1: float, volume: Volume | None = None) -> NDArray[np.float32]:
        """Return the (d, *shape) displacement from `t0` to `t1` of the material at each pixel's centre at `t0`."""
        scaled_volume = self._scale_volume(self.resolve_volume(volume))
        start_time, end_time = self._scale_times([t0, t1], "t0 and t1").tolist()
        domain = self._scale_volume(self.domain)
        displacement = compute_displacement(self.model, domain, scaled_volume, start_time, end_time)
        return displacement.mul_(self.units.length).float().contiguous().cpu().numpy()

    def estimate_displacement_error(self, t0: float, t1: float, volume: Volume | None = None) -> NDArray[np.float32]:
        """Return the (*shape) RMS length of the error of `displacement`. It is large in air and featureless regions."""
        return self._analysis.get_error(*self._validate_interval(t0, t1)).render_values(self.resolve_volume(volume))

    def compute_validity_mask(self, t0: float, t1: float, volume: Volume | None = None) -> NDArray[np.bool_]:
        """Return the (*shape) mask of the material at `t0` whose `displacement` and `strain` the data support.

        That material is near an edge or texture, and its error is below half a pixel or a fifth of its displacement.
        """
        return self._analysis.get_error(*self._validate_interval(t0, t1)).render_mask(self.resolve_volume(volume))

    def strain(
        self, t0: float, t1: float, volume: Volume | None = None, gauge_length: float | None = None
    ) -> NDArray[np.float32]:
        """Return the (d, d, *shape) Green-Lagrange strain from `t0` to `t1`, which is `measure_strain`'s tensor."""
        return self.measure_strain(t0, t1, volume, gauge_length).tensor

    def measure_strain(
        self, t0: float, t1: float, volume: Volume | None = None, gauge_length: float | None = None
    ) -> Strain:
        """Return the strain from `t0` to `t1` and its invariants, at the material's position at `t0`.

        The deformation gradient is averaged over `gauge_length` along each axis. That defaults to 4 pixels of the
        result's volume or, if it is more, to 1/64 of its longest side in 2D and 1/32 in 3D.
        """
        volume = self.resolve_volume(volume)
        gauge_length = resolve_gauge_length(gauge_length, self.volume)
        lattice = self._analysis.plan_lattice(volume)
        displacement = self._analysis.get_displacement(lattice, *self._validate_interval(t0, t1))
        return compute_strain(displacement, lattice, volume, gauge_length)

    def measure_tracks(self, points: ArrayLike, times: ArrayLike) -> Tracks:
        """Return the positions of `track`, with their error bars."""
        return measure_tracks(self._analysis, points, self.validate_times(times))

    def measure_regions(self, labels: ArrayLike, times: ArrayLike, volume: Volume | None = None) -> RegionCurves:
        """Return the mean attenuation, the volume ratio and the centroid of labelled material, at each of `times`.

        `labels` is an integer image on `volume` at `times[0]`, in which 0 is the background.
        """
        return measure_regions(self._analysis, labels, self.validate_times(times), self.resolve_volume(volume))

    @cached_property
    def _analysis(self) -> MotionAnalysis:
        acquisition = Acquisition(
            view_count=self.settings.get("view_count", len(self.times)),
            cell_area=float(np.prod(self.geometry.pitch / self.geometry.magnification)),
            noise=max(self.noise, self.residual, MODEL_ERROR * self.units.projection),
        )
        model = ensemble.get_detailed_model(self.model)
        is_aligned = isinstance(model, TemplateModel) and model.change is None
        has_motion_model = not isinstance(model, Frames) or model.velocities is not None
        threshold = MATERIAL_THRESHOLD * self.units.attenuation if has_motion_model else math.inf
        return MotionAnalysis(self, acquisition, threshold, is_aligned)

    def get_change_times(self, volume: Volume | None = None) -> Floats:
        """Return the (*shape) times at which the material that starts at each pixel changes in place, or NaN.

        For a gradual change it is the time at which half of it has happened.
        """
        scaled_volume = self._scale_volume(self.resolve_volume(volume))
        _, times = measure_changes(self.model, self._scale_volume(self.domain), scaled_volume)
        return self.units.unscale_times(times.double().numpy())

    @cached_property
    def findings(self) -> Findings:
        """How far the material moves, how much of it changes, and how good the fit is. `str` gives them in words."""
        domain = self._scale_volume(self.domain)
        model = ensemble.get_motion_model(ensemble.get_detailed_model(self.model))
        max_sizes = _TEMPLATE_FINDINGS_SIZE if isinstance(model, TemplateModel) else _FINDINGS_SIZE
        volume = self.volume.limit_size(max_sizes[self.volume.ndim])
        times = self.get_change_times(volume)
        has_change = np.isfinite(times)
        is_material = (
            np.abs(self.image(self.times[[0, -1]], volume)).max(0) > MATERIAL_THRESHOLD * self.units.attenuation
        )
        first, last = np.quantile(times[has_change], [0.05, 0.95]).tolist() if has_change.any() else (None, None)
        signal = model.motion.signal if isinstance(model, TemplateModel) else None
        about = self.settings.get("scan", {})
        pitch = self.geometry.pitch[-1] / self.geometry.magnification
        edge_width = measure_edge_width(self.model, self._scale_volume(self.volume))
        return Findings(
            max_displacement=measure_motion_extent(self.model, domain, self._scale_volume(self.volume))
            * self.units.length,
            cycle_rate=None if signal is None else count_cycles(signal) / self.units.time,
            changed_fraction=float(has_change.sum() / max(1, (is_material | has_change).sum())),
            change_times=None if first is None or last is None else (first, last),
            keyframe_count=len(model.times) if isinstance(model, KeyframeModel) else None,
            pixel_size=self.volume.pixel_size,
            resolution=float(max(self.volume.pixel_size, pitch, edge_width * self.units.length)),
            residual=self.residual,
            noise=self.noise,
            is_dynamic=self.units.duration > 0,
            repeats_directions=not self.settings.get("is_single_rotation", False),
            length_unit=about.get("length_unit"),
            time_unit=about.get("time_unit"),
        )

    def validate_times(self, times: ArrayLike, name: str = "times", margin: float = 0.0) -> Floats:
        """Return `times` as a vector. Each must be within `margin` of the scan, its exposures and its prior."""
        times = validate_vector(name, times)
        half_exposure = 0.0 if self.exposure is None else self.exposure.durations.max() / 2
        start_time = self.units.start
        end_time = start_time + self.units.duration
        frame_selection.validate_time_range(name, times, start_time, end_time, margin + half_exposure)
        return times

    def select_frame_times(self, target_count: int) -> Floats:
        """Return at most `target_count` times that cover the scan, or one for each time step if there are more."""
        return frame_selection.select_frame_times(self.times, self.settings.get("view_count", 0), target_count)

    def _list_inputs(self) -> list[str]:
        """Return the paths and patterns of the files from which the result was made. No output replaces them."""
        inputs = input_protection.get_scan_inputs(self.settings.get("scan", {})) + self.settings.get("inputs", [])
        if self.path is not None and self.saved_directory not in (None, self.path.parent):
            inputs += input_protection.relocate_inputs(inputs, self.saved_directory, self.path.parent)
        return inputs

    def plot(
        self,
        quantity: str | None = None,
        *,
        times: ArrayLike | None = None,
        volume: Volume | None = None,
        component: str | int | None = None,
        reference_time: float | None = None,
        gauge_length: float | None = None,
        grey_range: ArrayLike | None = None,
        colour_range: ArrayLike | None = None,
        opacity: float | None = None,
    ) -> "Figure":  # noqa: UP037 (inspect.signature evaluates an unquoted name, which is not imported)
        """Return a summary of frames, motion and convergence or, with any argument, a figure of `quantity` at `times`.

        The quantity is any that `export` writes, or its `component`, such as "zz". It is drawn over the image where the
        data support it, on three slices through the centre of a 3D `volume`. Displacement and strain start at
        `reference_time`, by default the first of several `times` or else the scan's start. Each range is (low, high).
        """
        from dynrecon.output.figure import plot_result

        return plot_result(
            self,
            quantity,
            times=times,
            volume=volume,
            component=component,
            reference_time=reference_time,
            gauge_length=gauge_length,
            grey_range=grey_range,
            colour_range=colour_range,
            opacity=opacity,
        )

    def _repr_html_(self) -> str:
        from dynrecon.output.report import render_notebook_view

        return render_notebook_view(self)

    def save(self, path: storage.PathLike, times: ArrayLike | None = None) -> None:
        """Write an HDF5 file with the model and, for other programs, the frames and velocities at `times`.

        Functions are not stored: neither the residuals of the objective's `terms`, nor a detector response.
        An existing file is replaced, unless the result was made from it.
        """
        input_protection.check_not_input(path, self._list_inputs())
        if self.detector_response is not None:
            warnings.warn(
                f"detector_response is a function, so it is not stored in {path}. "
                "After loading, pass it to Result.project.",
                stacklevel=2,
            )
        if times is None:
            frame_times = frame_selection.get_stored_times(self.times, self.volume, self.settings.get("view_count", 0))
            volume = frame_selection.get_stored_volume(self.volume, len(frame_times))
        else:
            volume = self.volume
            frame_times = self.validate_times(times)
            frame_selection.validate_frame_count("times", len(frame_times))
        model = self._get_serialisable_model()
        model_settings, model_tensors = ensemble.serialise_model(model)
        settings = {
            "units": self.units.to_dict(),
            "volume": self.volume.to_dict(),
            "domain": self.domain.to_dict(),
            "objective": self.objective.to_dict(),
            "geometry": self.geometry.to_dict(),
            "model": model_settings,
            "history": list(self.history),
            "stop_reason": self.stop_reason,
            "residual": self.residual,
            "directory": Path(path).resolve().parent,
        }
        settings |= {name: getattr(self, name) for name in _JSON_FIELD_NAMES}
        model_arrays = {name: tensor.detach().cpu().numpy() for name, tensor in model_tensors.items()}
        arrays = {"times": frame_times, "scan_times": self.times}
        arrays |= storage.add_key_prefix("history", self.history)
        arrays |= storage.add_key_prefix("model", model_arrays)
        if self.exposure is not None:
            arrays |= storage.add_key_prefix("exposure", self.exposure.to_dict())
        with storage.create_file(path, "result", settings, arrays) as writer:
            copy.replace(self, model=model)._write_frames(writer, frame_times, volume)
            write_unit_attributes(writer.file, self.settings.get("scan", {}))

    @torch.no_grad()
    def _get_serialisable_model(self) -> Model:
        """Return `model`, rendered to `Frames` if it is user-defined: `load_result` cannot construct such a type."""
        model = self.model
        if ensemble.is_serialisable(model):
            return model
        times = self.units.scale_times(self.times)
        if not isinstance(model, RegionModel):
            return Frames.from_model(model, self._scale_volume(self.domain), times)
        frames = Frames.from_model(model.inner, model.convert_to_inner(model.inner_domain), times)
        return copy.replace(model, members=(model.outer, frames))

    def _write_frames(self, writer: HDFWriter, times: Floats, volume: Volume) -> None:
        """Write the `image` and `velocity` datasets, one slab at a time to bound the memory."""
        trailing_slices = (slice(None),) * (volume.ndim - 1)
        for name, render_frames in ("image", self.image), ("velocity", self.velocity):
            frame_shape = render_frames([], volume).shape[1:]
            blocks = (
                ((index, ..., row_slice, *trailing_slices), render_frames(time, slab)[0])
                for (index, time), (row_slice, slab) in itertools.product(enumerate(times), split_into_slabs(volume))
            )
            dataset = writer.write_dataset(name, (len(times), *frame_shape), np.float32, blocks)
            dataset.attrs["pixel_size"] = volume.pixel_size
            if any(volume.centre):
                dataset.attrs["centre"] = volume.centre

    def resolve_volume(self, volume: Volume | None) -> Volume:
        """Return `volume`, or else the result's. Raise `InputError` if the result cannot be rendered on it."""
        volume = self.volume if volume is None else volume
        validate_type("volume", volume, Volume, "a Volume")
        if volume.ndim != self.volume.ndim:
            raise InputError(f"The result is {self.volume.ndim}D, but volume has shape {volume.shape}.")
        validate_volume_shape("volume", volume.shape)
        return volume

    def _resolve_exposure(
        self, angles: Floats, times: Floats, exposure: ArrayLike | None, sweep: ArrayLike | None
    ) -> Exposure | None:
        if sweep is not None:
            # `times` may span less than one exposure, which `from_arguments` would report as a wrong time unit.
            return Exposure.from_arguments(exposure, sweep, angles, np.zeros_like(times))
        if exposure is not None:
            return Exposure.from_arguments(exposure, None, angles, times)
        return None if self.exposure is None else self.exposure.find_exposure(angles, times)

    def _validate_interval(self, t0: float, t1: float) -> list[float]:
        return self.validate_times([t0, t1], "t0 and t1").tolist()

    def _scale_times(self, times: ArrayLike, name: str = "times") -> Floats:
        return self.units.scale_times(self.validate_times(times, name)).clip(0, 1)

    def _scale_volume(self, volume: Volume) -> Volume:
        return volume.scale_lengths(1 / self.units.length)

    def _render_frames(
        self,
        render_frame: Callable[[Volume, float], Tensor],
        component_shape: tuple[int, ...],
        unit: float,
        times: ArrayLike,
        volume: Volume | None,
    ) -> NDArray[np.float32]:
        scaled_volume = self._scale_volume(self.resolve_volume(volume))
        scaled_times = self._scale_times(times)
        frames = np.empty((len(scaled_times), *component_shape, *scaled_volume.shape), np.float32)
        with torch.no_grad():
            for frame, time in zip(frames, scaled_times.tolist(), strict=True):
                frame[:] = _validate_finite((render_frame(scaled_volume, time) * unit).cpu().numpy())
        return frames


def _validate_finite(values: NDArray[np.float32]) -> NDArray[np.float32]:
    if not np.isfinite(values).all():
        raise DivergenceError("The run diverged: its model is not finite. Lower the learning rate.")
    return values


def list_inputs(*sources: object) -> list[str]:
    """Return the paths and patterns of the files behind those `sources` that are scans, results or arrays on disk."""
    inputs = input_protection.find_backing_files(*sources)
    for source in sources:
        if isinstance(source, Scan):
            inputs += input_protection.get_scan_inputs(source.about)
            inputs += input_protection.find_backing_files(source.projections, source.weights)
        elif isinstance(source, Result):
            inputs += source._list_inputs()
            inputs += [] if source.path is None else [str(source.path)]
    return list(dict.fromkeys(inputs))


def load_result(path: storage.PathLike) -> Result:
    """Read a file that `Result.save` wrote. No code in the file is executed."""
    with storage.open_file(path) as file:
        settings = storage.read_settings(file, "result")
        if (kind := settings["model"]["kind"]) not in ensemble.MODEL_TYPES:
            raise InputError(f"{path} has a model of kind {kind!r}, which this release cannot read. Upgrade dynrecon.")
        model_tensors = {name: torch.from_numpy(array) for name, array in storage.read_arrays(file["model"]).items()}
        exposure = ScanExposure.from_dict(storage.read_arrays(file["exposure"])) if "exposure" in file else None
        return Result(
            model=ensemble.deserialise_model(settings["model"], model_tensors),
            units=Units.from_dict(settings["units"]),
            volume=Volume.from_dict(settings["volume"]),
            domain=Volume.from_dict(settings["domain"]),
            geometry=Geometry.from_dict(settings["geometry"]),
            times=file["scan_times"][()],
            objective=Objective.from_dict(settings["objective"]),
            history={name: file["history"][name][()] for name in settings["history"]},
            stop_reason=StopReason(settings["stop_reason"]),
            residual_source=settings["residual"],
            exposure=exposure,
            path=Path(path).resolve(),
            saved_directory=Path(settings["directory"]) if "directory" in settings else None,
            **{name: settings[name] for name in _JSON_FIELD_NAMES},
        )
