"""What a user's solver gets from `Problem` and from `reconstruct`: terms, batches, the residual and checkpoints."""

import copy

import numpy as np
import pytest
import torch

import dynrecon as dr
from phantoms import ellipse
from tests.helpers import compute_relative_error

GEOMETRY = dr.ParallelBeam(16, 0.125)
PHANTOM = ellipse((0, 0), 0.6, lambda time: 1 + time)
TIMES = np.linspace(0, 1, 60)
MASS = dr.Term("mass", 1e-3, lambda u, v: u.value)


class Fade:
    """The example of 0.1.0, which ignores the weights. `compute_loss` maps the residuals to its data term."""

    def __init__(self, compute_loss=lambda residuals: 0.5 * residuals.square().mean(), learning_rate=0.02, steps=150):
        self.compute_loss = compute_loss
        self.learning_rate = learning_rate
        self.steps = steps

    def start(self, problem):
        return FadeSolver(self, problem)


class FadeSolver:
    def __init__(self, method, problem):
        self.method = method
        self.problem = problem
        self.steps = method.steps
        self.projector = dr.Projector(problem.geometry, problem.angles, problem.volume)
        self.end_frames = torch.zeros(2, *problem.volume.shape, requires_grad=True)
        self.optimiser = torch.optim.Adam([self.end_frames], lr=method.learning_rate)

    def step(self, index):
        first, last = self.projector(self.end_frames.relu() + 0.01 * self.end_frames)
        predicted = first.lerp(last, first.new_tensor(self.problem.times)[:, None])
        data_term = self.method.compute_loss(predicted - self.problem.projections)
        self.optimiser.zero_grad()
        data_term.backward()
        self.optimiser.step()
        return {"data": data_term}

    def state(self):
        return {"frames": self.end_frames}

    def model(self):
        return dr.Frames(self.problem.volume, np.array([0.0, 1.0]), self.end_frames.detach().relu())


def get_problem(scan, **options):
    """Return the `Problem` that a representation receives."""
    problems = []

    class RecordingMethod:
        def start(self, problem):
            problems.append(problem)
            return dr.FBP().start(copy.replace(problem, initial=None, user_objective=dr.Objective()))

    dr.reconstruct(scan, RecordingMethod(), progress=False, **options)
    return problems[0]


@pytest.fixture(scope="module")
def scan():
    return dr.simulate(PHANTOM, GEOMETRY, "golden", TIMES, noise=0.05)


@pytest.fixture(scope="module")
def result(scan):
    return dr.reconstruct(scan, Fade(), progress=False)


@pytest.mark.parametrize(
    "compute_loss",
    [lambda residuals: residuals.abs().mean(), lambda residuals: residuals.square().mean() - 5],
    ids=["l1", "negative"],
)
def test_residual_is_independent_of_solvers_data_term(scan, compute_loss):
    result = dr.reconstruct(scan, Fade(compute_loss), progress=False)
    expected = np.sqrt(np.mean((result.project(scan.angles, scan.times) - scan.projections) ** 2))
    assert result.residual == pytest.approx(expected, rel=1e-4)


def test_solver_that_ignores_weights_is_scored_fairly(scan, result):
    comparison = dr.compare(scan, {"fade": Fade()}, progress=False)
    assert result.residual < comparison.scores["fade"]["held-out RMS"] < 1.4 * result.residual


@pytest.mark.parametrize("method", [Fade(), dr.FBP()], ids=["custom", "fbp"])
def test_solver_that_omits_users_term_is_rejected(scan, method):
    with pytest.raises(dr.InputError, match="'mass'"):
        dr.reconstruct(scan, method, objective=dr.Objective(terms=[MASS]), callbacks=[pytest.fail], progress=False)


