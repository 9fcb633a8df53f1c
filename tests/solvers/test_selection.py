"""The selection among a template's fits."""

import numpy as np
import pytest

from dynrecon.solvers.template.selection import KEYFRAMES, Effects, select_fits


@pytest.mark.parametrize(
    ("keyframe_error", "change", "expected"), [(0.97, 0.0, "motion"), (0.97, 0.05, KEYFRAMES), (0.8, 0.0, KEYFRAMES)]
)
def test_keyframes_need_a_margin_over_a_template_without_change(keyframe_error, change, expected):
    residuals = np.random.default_rng(0).standard_normal(10_000)
    names = select_fits(
        {"motion": residuals, KEYFRAMES: keyframe_error * residuals}, {"motion": Effects(3, False, change)}
    )
    assert names[0] == expected
