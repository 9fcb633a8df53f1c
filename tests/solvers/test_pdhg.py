"""PDHG's solutions equal those of CVXPY, and its fused kernels equal the torch reference implementation."""

import copy

import cvxpy
import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import map_coordinates
from torch.utils._python_dispatch import TorchDispatchMode

import dynrecon as dr
import phantoms
from dynrecon.objective.array_samples import SampleLattice, evaluate_array_terms
from dynrecon.objective.finite_differences import compute_edge_weights
from dynrecon.objective.flow import WarpedFlowOperator
from dynrecon.projection.operator_norm import EIGENVALUE_SAFETY_FACTOR, estimate_max_eigenvalue
from dynrecon.solvers.pdhg import graph_cache, iteration
from dynrecon.solvers.pdhg.resolution_level import ResolutionLevel
from dynrecon.solvers.pdhg.sampled_terms import select_sampled_terms
from dynrecon.solvers.pdhg.terms import TemporalHuberTerm, TotalVariationTerm
from tests.helpers import compute_relative_error, make_problem
from tests.objective.test_array_samples import compute_image, compute_velocity, make_points

AXIS_SIZE = 6
IMAGE_SHAPE = AXIS_SIZE, AXIS_SIZE
PIXEL_COUNT = AXIS_SIZE**2
PIXEL_SIZE = 2 / AXIS_SIZE
FRAME_TIMES = np.array([0, 0.3, 0.5, 1])
FRAME_COUNT = len(FRAME_TIMES)
QUADRATURE_WEIGHTS = 0.15, 0.25, 0.35, 0.25
OBJECTIVE = dr.Objective(alpha=0.004, beta=0.002, gamma=0.01, edge_beta=0, inertia=0.002)

BASIS_IMAGES = np.eye(PIXEL_COUNT).reshape(-1, *IMAGE_SHAPE)
IDENTITY = np.eye(AXIS_SIZE)
FORWARD_DIFFERENCE = np.vstack([np.diff(IDENTITY, axis=0), np.zeros(AXIS_SIZE)])
CENTRAL_DIFFERENCE = np.vstack([np.zeros(AXIS_SIZE), (IDENTITY[2:] - IDENTITY[:-2]) / 2, np.zeros(AXIS_SIZE)])
# One matrix per axis, applied to flattened images.
FORWARD_GRADIENT = np.kron(FORWARD_DIFFERENCE, IDENTITY), np.kron(IDENTITY, FORWARD_DIFFERENCE)
CENTRAL_GRADIENT = np.kron(CENTRAL_DIFFERENCE, IDENTITY), np.kron(IDENTITY, CENTRAL_DIFFERENCE)
# A user's term has one-sided differences at the boundary.
ONE_SIDED_DIFFERENCE = FORWARD_DIFFERENCE[[*range(AXIS_SIZE - 1), -2]]
ONE_SIDED_GRADIENT = np.kron(ONE_SIDED_DIFFERENCE, IDENTITY), np.kron(IDENTITY, ONE_SIDED_DIFFERENCE)
ONE_SIDED_CENTRAL_GRADIENT = (
    np.kron(np.gradient(IDENTITY, axis=0), IDENTITY),
    np.kron(IDENTITY, np.gradient(IDENTITY, axis=0)),
)


def create_level(is_warped, batch_count=1, motion="flow", objective=None, **settings):
    generator = np.random.default_rng(0)
    times = np.array([0, 0.1, 0.3, 0.35, 0.45, 0.6, 0.8, 0.9, 1, 1])
    scan = dr.simulate(phantoms.beating_ellipse(1), dr.ParallelBeam(8, 0.3), "golden", times, noise=0.05)
    weights = generator.uniform(0.5, 1.5, scan.projections.shape)
    volume = dr.Volume(IMAGE_SHAPE, PIXEL_SIZE)
    objective = objective or dr.Objective(motion=motion)
    problem = make_problem(scan, volume, scan.projections, weights, user_objective=objective, **settings)
    sampled_terms = select_sampled_terms(objective, problem, has_motion=True)
    level = ResolutionLevel(problem, FRAME_TIMES, AXIS_SIZE, True, is_warped, batch_count, sampled_terms=sampled_terms)
    level.velocity.copy_(torch.tensor(generator.uniform(-0.6, 0.6, level.velocity.shape)))
    return level


