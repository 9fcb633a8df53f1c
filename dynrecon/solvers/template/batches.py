"""The views of each step. Views that are close in time form a group, which shares one warped frame."""

import math
from typing import NamedTuple

import numpy as np

from dynrecon.scans.geometry import Floats

_MIN_GROUP_COUNT = 8  # in a step, so that it sees the sample from all sides
_GROUP_LIMIT_RANGE = (28, 48)  # in a step; fast motion has many bins, and needs more
_BINS_PER_GROUP = 8


class Batches(NamedTuple):
    views: np.ndarray  # (steps, groups, views)
    weights: Floats  # like `views`: they sum to 1 in each step, and are 0 where a group is padded


def _form_groups(bins: np.ndarray, group_size: int) -> np.ndarray:
    """Return (groups, group_size) indices into `bins`, padded with -1. A group's members share one bin."""
    groups = []
    for members in np.split(np.arange(len(bins)), np.flatnonzero(np.diff(bins)) + 1):
        group_count = math.ceil(len(members) / group_size)
        padded = np.full(group_count * group_size, -1)
        padded[: len(members)] = members
        groups.append(padded.reshape(group_size, group_count).T)
    return np.concatenate(groups)


def _assign_bins(times: Floats, bin_count: int) -> np.ndarray:
    return np.minimum(times * bin_count, bin_count - 1).astype(int)


def plan_batches(
    times: Floats, angles: Floats, bin_count: int, view_count: int, time_radii: Floats, random: np.random.Generator
) -> Batches:
    """Return indices into `times` for each step, with about `view_count` views in each.

    Step i takes only times within `time_radii[i]` of 0.5. Its groups are spread over the angles, and each is the least
    used of its range of angles.
    """
    order = np.argsort(times, kind="stable")
    bins = _assign_bins(times[order], bin_count)
    bin_sizes = np.unique(bins, return_counts=True)[1]
    typical_size = int(
        np.quantile(np.repeat(bin_sizes, bin_sizes), 0.5 if bin_sizes.max() > 1.5 * bin_sizes.mean() else 1)
    )
    max_size = math.ceil(view_count / min(len(bin_sizes), _MIN_GROUP_COUNT))
    group_size = math.ceil(typical_size / math.ceil(typical_size / max_size))
    members = _form_groups(bins, group_size)
    is_member = members >= 0
    groups = order[np.where(is_member, members, members[:, :1])]
    max_group_count = int(np.clip(bin_count // _BINS_PER_GROUP, *_GROUP_LIMIT_RANGE))
    group_count = min(len(groups), max_group_count, math.ceil(view_count / is_member.sum(1).mean()))

    by_angle = np.argsort(np.angle((np.exp(2j * angles[groups]) * is_member).sum(1)), kind="stable")
    distances = np.abs(times[groups].mean(1) - 0.5)
    min_radius = np.sort(distances)[group_count - 1]
    use_counts = np.zeros(len(groups))
    selected = np.empty((len(time_radii), group_count), int)
    for step, radius in enumerate(time_radii):
        candidates = by_angle[distances[by_angle] <= max(radius, min_radius)]
        use_counts = np.maximum(use_counts, use_counts.max() - 1)
        priorities = use_counts[candidates] + random.random(len(candidates))
        strata = np.arange(len(candidates)) * group_count // len(candidates)
        ranking = np.lexsort((priorities, strata))
        selected[step] = candidates[ranking[np.searchsorted(strata, np.arange(group_count))]]
        use_counts[selected[step]] += 1
    weights = is_member[selected].astype(np.float64)
    return Batches(groups[selected], weights / weights.sum((1, 2), keepdims=True))
