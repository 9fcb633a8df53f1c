import astra
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dynrecon as dr
from dynrecon.projection import frame_projector, joseph
from dynrecon.projection.frame_projector import TracedProjector
from dynrecon.projection.rays import Beam
from phantoms import ellipse, shift
from tests.helpers import compute_relative_error

GEOMETRIES = {
    "parallel": dr.ParallelBeam(60, 0.04, detector_offset=0.13),
    "fan": dr.FanBeam(60, 0.07, 3.0, 2.0, detector_offset=-0.2),
    "parallel 3D": dr.ParallelBeam((30, 44), (0.06, 0.05), detector_offset=0.13),
    "cone": dr.ConeBeam((36, 44), 0.09, 3.0, 2.0, detector_offset=-0.2),
}
ANGLES = np.array([0.0, 0.7, 2.1, 4.0, 5.5])
TIMES = np.linspace(0, 1, 5)
CENTRE = np.array([0.35, -0.2, 0.2])
VELOCITY = np.array([-0.2, 0.4, 0.1])
SEMI_AXES = np.array([0.4, 0.25, 0.35])


def compute_chord_lengths(geometry, angle, time):
    """Return the line integrals of the moving ellipsoid, from the documented convention and the quadratic formula."""
    *row_counts, column_count = geometry.detector_shape
    column_positions = (np.arange(column_count) - (column_count - 1) / 2) * geometry.pitch[-1]
    column_positions += geometry.detector_offset
    row_count = row_counts[0] if row_counts else 1
    row_positions = (np.arange(row_count) - (row_count - 1) / 2) * geometry.pitch[0]
    normal = np.array([-np.sin(angle), np.cos(angle), 0])
    cells = column_positions[:, None] * [np.cos(angle), np.sin(angle), 0] + row_positions[:, None, None] * [0, 0, 1]
    directions = np.broadcast_to(normal, cells.shape)
    if geometry.beam != "parallel":
        cells = cells + geometry.origin_detector * normal
        directions = cells + geometry.source_origin * normal

    scaled_origins = ((cells - CENTRE - time * VELOCITY) / SEMI_AXES)[..., : geometry.ndim]
    scaled_directions = (directions / SEMI_AXES)[..., : geometry.ndim]
    a = (scaled_directions**2).sum(-1)
    half_b = (scaled_origins * scaled_directions).sum(-1)
    c = (scaled_origins**2).sum(-1) - 1
    lengths = 2 * np.sqrt((half_b**2 - a * c).clip(0)) / a * np.linalg.norm(directions, axis=-1)
    return lengths.reshape(geometry.detector_shape)


def compute_exact_projections(geometry):
    return np.stack([compute_chord_lengths(geometry, angle, time) for angle, time in zip(ANGLES, TIMES, strict=True)])


def create_moving_ellipse(ndim):
    return ellipse(CENTRE[:ndim], SEMI_AXES[:ndim]).moved(shift(lambda t: t * VELOCITY[:ndim]))


@pytest.mark.parametrize("name", GEOMETRIES)
def test_projector_matches_exact_integrals_and_flipped_geometries_do_not(name):
    geometry = GEOMETRIES[name]
    size = {2: 256, 3: 96}[geometry.ndim]
    volume = dr.Volume((size,) * geometry.ndim, 2 / size)
    frames = create_moving_ellipse(geometry.ndim).image(TIMES, volume, samples=2)
    expected = compute_exact_projections(geometry)

    def project_frames(geometry, angles):
        pairs = zip(angles, frames, strict=True)
        return np.stack([dr.Projector(geometry, [angle], volume, 1)(frame)[0] for angle, frame in pairs])

    actual = project_frames(geometry, ANGLES)
    assert compute_relative_error(actual, expected) < 0.03
    opposite_offset = dr.Geometry.from_dict(geometry.to_dict() | {"detector_offset": -geometry.detector_offset})
    flipped_variants = [
        project_frames(geometry, -ANGLES),
        project_frames(opposite_offset, ANGLES),
        actual[..., ::-1],
        actual[:, ::-1],
    ]
    assert min(compute_relative_error(variant, expected) for variant in flipped_variants) > 0.3


@pytest.mark.parametrize("name", GEOMETRIES)
def test_simulation_matches_exact_integrals(name):
    geometry = GEOMETRIES[name]
    scan = dr.simulate(create_moving_ellipse(geometry.ndim), geometry, ANGLES, TIMES, noise=0, rays_per_cell=1)
    np.testing.assert_allclose(scan.projections, compute_exact_projections(geometry), atol=1e-7)


@st.composite
def draw_projector(draw):
    ndim = draw(st.sampled_from([2, 3]))
    sizes = st.integers(1, 40)
    volume = dr.Volume([draw(sizes) for _ in range(ndim)], draw(st.floats(0.01, 0.05)))
    cells = [draw(sizes) for _ in range(ndim - 1)]
    cell_size = draw(st.floats(0.02, 0.1))
    offset = draw(st.floats(-0.1, 0.1))
    divergent_beam = (dr.FanBeam if ndim == 2 else dr.ConeBeam)(cells, cell_size, 1.6, 0.5, offset)
    geometry = draw(st.sampled_from([dr.ParallelBeam(cells, cell_size, offset), divergent_beam]))
    angles = st.floats(-7, 7) | st.integers(0, 8).map(lambda index: index * np.pi / 4)
    return dr.Projector(geometry, draw(st.lists(angles, min_size=1, max_size=4)), volume, draw(st.integers(1, 2)))


