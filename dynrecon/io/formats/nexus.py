"""NXtomo, and any other NeXus or HDF5 file whose dataset paths are given as options."""

import numpy as np

from dynrecon.io import hdf, units
from dynrecon.io.formats import nexus_geometry
from dynrecon.io.options import ScanOptions
from dynrecon.io.raw import RawScan, ReferenceGroup
from dynrecon.io.stack import FrameStack, infer_reference_axes
from dynrecon.io.time_stamps import find_unwritten_stamps
from dynrecon.scans.geometry import Floats
from dynrecon.utils.errors import InputError, format_option_name

_DETECTOR_PATH = "instrument/detector"
_TIMESTAMP_NAMES = ("start_time", "time_stamp", "timestamp", "stop_time", "time_ms")
_AREA_DETECTOR_TIMESTAMP_PATH = "entry/instrument/NDAttributes/NDArrayTimeStamp"  # in the detector's own file
_PROJECTION_KEY = 0
_ALIGNMENT_KEY = -1
_INVALID_KEY = 3
_REFERENCE_KEYS = {"flats": 1, "darks": 2}
_VALID_KEYS = (_PROJECTION_KEY, _ALIGNMENT_KEY, _INVALID_KEY, *_REFERENCE_KEYS.values())
_MIN_SUGGESTED_AXIS_LENGTH = 5  # of the two longest axes of a dataset that an error message suggests
_MAX_SUGGESTION_COUNT = 4


def read_scan(root: hdf.Group, options: ScanOptions) -> RawScan:
    groups = root.list_groups()
    entry = _find_entry(groups, options.data_path)
    data_path = options.data_path or _find_data_path(entry)
    if data_path is None:
        raise _create_unknown_layout_error(root, groups)
    all_frames = hdf.create_frame_stack(root, data_path, options.axes, "data_path")
    raw = RawScan("NXtomo" if entry else "NeXus or HDF5", all_frames, default_angle_unit="degrees", data_path=data_path)

    detectors = _list_detectors(groups, entry, root.get_dataset(data_path))
    keys_path = options.keys_path or _find_keys_path(entry, detectors)
    image_keys = _read_image_keys(root, keys_path, len(all_frames)) if keys_path else np.zeros(len(all_frames))
    is_projection = image_keys == _PROJECTION_KEY
    if keys_path:
        raw.frames = all_frames.select_views(np.flatnonzero(is_projection))
    if alignment_count := np.count_nonzero(image_keys == _ALIGNMENT_KEY):
        raw.notes.append(f"Alignment frames left out: {alignment_count}.")

    angles_path = options.angles_path or _find_path(entry, "sample/rotation_angle", "data/rotation_angle")
    if angles_path and options.angles is None and options.angle_step is None:
        angle_dataset = root.get_dataset(angles_path, "angles_path")
        raw.angles = _select_projection_values(angle_dataset.read_vector(), is_projection)
        raw.angle_unit = angle_dataset.read_unit()

    raw.start_time = (entry or root).read_timestamp("start_time", "/entry/start_time", "/entry1/start_time")
    if options.times_path:
        frame_times = _read_times(root.get_dataset(options.times_path, "times_path"), is_projection, raw)
    else:
        frame_times = _find_and_read_times(root.get_dataset(data_path), detectors, is_projection, raw)
    raw.interpolation_times = frame_times[is_projection]

    def read_references(user_path: str | None, image_key: int) -> list[ReferenceGroup]:
        if not user_path:
            return _group_consecutive_frames(all_frames, np.flatnonzero(image_keys == image_key), frame_times)
        axes = infer_reference_axes(root.get_dataset(user_path).shape, raw.frames)
        return [ReferenceGroup(0, hdf.create_frame_stack(root, user_path, axes))]

    if options.flats is None:
        raw.flats = read_references(options.flats_path, _REFERENCE_KEYS["flats"])
    if options.darks is None:
        raw.darks = read_references(options.darks_path, _REFERENCE_KEYS["darks"])
    if detectors:
        nexus_geometry.read_geometry(detectors[0], entry or root, options, raw)
    if entry:
        nexus_geometry.validate_translations(entry, is_projection, options, raw)
    return raw


