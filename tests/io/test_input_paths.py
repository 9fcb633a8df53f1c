import h5py
import numpy as np

import dynrecon as dr
from dynrecon.utils.input_paths import expand_paths
from tests.io.writers import compute_counts, create_flats_and_darks, write_exchange, write_hdf5, write_tiffs


def get_resolved_inputs(scan):
    return {path.resolve() for path in expand_paths(scan.about["inputs"])}


def test_inputs_cover_every_file_of_tiff_directory(tmp_path):
    directory = write_tiffs(tmp_path / "run[1]")
    scan = dr.load_scan(directory)
    assert get_resolved_inputs(scan) == {path for path in directory.rglob("*") if path.is_file()}
    assert len(scan.about["inputs"]) == 4


def test_inputs_follow_external_links_and_virtual_sources(scan_path, tmp_path):
    (tmp_path / "raw").mkdir()
    write_hdf5(tmp_path / "raw" / "part.h5", {"data": compute_counts()})
    layout = h5py.VirtualLayout((60, 4, 48), "u2")
    layout[:] = h5py.VirtualSource("part.h5", "data", (60, 4, 48))
    with h5py.File(tmp_path / "raw" / "master.h5", "w") as file:
        file.create_virtual_dataset("entry/frames", layout)
    write_hdf5(tmp_path / "log.h5", {"load": [1, 2], "back": h5py.ExternalLink("scan.h5", "/")})
    links = {"log": h5py.ExternalLink("log.h5", "/"), "missing": h5py.ExternalLink("missing.h5", "/")}
    write_exchange(scan_path, links, data=h5py.ExternalLink("raw/master.h5", "entry/frames"))
    np.save(tmp_path / "darks.npy", create_flats_and_darks()[1])
    np.savetxt(tmp_path / "times.txt", np.arange(60))
    scan = dr.load_scan(scan_path, darks=tmp_path / "darks.npy", times=tmp_path / "times.txt")
    assert get_resolved_inputs(scan) == {path for path in tmp_path.rglob("*") if path.is_file()}