def build_total_variation(image):
    gradient = cvxpy.vstack([matrix @ image for matrix in FORWARD_GRADIENT])
    return cvxpy.sum(cvxpy.norm(gradient, axis=0)) / PIXEL_COUNT / PIXEL_SIZE


def build_divergence(components, gradient=CENTRAL_GRADIENT):
    return sum(matrix @ component for matrix, component in zip(gradient, components, strict=True))


def build_warp_matrix(shifts):
    positions = np.indices(IMAGE_SHAPE) + shifts
    columns = [map_coordinates(image, positions, order=1, mode="nearest").ravel() for image in BASIS_IMAGES]
    return np.stack(columns, axis=1)


def build_advection_matrix(shifts):
    return sum(
        scipy.sparse.diags(component.ravel()) @ matrix
        for component, matrix in zip(shifts, CENTRAL_GRADIENT, strict=True)
    )


def compute_squared_loss(predicted, measured):
    return cvxpy.square(predicted - measured) / 2


def build_data_term(problem, images, compute_loss=compute_squared_loss):
    projection_matrices = dr.Projector(problem.geometry, problem.angles, problem.volume)(BASIS_IMAGES)
    data_term = 0
    for view_index, time in enumerate(problem.times):
        interpolation_weights = np.array([np.interp(time, FRAME_TIMES, row) for row in np.eye(FRAME_COUNT)])
        predicted = projection_matrices[:, view_index].T @ (interpolation_weights @ images)
        losses = compute_loss(predicted, problem.projections[view_index].numpy())
        data_term += problem.weights[view_index].numpy() @ losses / problem.projections.numel()
    return data_term


def minimise_with_cvxpy(loss):
    return cvxpy.Problem(cvxpy.Minimize(loss)).solve(solver="CLARABEL")


@pytest.mark.parametrize(
    ("is_warped", "batch_count", "motion"),
    [(True, 1, "flow"), (False, 1, "flow"), (True, 3, "flow"), (True, 1, "mass")],
)
def test_image_subproblem_matches_cvxpy(is_warped, batch_count, motion):
    level = create_level(is_warped, batch_count, motion)
    images = cvxpy.Variable((FRAME_COUNT, PIXEL_COUNT), nonneg=True)
    loss = build_data_term(level.problem, images)
    for index, quadrature_weight in enumerate(QUADRATURE_WEIGHTS):
        loss += OBJECTIVE.alpha * quadrature_weight * build_total_variation(images[index])
    interval_shifts = level.velocity.numpy() * np.diff(FRAME_TIMES)[:, None, None, None] / PIXEL_SIZE
    for index, shifts in enumerate(interval_shifts):
        previous_image = images[index]
        next_image = images[index + 1]
        if is_warped:
            residual = build_warp_matrix(shifts / 2) @ next_image - build_warp_matrix(-shifts / 2) @ previous_image
        else:
            residual = next_image - previous_image + build_advection_matrix(shifts) @ previous_image
        if motion == "mass":
            residual += cvxpy.multiply(build_divergence(shifts.reshape(2, -1)), previous_image + next_image) / 2
        loss += OBJECTIVE.gamma * cvxpy.norm1(residual) / PIXEL_COUNT
    expected_minimum = minimise_with_cvxpy(loss)

    has_converged = level.solve_image(OBJECTIVE, 20_000, huber_threshold=0.0, tolerance=1e-6, seed=[0])

    assert has_converged
    assert compute_relative_error(level.image.view(FRAME_COUNT, -1), images.value) < 0.005
    image_objective = dr.Objective(alpha=OBJECTIVE.alpha, gamma=OBJECTIVE.gamma)
    assert image_objective.compute_total(level.compute_terms()) == pytest.approx(expected_minimum, rel=1e-3)


def compute_poisson_loss(predicted, measured):
    """Return the negative log-likelihood of 400 photons, less its minimum, times the noise's variance."""
    counts = 400 * np.exp(-measured)
    log_likelihood = -400 * cvxpy.exp(-predicted) - cvxpy.multiply(counts, predicted)
    return (-counts * (1 + measured) - log_likelihood) * 0.05**2


BLUR_MATRIX = 0.5 * np.eye(8) + 0.4 * np.eye(8, k=1) + 0.1 * np.eye(8, k=-1)
SHARPENING_MATRIX = 5 * np.eye(8) - 3 * np.eye(8, k=1) - np.eye(8, k=-1)


