"""A template of voxels at the scan's full resolution, carried by a spline motion."""

from dataclasses import dataclass
from typing import ClassVar

from dynrecon.problem.problem import Problem
from dynrecon.solvers.template.kernel_check import move_to_working_device
from dynrecon.solvers.template.solver import TemplateOptions, TemplateSolver
from dynrecon.utils.errors import InputError
from dynrecon.utils.validation import validate_choice, validate_integer


@dataclass(frozen=True)
class Template:
    """Voxels that a spline motion carries and that may change in place, fitted from coarse to fine.

    docs/methods.md describes each option.
    """

    supports_distributed: ClassVar[bool] = True
    supports_negative_values: ClassVar[bool] = True

    motion: bool = True
    change: bool = True
    keyframes: int | None = None
    intervals: int | None = None
    slabs: int | None = None

    def __post_init__(self) -> None:
        for name in "motion", "change":
            validate_choice(name, getattr(self, name), (True, False))
        for name in "keyframes", "intervals", "slabs":
            if getattr(self, name) is not None:
                object.__setattr__(self, name, validate_integer(name, getattr(self, name)))

    def start(self, problem: Problem) -> TemplateSolver:
        if problem.volume.ndim == 2 and self.slabs not in (None, 1):
            raise InputError(f"slabs={self.slabs} needs a 3D scan, since every ray of a 2D scan can cross every row.")
        options = TemplateOptions(self.motion, self.change, self.keyframes, self.intervals, self.slabs)
        return TemplateSolver(move_to_working_device(problem), options)
