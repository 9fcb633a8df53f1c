"""Data Exchange, as written at the APS, the ALS and the SLS."""

import numpy as np
from numpy.typing import NDArray

from dynrecon.io import hdf, units
from dynrecon.io.options import ScanOptions
from dynrecon.io.raw import RawScan, ReferenceGroup
from dynrecon.io.stack import FrameStack, infer_reference_axes
from dynrecon.scans.geometry import Floats
from dynrecon.utils.errors import InputError, format_option_name

_DATA_PATH = "exchange/data"
_INSTRUMENT_PATH = "measurement/instrument"
_ACQUISITION_PATH = "process/acquisition"
_LOCATION_PATH = "defaults/HDF5FrameLocation"  # the dataset of each frame, in the order of acquisition
_DATASET_SUFFIXES = {"flats": "white", "darks": "dark"}
# The path of the time stamps is site-specific. Each maps to the dataset, if any, that gives each frame's type.
_TIMESTAMP_PATHS = {
    "exchange/time_stamp": None,
    "exchange/time": None,
    f"{_ACQUISITION_PATH}/time_stamp": f"{_ACQUISITION_PATH}/image_type",
    f"{_INSTRUMENT_PATH}/acquisition/time_stamp": f"{_INSTRUMENT_PATH}/acquisition/image_type",
    f"{_INSTRUMENT_PATH}/time_stamp": None,
    "defaults/NDArrayTimeStamp": _LOCATION_PATH,
}
_PROPAGATION_PATHS = (
    "sample_motor_stack/detector_distance",
    "sample/detector_distance",
    "camera_motor_stack/setup/camera_distance",
    "camera/setup/camera_distance",
)


def matches_format(root: hdf.Group) -> bool:
    return root.has_link(_DATA_PATH)


def read_scan(root: hdf.Group, options: ScanOptions) -> RawScan:
    data_path = options.data_path or _DATA_PATH
    axes = options.axes or _read_axes(root.get_dataset(data_path, "data_path"))
    frames = hdf.create_frame_stack(root, data_path, axes)
    raw = RawScan("Data Exchange", frames, default_angle_unit="degrees", data_path=data_path)
    if options.angles is None and options.angle_step is None:
        _read_angles(root, options, raw)
    if options.flats is None:
        raw.flats = _read_references(root, options.flats_path, "flats", raw)
    if options.darks is None:
        raw.darks = _read_references(root, options.darks_path, "darks", raw)
    _read_times(root, options, raw)
    if instrument := root.find_group(_INSTRUMENT_PATH):
        _read_cell_size(instrument, raw)
        _read_beam(instrument, options, raw)
    return raw


def _read_axes(dataset: hdf.Dataset) -> list[str] | None:
    """Return the labels in the "axes" attribute without suffixes, so that theta_white becomes theta."""
    labels = dataset.read_text_attribute("axes", "").split(":")
    return [label.strip().partition("_")[0] for label in labels] if len(labels) == dataset.ndim > 1 else None


def _find_frames(root: hdf.Group, dataset_path: str) -> NDArray[np.bool_] | None:
    """Return which of all acquired frames are stored at `dataset_path`, or None if the file does not tell."""
    locations = root.find_dataset(_LOCATION_PATH)
    if locations is None or locations.dtype.kind not in "SO":
        return None
    return np.array([location.strip("/") == dataset_path for location in locations.read_texts()], bool)


