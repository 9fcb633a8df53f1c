"""The scaled units of a problem, and its clock, which shortens the pauses between acquisitions."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dynrecon.scans.exposure import Exposure
from dynrecon.scans.geometry import Floats

_PAUSE_RATIO = 3  # to the median time between views or steps


def plan_pauses(times: Floats) -> tuple[tuple[tuple[float, float], ...], float]:
    """Return the pauses' ranges from the first time, and the duration that each counts as.

    All pauses together count as no more than the rest of the scan, so that each view keeps its part of the time axis.
    """
    elapsed_times = np.unique(times) - times.min()
    gaps = np.diff(elapsed_times)
    if len(gaps) < 2:
        return (), 0.0
    min_gap = _PAUSE_RATIO * np.quantile(gaps, 0.5, method="lower")
    is_long = gaps > min_gap
    duration = float(max(min_gap, gaps[~is_long].sum() / max(1, int(is_long.sum()))))
    pauses = tuple((float(elapsed_times[i]), float(elapsed_times[i + 1])) for i in np.flatnonzero(gaps > duration))
    return pauses, duration if pauses else 0.0


@dataclass(frozen=True)
class Units:
    """The size of each scaled unit in the user's units, and the user's time at scaled time 0."""

    length: float
    attenuation: float
    duration: float  # 0 for a static scan
    start: float
    pauses: tuple[tuple[float, float], ...] = ()  # ranges of time from `start`
    pause_duration: float = 0.0  # what each pause counts as

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under their stored keys."""
        fields = {
            "length": self.length,
            "attenuation": self.attenuation,
            "duration": self.duration,
            "start": self.start,
        }
        return fields | {"pauses": self.pauses, "pause_duration": self.pause_duration} if self.pauses else fields

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> Units:
        return cls(**{**settings, "pauses": tuple(map(tuple, settings.get("pauses", ())))})

    @cached_property
    def _clock(self) -> tuple[Floats, Floats]:
        """The elapsed times at which pauses start and end, and the time that has been skipped by then."""
        knots = np.array([(0.0, 0.0), *self.pauses])
        skipped = np.cumsum((knots[:, 1] - knots[:, 0] - self.pause_duration).clip(0))
        return knots.ravel(), np.repeat([0, *skipped], 2)[1:-1]

    @property
    def time(self) -> float:
        """The user's time in one scaled unit, outside the pauses."""
        return self.duration - float(self._clock[1][-1])

    def scale_times(self, times: Floats) -> Floats:
        if not self.duration:
            return np.zeros_like(times)
        elapsed_times = times - self.start
        return (elapsed_times - np.interp(elapsed_times, *self._clock)) / self.time

    def unscale_times(self, times: Floats) -> Floats:
        knots, skipped = self._clock
        return self.start + times * self.time + np.interp(times * self.time, knots - skipped, skipped)

    def get_clock_rate(self, time: float) -> float:
        """Return the rate of scaled time at the user's `time`, relative to its rate outside the pauses."""
        rates = (self.pause_duration / (end - start) for start, end in self.pauses if start < time - self.start < end)
        return next(rates, 1.0)

    def scale_exposure(self, exposure: Exposure | None) -> Exposure | None:
        if exposure is None:
            return None
        return Exposure(exposure.durations / (self.time or math.inf), exposure.sweeps)

    @property
    def projection(self) -> float:
        return self.length * self.attenuation

    @property
    def speed(self) -> float:
        """Outside the pauses."""
        return self.length / self.time if self.duration else 0.0
