"""Closed-form scans of discs, as noisy detector counts."""

import numpy as np

import dynrecon as dr
from tests.io.writers import write_hdf5

DEGREES = np.arange(120) * 1.5
CELL_COUNT = 96
CELL_SIZE = 2 / CELL_COUNT
DARK = 100
PHOTON_COUNT = 20000
DISCS = [(0, 0, 0.75, 0.8), (0.3, 0.25, 0.2, 1.0), (-0.35, -0.1, 0.15, -0.6), (0.1, -0.45, 0.1, 1.5)]
RAY_POSITIONS = ((np.arange(4 * CELL_COUNT) + 0.5) / 4 - CELL_COUNT / 2) * CELL_SIZE


def project_discs(discs=DISCS, degrees=DEGREES):
    """Return (views, 1, cells) line integrals of (x, y, radius, attenuation), each a number or one for each view."""
    angles = np.radians(degrees)[:, None]
    integrals = np.zeros((len(angles), len(RAY_POSITIONS)))
    for disc in discs:
        x, y, radius, attenuation = (np.reshape(parameter, (-1, 1)) for parameter in disc)
        distances = RAY_POSITIONS - x * np.cos(angles) - y * np.sin(angles)
        integrals += 2 * attenuation * np.sqrt((radius**2 - distances**2).clip(0))
    return integrals.reshape(len(angles), 1, CELL_COUNT, 4).mean(3)


def simulate_detector(integrals, photon_count=PHOTON_COUNT, flat_count=10, seed=0):
    """Return the Data Exchange datasets of Poisson counts, with the cells' gains within 5%."""
    generator = np.random.default_rng(seed)
    open_beam = photon_count * generator.uniform(0.95, 1.05, integrals.shape[1:])

    def read_out(intensities):
        counts = generator.poisson(intensities) + generator.normal(DARK, 2, intensities.shape)
        return counts.round().clip(0, 65535).astype(np.uint16)

    flats = np.tile(open_beam, (flat_count, 1, 1))
    return {
        "data": read_out(open_beam * np.exp(-integrals)),
        "data_white": read_out(flats),
        "data_dark": read_out(0 * flats),
    }


def load_datasets(path, datasets, degrees=DEGREES, **options):
    datasets = datasets | {"theta": (degrees, {"units": "deg"})}
    write_hdf5(path, {f"exchange/{name}": entry for name, entry in datasets.items()})
    defaults = {"cell_size": CELL_SIZE, "detector_offset": 0, "time_step": 1, "align": "off"}
    return dr.load_scan(path, **defaults | options)


def get_weights(scan):
    """Return (views, rows, cells) weights."""
    weights = np.ones(scan.projections.shape) if scan.weights is None else np.asarray(scan.weights)
    return weights.reshape(len(scan), -1, weights.shape[-1])


def compute_errors(scan, integrals):
    """Return the (views, rows, cells) errors of the rays that have weight, and 0 for the others."""
    return (np.reshape(scan.projections, integrals.shape) - integrals) * (get_weights(scan) > 0)


def find_notes(scan, keyword):
    return [note for note in scan.about["notes"] if keyword in note.lower()]
