"""What a result found, in the user's units and in plain words."""

import math
from dataclasses import dataclass

_MIN_MOTION = 0.1  # pixels


@dataclass(frozen=True)
class Findings:
    """`str` gives one sentence on each. Lengths and times are in the scan's units."""

    max_displacement: float  # of the material from its first position, at the 99th percentile
    cycle_rate: float | None  # cycles per unit time, if the motion repeats
    changed_fraction: float  # of the volume that holds material at any time
    change_times: tuple[float, float] | None  # the 5th and 95th percentiles of `Result.get_change_times`
    keyframe_count: int | None  # None if the model has no keyframes
    pixel_size: float
    resolution: float  # the width of the sharpest edges, and at least that of a pixel and of a cell
    residual: float
    noise: float
    is_dynamic: bool  # whether the scan has several times
    repeats_directions: bool  # whether it measures each direction well over once
    length_unit: str | None = None
    time_unit: str | None = None

    @property
    def has_motion(self) -> bool:
        return self.max_displacement > _MIN_MOTION * self.pixel_size

    @property
    def has_change(self) -> bool:
        return self.change_times is not None

    def to_sentences(self) -> dict[str, str]:
        """Return the sentences by their topic."""
        sentences = {"Motion": self._describe_motion(), "Change": self._describe_change()} if self.is_dynamic else {}
        ratio = f", {self.residual / self.noise:.1f} times" if self.noise else ", beside"
        return sentences | {
            "Resolution": f"The sharpest edges are {self._format_length(self.resolution)} wide.",
            "Residual": f"The residual is {self.residual:.3g}{ratio} the noise of {self.noise:.3g}.",
        }

    def __str__(self) -> str:
        return "\n".join(self.to_sentences().values())

    def _format_length(self, length: float) -> str:
        return f"{length:.3g} {self.length_unit or 'units of length'} ({length / self.pixel_size:.2f} pixels)"

    def _describe_motion(self) -> str:
        if not self.has_motion:
            if self.repeats_directions:
                return "No motion was found."
            return "The data cannot tell whether the sample moves: in one turn or less, slow motion looks like shape."
        text = f"The material moves by up to {self._format_length(self.max_displacement)}."
        if self.cycle_rate is not None:
            text += f" The motion repeats {self.cycle_rate:.3g} times per {self.time_unit or 'unit of time'}."
        if (self.keyframe_count or 0) > 1:
            text += f" It is followed through {self.keyframe_count} keyframes."
        if not self.repeats_directions:
            text += " The scan has one turn or less, so slow motion is uncertain."
        return text

    def _describe_change(self) -> str:
        if self.change_times is None:
            suffix = "" if self.repeats_directions else ", though one turn can hide a small one"
            return f"No change in place was found{suffix}."
        first, last = self.change_times
        unit = f" {self.time_unit}" if self.time_unit else ""
        decimal_count = max(0, 2 - math.floor(math.log10(last - first))) if last > first else 3
        return (
            f"{100 * self.changed_fraction:.3g}% of the sample changes in place, "
            f"mostly between the times {first:.{decimal_count}f} and {last:.{decimal_count}f}{unit}."
        )
