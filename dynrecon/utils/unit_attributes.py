"""The unit attributes of the datasets in a result file."""

from collections.abc import Mapping
from typing import Any

import h5py


def write_unit_attributes(file: h5py.File, about: Mapping[str, Any]) -> None:
    """Write the units named in `about`. A missing unit is written as "length" or "time"."""
    # h5py rejects np.str_.
    length_unit = str(about.get("length_unit") or "length")
    time_unit = str(about.get("time_unit") or "time")
    dataset_units = {
        "image": f"1/{length_unit}",
        "velocity": f"{length_unit}/{time_unit}",
        "times": time_unit,
        "scan_times": time_unit,
    }
    for name, unit in dataset_units.items():
        file[name].attrs["units"] = unit
    for name in "image", "velocity":
        file[name].attrs["pixel_size_units"] = length_unit
