"""Periodic saving of a solver's state, and resuming from it."""

import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from dynrecon import __version__
from dynrecon.problem.problem import Problem
from dynrecon.solvers.base import Solver
from dynrecon.utils import storage
from dynrecon.utils.distributed import Ranks
from dynrecon.utils.errors import InputError
from dynrecon.utils.fingerprint import compute_object_digest
from dynrecon.utils.locking import lock_output_path

_MIN_SAVE_INTERVAL_SECONDS = 5.0
_MAX_SAVE_TIME_FRACTION = 0.02  # of the run time, so that a large state is saved less often
_FILE_KIND = "checkpoint"
_VERSION_KEY = "dynrecon"
_UNRECORDED_VERSION = "0.1.0"  # the only release whose checkpoints lack `_VERSION_KEY`

type Records = dict[str, list[float]]


class _SavedRun(NamedTuple):
    records: Records
    state: dict[str, Any]
    has_converged: bool


def compute_fingerprint(problem: Problem, *other_inputs: object) -> str:
    """Return a hash of the inputs that determine a run. `other_inputs` must cover the measurements and `initial`."""
    geometry = problem.geometry.to_dict(), problem.volume, problem.angles, problem.times, problem.exposure
    return compute_object_digest(
        (geometry, problem.support, problem.user_objective, problem.detector_response, other_inputs)
    )


def validate_checkpoint_support(solver: Solver) -> None:
    if not solver.supports_checkpoints:
        raise InputError(f"{solver.name} has no state() method, so it cannot use a checkpoint.")


class Checkpoint:
    """A file with a solver's `state()` and its history.

    Only the same release, with the same inputs and `device_type`, can resume it.
    All ranks have the same state, so only rank 0 accesses the file.
    """

    def __init__(self, path: storage.PathLike, fingerprint: str, ranks: Ranks, device_type: str) -> None:
        ranks.run_on_first(lambda: storage.check_writable(path))
        self.path = Path(path)
        self.fingerprint = fingerprint
        self.ranks = ranks
        self.device_type = device_type
        self._next_save_time = time.monotonic() + _MIN_SAVE_INTERVAL_SECONDS

    @contextmanager
    def lock_file(self) -> Iterator[None]:
        """Keep other runs from the file. Raise `InputError` on all ranks if one is using it."""
        with ExitStack() as stack:
            self.ranks.run_on_first(lambda: stack.enter_context(lock_output_path(self.path)))
            yield

    def is_due(self) -> bool:
        return time.monotonic() > self._next_save_time

    def save_solver(self, solver: Solver, records: Records) -> None:
        if self.ranks.index != 0:
            return
        start_time = time.monotonic()
        state = {name: tensor.detach().cpu().numpy() for name, tensor in solver.state().items()}
        history = {name: np.array(values, dtype=np.float64) for name, values in records.items()}
        settings = {
            _VERSION_KEY: __version__,
            "fingerprint": self.fingerprint,
            "device": self.device_type,
            "history": list(history),
            "state": list(state),
            "converged": bool(solver.converged),
        }
        arrays = storage.add_key_prefix("state", state) | storage.add_key_prefix("history", history)
        storage.write_file(self.path, _FILE_KIND, settings, arrays)
        end_time = time.monotonic()
        interval_seconds = max(_MIN_SAVE_INTERVAL_SECONDS, (end_time - start_time) / _MAX_SAVE_TIME_FRACTION)
        self._next_save_time = end_time + interval_seconds

    def restore_solver(self, solver: Solver) -> Records:
        """Load the saved state into `solver`, if the file exists, and return the saved history."""
        validate_checkpoint_support(solver)
        saved_run = self.ranks.run_on_first(self._read_file)
        if saved_run.records:
            solver.restore_state(int(saved_run.records["step"][-1]), saved_run.state)
        if saved_run.has_converged:
            solver.converged = True
        return saved_run.records

    def _read_file(self) -> _SavedRun:
        if not self.path.exists():
            return _SavedRun({}, {}, has_converged=False)
        with storage.open_file(self.path) as file:
            settings = _read_settings(file, self.path)
            storage.validate_checksums(file, includes_arrays=True)
            if (device_type := settings["device"]) != self.device_type:
                raise InputError(
                    f"{self.path} is the checkpoint of a run on the device {device_type!r}, and this run is on "
                    f"{self.device_type!r}. Resume it with --device {device_type}, or use another checkpoint path."
                )
            if settings["fingerprint"] != self.fingerprint:
                raise InputError(
                    f"{self.path} is the checkpoint of another scan, or of other settings: the method and its code, "
                    "the objective, the detector response or the initial result. "
                    "Use another checkpoint path, or delete this file to restart the run."
                )
            records = {name: file["history"][name][()].tolist() for name in settings["history"]}
            state = {name: np.asarray(file["state"][name][()]) for name in settings["state"]}
            return _SavedRun(records, state, settings["converged"])


def read_fingerprint(path: Path) -> str:
    """Return the fingerprint of the checkpoint at `path`. Raise `InputError` if this release cannot resume it."""
    with storage.open_file(path) as file:
        return _read_settings(file, path)["fingerprint"]


def _read_settings(file: h5py.File, path: Path) -> dict[str, Any]:
    # The release is checked before the format version, whose error would not name it.
    if storage.get_file_kind(file) == _FILE_KIND:
        version = dict(json.loads(file.attrs["settings"])).get(_VERSION_KEY, _UNRECORDED_VERSION)
        if version != __version__:
            raise InputError(
                f"{path} is a checkpoint of dynrecon {version}, which dynrecon {__version__} cannot resume. "
                f"The file is unchanged. Finish the run with dynrecon {version}, "
                "or use another checkpoint path to start a new run."
            )
    return storage.read_settings(file, _FILE_KIND)