def read_reference_frames(root: hdf.Group, frame_type: str, raw: RawScan) -> FrameStack:
    """Return the "flats" or "darks" of `raw` from a separate file: those that it marks as such, or else all frames."""
    groups = root.list_groups()
    entry = _find_entry(groups, None)
    data_path = raw.data_path if raw.data_path and root.has_link(raw.data_path) else _find_data_path(entry)
    if data_path is None:
        candidate_paths = _list_frame_paths(groups)
        if len(candidate_paths) != 1:
            raise InputError(
                f"{root.file_path} has {len(candidate_paths)} datasets that may contain the {frame_type}. "
                f"Set {format_option_name(f'{frame_type}_path')}."
            )
        data_path = candidate_paths[0]
    dataset = root.get_dataset(data_path)
    frames = hdf.create_frame_stack(root, data_path, infer_reference_axes(dataset.shape, raw.frames))
    keys_path = _find_keys_path(entry, _list_detectors(groups, entry, dataset))
    image_keys = root.read_vector(keys_path) if keys_path else np.zeros(len(frames))
    if not image_keys.any():
        return frames
    frame_indices = np.flatnonzero(image_keys == _REFERENCE_KEYS[frame_type])
    if len(image_keys) != len(frames) or not len(frame_indices):
        raise InputError(f"In {root.file_path}, {keys_path} marks none of the {len(frames)} frames as {frame_type}.")
    return frames.select_views(frame_indices)


def _find_path(group: hdf.Group | None, *relative_paths: str) -> str | None:
    """Return the first of `relative_paths` that exists in `group`, as an absolute path."""
    if group is None:
        return None
    return next((group.join_path(path) for path in relative_paths if group.has_link(path)), None)


def _find_data_path(entry: hdf.Group | None) -> str | None:
    return _find_path(entry, f"{_DETECTOR_PATH}/data", "data/data")


def _find_keys_path(entry: hdf.Group | None, detectors: list[hdf.Group]) -> str | None:
    """Prefer the ESRF's image_key_control, because its image_key marks alignment frames as projections."""
    paths = (_find_path(detector, "image_key_control", "image_key") for detector in detectors)
    return next(filter(None, paths), None) or _find_path(entry, "data/image_key")


def _find_entry(groups: list[hdf.Group], data_path: str | None) -> hdf.Group | None:
    """Return the file's NXtomo entry. If there are several, `data_path` must be inside one of them."""
    entries = [group for group in groups if group.read_text("definition") == "NXtomo"]
    entries = entries or [group for group in groups if group.has_link("sample/rotation_angle")]
    if len(entries) > 1 and data_path:
        absolute_path = f"/{data_path.lstrip('/')}"
        entries = [entry for entry in entries if absolute_path.startswith(f"{entry.name}/")]
    if len(entries) > 1:
        raise InputError(
            f"{entries[0].file_path} contains {len(entries)} scans. Select one with "
            f"{format_option_name('data_path')}, such as {entries[0].name}/{_DETECTOR_PATH}/data."
        )
    return entries[0] if entries else None


def _list_detectors(groups: list[hdf.Group], entry: hdf.Group | None, frame_dataset: hdf.Dataset) -> list[hdf.Group]:
    """Return the entry's detector, and then the groups whose "data" links to `frame_dataset`, those with keys first."""
    linking_groups = [
        group for group in groups if (dataset := group.find_dataset("data")) and dataset.is_same_object(frame_dataset)
    ]
    linking_groups.sort(key=lambda group: not group.has_link("image_key"))
    entry_detector = entry.find_group(_DETECTOR_PATH) if entry else None
    return [entry_detector, *linking_groups] if entry_detector else linking_groups


