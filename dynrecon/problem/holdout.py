"""Selection of held-out views, which are excluded from a fit and used to validate it."""

import copy
import math
from typing import NamedTuple

import numpy as np

from dynrecon.problem.problem import Problem
from dynrecon.scans.geometry import Floats

_VIEWS_PER_GROUP = 10  # one view of each group is held out
_MIN_HELD_OUT_COUNT = 3  # over all ranks
_MAX_HELD_OUT_COUNT = 64  # over all ranks


class HoldoutSplit(NamedTuple):
    """Two problems that differ only in `views`, which are disjoint."""

    training: Problem
    held_out: Problem


def select_held_out_views(times: Floats, view_indices: np.ndarray, seed: int, rank_count: int = 1) -> np.ndarray:
    """Return one random element of each group of `view_indices` that are consecutive in time, sorted.

    The first and last views are never selected. The result is empty if there are too few views.
    """
    candidate_indices = view_indices[np.argsort(times[view_indices], kind="stable")][1:-1]
    group_count = min(len(candidate_indices) // _VIEWS_PER_GROUP, math.ceil(_MAX_HELD_OUT_COUNT / rank_count))
    if group_count < max(1, _MIN_HELD_OUT_COUNT // rank_count):
        return view_indices[:0]
    generator = np.random.default_rng([seed, 2])
    return np.sort([generator.choice(group[1:-1]) for group in np.array_split(candidate_indices, group_count)])


def split_problem(problem: Problem) -> HoldoutSplit | None:
    """Hold out measured views, never those of a prior. Return None if any rank has too few views."""
    held_out_indices = select_held_out_views(problem.times, problem.measured_views, problem.seed, problem.ranks.size)
    if not all(problem.ranks.all_gather(len(held_out_indices))):
        return None
    training_indices = np.setdiff1d(problem.views, held_out_indices)
    return HoldoutSplit(copy.replace(problem, views=training_indices), copy.replace(problem, views=held_out_indices))
