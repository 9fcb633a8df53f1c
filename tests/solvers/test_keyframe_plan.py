"""The windows in which keyframes are solved."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from dynrecon.solvers.template.keyframe_plan import plan_windows


@given(st.integers(2, 300), st.integers(2, 32))
def test_windows_are_bounded_and_cover_every_link(keyframe_count, max_size):
    windows = plan_windows(keyframe_count, max_size)
    assert all(2 <= len(window) <= max_size for window, _ in windows)
    links = {link for _, kept in windows for link in itertools.pairwise(kept)}
    assert links == set(itertools.pairwise(range(keyframe_count)))