@pytest.mark.parametrize(
    ("data", "response_matrix", "compute_loss", "batch_count"),
    [
        (dr.Huber(0.03), None, lambda predicted, measured: cvxpy.huber(predicted - measured, 0.03) / 2, 1),
        (dr.Poisson(400), None, compute_poisson_loss, 3),
        (None, BLUR_MATRIX, lambda predicted, measured: compute_squared_loss(BLUR_MATRIX @ predicted, measured), 3),
        (
            None,
            SHARPENING_MATRIX,
            lambda predicted, measured: compute_squared_loss(SHARPENING_MATRIX @ predicted, measured),
            1,
        ),
    ],
)
def test_data_terms_and_detector_responses_match_cvxpy(data, response_matrix, compute_loss, batch_count):
    objective = dr.Objective(alpha=0.004, gamma=0.01, data=data)
    response = None if response_matrix is None else lambda views: views @ torch.tensor(response_matrix.T).float()
    level = create_level(False, batch_count, objective=objective, detector_response=response, noise=0.05)
    level.velocity.zero_()
    images = cvxpy.Variable((FRAME_COUNT, PIXEL_COUNT), nonneg=True)
    loss = build_data_term(level.problem, images, compute_loss)
    loss += objective.gamma * cvxpy.sum(cvxpy.abs(cvxpy.diff(images))) / PIXEL_COUNT
    for index, quadrature_weight in enumerate(QUADRATURE_WEIGHTS):
        loss += objective.alpha * quadrature_weight * build_total_variation(images[index])
    expected_minimum = minimise_with_cvxpy(loss)

    level.solve_image(objective, 1500, huber_threshold=0.0, tolerance=1e-5, seed=[0])

    assert objective.compute_total(level.compute_terms()) == pytest.approx(expected_minimum, rel=2e-3)


def test_user_terms_of_image_match_cvxpy():
    terms = [
        dr.Term("slope", 0.004, lambda u, v: u.gradient),
        dr.Term("offset", 0.02, lambda u, v: u.value - 0.3, "l2"),
        dr.Term("coupled", 0.01, lambda u, v: u.time_derivative + u.value * v.value[..., 0]),
    ]
    objective = dr.Objective(terms=terms)
    level = create_level(False, objective=objective)
    images = cvxpy.Variable((FRAME_COUNT, PIXEL_COUNT), nonneg=True)
    loss = build_data_term(level.problem, images)
    for index, interval in enumerate(np.diff(FRAME_TIMES)):
        time_derivative = (images[index + 1] - images[index]) / interval
        for image in images[index], images[index + 1]:
            gradient = cvxpy.vstack([matrix @ image for matrix in ONE_SIDED_GRADIENT]) / PIXEL_SIZE
            coupled = time_derivative + cvxpy.multiply(image, level.velocity[index, 0].numpy().ravel())
            density = 0.004 * cvxpy.norm(gradient, axis=0) + 0.02 * (image - 0.3) ** 2 + 0.01 * cvxpy.abs(coupled)
            loss += interval / 2 * cvxpy.mean(density)
    expected_minimum = minimise_with_cvxpy(loss)

    level.solve_image(objective, 800, huber_threshold=0.0, tolerance=1e-5, seed=[0])

    assert compute_relative_error(level.image.view(FRAME_COUNT, -1), images.value) < 0.01
    assert objective.compute_total(level.compute_terms()) == pytest.approx(expected_minimum, rel=2e-3)


def build_local_shear(components, edge_strength):
    """Return "local_shear" for one interval, whose affine part is the edge-weighted least-squares fit."""
    positions = (np.indices(IMAGE_SHAPE).reshape(2, -1).T - (AXIS_SIZE - 1) / 2) * PIXEL_SIZE
    basis = np.pad(positions, ((0, 0), (0, 1)), constant_values=1)
    fit_matrix = np.linalg.pinv(basis * edge_strength[:, None] ** 0.5) * edge_strength**0.5
    total = 0
    for component in components:
        coefficients = fit_matrix @ component
        gradient = cvxpy.vstack([matrix @ (component - basis @ coefficients) for matrix in FORWARD_GRADIENT])
        total += edge_strength @ cvxpy.norm(gradient, axis=0) / PIXEL_COUNT / PIXEL_SIZE
        total += 0.25 * cvxpy.norm1(coefficients)
    return total


