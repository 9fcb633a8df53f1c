import numpy as np
import pytest

import dynrecon as dr
from dynrecon.io.angle_units import resolve_angle_unit
from dynrecon.io.raw import RawScan
from dynrecon.io.stack import FrameStack

DEGREES = [
    np.arange(180.0),
    np.arange(72) * 5.0,
    np.arange(515) * 0.6993,
    np.linspace(-90, 90, 1801),
    np.linspace(0, 720, 200),
]
RADIANS = [*map(np.radians, DEGREES), np.linspace(0, 10 * np.pi, 500), np.radians(np.arange(120) * 137.508)]
CASES = [(angles, "degrees") for angles in DEGREES] + [(angles, "radians") for angles in RADIANS]


def resolve_unit(angles, stated_unit=None, default_unit=None, user_unit=None):
    frames = FrameStack.from_array("frames", np.ones((len(angles), 2)))
    return resolve_angle_unit(angles, RawScan("test", frames, angles, stated_unit, default_unit), user_unit)


@pytest.mark.parametrize(("angles", "expected"), CASES)
def test_missing_or_correct_unit_is_resolved(angles, expected):
    assert resolve_unit(angles) == expected
    assert resolve_unit(angles, default_unit="degrees") == expected
    assert resolve_unit(angles, stated_unit=expected) == expected


@pytest.mark.parametrize(("angles", "unit"), CASES)
def test_wrong_stated_unit_is_rejected_unless_user_sets_it(angles, unit):
    wrong_unit = "degrees" if unit == "radians" else "radians"
    with pytest.raises(dr.InputError, match=f"look like {unit}.*--angle-unit"):
        resolve_unit(angles, stated_unit=wrong_unit)
    assert resolve_unit(angles, stated_unit=wrong_unit, user_unit=wrong_unit) == wrong_unit


def test_constant_angles_are_rejected():
    with pytest.raises(dr.InputError, match="All 90 angles are 0"):
        resolve_unit(np.zeros(90), "degrees")
