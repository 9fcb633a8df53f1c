"""Conversion, validation and storage of `Scan.about`."""

import copy
import datetime
import json
import math
import re
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

import dynrecon as dr
from tests.helpers import run_reconstruction

# key: (value, expected stored value)
CONVERSIONS = {
    "float32": (np.float32(0.5), 0.5),
    "longdouble": (np.array([0.5], np.longdouble), [0.5]),
    "int64": (np.int64(3), 3),
    "uint64": (np.uint64(2**64 - 1), 2**64 - 1),
    "bool": (np.True_, True),
    "none": (None, None),
    "nan": (np.float32("nan"), math.nan),
    "infinity": (-math.inf, -math.inf),
    "exact numbers": ((Decimal("0.5"), Fraction(1, 4), range(2)), [0.5, 0.25, [0, 1]]),
    "0D array": (np.array(2, np.int16), 2),
    "2D array": (np.eye(2, dtype=np.float32), [[1.0, 0.0], [0.0, 1.0]]),
    "masked array": (np.ma.array([1, 2], mask=[False, True]), [1, None]),
    "tensor": (torch.ones(2, requires_grad=True), [1.0, 1.0]),
    "bytes": (np.array(["µm".encode()]), ["µm"]),
    "length_unit": (np.bytes_(b"mm"), "mm"),
    "time_unit": (np.str_("s"), "s"),
    "path": (Path("scan.h5"), "scan.h5"),
    "notes": ("Second attempt.", ["Second attempt."]),
    "date": (datetime.datetime(2024, 1, 2, 3, 4), "2024-01-02T03:04:00"),
    "datetime64": (np.array(["2024-01-02"], "datetime64[ns]"), ["2024-01-02T00:00:00.000000000"]),
    "enum": (dr.StopReason.CALLBACK, dr.StopReason.CALLBACK.value),
    "keys": ({np.int64(1): 0, 2.5: 1, None: 2, Path("a"): 3}, {"1": 0, "2.5": 1, "null": 2, "a": 3}),
    "nested": ({"steps": [{"load": (np.float16(2), np.False_)}]}, {"steps": [{"load": [2.0, False]}]}),
}
ABOUT = {key: value for key, (value, _) in CONVERSIONS.items()}
EXPECTED_ABOUT = {key: expected for key, (_, expected) in CONVERSIONS.items()}


def assert_is_expected_about(actual):
    assert repr(actual) == repr(EXPECTED_ABOUT)  # unlike ==, this compares types, and NaN equals NaN


def test_about_is_converted_and_stored_in_scan_file(scan, tmp_path):
    scan = copy.replace(scan, about=ABOUT)
    assert_is_expected_about(scan.about)
    scan.save(tmp_path / "scan.h5")
    with h5py.File(tmp_path / "scan.h5") as file:
        assert_is_expected_about(json.loads(file.attrs["settings"])["about"])
    assert dr.load_scan(tmp_path / "scan.h5").about["length_unit"] == "mm"


def test_load_scan_restores_saved_entries_and_notes(scan, tmp_path):
    copy.replace(scan, about=ABOUT).save(tmp_path / "first.h5")
    first_scan = dr.load_scan(tmp_path / "first.h5")
    first_scan.save(tmp_path / "second.h5")
    about = dr.load_scan(tmp_path / "second.h5").about
    assert about["path"] == str(tmp_path / "second.h5")
    assert [load["path"] for load in about["previous_loads"]] == ["scan.h5", str(tmp_path / "first.h5")]
    assert_is_expected_about({key: about[key] for key in ABOUT} | {"path": "scan.h5"})


def test_about_is_stored_in_result_file(scan, tmp_path):
    run_reconstruction(copy.replace(scan, about=ABOUT), dr.FBP()).save(tmp_path / "out.h5", times=[0])
    assert_is_expected_about(dr.load_result(tmp_path / "out.h5").settings["scan"])


def test_entry_added_after_construction_is_converted_on_save(scan, tmp_path):
    scan = copy.replace(scan, about={})
    scan.about["gain"] = np.float32(0.5)
    run_reconstruction(scan, dr.FBP()).save(tmp_path / "out.h5", times=[0])
    assert dr.load_result(tmp_path / "out.h5").settings["scan"] == {"gain": 0.5}


def test_about_is_copied(scan):
    about = {"loads": [1]}
    scan = copy.replace(scan, about=about)
    about["loads"].append(object())
    assert scan.about == {"loads": [1]}


@pytest.mark.parametrize(
    ("about", "expected_message"),
    [
        ({"stage": object()}, "about['stage'] cannot be stored: its type is object"),
        ({"stage": {"steps": [0, {1}]}}, "about['stage']['steps'][1] cannot be stored: its type is set"),
        ({"index": 1j}, "about['index'] cannot be stored: its type is complex"),
        ({"index": np.ones(2, np.clongdouble)}, "about['index'][0] cannot be stored: its type is clongdouble"),
        ({"delay": np.ones(2, "timedelta64[ns]")}, "about['delay'][0] cannot be stored: its type is timedelta64"),
        ({"log": np.zeros(1, [("load", float)])}, "about['log'][0] cannot be stored: its type is void"),
        ({"header": b"\xff"}, "about['header'] cannot be stored: its bytes are not UTF-8"),
        ({(0, 1): "cell"}, "The key (0, 1) of about cannot be stored"),
        ({1: "a", "1": "b"}, "two of its keys convert to '1'"),
        ({"length_unit": 0.001}, "about['length_unit'] must be a printable string"),
        ({"time_unit": "s\0"}, "about['time_unit'] must be a printable string"),
        ({"path": 3}, "about['path'] must be a string or a path"),
        ({"notes": 3}, "about['notes'] must be a string or a list"),
        ("my sample", "about must be a dict"),
    ],
)
def test_unsupported_entry_is_named_at_construction(scan, about, expected_message):
    with pytest.raises(dr.InputError, match=re.escape(expected_message)):
        copy.replace(scan, about=about)


def test_circular_reference_is_rejected(scan):
    steps = []
    steps.append(steps)
    with pytest.raises(dr.InputError, match=r"about\['steps'\].*contains itself"):
        copy.replace(scan, about={"steps": steps})
