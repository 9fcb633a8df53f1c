import copy

import h5py
import numpy as np
import pytest
import torch

import dynrecon as dr
import phantoms
from tests.helpers import VOLUME, run_reconstruction
from tests.io.writers import ANGLES_IN_DEGREES, compute_line_integrals

FAN_BEAM = dr.FanBeam(8, 0.4, 3.0, 2.0)
VALID_ARGUMENTS = {
    "projections": np.ones((5, 8)),
    "angles": np.arange(5.0),
    "times": np.arange(5.0),
    "geometry": FAN_BEAM,
}


def create_array_with_value(shape, value):
    """Return an array of ones, with `value` at index 3 of its first axis."""
    array = np.ones(shape)
    array[3] = value
    return array


class FailingRepresentation:
    def start(self, problem):
        raise AssertionError("start must not be called for invalid arguments")


@pytest.mark.parametrize(
    ("overrides", "message_pattern"),
    [
        ({"projections": np.ones((8, 5))}, r"shape \(8, 5\).*\(views, 8\)"),
        ({"projections": np.ones(8)}, "shape"),
        ({"projections": np.ones((5, 1, 8))}, "shape"),
        ({"projections": np.ones((6, 8))}, "6 views.*5 angles"),
        ({"projections": np.ones((0, 8)), "angles": [], "times": []}, "empty"),
        ({"projections": create_array_with_value((5, 8), np.nan)}, "NaN.*view 3"),
        ({"projections": create_array_with_value((5, 8), -np.inf)}, "infinite.*view 3"),
        ({"projections": np.ones((5, 8), complex)}, "real numbers"),
        ({"projections": [[1, 2], [3]]}, "rectangular"),
        ({"projections": "scan.h5"}, "real numbers"),
        ({"projections": np.ma.ones((5, 8))}, "masked"),
        ({"times": np.arange(4)}, "5 angles but 4 times"),
        ({"times": create_array_with_value(5, np.inf)}, "times.*index 3"),
        ({"angles": create_array_with_value(5, np.nan)}, "angles.*NaN"),
        ({"angles": np.ones((5, 2))}, "one-dimensional"),
        ({"geometry": "fan"}, "geometry must be"),
        ({"weights": np.ones(5)}, "weights have shape"),
        ({"weights": create_array_with_value((5, 8), -1)}, "negative"),
        ({"weights": create_array_with_value((5, 8), np.nan)}, "weights contain NaN"),
        ({"weights": np.zeros((5, 8))}, "empty"),
    ],
)
def test_invalid_scan_raises_input_error(overrides, message_pattern):
    with pytest.raises(dr.InputError, match=message_pattern):
        dr.Scan(**VALID_ARGUMENTS | overrides)


@pytest.mark.parametrize(
    ("call_with_invalid_argument", "message_pattern"),
    [
        (lambda: dr.FanBeam((4, 4), 1, 3, 2), "ConeBeam"),
        (lambda: dr.ConeBeam(4, 1, 3, 2), "FanBeam"),
        (lambda: dr.FanBeam(4, 1, 0, 2), "source_origin"),
        (lambda: dr.FanBeam(4, 1, 3, -2), "origin_detector"),
        (lambda: dr.ParallelBeam(0, 1), "cells"),
        (lambda: dr.ParallelBeam(4.5, 1), "integer"),
        (lambda: dr.ParallelBeam(4, np.nan), "cell_size"),
        (lambda: dr.ParallelBeam(4, 1, np.inf), "detector_offset"),
        (lambda: dr.Volume(64, 1), "shape"),
        (lambda: dr.Volume((4, 4), -1), "pixel_size"),
        (lambda: dr.Objective(alpha=-1), "alpha"),
        (lambda: dr.NeuralField(layer="tanh"), "'trident'"),
        (lambda: dr.NeuralField(width=0), "width"),
        (lambda: dr.Grid(frames=0), "frames"),
        (lambda: dr.Projector(FAN_BEAM, [], VOLUME), "empty"),
        (lambda: dr.Projector(FAN_BEAM, [0], dr.Volume((8, 8), 1)), "source is inside"),
        (lambda: dr.simulate(phantoms.moving_balls(), FAN_BEAM, [0], [0]), "3D"),
        (lambda: dr.simulate(phantoms.two_squares(), FAN_BEAM, "spiral", [0]), "'golden'"),
        (lambda: dr.reconstruct("scan.h5"), "load_scan"),
        (lambda: dr.reconstruct(dr.Scan(**VALID_ARGUMENTS), dr.NeuralField), "instance"),
        (lambda: dr.reconstruct(dr.Scan(**VALID_ARGUMENTS | {"projections": -np.ones((5, 8))})), "-log"),
    ],
)
def test_invalid_argument_raises_input_error(call_with_invalid_argument, message_pattern):
    with pytest.raises(dr.InputError, match=message_pattern):
        call_with_invalid_argument()


@pytest.mark.parametrize(
    ("options", "message_pattern"),
    [
        ({"volume": dr.Volume((8, 8), 1.0)}, "source is inside the volume"),
        ({"volume": dr.Volume((8, 8, 8), 0.1)}, "volume is 3D"),
        ({"volume": (8, 8)}, "a Volume"),
        ({"effort": 0}, "effort"),
        ({"seed": -1}, "seed"),
        ({"device": "gpu"}, "device"),
        ({"device": "cuda:99"}, "device"),
        ({"callbacks": print}, "list"),
        ({"checkpoint": "no/such/directory/run.ckpt"}, "does not exist"),
    ],
)
def test_invalid_option_is_rejected_before_solver_starts(options, message_pattern):
    with pytest.raises(dr.InputError, match=message_pattern):
        dr.reconstruct(dr.Scan(**VALID_ARGUMENTS), FailingRepresentation(), **options)


def test_result_is_independent_of_array_type(scan, tmp_path):
    projections = np.round(scan.projections * 1000)

    def reconstruct_image(values):
        return run_reconstruction(copy.replace(scan, projections=values), dr.NeuralField(steps=5)).image([0.5])

    expected = reconstruct_image(projections)
    with h5py.File(tmp_path / "raw.h5", "w") as file:
        dataset = file.create_dataset("data", data=projections)
        negative_stride = projections[::-1].copy()[::-1]
        big_endian = projections.astype(">i2")
        for variant in big_endian, negative_stride, projections.tolist(), torch.tensor(projections), dataset:
            np.testing.assert_array_equal(reconstruct_image(variant), expected)


def test_result_is_independent_of_strides_dtype_and_byte_order():
    projections = np.round(compute_line_integrals()[:, 0] * 1000)
    angles = np.radians(ANGLES_IN_DEGREES)

    def reconstruct_image(values, view_angles):
        scan = dr.Scan(values, view_angles, np.zeros(60, ">i2"), dr.ParallelBeam(48, 0.05, "auto"), values >= 0)
        return run_reconstruction(scan, dr.Grid(motion=False, iterations=5)).image([0])

    expected = reconstruct_image(projections, angles)
    negative_stride = np.flip(np.flip(projections).copy())
    strided = np.repeat(projections, 2, axis=1)[:, ::2]
    read_only = projections.copy()
    read_only.flags.writeable = False
    for variant in negative_stride, strided, projections.astype(">f4"), projections.astype(np.uint16), read_only:
        np.testing.assert_array_equal(reconstruct_image(variant, angles.astype(">f8")), expected)