@pytest.mark.parametrize(
    ("motion", "coherence", "divergence_weight"), [("flow", 0, 0), ("mass", 0, 0), ("flow", 5e-4, 0), ("flow", 0, 0.01)]
)
def test_velocity_subproblem_matches_cvxpy(motion, coherence, divergence_weight):
    terms = [dr.Term("divergence", divergence_weight, lambda u, v: v.divergence)]
    objective = copy.replace(OBJECTIVE, motion=motion, coherence=coherence, terms=terms)
    if coherence or divergence_weight:  # so that the minimum is not a uniform velocity
        objective = copy.replace(objective, beta=5e-5, inertia=1e-4)
    level = create_level(is_warped=False, objective=objective)
    phantom = phantoms.blob((0, 0), 0.5).moved(phantoms.shift(lambda t: (0.4 * t, -0.2 * t * t)))
    frames = phantom.image(FRAME_TIMES, level.volume)
    level.image.copy_(torch.tensor(frames[:, None]))
    images = frames.reshape(FRAME_COUNT, -1)
    velocity = [cvxpy.Variable((FRAME_COUNT - 1, PIXEL_COUNT)) for _ in range(2)]
    loss = 0
    for index, interval in enumerate(np.diff(FRAME_TIMES)):
        previous_image = images[index]
        next_image = images[index + 1]
        components = [component[index] for component in velocity]
        advection = sum(
            cvxpy.multiply(matrix @ previous_image / PIXEL_SIZE, component)
            for matrix, component in zip(CENTRAL_GRADIENT, components, strict=True)
        )
        if motion == "mass":
            advection += cvxpy.multiply((previous_image + next_image) / 2, build_divergence(components) / PIXEL_SIZE)
        loss += OBJECTIVE.gamma * cvxpy.norm1(next_image - previous_image + interval * advection) / PIXEL_COUNT
        loss += objective.beta * interval * sum(build_total_variation(component) for component in components)
        edge_strength = compute_edge_weights(level.image)[index].double().numpy().ravel()
        loss += coherence * interval * build_local_shear(components, edge_strength)
        divergence = build_divergence(components, ONE_SIDED_CENTRAL_GRADIENT) / PIXEL_SIZE
        loss += divergence_weight * interval * cvxpy.norm1(divergence) / PIXEL_COUNT
    loss += objective.inertia * sum(cvxpy.sum(cvxpy.abs(cvxpy.diff(component))) for component in velocity) / PIXEL_COUNT
    expected_minimum = minimise_with_cvxpy(loss)
    expected_velocity = np.stack([component.value for component in velocity], axis=1)

    level.solve_velocity(objective, 3000, huber_threshold=0.0, tolerance=1e-7)

    assert compute_relative_error(level.velocity.flatten(2), expected_velocity) < 0.01
    velocity_terms = level.compute_terms() | {"data": 0, "tv_image": 0}
    assert objective.compute_total(velocity_terms) == pytest.approx(expected_minimum, rel=1e-3)


@given(st.lists(st.integers(1, 19), min_size=2, max_size=3), st.sampled_from(["tv", "mirrored_tv", "warped_flow"]))
def test_fused_kernels_match_torch_reference(shape, term_name):
    """float32 selects the fused kernels, and float64 the reference implementation."""
    generator = np.random.default_rng(0)
    ndim = len(shape)
    component_count = 1 if term_name == "warped_flow" else 2
    values = generator.random((4, component_count, *shape))
    term_weights = generator.random((4, 1, *shape))
    shifts = generator.normal(0, 3, (3, ndim, *shape))
    is_mirrored = term_name == "mirrored_tv"
    if is_mirrored:
        term_weights = term_weights.mean(tuple(range(2, 2 + ndim)), keepdims=True)

    def run_dual_updates(dtype):
        x = torch.tensor(values, dtype=dtype)
        if term_name == "warped_flow":
            operator = WarpedFlowOperator(torch.tensor(shifts, dtype=dtype))
            dual = torch.zeros_like(x[1:])
            term = TemporalHuberTerm(dual, operator, term_weight=0.7, dual_step_factor=1.5, huber_threshold=0.1)
        else:
            dual = x.new_zeros(ndim, *x.shape)
            term_weight = torch.tensor(term_weights, dtype=dtype)
            term = TotalVariationTerm(dual, term_weight, dual_step_factor=1.5, is_mirrored=is_mirrored)
        adjoint_sum = torch.ones_like(x)
        for _ in range(2):
            term.update_dual(x, adjoint_sum)
        return adjoint_sum.double(), term.dual.double()

    actual = run_dual_updates(torch.float32)
    expected = run_dual_updates(torch.float64)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("is_warped", "motion"), [(True, "flow"), (False, "flow"), (True, "mass")])
