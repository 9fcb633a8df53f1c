"""A user's solver behaves the same whether or not it inherits from `Solver`."""

import numpy as np
import pytest
import torch

import dynrecon as dr
from dynrecon.solvers.base import Solver
from tests.helpers import run_reconstruction


class MinimalSolver:
    """Has only the required members."""

    def __init__(self, problem):
        self.steps = 10
        self.volume = problem.volume
        self.frames = torch.zeros(1, *problem.volume.shape)

    def step(self, index):
        self.frames += 1
        return {"counter": index}

    def model(self):
        return dr.Frames(self.volume, np.arange(len(self.frames), dtype=float), self.frames.clone())


class CompleteSolver(MinimalSolver):
    """Adds a frame in each step, so that its state changes shape, and converges after 6 steps."""

    def step(self, index):
        self.frames = torch.cat([self.frames, self.frames[-1:] + 1])
        self.objective = dr.Objective(alpha=index + 1)
        self.converged = index == 5
        return {"counter": index}

    def seek(self, steps):
        self.frames = torch.zeros(steps + 1, *self.volume.shape)

    def state(self):
        return {"frames": self.frames}


class CustomMethod:
    def __init__(self, solver_class, inherits_solver):
        self.solver_class = type(solver_class.__name__, (solver_class, Solver), {}) if inherits_solver else solver_class

    def start(self, problem):
        return self.solver_class(problem)


pytestmark = pytest.mark.parametrize("inherits_solver", [False, True])


def test_optional_members_have_defaults(scan, inherits_solver):
    result = run_reconstruction(scan, CustomMethod(MinimalSolver, inherits_solver))
    assert result.stop_reason == "completed"
    np.testing.assert_array_equal(result.history["counter"], np.arange(10))
    assert result.objective.alpha > 0
    assert result.choices == {}
    assert result.held_out_error is None


def test_checkpoint_requires_state_method(scan, inherits_solver, tmp_path):
    with pytest.raises(dr.InputError, match=r"MinimalSolver has no state\(\)"):
        run_reconstruction(scan, CustomMethod(MinimalSolver, inherits_solver), checkpoint=tmp_path / "run.ckpt")


def test_attributes_set_during_steps_take_effect(scan, inherits_solver):
    result = run_reconstruction(scan, CustomMethod(CompleteSolver, inherits_solver))
    assert result.stop_reason == "converged"
    assert result.history["step"][-1] == 6
    assert result.objective.alpha == 6


def test_state_that_changes_shape_is_restored(scan, inherits_solver, tmp_path):
    method = CustomMethod(CompleteSolver, inherits_solver)
    path = tmp_path / "run.ckpt"
    run_reconstruction(scan, method, checkpoint=path, callbacks=[lambda result: result.history["step"][-1] == 3])
    for expected_callback_count in 3, 0:
        results = []
        result = run_reconstruction(scan, method, checkpoint=path, callbacks=[results.append])
        assert len(results) == expected_callback_count
        assert result.stop_reason == "converged"
        assert result.model.images[:, 0, 0].tolist() == list(range(7))
