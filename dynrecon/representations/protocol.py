"""The interface of a reconstruction method."""

from typing import Protocol, runtime_checkable

from dynrecon.problem.problem import Problem


@runtime_checkable
class Representation(Protocol):
    """The options of a method. An instance is stateless, so it can be reused for several scans."""

    def start(self, problem: Problem) -> object:
        """Return a `Solver`, or any object with `steps`, `step` and `model` (see docs/extending.md)."""