@pytest.mark.filterwarnings("ignore::dynrecon.FitWarning")
def test_checkpoint_is_rejected_after_any_input_changes(scan, result, tmp_path):
    def run_fade(learning_rate=0.02, gain=1.0, exponent=1, initial=result):
        objective = dr.Objective(terms=[dr.Term("power", 0, lambda u, v: u.value**exponent)])
        return dr.reconstruct(
            copy.replace(scan, detector_response=lambda views: gain * views),
            Fade(learning_rate=learning_rate, steps=2),
            objective=objective,
            initial=initial,
            checkpoint=tmp_path / "run.ckpt",
            progress=False,
        )

    expected_seconds = run_fade().history["seconds"]
    result.save(tmp_path / "initial.h5", times=[])
    resumed = run_fade(initial=dr.load_result(tmp_path / "initial.h5"))
    np.testing.assert_array_equal(resumed.history["seconds"], expected_seconds)
    other_result = copy.replace(result, model=copy.replace(result.model, images=result.model.images + 1e-3))
    for changes in {"learning_rate": 0.1}, {"gain": 0.9}, {"exponent": 2}, {"initial": other_result}, {"initial": None}:
        with pytest.raises(dr.InputError, match="other settings"):
            run_fade(**changes)


def test_batches_average_to_weighted_data_term(scan, result):
    weights = np.random.default_rng(0).uniform(0.5, 2, scan.projections.shape)
    weights[::3] = 0
    problem = get_problem(copy.replace(scan, weights=weights), initial=result)
    squared_residuals = (result.project(scan.angles, scan.times) - scan.projections) ** 2
    expected = 0.5 * np.average(squared_residuals, weights=weights) / problem.projection_unit**2
    assert float(problem.compute_data_term(problem.project_model(problem.initial))) == pytest.approx(expected, rel=1e-3)

    batches = [problem.sample_batch(index, time_count=10) for index in range(40)]
    assert set(np.concatenate([batch.views for batch in batches])) == set(np.flatnonzero(weights.any(1)))
    estimates = [
        problem.compute_data_term(problem.project_model(problem.initial, views), views) for _, views in batches
    ]
    assert np.mean(estimates) == pytest.approx(expected, rel=0.05)


def test_regularisers_are_differentiable(scan):
    problem = copy.replace(get_problem(scan), user_objective=dr.Objective(terms=[MASS]))
    images = torch.ones(2, 16, 16, requires_grad=True)
    velocities = torch.zeros(2, 2, 16, 16, requires_grad=True)
    terms = problem.estimate_regularisers(dr.Frames(problem.volume, np.array([0.0, 1.0]), images, velocities), 0)
    assert terms.keys() == problem.objective.get_term_weights().keys()
    sum(terms.values()).backward()
    assert terms["mass"].item() == pytest.approx(1)
    assert images.grad.sum().item() == pytest.approx(1, abs=1e-3)
    assert velocities.grad.isfinite().all()


def test_initial_result_is_converted_to_problems_units(scan, result):
    velocities = torch.full((2, 2, 16, 16), 0.5)
    initial = copy.replace(result, model=copy.replace(result.model, velocities=velocities))
    longer_scan = copy.replace(scan, projections=3 * scan.projections, times=4 * TIMES - 1)
    problem = get_problem(longer_scan, initial=initial, volume=dr.Volume((8, 8), 0.5))
    length_unit = 2
    volume = result.volume.scale_lengths(1 / length_unit)
    actual = problem.initial.image(volume, 0.375).numpy() * problem.projection_unit / length_unit
    assert compute_relative_error(actual, initial.image([0.5])[0]) < 1e-5
    np.testing.assert_allclose(problem.initial.velocity(volume, 0.375), 0.5 * 4 / length_unit, rtol=1e-5)
    assert not problem.initial.velocity(volume, 0.9).any()


def test_invalid_initial_result_is_rejected(scan, result):
    diverged_model = copy.replace(result.model, images=result.model.images * np.nan)
    for initial, message in [
        ("result.h5", "load_result"),
        (copy.replace(result, volume=dr.Volume((4, 4, 4))), "initial is 3D"),
        (copy.replace(result, units=copy.replace(result.units, length=1000)), "same unit of length"),
        (copy.replace(result, settings={"scan": {"time_unit": "min"}}), "time_unit 'min'"),
        (copy.replace(result, model=diverged_model), "NaN"),
    ]:
        with pytest.raises(dr.InputError, match=message):
            get_problem(copy.replace(scan, about={"time_unit": "s"}), initial=initial)
