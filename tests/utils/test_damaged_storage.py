"""A damaged result or checkpoint raises one `InputError`, and a bug in the code that reads an intact one does not."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import dynrecon as dr
from dynrecon.problem.units import Units
from dynrecon.utils import storage
from tests.helpers import run_reconstruction

RELEASED_RESULT_PATH = Path(__file__).parents[1] / "released" / "v1" / "result_fbp.h5"


@pytest.fixture(scope="module")
def intact_paths(scan, tmp_path_factory):
    directory = tmp_path_factory.mktemp("intact")
    paths = {"result": directory / "out.h5", "checkpoint": directory / "out.ckpt", "released": RELEASED_RESULT_PATH}
    run_reconstruction(scan, dr.FBP(), checkpoint=paths["checkpoint"]).save(paths["result"], times=[0])
    return paths


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:3000])


def corrupt_object_header(path):
    with h5py.File(path) as file:
        header_offset = h5py.h5o.get_info(file["history/step"].id).addr
    contents = bytearray(path.read_bytes())
    contents[header_offset] ^= 0xFF
    path.write_bytes(contents)


def delete_dataset(path):
    with h5py.File(path, "r+") as file:
        del file["history/step"]


def delete_settings(path):
    with h5py.File(path, "r+") as file:
        del file.attrs["settings"]


def truncate_settings(path):
    with h5py.File(path, "r+") as file:
        file.attrs["settings"] = file.attrs["settings"][:-5]


def rename_setting(path):
    path.write_bytes(path.read_bytes().replace(b'"history"', b'"histore"'))


def change_setting_type(path):
    with h5py.File(path, "r+") as file:
        file.attrs["settings"] = json.dumps(json.loads(file.attrs["settings"]) | {"history": 3})


@pytest.mark.parametrize("kind", ["result", "checkpoint", "released"])
@pytest.mark.parametrize(
    "damage_file",
    [
        truncate_file,
        corrupt_object_header,
        delete_dataset,
        delete_settings,
        truncate_settings,
        rename_setting,
        change_setting_type,
    ],
)
def test_damaged_file_raises_one_line_input_error(scan, intact_paths, tmp_path, kind, damage_file):
    path = Path(shutil.copyfile(intact_paths[kind], tmp_path / "file.h5"))
    damage_file(path)
    with pytest.raises(dr.InputError, match=r"\ACannot read .*file\.h5: it is damaged.*\Z"):
        run_reconstruction(scan, dr.FBP(), checkpoint=path) if kind == "checkpoint" else dr.load_result(path)


@pytest.mark.parametrize("error_type", [OSError, KeyError, ValueError, TypeError, RuntimeError])
def test_bug_while_reading_intact_result_keeps_its_type(intact_paths, monkeypatch, error_type):
    def raise_error(_):
        raise error_type("internal error")

    monkeypatch.setattr(Units, "from_dict", raise_error)
    with pytest.raises(error_type, match="internal error") as error_info:
        dr.load_result(intact_paths["result"])
    assert error_info.type is error_type


def test_checksums_distinguish_wrong_name_from_altered_array(tmp_path):
    path = tmp_path / "file.h5"
    arrays = {"scalar": np.array(2.0), "empty": np.zeros((0, 3)), "mask": np.eye(3, dtype=bool).T}
    storage.write_file(path, "result", {"unit": "µm"}, arrays | {"big-endian": np.arange(3, dtype=">f4")})
    with pytest.raises(KeyError), storage.open_file(path) as file:
        file["misspelt"]
    with h5py.File(path, "r+") as file:
        file["scalar"][()] = 3
    with pytest.raises(dr.InputError, match=r"'scalar'.*checksum"), storage.open_file(path) as file:
        file["misspelt"]
