"""The keyframes' times, the windows in which they are solved, and the views of each step."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from dynrecon.models.keyframe_model import locate_times
from dynrecon.problem.problem import Problem
from dynrecon.scans.geometry import Floats
from dynrecon.solvers.template.level_setup import LevelSetup

_MIN_VIEW_COUNT = 6  # of a keyframe
_MIN_STEP_VIEW_COUNT = 4  # at each time, for a scan in steps
_DETAILS_PER_VIEW = 20  # a finer image needs more views
_MAX_ANGLE_GAP = math.pi / 4  # among a keyframe's directions
_MAX_FRAMES_PER_KEYFRAME = 3
_VIEWS_PER_STEP = 32  # of a keyframe
_STEP_RATIO = 2
_MIN_STEP_COUNT = 12
_MAX_STEP_COUNT = 250  # at an effort of 1
_MAX_OVERLAP = 4  # keyframes, between two windows


class KeyframeBatches(NamedTuple):
    """A frame is a keyframe that is carried to the mean time of some of its views."""

    keyframe_indices: list[int]  # (frames,)
    links: np.ndarray  # (frames,): the link that carries each frame
    fractions: Floats  # (frames,): of that link, from the frame to its keyframe
    views: np.ndarray  # (steps, frames, views), as indices into `problem.views`
    weights: Floats  # like `views`: they sum to about 1 for each keyframe


def _find_max_gap(angles: Floats) -> float:
    directions = np.sort(angles % math.pi)
    return float(np.diff(directions, append=directions[0] + math.pi).max())


def plan_keyframe_times(problem: Problem, keyframe_count: int | None) -> Floats:
    """Return the mean times of groups of views. By default, a group is a step, or sees all sides."""
    times, starts = np.unique(np.sort(problem.times), return_index=True)
    if keyframe_count is None and len(problem.times) >= _MIN_STEP_VIEW_COUNT * len(times):
        keyframe_count = len(times)  # the sample may do anything between two steps
    if keyframe_count is None:
        angles = problem.angles[np.argsort(problem.times, kind="stable")]
        min_view_count = max(_MIN_VIEW_COUNT, problem.resolution / _DETAILS_PER_VIEW)
        keyframe_count = 0
        start = 0
        for stop in [*starts[1:], len(angles)]:
            if stop - start >= min_view_count and _find_max_gap(angles[start:stop]) <= _MAX_ANGLE_GAP:
                keyframe_count += 1
                start = stop
    return np.array([group.mean() for group in np.array_split(times, np.clip(keyframe_count, 1, len(times)))])


def count_keyframe_steps(setup: LevelSetup) -> int:
    """Return the last level's steps. Keyframes need more, since a step passes data only to their neighbours."""
    return min(
        _STEP_RATIO * setup.plan.step_count, max(_MIN_STEP_COUNT, math.ceil(_MAX_STEP_COUNT * setup.problem.effort))
    )


def plan_windows(keyframe_count: int, max_size: int) -> list[tuple[range, range]]:
    """Return overlapping windows of at most `max_size` keyframes, each with the part of it whose result is kept."""
    overlap = min(_MAX_OVERLAP, math.ceil(max_size / 3))
    window_count = math.ceil((keyframe_count - overlap) / (max_size - overlap)) if keyframe_count > max_size else 1
    starts = np.linspace(0, keyframe_count - overlap, window_count + 1).round().astype(int).tolist()
    return [
        (range(start, stop + overlap), range(start + (overlap // 2 if start else 0), stop + overlap))
        for start, stop in itertools.pairwise(starts)
    ]


def plan_keyframe_batches(
    problem: Problem, keyframe_times: Floats, window: range, is_used: np.ndarray, random: np.random.Generator
) -> KeyframeBatches:
    """Give each step some views of every frame. `is_used` is (steps, views), and says which views a step may take."""
    all_times = np.unique(problem.times)
    owners = np.searchsorted((keyframe_times[1:] + keyframe_times[:-1]) / 2, all_times)
    keyframe_indices = []
    time_groups = []
    for index in window:
        own_times = all_times[owners == index]
        groups = np.array_split(own_times, min(len(own_times), _MAX_FRAMES_PER_KEYFRAME)) if len(own_times) else []
        time_groups += groups or [keyframe_times[[index]]]
        keyframe_indices += [index - window.start] * max(1, len(groups))
    links, fractions = locate_times(keyframe_times[window], np.array([group.mean() for group in time_groups]))

    by_angle = np.argsort(problem.angles[problem.views] % math.pi, kind="stable")
    members = [by_angle[np.isin(problem.times[problem.views[by_angle]], group)] for group in time_groups]
    max_size = math.ceil(_VIEWS_PER_STEP * len(window) / len(members) / problem.ranks.size)
    size = int(np.clip(max(map(len, members)), 1, max_size))
    views = np.zeros((len(is_used), len(members), size), int)
    weights = np.zeros(views.shape)
    for frame, indices in enumerate(members):
        if count := min(len(indices), size):
            strata = np.arange(count) + random.random((len(is_used), 1))
            views[:, frame, :count] = indices[(strata * len(indices) / count).astype(int)]
            weights[:, frame, :count] = len(indices) / count
    weights *= np.take_along_axis(is_used, views.reshape(len(views), -1), 1).reshape(views.shape)
    weights *= len(keyframe_times) / is_used.sum(1)[:, None, None]
    return KeyframeBatches(keyframe_indices, links, keyframe_indices - links - fractions, views, weights)