def _read_angles(root: hdf.Group, options: ScanOptions, raw: RawScan) -> None:
    path = options.angles_path or "exchange/theta"
    rotation = root.find_group(f"{_ACQUISITION_PATH}/rotation")
    if options.angles_path or root.has_link(path):
        dataset = root.get_dataset(path, "angles_path")
        raw.angles = dataset.read_vector()
        raw.angle_unit = dataset.read_unit()
    elif rotation and (step := _read_angle_step(rotation)):
        start = rotation.read_quantity("start", "rotation_start")
        raw.angles = (start.value if start else 0) + step.value * _read_trigger_indices(root, rotation, raw)
        raw.angle_unit = step.unit or "degrees"
        raw.notes.append(f"The file has no theta, so the angles follow its planned step of {step.value:g}.")
    else:
        raw.angles = np.linspace(0, 180, len(raw.frames) // raw.frames.time_step_count)
        raw.angle_unit = "degrees"
        raw.has_assumed_angles = True
        raw.notes.append("The file has no angles, so they are spaced uniformly from 0 to 180 degrees, both included.")


def _read_angle_step(rotation: hdf.Group) -> units.Quantity | None:
    if step := rotation.read_quantity("step", "rotation_step"):
        return step
    span = rotation.read_quantity("range")
    angle_count = rotation.read_quantity("num_angles")
    if span is None or angle_count is None or angle_count.value < 2:
        return None
    return units.Quantity(span.value / (angle_count.value - 1), span.unit)


def _read_trigger_indices(root: hdf.Group, rotation: hdf.Group, raw: RawScan) -> Floats:
    """Return the index of each projection among the planned ones, of which the camera may have dropped some."""
    view_count = len(raw.frames) // raw.frames.time_step_count
    is_projection = _find_frames(root, _DATA_PATH)
    frame_ids = root.find_dataset("defaults/NDArrayUniqueId")
    if frame_ids and is_projection is not None and frame_ids.size == len(is_projection):
        projection_ids = frame_ids.read_vector()[is_projection]
        if len(projection_ids) == view_count and (np.diff(projection_ids) > 0).all():
            return projection_ids - projection_ids[0]
    planned_count = rotation.read_quantity("num_angles")
    if planned_count and planned_count.value > view_count:
        raise InputError(
            f"{root.file_path} has {view_count} of {planned_count.value:g} planned projections and no theta, so their "
            f"angles are unknown. Set {format_option_name('angles')} or {format_option_name('angle_step')}."
        )
    return np.arange(view_count, dtype=np.float64)


def find_reference_path(root: hdf.Group, frame_type: str, name_suffix: str = "") -> str | None:
    """Return the path of the "flats" or "darks", or None if they are absent or a placeholder."""
    path = f"exchange/data_{_DATASET_SUFFIXES[frame_type]}{name_suffix}"
    if not root.has_link(path) or _read_reference_mode(root, frame_type) == "none":
        return None
    dataset = root.get_dataset(path)
    is_single_frame = dataset.ndim == 3 and dataset.shape[0] == 1
    return path if dataset.size and (not is_single_frame or dataset[()].any()) else None


def _read_reference_mode(root: hdf.Group, frame_type: str) -> str:
    """Return when the "flats" or "darks" were acquired: "start", "end", "both", "none", or "" if that is unknown."""
    prefix = frame_type.removesuffix("s")
    group_path = f"{_ACQUISITION_PATH}/{prefix}_fields"
    return (root.read_text(f"{group_path}/mode") or root.read_text(f"{group_path}/{prefix}_field_mode")).lower()


def _read_references(root: hdf.Group, user_path: str | None, frame_type: str, raw: RawScan) -> list[ReferenceGroup]:
    """Return the "flats" or the "darks"."""

    def create_stack(path: str) -> FrameStack:
        dataset = root.get_dataset(path)
        return hdf.create_frame_stack(
            root, path, _read_axes(dataset) or infer_reference_axes(dataset.shape, raw.frames)
        )

    if path := user_path or find_reference_path(root, frame_type):
        frames = create_stack(path)
        times = _read_reference_times(root, path, frame_type, len(frames), raw)
        return [ReferenceGroup(time, frames.select_views(np.flatnonzero(times == time))) for time in np.unique(times)]
    time_by_suffix = {"_pre": -0.5, "_post": len(raw.frames) - 0.5}
    groups = [
        ReferenceGroup(time, create_stack(path))
        for suffix, time in time_by_suffix.items()
        if (path := find_reference_path(root, frame_type, suffix))
    ]
    prefix = frame_type.removesuffix("s")
    group_path = f"{_ACQUISITION_PATH}/{prefix}_fields"
    level = root.read_quantity(f"{group_path}/value", f"{group_path}/{prefix}_field_value")
    if groups or level is None:
        return groups
    raw.notes.append(f"The file has no {frame_type}, so its constant value of {level.value:g} is used.")
    frame = np.broadcast_to(level.value, (1, *raw.frames.shape[1:]))
    return [ReferenceGroup(0, FrameStack.from_array(frame_type, frame))]


def _read_reference_times(root: hdf.Group, path: str, frame_type: str, frame_count: int, raw: RawScan) -> Floats:
    """Return the view index at which each flat or dark was acquired, or zeros if the file does not tell."""
    is_projection = _find_frames(root, _DATA_PATH)
    is_reference = _find_frames(root, path.strip("/"))
    if is_projection is not None and is_reference is not None and is_reference.sum() == frame_count:
        return is_projection.cumsum(dtype=np.float64)[is_reference] - 0.5
    if _read_reference_mode(root, frame_type) == "both" and frame_count % 2 == 0:
        return np.repeat([-0.5, len(raw.frames) - 0.5], frame_count // 2)
    angles_path = f"exchange/theta_{_DATASET_SUFFIXES[frame_type]}"
    reference_angles = root.read_vector(angles_path) if root.has_link(angles_path) else np.zeros(0)
    view_angles = np.zeros(0) if raw.angles is None else raw.angles
    if len(reference_angles) != frame_count or not len(view_angles):
        return np.zeros(frame_count)
    if not np.isfinite(reference_angles).all() or not np.isfinite(view_angles).all():
        return np.zeros(frame_count)
    direction = np.sign(view_angles[-1] - view_angles[0])
    if (direction * np.diff(view_angles) <= 0).any():
        return np.zeros(frame_count)
    return np.interp(direction * reference_angles, direction * view_angles, np.arange(len(view_angles))).round()


def _read_times(root: hdf.Group, options: ScanOptions, raw: RawScan) -> None:
    raw.start_time = root.read_timestamp(f"{_ACQUISITION_PATH}/start_date", f"{_ACQUISITION_PATH}/scan_date")
    if options.times_path:
        user_dataset = root.get_dataset(options.times_path)
        raw.times = _select_projection_stamps(root, user_dataset.read_vector(), _LOCATION_PATH, len(raw.frames))
        raw.time_unit = user_dataset.read_time_unit()
        return
    for path, type_path in _TIMESTAMP_PATHS.items():
        dataset = root.find_dataset(path)
        if dataset is None:
            continue
        timestamps = _select_projection_stamps(root, root.read_vector(path), type_path, len(raw.frames))
        if len(timestamps) == len(raw.frames) and len(np.unique(timestamps)) > 1:
            raw.times = timestamps
            raw.time_unit = dataset.read_time_unit() or ("s" if path.startswith("defaults/") else None)
            return
        if len(timestamps) in (1, len(raw.frames)) and np.isfinite(timestamps[0]) and raw.start_time is None:
            raw.start_time = timestamps[0] * units.SECONDS_PER_UNIT.get(
                units.get_unit_symbol(dataset.read_unit()) or "", 1
            )
        raw.notes.append(f"{path} is not used: it does not contain one distinct time for each projection.")


def _select_projection_stamps(root: hdf.Group, timestamps: Floats, type_path: str | None, view_count: int) -> Floats:
    """Drop the stamps of flats and darks, if `timestamps` covers all frames."""
    if len(timestamps) <= view_count:
        return timestamps
    is_projection = _find_frames(root, _DATA_PATH)
    if is_projection is not None and len(is_projection) == len(timestamps):
        return timestamps[is_projection]
    type_dataset = root.find_dataset(type_path) if type_path else None
    if type_dataset is None or type_dataset.size != len(timestamps):
        return timestamps
    # The type codes are site-specific, so the projections are the type that occurs `view_count` times.
    _, type_indices, type_counts = np.unique(np.ravel(type_dataset[()]), return_inverse=True, return_counts=True)
    return timestamps[type_counts[type_indices] == view_count]


def _read_cell_size(instrument: hdf.Group, raw: RawScan) -> None:
    def read_length(path: str, default_unit: str | None) -> units.Quantity | None:
        length = instrument.read_quantity(path)
        return length and units.Quantity(length.value, length.unit or default_unit)

    # The effective width is at the sample, so it includes the magnification.
    effective_width = read_length("detector/actual_pixel_size_x", "m")
    effective_width = effective_width or read_length("detection_system/objective/resolution", "um")
    width = effective_width or read_length("detector/pixel_size_x", "m") or read_length("detector/pixel_size", None)
    if width is None:
        return
    height = read_length("detector/actual_pixel_size_y" if effective_width else "detector/pixel_size_y", "m") or width
    cell_size = np.array([units.convert_length(height, width.unit), width.value])
    if effective_width is None:
        paths = ("detector/objective/magnification", "detection_system/objective/magnification")
        if magnification := instrument.read_quantity(*paths):
            cell_size /= magnification.value
        raw.notes.append("The cell size is the camera's pixel size, divided by the objective's magnification if given.")
    raw.geometry["cell_size"] = cell_size
    raw.length_unit = width.unit


def _read_beam(instrument: hdf.Group, options: ScanOptions, raw: RawScan) -> None:
    """Set the photon energy, and the propagation distance if the scan's unit of length is known."""
    raw.energy = units.convert_to_kev(instrument.read_quantity("monochromator/energy"))
    distance = instrument.read_quantity(*_PROPAGATION_PATHS)
    unit = raw.length_unit or options.length_unit
    if distance and distance.unit and unit:
        raw.propagation = abs(units.convert_length(distance, unit))
