"""The progress bar of the solve loop."""

import time
from types import TracebackType
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

# The time left is extrapolated from the speed over a recent period, since stages differ in their cost per step.
_MIN_SPEED_PERIOD_SECONDS = 30.0
_MIN_SPEED_PERIOD_UPDATE_COUNT = 4


class ProgressBar:
    """Shows the completed percentage, the time left and the data term on standard error."""

    def __init__(self, step_count: int, completed_step_count: int, is_visible: bool) -> None:
        self._progress = Progress(
            TextColumn("Reconstructing"),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            TextColumn("left{task.fields[data_label]}"),
            console=Console(stderr=True, quiet=not is_visible),
            disable=not is_visible,
            refresh_per_second=2,
            get_time=time.monotonic,
        )
        self._task_id = self._progress.add_task("", total=step_count, completed=completed_step_count, data_label="")
        self._last_update_time = time.monotonic()

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._progress.stop()

    def set_progress(self, completed_step_count: int, data_term: float | None) -> None:
        now = time.monotonic()
        # rich shows no estimate unless the period contains at least two updates.
        min_period = _MIN_SPEED_PERIOD_UPDATE_COUNT * (now - self._last_update_time)
        self._progress.speed_estimate_period = max(_MIN_SPEED_PERIOD_SECONDS, min_period)
        self._last_update_time = now
        data_label = "" if data_term is None else f", data term {data_term:.2e}"
        self._progress.update(self._task_id, completed=completed_step_count, data_label=data_label)
