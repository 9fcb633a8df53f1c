"""The HDF5 layout that `Scan.save` writes."""

from dynrecon.io import hdf
from dynrecon.io.options import ScanOptions
from dynrecon.io.raw import RawScan
from dynrecon.utils import storage
from dynrecon.utils.decoder_errors import create_damaged_file_error

_FORMAT_NAME = "a dynrecon scan"


def matches_format(root: hdf.Group) -> bool:
    """Return whether dynrecon wrote the file. `read_scan` rejects any kind other than a scan."""
    with storage.open_file(root.file_path) as file:
        return storage.get_file_kind(file) is not None


def read_scan(root: hdf.Group, options: ScanOptions) -> RawScan:
    with storage.open_file(root.file_path) as file:
        settings = storage.read_settings(file, "scan")
    if not isinstance(settings, dict) or not isinstance(settings.get("geometry"), dict):
        raise create_damaged_file_error(root.file_path, _FORMAT_NAME, "its settings have no geometry")
    about = settings.get("about", {})
    if not isinstance(about, dict):
        raise create_damaged_file_error(root.file_path, _FORMAT_NAME, "its setting 'about' is not a JSON object")
    if not isinstance(about.get("notes", []), list):  # 0.1.0 stored any value
        about["notes"] = [about["notes"]]
    raw = RawScan(
        "dynrecon scan",
        hdf.create_frame_stack(root, "projections", None),
        angles=root.read_vector("angles"),
        angle_unit="radians",
        has_validated_angles=True,
        time_source="saved",
        times=root.read_vector("times"),
        time_unit=about.get("time_unit"),
        geometry=settings["geometry"],
        length_unit=about.get("length_unit"),
        about=about,
        has_line_integrals=True,
        weights=hdf.create_frame_stack(root, "weights", None) if root.has_link("weights") else None,
        exposure_arrays={name: root.read_vector(name) for name in ("exposure", "sweep") if root.has_link(name)},
    )
    for name, values in raw.exposure_arrays.items():
        if len(values) != len(raw.frames):
            cause = f"{name} has {len(values)} values for {len(raw.frames)} views"
            raise create_damaged_file_error(root.file_path, _FORMAT_NAME, cause)
    return raw
