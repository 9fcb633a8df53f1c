"""Each scanner's geometry, from simulated scans of a chiral sample in the conventions of its public reader."""

import functools
import operator

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation

import dynrecon as dr
from dynrecon.io.formats import lab_scanners
from dynrecon.io.options import ScanOptions
from phantoms import blob
from tests.io import lab_writers as writers
from tests.io.lab_writers import CELL_SIZE, VOXEL_SIZE

SHAPE = (36, 40)
VIEW_COUNT = 40
DEGREES = np.arange(VIEW_COUNT) * 360 / VIEW_COUNT
BLOB_CENTRES = np.array([(3.5, 0.5, -2), (-1, 3, -0.5), (-2.5, -2.5, 0.3), (1.5, -1, 2.4)])  # mm
BLOB_VALUES = np.array([0.8, 0.64, 0.5, 0.38])


def create_phantom(centres):
    blobs = (blob(centre, 0.7, value) for centre, value in zip(centres, BLOB_VALUES, strict=True))
    return functools.reduce(operator.add, blobs)


simulate_counts = functools.partial(writers.simulate_counts, create_phantom(BLOB_CENTRES), SHAPE)


def write_nikon(directory):
    """CIL's NikonDataReader."""
    counts = simulate_counts(180 - 25 - DEGREES, "top-right", detector=(-0.6, 1.2), axis_x=-0.5)
    return writers.write_nikon(
        directory, counts, InitialAngle=25, DetectorOffsetX=0.6, DetectorOffsetY=1.2, ObjectOffsetX=0.5
    )


def write_rolled_nikon(directory):
    roll = -np.arctan2(1.8 - 0.2, SHAPE[0] * CELL_SIZE)
    counts = simulate_counts(180 - DEGREES, "top-right", axis_x=-0.5, axis=(np.sin(roll), 0, np.cos(roll)))
    return writers.write_nikon(directory, counts, CentreOfRotationTop=1.8, CentreOfRotationBottom=0.2)


def write_waygate(directory):
    """The orbit of CIL's Waygate reader, with the offsets of tomviz's."""
    counts = simulate_counts(-DEGREES, "top-left", detector=(1.5 * CELL_SIZE, 2 * CELL_SIZE))
    return writers.write_waygate(directory, counts, CalibValue=-1.5, cy=(SHAPE[0] - 1) / 2 + 2)


def write_bruker(directory):
    """TIGRE's BrukerDataLoader, whose scanner turns anticlockwise."""
    counts = simulate_counts(-DEGREES, detector=(CELL_SIZE, 2 * CELL_SIZE))
    return writers.write_bruker(directory, counts, settings={"Optical Axis (line)": SHAPE[0] // 2 + 2})


def write_tescan(directory):
    """The orbit of CIL's Tescan reader, with the vertical centre of CTrex's."""
    counts = simulate_counts([*DEGREES, 360], "top-left", detector=(CELL_SIZE, 2 * CELL_SIZE))
    return writers.write_tescan(directory, counts, parameters={"VC": SHAPE[0] / 2 + 2})


def write_zeiss(directory):
    """CIL's ZEISSDataReader, with the centre shift of mbirtorch's. The shifts undo the detector's displacement."""
    shifts = np.random.default_rng(0).uniform(-2, 2, (VIEW_COUNT, 2))
    counts = simulate_counts(DEGREES - 180, detector=(shifts + np.array([1.5, 0])) * CELL_SIZE)
    streams = {"Alignment/X-Shifts": shifts[:, 0], "Alignment/Y-Shifts": shifts[:, 1], "ReconSettings/CenterShift": 1.5}
    return writers.write_zeiss(directory, counts, streams=streams)


def locate_blobs(image, voxel_size):
    """Return the (x, y, z) of the four blobs, in order of decreasing mass."""
    labels, count = ndimage.label(image > 0.12)
    assert count == len(BLOB_CENTRES)
    indices = np.arange(1, count + 1)
    masses = ndimage.sum_labels(image, labels, indices)
    positions = np.array(ndimage.center_of_mass(image, labels, indices))[:, ::-1] * (1, -1, 1) * voxel_size
    return positions[np.argsort(-masses)]


def compute_misalignment(positions):
    """Return the largest distance to the true centres in voxels, after the best rigid motion without reflection."""
    actual = positions - positions.mean(0)
    expected = BLOB_CENTRES - BLOB_CENTRES.mean(0)
    rotation, _ = Rotation.align_vectors(expected, actual)
    return np.linalg.norm(rotation.apply(actual) - expected, axis=1).max() / VOXEL_SIZE


@pytest.mark.parametrize(
    "write_scan", [write_nikon, write_rolled_nikon, write_waygate, write_bruker, write_tescan, write_zeiss]
)
def test_reconstruction_is_sharp_to_scale_and_unmirrored(write_scan, tmp_path):
    write_scan(tmp_path)
    scan = dr.load_scan(tmp_path, static=True)
    result = dr.reconstruct(scan, dr.FBP())
    image = result.image([0])[0]
    positions = locate_blobs(image, result.volume.pixel_size)

    assert scan.about["length_unit"] == "mm"
    assert image.max() == pytest.approx(BLOB_VALUES[0], rel=0.2)
    assert compute_misalignment(positions) < 0.2
    assert compute_misalignment(positions * (1, 1, -1)) > 3


@pytest.mark.parametrize(
    ("write_scan", "expected_column", "expected_row", "expected_tilt"),
    [
        (write_nikon, 19.5 + (1.0 - 0.6) / CELL_SIZE, 17.5 + 1.2 / CELL_SIZE, None),
        (write_rolled_nikon, 19.5 + 1.0 / CELL_SIZE, None, np.degrees(np.arctan2(-1.6, 36 * CELL_SIZE))),
        (write_waygate, 18, 15.5, None),
        (write_bruker, None, 15.5, None),
        (write_tescan, None, 15.5, None),
        (write_zeiss, 18, None, None),
    ],
)
def test_calibration_is_taken_from_the_file(write_scan, expected_column, expected_row, expected_tilt, tmp_path):
    path = write_scan(tmp_path)
    raw = lab_scanners.find_reader(path)(path, ScanOptions())
    actual = (raw.geometry.get("axis_column"), raw.centre_row, raw.axis_tilt)
    assert actual == pytest.approx((expected_column, expected_row, expected_tilt))


def test_nikon_laminography_has_the_rays_of_the_tilted_axis(tmp_path):
    tilt = np.radians(30)
    counts = simulate_counts(180 - DEGREES, "top-right", (-0.6, 1.2), axis_x=-0.5, axis=(0, np.sin(tilt), np.cos(tilt)))
    settings = {"ObjectTilt": 30, "ObjectOffsetX": 0.5, "DetectorOffsetX": 0.6, "DetectorOffsetY": 1.2}
    scan = dr.load_scan(writers.write_nikon(tmp_path, counts, **settings), keep_drift=True)

    half_turn_about_x = (1, -1, -1)  # dynrecon's slices follow the rows, which go down in CIL's frame
    phantom = create_phantom(BLOB_CENTRES * half_turn_about_x)
    expected = dr.simulate(phantom, scan.geometry, scan.angles, scan.times, noise=0, rays_per_cell=1)
    np.testing.assert_allclose(scan.projections, expected.projections, atol=1e-3)