def _list_frame_paths(groups: list[hdf.Group]) -> list[str]:
    return [
        group.join_path(name)
        for group in groups
        for name in group.list_names()
        if _may_contain_frames(group.find_dataset(name))
    ]


def _create_unknown_layout_error(root: hdf.Group, groups: list[hdf.Group]) -> InputError:
    for name in root.list_external_links():
        if not root.find_group(name) and not root.find_dataset(name):
            return root.create_link_error(name)
    suggestions = ", ".join(_list_frame_paths(groups)[:_MAX_SUGGESTION_COUNT]) or "none"
    return InputError(
        f"{root.file_path} is neither a dynrecon scan, Data Exchange, NXtomo nor CIL's layout. Set "
        f"{format_option_name('data_path')} and {format_option_name('angles_path')}. "
        f"Datasets that may contain frames: {suggestions}."
    )


def _may_contain_frames(dataset: hdf.Dataset | None) -> bool:
    return dataset is not None and dataset.ndim >= 2 and sorted(dataset.shape)[-2] >= _MIN_SUGGESTED_AXIS_LENGTH


def _read_image_keys(root: hdf.Group, path: str, frame_count: int) -> Floats:
    image_keys = root.read_vector(path, "keys_path")
    if len(image_keys) != frame_count:
        raise InputError(
            f"There are {frame_count} frames, but {len(image_keys)} values in {path}. "
            f"Check {format_option_name('keys_path')}."
        )
    if not np.isin(image_keys, _VALID_KEYS).all() or _PROJECTION_KEY not in image_keys:
        raise InputError(f"{path} must mark projections with 0, flats with 1, darks with 2 and other frames with 3.")
    return image_keys


def _find_and_read_times(
    frame_dataset: hdf.Dataset, detectors: list[hdf.Group], is_projection: np.ndarray, raw: RawScan
) -> Floats:
    """Apply `_read_times` to the first standard dataset that has a stamp for each projection and is not constant."""
    valid_sizes = (len(is_projection), np.count_nonzero(is_projection))
    with hdf.open_root_group(frame_dataset.get_containing_file()) as detector_file:
        datasets = [detector.find_dataset(name) for name in _TIMESTAMP_NAMES for detector in detectors]
        for dataset in filter(None, [*datasets, detector_file.find_dataset(_AREA_DETECTOR_TIMESTAMP_PATH)]):
            if dataset.size not in valid_sizes:
                continue
            dataset.validate_storage()
            if len(np.unique(_select_projection_values(dataset.read_vector(), is_projection))) > 1:
                return _read_times(dataset, is_projection, raw)
    return np.arange(len(is_projection), dtype=np.float64)


def _read_times(dataset: hdf.Dataset, is_projection: np.ndarray, raw: RawScan) -> Floats:
    """Set the times of `raw`. Return the times of all frames, or their indices if the stamps have defects."""
    timestamps = dataset.read_vector()
    raw.times = _select_projection_values(timestamps, is_projection)
    raw.time_unit = dataset.read_time_unit()
    raw.start_time = units.parse_timestamp(dataset.read_text_attribute("start", "")) or raw.start_time
    is_valid = len(timestamps) == len(is_projection) and not find_unwritten_stamps(timestamps).any()
    return (
        timestamps if is_valid and (np.diff(timestamps) > 0).all() else np.arange(len(is_projection), dtype=np.float64)
    )


def _select_projection_values(values: Floats, is_projection: np.ndarray) -> Floats:
    """Drop the values of flats and darks, if `values` covers all frames."""
    return values[is_projection] if len(values) == len(is_projection) else values


def _group_consecutive_frames(frames: FrameStack, indices: np.ndarray, frame_times: Floats) -> list[ReferenceGroup]:
    if not len(indices):
        return []
    index_groups = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    return [ReferenceGroup(float(frame_times[group].mean()), frames.select_views(group)) for group in index_groups]
