"""A solver that runs other solvers in sequence, where each stage may depend on the results of earlier ones."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dynrecon.solvers.base import Solver
from dynrecon.utils.storage import add_key_prefix, select_by_prefix

type Recorder = Callable[[Callable[[], Any]], np.ndarray]  # see `StagedSolver.record_array`


class Stage(NamedTuple):
    solver: Solver
    progress: float  # the fraction of the whole run that is done when this stage ends
    is_retained: bool = True  # whether its state stays in the checkpoint after it ends


class StepRange(Solver):
    """Runs only the steps `indices` of `solver`, so that a run can act between two parts of it."""

    def __init__(self, solver: Solver, indices: range) -> None:
        self._solver = solver
        self._indices = indices
        self.steps = len(indices)

    def step(self, index: int) -> Mapping[str, Any]:
        return self._solver.step(self._indices[index])

    def state(self) -> dict[str, Tensor]:
        return self._solver.state()

    def restore_state(self, step_count: int, arrays: Mapping[str, Any]) -> None:
        self._solver.restore_state(self._indices.start + step_count, arrays)


class StagedSolver(Solver):
    """Runs the stages that `iterate_stages` yields. `steps` is an estimate until the last one ends.

    A run is resumed by iterating over the stages again, without their steps. So the sequence must depend only on the
    states of retained stages and on the results of `record_array`. `get_shared_state` is restored after that.
    """

    def __init__(self, steps: int) -> None:
        self.steps = self._estimated_steps = steps
        self._records: dict[str, Tensor] = {}
        self._start_stages()

    def iterate_stages(self) -> Iterator[Stage]:
        raise NotImplementedError

    def get_shared_state(self) -> dict[str, Tensor]:
        """Return the tensors that outlive the stages that are not retained."""
        return {}

    def record_array(self, compute: Callable[[], Any]) -> np.ndarray:
        """Return the array that `compute` returns, or the one that it returned before the run was resumed."""
        key = str(self._record_count)
        self._record_count += 1
        if key not in self._records:
            self._records[key] = torch.from_numpy(np.array(compute()))
        return self._records[key].numpy()

    def _start_stages(self) -> None:
        self._finished_state: dict[str, Tensor] = {}
        self._record_count = 0
        self._stage_index = 0
        self._stage_start = 0
        self._start_progress = 0.0
        self._stages = self.iterate_stages()
        self._stage: Stage | None = next(self._stages)
        self._update_steps()

    def _update_steps(self) -> None:
        if self._stage is None:
            self.steps = self._stage_start
        else:  # one more than the stage needs, since only its end tells whether another follows
            self.steps = max(self._estimated_steps, self._stage_start + self._stage.solver.steps + 1)

    @property
    def is_finished(self) -> bool:
        return self._stage is None

    def _advance_stage(self, step_count: int) -> bool:
        """Start the next stage if the present one ends within `step_count` steps, and return whether it does."""
        if self._stage is None or step_count < self._stage_start + self._stage.solver.steps:
            return False
        if self._stage.is_retained:
            self._finished_state |= self._get_stage_state()
        self._stage_start += self._stage.solver.steps
        self._start_progress = self._stage.progress
        self._stage_index += 1
        self._stage = None  # frees its arrays before the next stage allocates its own
        self._stage = next(self._stages, None)
        return True

    def step(self, index: int) -> Mapping[str, Any]:
        assert self._stage is not None
        terms = self._stage.solver.step(index - self._stage_start)
        self._advance_stage(index + 1)
        self._update_steps()
        return terms

    def get_progress(self, step_count: int) -> float:
        if self._stage is None:
            return 1.0
        fraction = self._stage.solver.get_progress(step_count - self._stage_start)
        return self._start_progress + fraction * (self._stage.progress - self._start_progress)

    def _get_stage_state(self) -> dict[str, Tensor]:
        return {} if self._stage is None else add_key_prefix(str(self._stage_index), self._stage.solver.state())

    def state(self) -> dict[str, Tensor]:
        state = self._finished_state | self._get_stage_state() | add_key_prefix("records", self._records)
        return state | add_key_prefix("shared", self.get_shared_state())

    def restore_state(self, step_count: int, arrays: Mapping[str, Any]) -> None:
        records = select_by_prefix("records", arrays)
        self._records = {key: torch.from_numpy(np.array(array)) for key, array in records.items()}
        self._stage = None
        self._start_stages()
        while self._stage is not None:
            if stage_arrays := select_by_prefix(str(self._stage_index), arrays):
                solver = self._stage.solver
                remaining_count = step_count - self._stage_start
                is_staged = isinstance(solver, StagedSolver)  # then its `steps` is not yet known
                solver.restore_state(remaining_count if is_staged else min(remaining_count, solver.steps), stage_arrays)
            if not self._advance_stage(step_count):
                break
        self._update_steps()
        with torch.no_grad():
            for name, tensor in self.get_shared_state().items():
                tensor.copy_(torch.from_numpy(np.asarray(arrays[f"shared/{name}"])))
