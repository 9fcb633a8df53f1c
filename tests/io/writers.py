"""Writers of one small scan in third-party formats, implemented from the formats' specifications."""

import functools

import h5py
import numpy as np
import tifffile

import dynrecon as dr
from phantoms import box, ellipse

ANGLES_IN_DEGREES = np.arange(60) * 3.0
FLAT_INTENSITY = 30000.0
DARK_INTENSITY = 500.0
CIL_DATA_PATH = "entry1/tomo_entry/data/data"
_CELL_SIZE = 0.05


def create_static_phantom():
    """Return a static phantom without symmetries."""
    return ellipse((0, 0), (0.75, 0.6), 0.3) + box((-0.3, 0.2), (0.3, 0.2), 0.7, 0.4) + ellipse((0.3, -0.2), 0.15, 0.5)


@functools.cache
def compute_line_integrals(offset=0.0):
    """Return exact line integrals of shape (60, 4, 48), scaled differently in each row. `offset` is in cells."""
    geometry = dr.ParallelBeam(48, _CELL_SIZE, offset * _CELL_SIZE)
    scan = dr.simulate(
        create_static_phantom(), geometry, np.radians(ANGLES_IN_DEGREES), np.zeros(len(ANGLES_IN_DEGREES)), noise=0
    )
    row_scales = np.array([1, 0.9, 0.8, 0.7])
    return scan.projections[:, None] * row_scales[:, None]


def compute_open_beam():
    """Return each cell's count without a sample, excluding the dark."""
    return FLAT_INTENSITY * np.random.default_rng(0).uniform(0.9, 1.1, (4, 48))


def compute_counts(offset=0.0):
    """Return the detector counts that correspond to the line integrals."""
    return (compute_open_beam() * np.exp(-compute_line_integrals(offset)) + DARK_INTENSITY).round().astype(np.uint16)


def create_flats_and_darks():
    flat = (compute_open_beam() + DARK_INTENSITY).astype(np.float32)
    return np.tile(flat, (3, 1, 1)), np.full((2, 4, 48), DARK_INTENSITY, np.uint16)


def write_hdf5(path, datasets, **dataset_options):
    """Write `datasets`, which maps each path to an array, a link, (array, attributes), or None to omit it."""
    with h5py.File(path, "w") as file:
        for name, entry in datasets.items():
            value, attributes = entry if isinstance(entry, tuple) else (entry, {})
            if np.ndim(value) > 1:
                file.create_dataset(name, data=value, **dataset_options)
            elif value is not None:
                file[name] = value
            if attributes:
                file[name].attrs.update(attributes)
    return path


def write_exchange(path, extra_datasets=(), offset=0.0, dataset_options=(), **overrides):
    flats, darks = create_flats_and_darks()
    defaults = {
        "data": compute_counts(offset),
        "data_white": flats,
        "data_dark": darks,
        "theta": (ANGLES_IN_DEGREES, {"units": "deg"}),
    }
    datasets = {f"exchange/{name}": entry for name, entry in (defaults | overrides).items()}
    return write_hdf5(path, {"implements": "exchange"} | datasets | dict(extra_datasets), **dict(dataset_options))


def write_nxtomo(path, overrides=(), entry_path="entry"):
    flats, darks = create_flats_and_darks()
    defaults = {
        "definition": np.array([b"NXtomo"]),
        "instrument/detector/data": np.concatenate([darks, flats, compute_counts(), 0 * darks[:1], flats]),
        "instrument/detector/image_key": np.repeat([2.0, 1, 0, 3, 1], [2, 3, 60, 1, 3]),
        "sample/rotation_angle": (np.pad(ANGLES_IN_DEGREES, (5, 4), mode="edge"), {"units": np.bytes_("degree")}),
    }
    return write_hdf5(path, {f"{entry_path}/{name}": entry for name, entry in (defaults | dict(overrides)).items()})


def write_cil(path, projections, degrees, config_overrides=()):
    """Write a cone-beam scan with the source at y = -4, the detector at y = 2, and cells of size 0.1."""
    attributes = {
        "dim0": "angle",
        "dim1": "vertical",
        "dim2": "horizontal",
        "panel_origin": "top-left",
        "data_type": "AcquisitionData",
        "geometry": "cone",
        "pixel_size_h": 0.1,
        "pixel_size_v": 0.1,
    }
    config = {
        "source/position": [0, -4.0, 0],
        "detector/position": [0, 2, 0],
        "detector/direction_x": [1, 0, 0],
        "detector/direction_y": [0, 0, 1],
        "rotation_axis/position": [0, 0, 0],
        "rotation_axis/direction": [0, 0, 1],
        "angles": (degrees, {"angle_unit": "degree"}),
    }
    datasets = {f"entry1/tomo_entry/config/{name}": entry for name, entry in (config | dict(config_overrides)).items()}
    return write_hdf5(path, datasets | {CIL_DATA_PATH: (projections, attributes)})


def write_tiffs(directory):
    (directory / "radios").mkdir(parents=True)
    for index, frame in enumerate(compute_counts()):
        tifffile.imwrite(directory / "radios" / f"frame_{index}.tif", frame)
    for name, frames in zip(("flat", "dark"), create_flats_and_darks(), strict=True):
        tifffile.imwrite(directory / f"{name}_0001.tif", frames, photometric="minisblack")
    np.savetxt(directory / "angles.txt", ANGLES_IN_DEGREES, "%g")
    return directory


def assert_scan_matches(scan, expected_projections=None):
    """Assert that `scan` has the angles of the written scan and, by default, its line integrals."""
    if expected_projections is None:
        expected_projections = compute_line_integrals()
    np.testing.assert_allclose(scan.projections, expected_projections, atol=2e-4)
    np.testing.assert_allclose(scan.angles, np.radians(ANGLES_IN_DEGREES), atol=1e-6)
