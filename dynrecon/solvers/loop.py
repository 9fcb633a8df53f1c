"""The solve loop, shared by all solvers: history, progress, checkpoints and stop conditions."""

import enum
import math
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
from torch import Tensor

from dynrecon.scans.geometry import Floats
from dynrecon.solvers.base import Solver
from dynrecon.solvers.checkpoint import Checkpoint, Records
from dynrecon.solvers.progress import ProgressBar
from dynrecon.utils.errors import DivergenceError

_TARGET_RECORD_COUNT = 200
_PROGRESS_TOTAL = 10_000
_MAX_STEPS_PER_RECORD = 250  # so that a long run still stops and saves promptly


class StopReason(enum.StrEnum):
    RUNNING = "running"  # only in the results passed to callbacks
    COMPLETED = "completed"  # ran all the steps that `effort` allows
    CONVERGED = "converged"
    CALLBACK = "callback"
    INTERRUPTED = "interrupted"

    @property
    def finished(self) -> bool:
        return self in (StopReason.COMPLETED, StopReason.CONVERGED)


class SolveLoop:
    """Runs a solver. Each history record holds the mean of each term over the steps since the previous record."""

    def __init__(self, solver: Solver, checkpoint: Checkpoint | None = None) -> None:
        self.solver = solver
        self.checkpoint = checkpoint
        self.stop_reason = StopReason.RUNNING
        self._records: Records = checkpoint.restore_solver(solver) if checkpoint else {}

    @property
    def history(self) -> dict[str, Floats]:
        return {name: np.array(values, dtype=np.float64) for name, values in self._records.items()}

    @property
    def completed_step_count(self) -> int:
        return int(self._get_latest_value("step") or 0)

    def run_steps(self, poll_stop_reason: Callable[[], StopReason | None], show_progress: bool) -> None:
        """Run until the solver finishes or `poll_stop_reason` returns a reason.

        `poll_stop_reason` is called after each record, and its duration is excluded from the history's "seconds".
        """
        if self.solver.converged:
            self.stop_reason = StopReason.CONVERGED
        checkpoint_lock = self.checkpoint.lock_file() if self.checkpoint else nullcontext()
        with checkpoint_lock, ProgressBar(_PROGRESS_TOTAL, self._get_progress(), show_progress) as progress_bar:
            while self.stop_reason is StopReason.RUNNING and self.completed_step_count < self.solver.steps:
                self._run_record_interval()
                progress_bar.set_progress(self._get_progress(), self._get_latest_value("data"))
                requested_reason = poll_stop_reason()
                if self.solver.converged:
                    self.stop_reason = StopReason.CONVERGED
                elif requested_reason and self.completed_step_count < self.solver.steps:
                    self.stop_reason = requested_reason
                if self.checkpoint and self.checkpoint.is_due():
                    self.checkpoint.save_solver(self.solver, self._records)
            if self.checkpoint:
                self.checkpoint.save_solver(self.solver, self._records)
        if self.stop_reason is StopReason.RUNNING:
            self.stop_reason = StopReason.COMPLETED

    def _get_latest_value(self, name: str) -> float | None:
        return self._records[name][-1] if name in self._records else None

    def _get_progress(self) -> int:
        """Return the completed part of `_PROGRESS_TOTAL`. A solver that has converged has none left."""
        fraction = 1.0 if self.solver.converged else self.solver.get_progress(self.completed_step_count)
        return round(fraction * _PROGRESS_TOTAL)

    def _run_record_interval(self) -> None:
        """Run the steps of one history record. Step 0 has a separate record."""
        start_time = time.perf_counter()
        start_index = self.completed_step_count
        steps_per_record = min(math.ceil(self.solver.steps / _TARGET_RECORD_COUNT), _MAX_STEPS_PER_RECORD)
        stop_index = min(self.solver.steps, start_index + steps_per_record) if start_index else 1

        term_sums: dict[str, Any] = defaultdict(float)
        for index in range(start_index, stop_index):
            for name, value in self.solver.step(index).items():
                term_sums[name] = term_sums[name] + (value.detach() if isinstance(value, Tensor) else value)
            if self.solver.converged or index + 1 == self.solver.steps:  # a staged solver may lower `steps`
                stop_index = index + 1
                break

        term_means = {name: float(total) / (stop_index - start_index) for name, total in term_sums.items()}
        for name, mean in term_means.items():
            if not math.isfinite(mean):
                raise DivergenceError(
                    f"The run diverged by step {stop_index}: the term '{name}' is not finite ({mean}). "
                    "Lower the learning rate or the objective's weights."
                )
        seconds = (self._get_latest_value("seconds") or 0.0) + time.perf_counter() - start_time
        self._append_record({"step": stop_index, "seconds": seconds, **term_means})

    def _append_record(self, record: dict[str, float]) -> None:
        """Append `record` to the history. A term is 0 in the records of stages that do not have it."""
        record_count = len(self._records.get("step", ()))
        for name in self._records | record:
            values = self._records.setdefault(name, [0.0] * record_count)
            values.append(record.get(name, 0.0))