def test_fused_terms_are_within_two_percent_of_their_definitions(scan, is_warped, motion):
    volume = dr.Volume((96, 96), 2 / 96)
    objective = dr.Objective(coherence=1, motion=motion)
    problem = make_problem(scan, volume, scan.projections, None, user_objective=objective)
    lattice = SampleLattice(np.linspace(0, 1, 67), volume.pixel_size, is_centred=True)
    level = ResolutionLevel(problem, lattice.times, 96, has_motion=True, is_warped=is_warped, batch_count=1)
    level.image.copy_(compute_image(*make_points(lattice.times))[:, None])
    level.velocity.copy_(compute_velocity(*make_points(lattice.midpoints)).movedim(-1, 1))
    fused_terms = [term for term in objective.get_builtin_terms() if term.name != "jerk"]

    actual = level.compute_terms()

    del actual["data"]
    assert actual == pytest.approx(evaluate_array_terms(fused_terms, lattice, level.image, level.velocity), rel=0.02)


@given(st.integers(1, 100_000), st.floats(1, 10))
def test_eigenvalue_estimate_finds_isolated_maximum_within_safety_factor(size, max_eigenvalue):
    eigenvalues = torch.rand(size, generator=torch.Generator().manual_seed(size))
    eigenvalues[0] = max_eigenvalue
    estimate = estimate_max_eigenvalue(lambda vector: eigenvalues * vector, eigenvalues)
    assert max_eigenvalue / EIGENVALUE_SAFETY_FACTOR <= estimate <= 1.001 * max_eigenvalue


@pytest.mark.parametrize("motion", ["flow", "mass"])
def test_solves_that_reuse_a_cached_state_match_independent_solves(monkeypatch, motion):
    """The CPU runs the logic of graph reuse, with direct calls in place of replays."""
    objective = copy.replace(OBJECTIVE, motion=motion, edge_beta=0.001, coherence=0.001)

    def run_alternations():
        level = create_level(is_warped=True, objective=objective)
        for index, alpha in enumerate([0.004, 0.003, 0.002, 0.0]):
            level.solve_image(copy.replace(objective, alpha=alpha), 13, 0.05, 0.0, [index])
            level.solve_velocity(objective, 13, 0.05, 0.0)
        return level.get_state()

    expected = run_alternations()
    captured_steps = []
    monkeypatch.setattr(iteration, "benefits_from_graphs", lambda x: True)
    monkeypatch.setattr(graph_cache, "create_graphed_step", lambda step, device: captured_steps.append(step) or step)

    torch.testing.assert_close(run_alternations(), expected, atol=0, rtol=0)
    assert len(captured_steps) == 3  # for the velocity, and for the image with and without TV


class HostTransferGuard(TorchDispatchMode):
    """Fails on an operation that would synchronise with the host on a GPU."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation.overloadpacket.__name__ not in ("_local_scalar_dense", "nonzero", "equal", "lift_fresh")
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize(("is_warped", "motion"), [(True, "flow"), (True, "mass"), (False, "flow")])
def test_graphed_steps_do_not_synchronise_with_host(monkeypatch, is_warped, motion):
    """The data term is omitted, because only the GPU's projector is free of synchronisation."""
    objective = copy.replace(OBJECTIVE, motion=motion, edge_beta=0.001, coherence=0.001)
    level = create_level(is_warped, objective=objective)
    level.start_final_stage(level.problem, is_precise=True)
    guarded_steps = []

    def run_guarded_step(take_step, device):
        with HostTransferGuard():
            take_step()
        guarded_steps.append(take_step)
        return take_step

    monkeypatch.setattr(level.data_term, "update_dual", lambda x, adjoint_sum: None)
    monkeypatch.setattr("dynrecon.solvers.pdhg.terms._supports_fused_kernels", lambda x: False)
    monkeypatch.setattr(iteration, "benefits_from_graphs", lambda x: True)
    monkeypatch.setattr(graph_cache, "create_graphed_step", run_guarded_step)
    level.solve_image(objective, 2, 0.05, 0.0, [0])
    level.solve_velocity(objective, 2, 0.05, 0.0)
    assert len(guarded_steps) == 2