@given(draw_projector())
def test_adjoint_identity_in_float64(operator):
    generator = np.random.default_rng(0)
    x = generator.random((2, *operator.domain_shape))
    y = generator.random((2, *operator.range_shape))
    assert np.vdot(operator(x), y) == pytest.approx(np.vdot(x, operator.T(y)), rel=1e-12)


@given(draw_projector())
def test_kernels_match_torch_reference(operator):
    paths = joseph.trace_rays(Beam(operator.geometry, operator.angles).get_all_rays(slice(None)), operator.volume)
    view_indices = torch.arange(len(operator.angles))
    pairs = (view_indices // 2, view_indices)
    padded_frames, interior = TracedProjector(
        operator.geometry, operator.angles, operator.volume, 1, torch.device("cpu"), torch.float64
    ).allocate_frames(2)
    interior.copy_(torch.from_numpy(np.random.default_rng(0).random(interior.shape)))
    projections = joseph.project_pairs(padded_frames, interior, paths, *pairs)
    torch.testing.assert_close(projections, joseph.project_reference(interior, paths, *pairs))
    expected = interior.clone()
    joseph.backproject_reference(projections, paths, *pairs, expected)
    joseph.backproject_pairs(projections, paths, *pairs, padded_frames, interior)
    torch.testing.assert_close(interior, expected)


@pytest.mark.parametrize("is_fan_beam", [False, True])
def test_projection_matches_astra(is_fan_beam):
    volume = dr.Volume((80, 96), 1.0)
    angles = np.linspace(0, 2 * np.pi, 31)
    y, x = np.meshgrid(*volume.centres(), indexing="ij")
    image = np.exp(-((x - 12) ** 2 + (y + 9) ** 2) / 150).astype("f4")
    astra_arguments = ("fanflat", 1.5, 100, angles, 200.0, 100.0) if is_fan_beam else ("parallel", 1.0, 100, angles)
    projector_type = "line_fanflat" if is_fan_beam else "linear"
    projector_id = astra.create_projector(
        projector_type, astra.create_proj_geom(*astra_arguments), astra.create_vol_geom(80, 96)
    )
    expected = astra.OpTomo(projector_id).FP(image)
    geometry = dr.FanBeam(100, 1.5, 200.0, 100.0) if is_fan_beam else dr.ParallelBeam(100, 1.0)
    assert compute_relative_error(dr.Projector(geometry, angles, volume)(image), expected) < 0.01


@pytest.fixture
def small_projector():
    return dr.Projector(dr.FanBeam(7, 0.5, 3.0, 2.0), [0.3, 2.0, 4.0], dr.Volume((4, 5), 0.4))


def test_projector_is_twice_differentiable(small_projector):
    for operator, shape in (
        (small_projector, small_projector.domain_shape),
        (small_projector.T, small_projector.range_shape),
    ):
        x = torch.rand(2, *shape, dtype=torch.float64, requires_grad=True)
        assert torch.autograd.gradcheck(operator, x)
        assert torch.autograd.gradgradcheck(operator, x)


def test_projector_preserves_array_type_dtype_and_batch_shape(small_projector):
    x = np.random.default_rng(0).integers(0, 9, (2, 3, 4, 5))
    expected = small_projector(x.astype("f8"))
    assert expected.dtype == np.float64
    assert expected.shape == (2, 3, 3, 7)
    np.testing.assert_allclose(expected[1, 2], small_projector(x[1, 2].astype("f8")))
    read_only_array = x.astype("f4")
    read_only_array.flags.writeable = False
    for variant in x, x.astype(">f4"), read_only_array, np.asfortranarray(x), x[..., ::-1].copy()[..., ::-1]:
        np.testing.assert_allclose(small_projector(variant), expected, rtol=1e-5)
    assert small_projector(torch.tensor(x, dtype=torch.bfloat16)).dtype == torch.bfloat16
    assert small_projector(x[:0]).shape == (0, 3, 3, 7)
    with pytest.raises(dr.InputError, match=r"ends in \(4, 5\)"):
        small_projector(np.zeros((5, 4)))


def test_chunked_tracing_matches_single_chunk(small_projector, monkeypatch):
    x = np.random.default_rng(0).random((2, 4, 5))
    expected = small_projector.T(small_projector(x))
    monkeypatch.setattr(frame_projector, "_RAY_CHUNK_SIZE", 14)
    monkeypatch.setattr(frame_projector, "_MAX_CACHED_RAY_COUNT", 7)
    chunked_projector = dr.Projector(small_projector.geometry, small_projector.angles, small_projector.volume)
    np.testing.assert_allclose(chunked_projector.T(chunked_projector(x)), expected)


@pytest.mark.cuda
def test_cuda_matches_cpu(small_projector):
    x = torch.rand(2, 4, 5)
    torch.testing.assert_close(
        small_projector.T(small_projector(x.cuda())).cpu(), small_projector.T(small_projector(x))
    )
