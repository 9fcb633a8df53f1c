"""The files of a simulated in-situ compression test, as a beamline would save them. docs/tutorial.md uses them.

`python -m phantoms.rock_experiment DIRECTORY` writes them.
"""

from pathlib import Path
from typing import Annotated

import numpy as np
import tifffile
import typer

from phantoms.rock import PHOTON_COUNT, Rock

FIELD_OF_VIEW = 9.6  # mm
DURATION = 60.0  # s

_MAX_LOAD = 900.0  # N
_AXIS_OFFSET = 2  # detector columns. The air beside the rock is wider.
_REFERENCE_FRAME_COUNT = 10  # of flats, and of darks
_DARK_LEVEL = 100.0  # counts
_READ_NOISE = 3.0  # counts
_GAIN_DEVIATION = 0.03
_BEAM_FALLOFF = 0.3  # at the detector's first and last rows


def write_experiment(directory: Path, rock: Rock) -> None:
    """Write the projections of a 3D `rock`, flats, darks, a table of angles and times, and a log of the load."""
    rng = np.random.default_rng(rock.seed)
    line_integrals = np.roll(rock.compute_line_integrals(), _AXIS_OFFSET, axis=-1)
    detector_shape = line_integrals.shape[1:]
    beam_profile = 1 - _BEAM_FALLOFF * np.linspace(-1, 1, detector_shape[0])[:, None] ** 2
    open_beam = PHOTON_COUNT * beam_profile * rng.normal(1, _GAIN_DEVIATION, detector_shape)
    transmissions = {
        "projection": np.exp(-line_integrals),
        "flat": np.ones(_REFERENCE_FRAME_COUNT),
        "dark": np.zeros(_REFERENCE_FRAME_COUNT),
    }
    for frame_type, frames in transmissions.items():
        frame_directory = directory / f"{frame_type}s"
        frame_directory.mkdir(parents=True)
        for index, transmission in enumerate(frames):
            counts = rng.poisson(open_beam * transmission) + rng.normal(_DARK_LEVEL, _READ_NOISE, detector_shape)
            tifffile.imwrite(frame_directory / f"{frame_type}_{index:04}.tif", counts.round().astype(np.uint16))

    _write_table(directory / "angles.csv", {"angle (deg)": np.degrees(rock.angles), "time (s)": DURATION * rock.times})
    log_times = np.arange(DURATION + 1)
    _write_table(directory / "load.csv", {"time (s)": log_times, "load (N)": _MAX_LOAD * log_times / DURATION})


def _write_table(path: Path, columns: dict[str, np.ndarray]) -> None:
    np.savetxt(path, np.column_stack(list(columns.values())), "%.4f", ",", header=",".join(columns), comments="")


def simulate_experiment(
    directory: Annotated[Path, typer.Argument(help="The directory to create.")],
    size: Annotated[int, typer.Option(min=24, max=1024, help="The number of detector rows and columns.")] = 48,
) -> None:
    """Simulate the scan of a porous rock that is compressed by 12% during six turns."""
    try:
        directory.mkdir(parents=True)
    except OSError as error:
        raise typer.BadParameter(f"cannot create {directory}: {error.strerror}.") from error
    write_experiment(directory, Rock("squeeze", size, ndim=3))
    print(f"Wrote {directory}. The cell size is {FIELD_OF_VIEW / size:g} mm.")


if __name__ == "__main__":
    typer.run(simulate_experiment)
