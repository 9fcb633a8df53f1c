"""Acquisition data saved by the Core Imaging Library (CIL). A channel is a time step."""

import copy

import numpy as np
from scipy.spatial.transform import Rotation

from dynrecon.io import hdf, units
from dynrecon.io.options import ScanOptions
from dynrecon.io.raw import RawScan
from dynrecon.projection.orbits import fit_geometry, get_column_directions, to_image_axes
from dynrecon.scans.geometry import Floats, ViewVectors
from dynrecon.scans.scan_validation import RADIANS_PER_UNIT
from dynrecon.utils.decoder_errors import create_damaged_file_error
from dynrecon.utils.errors import InputError
from dynrecon.utils.lazy_array import Indices

_FORMAT_NAME = "CIL NeXus"
_DATA_PATH = "entry1/tomo_entry/data/data"
_CONFIG_PATH = "entry1/tomo_entry/config"
_AXIS_LABELS = {"channel": "time", "angle": "theta", "vertical": "y", "horizontal": "x"}


def matches_format(root: hdf.Group) -> bool:
    dataset = root.find_dataset(_DATA_PATH)
    return dataset is not None and dataset.read_attribute("data_type") is not None


def read_scan(root: hdf.Group, options: ScanOptions) -> RawScan:
    dataset = root.get_dataset(_DATA_PATH)
    data_type = dataset.read_text_attribute("data_type")
    if data_type != "AcquisitionData":
        raise InputError(f"{root.file_path} holds an image ({data_type}), not projections.")
    stored_frames = hdf.create_frame_stack(root, _DATA_PATH, options.axes or _read_axes(dataset))
    value_scale = dataset.read_number_attribute("scale", 1)
    value_offset = dataset.read_number_attribute("offset", 0)
    dtype = np.result_type(stored_frames.dtype, value_scale, np.float32)

    # A reversed detector axis is flipped, in both the vectors and the frames.
    vectors = _read_initial_vectors(root, dataset)
    detector_ndim = vectors.steps.shape[1]
    column_sign = -1 if vectors.steps[0, -1] @ get_column_directions(vectors)[0] < 0 else 1
    row_sign = -1 if detector_ndim == 2 and vectors.steps[0, 0, 0] < 0 else 1
    vectors.steps[0, -1] *= column_sign
    vectors.steps[0, 0] *= row_sign
    flipped_frames = stored_frames.flip_axes(row_sign < 0, column_sign < 0)

    def read_frames(view_indices: Indices, rows: slice) -> np.ndarray:
        values = flipped_frames.read_frames(view_indices, rows)
        return (values.astype(dtype) - value_offset) / value_scale

    angle_dataset = root.get_dataset(f"{_CONFIG_PATH}/angles")
    unit = units.normalise_angle_unit(options.angle_unit or angle_dataset.read_text_attribute("angle_unit", "degree"))
    initial_angle = angle_dataset.read_number_attribute("initial_angle", 0)
    rotation_angles = (angle_dataset.read_vector() + initial_angle) * RADIANS_PER_UNIT[unit]
    geometry, _ = fit_geometry(stored_frames.shape[-detector_ndim:], vectors)
    return RawScan(
        _FORMAT_NAME,
        copy.replace(stored_frames, dtype=dtype, read_frames=read_frames),
        angles=(vectors.azimuths + rotation_angles) / RADIANS_PER_UNIT[unit],
        angle_unit=unit,
        geometry=geometry.to_dict(),
    )


def _read_axes(dataset: hdf.Dataset) -> list[str]:
    cil_labels = [dataset.read_text_attribute(f"dim{axis}").lower() for axis in range(dataset.ndim)]
    return [_AXIS_LABELS.get(label, label) for label in cil_labels]


def _read_initial_vectors(root: hdf.Group, dataset: hdf.Dataset) -> ViewVectors:
    """Return the scanner's vectors at angle 0, with the rotation axis made vertical and moved to the origin."""
    ndim = 2 if root.get_dataset(f"{_CONFIG_PATH}/detector/position").size == 2 else 3
    beam = dataset.read_text_attribute("geometry").lower()  # in capitals since CIL 24.2
    if beam not in ("parallel", "cone"):
        raise InputError(f"{root.file_path} has CIL's geometry {beam!r}. Only parallel and cone can be read.")
    is_parallel = beam == "parallel"
    panel_origin = dataset.read_text_attribute("panel_origin", "bottom-left")

    def read_position(name: str) -> Floats:
        vector = root.read_vector(f"{_CONFIG_PATH}/{name}")
        if len(vector) != ndim or not np.isfinite(vector).all():
            raise create_damaged_file_error(root.file_path, _FORMAT_NAME, f"{name} is not {ndim} finite numbers")
        return vector

    def read_direction(name: str) -> Floats:
        vector = read_position(name)
        if not vector.any():
            raise create_damaged_file_error(root.file_path, _FORMAT_NAME, f"{name} is zero")
        return vector

    def read_cell_step(direction_name: str, size_name: str, is_reversed: bool) -> Floats:
        cell_size = dataset.read_number_attribute(size_name)
        if not cell_size:
            raise create_damaged_file_error(root.file_path, _FORMAT_NAME, f"{size_name} is zero")
        return read_direction(direction_name) * cell_size * (-1 if is_reversed else 1)

    axis_position = read_position("rotation_axis/position")
    source = read_direction("ray/direction") if is_parallel else read_position("source/position") - axis_position
    vectors = [source, read_position("detector/position") - axis_position]
    if ndim == 3:
        vectors.append(read_cell_step("detector/direction_y", "pixel_size_v", "top" in panel_origin))
    vectors.append(read_cell_step("detector/direction_x", "pixel_size_h", "right" in panel_origin))
    pose = np.array(vectors)
    if ndim == 3:
        rotation, _ = Rotation.align_vectors([[0, 0, 1]], [read_direction("rotation_axis/direction")])
        pose = rotation.apply(pose)
    pose[:, 1] *= -1  # CIL's y axis points down the image
    return ViewVectors.from_poses(to_image_axes(pose)[None], is_parallel)
