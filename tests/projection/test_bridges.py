import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dynrecon as dr
import phantoms
from dynrecon.projection.external import PROJECTORS
from tests.helpers import VOLUME, compute_disc_psnr, compute_relative_error, run_reconstruction
from tests.io.writers import create_static_phantom

astra = pytest.importorskip("astra")
ANGLES = np.linspace(0.2, 6, 12)
GEOMETRIES = [
    dr.ParallelBeam(40, 0.06),
    dr.FanBeam(40, 0.1, 3, 2),
    dr.ParallelBeam((6, 40), (0.1, 0.06)),
    dr.ConeBeam((6, 40), (0.2, 0.1), 3, 2),
]
ASTRA_ARGUMENTS = [
    ("parallel", 0.06, 40, ANGLES),
    ("fanflat", 0.1, 40, ANGLES, 3, 2),
    ("parallel3d", 0.06, 0.1, 6, 40, ANGLES),
    ("cone", 0.1, 0.2, 6, 40, ANGLES, 3, 2),
]


def import_tomosipo():
    package = pytest.importorskip("tomosipo")
    try:
        package.volume()
    except TypeError:
        pytest.skip("this tomosipo does not run with NumPy 2")
    return package


def create_perturbed_geometry(geometry_index, angles=ANGLES, standard_deviation=0.05):
    """Return an ASTRA vector geometry with random errors in its positions, and smaller ones in its detector steps."""
    circular_geometry = astra.create_proj_geom(*ASTRA_ARGUMENTS[geometry_index]) | {"ProjectionAngles": angles}
    astra_geometry = astra.geom_2vec(circular_geometry)
    shape = astra_geometry["Vectors"].shape
    position_column_count = 2 * GEOMETRIES[geometry_index].ndim
    scales = np.where(np.arange(shape[1]) < position_column_count, standard_deviation, standard_deviation / 20)
    astra_geometry["Vectors"] += np.random.default_rng(0).normal(0, 1, shape) * scales
    return astra_geometry


def project_with_astra(astra_geometry, volume, image):
    projector_type = "line" if "parallel" in astra_geometry["type"] else "line_fanflat"
    projector_id = astra.create_projector(projector_type, astra_geometry, volume)
    projections = astra.OpTomo(projector_id).FP(image.astype(np.float32))
    astra.projector.delete(projector_id)
    return projections


@pytest.mark.parametrize(("geometry", "arguments"), list(zip(GEOMETRIES, ASTRA_ARGUMENTS, strict=True)))
def test_projection_geometry_round_trip(geometry, arguments):
    astra_geometry = astra.create_proj_geom(*arguments)
    assert dr.from_astra(astra_geometry)[0] == geometry
    np.testing.assert_equal(dr.to_astra(geometry, ANGLES), astra_geometry)
    vectors = astra.geom_2vec(astra_geometry)
    np.testing.assert_allclose(dr.to_astra(geometry, ANGLES, vectors=True)["Vectors"], vectors["Vectors"], atol=1e-12)
    shifted_geometry, angles = dr.from_astra(astra.geom_postalignment(astra_geometry, 2.5))
    assert type(shifted_geometry) is type(geometry)
    assert shifted_geometry.detector_offset == pytest.approx(2.5 * geometry.pitch[-1])
    np.testing.assert_allclose(angles, ANGLES)


def test_volume_round_trip():
    for astra_volume, volume in (
        (astra.create_vol_geom(4, 6), dr.Volume((4, 6))),
        (astra.create_vol_geom(4, 6, 2, -1.5, 1.5, -1, 1, -0.5, 0.5), dr.Volume((2, 4, 6), 0.5)),
    ):
        assert dr.from_astra(astra_volume) == volume
        assert dr.to_astra(volume) == astra_volume


def test_invalid_astra_geometry_raises_input_error():
    for invalid_geometry, expected_message in (
        (astra.create_vol_geom(4, 4, -1, 1, -2, 2), "square"),
        ({"type": "cone"}, "DetectorRowCount"),
        ({"type": "parallel_vec", "DetectorCount": 4, "Vectors": np.ones((3, 5))}, r"\(views, 6\)"),
        ({"type": "parallel_vec", "DetectorCount": 4, "Vectors": np.ones((3, 6))}, "do not cross"),
    ):
        with pytest.raises(dr.InputError, match=expected_message):
            dr.from_astra(invalid_geometry)


@given(st.sampled_from([1, 3]), st.lists(st.sampled_from([0.0, 1.0, 1.1, 4.0, -9.0]), min_size=1, max_size=9))
def test_vectors_round_trip_in_any_view_order(geometry_index, angles):
    astra_geometry = create_perturbed_geometry(geometry_index, np.array(angles))
    geometry, view_angles = dr.from_astra(astra_geometry)
    np.testing.assert_allclose(
        dr.to_astra(geometry, view_angles[::-1])["Vectors"], astra_geometry["Vectors"][::-1], atol=1e-12
    )
    assert dr.Geometry.from_dict(geometry.to_dict()) == geometry


@pytest.mark.parametrize("geometry_index", [0, 1])
def test_vector_beam_projection_matches_astra(geometry_index):
    astra_geometry = create_perturbed_geometry(geometry_index)
    fine_volume = dr.Volume((200, 200), 0.01)
    geometry, angles = dr.from_astra(astra_geometry)
    assert isinstance(geometry, dr.VectorBeam)
    image = create_static_phantom().image([0], fine_volume)[0]
    expected = project_with_astra(astra_geometry, dr.to_astra(fine_volume), image)
    assert compute_relative_error(dr.Projector(geometry, angles, fine_volume, rays_per_cell=1)(image), expected) < 0.01
    assert (
        compute_relative_error(
            dr.Projector(GEOMETRIES[geometry_index], ANGLES, fine_volume, rays_per_cell=1)(image), expected
        )
        > 0.05
    )


def test_perturbed_geometry_reconstructs_and_saves(tmp_path):
    astra_geometry = create_perturbed_geometry(1, np.arange(90) * np.pi / 45, 0.01)
    fine_volume = dr.Volume((200, 200), 0.01)
    astra_geometry["Vectors"][:, 2:4] += (
        np.random.default_rng(1).normal(0, 2, (90, 1)) * astra_geometry["Vectors"][:, 4:]
    )
    geometry, angles = dr.from_astra(astra_geometry)
    projections = project_with_astra(
        astra_geometry, dr.to_astra(fine_volume), create_static_phantom().image([0], fine_volume)[0]
    )
    dr.Scan(projections, angles, np.zeros(90), geometry).save(tmp_path / "scan.h5")
    for method in dr.FBP(), dr.Grid(motion=False), dr.NeuralField(steps=150):
        run_reconstruction(dr.load_scan(tmp_path / "scan.h5"), method).save(tmp_path / "out.h5")
        result = dr.load_result(tmp_path / "out.h5")
        assert result.geometry == geometry
        assert compute_relative_error(result.image([0]), create_static_phantom().image([0], VOLUME)) < 0.2
    with pytest.raises(dr.InputError, match=r"geometry\.angles"):
        dr.Scan(projections, np.zeros(90), np.zeros(90), geometry)


def test_fbp_rejects_helical_orbit():
    astra_geometry = astra.geom_2vec(astra.create_proj_geom(*ASTRA_ARGUMENTS[3]))
    astra_geometry["Vectors"][:, [2, 5]] += np.linspace(-0.5, 0.5, 12)[:, None]
    scan = dr.simulate(phantoms.moving_balls(), *dr.from_astra(astra_geometry), np.zeros(12), rays_per_cell=1)
    with pytest.raises(dr.InputError, match="Use SIRT"):
        dr.reconstruct(scan, dr.FBP(), progress=False)


def assert_operator_matches_built_in(name, geometry, adjoint_tolerance):
    volume = dr.Volume((6, 32, 32)[-geometry.ndim :], 2 / 32)
    geometry = geometry.changed(detector_offset=0.13)
    external = PROJECTORS[name](geometry, ANGLES, volume, rays_per_cell=2)
    built_in = dr.Projector(geometry, ANGLES, volume, rays_per_cell=2)
    image = phantoms.blob((0.3, -0.2, 0.05)[: geometry.ndim], 0.2, 1).image([0], volume)
    actual = external(image)
    expected = built_in(image)
    assert compute_relative_error(actual, expected) < 0.03
    assert np.vdot(actual, expected) == pytest.approx(np.vdot(image, external.T(expected)), rel=adjoint_tolerance)


@pytest.mark.parametrize("geometry", GEOMETRIES[:2])
def test_astra_operator_matches_built_in(geometry):
    assert_operator_matches_built_in("astra", geometry, 1e-4)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["astra", "tomosipo"])
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_cuda_operator_matches_built_in(name, geometry):
    if name == "tomosipo":
        import_tomosipo()
    assert_operator_matches_built_in(name, geometry, 0.1)


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_3d_operator_receives_arrays_in_astra_layout(geometry, monkeypatch):
    """The built-in projector replaces CUDA, with volume rows along +y and projections as (row, angle, column)."""

    class FakeProjector(PROJECTORS["astra"]):
        uses_3d_operator = True

        def create_operators(self, astra_geometry, volume):
            projector = dr.Projector(*dr.from_astra(astra_geometry), dr.from_astra(volume), rays_per_cell=1)
            return lambda x: projector(x[:, ::-1]).swapaxes(0, 1), lambda y: projector.T(y.swapaxes(0, 1))[:, ::-1]

    monkeypatch.setattr(astra, "use_cuda", lambda: True)
    monkeypatch.setitem(PROJECTORS, "fake", FakeProjector)
    assert_operator_matches_built_in("fake", geometry, 1e-4)


@pytest.mark.parametrize(
    ("method", "options"),
    [(dr.Grid, {"frames": 6, "alternations": 3}), (dr.NeuralField.published, {"steps": 60, "width": 16})],
)
@pytest.mark.slow
def test_methods_run_on_astra(scan, method, options, monkeypatch):
    call_count = 0
    project_image = astra.OpTomo.FP

    def count_and_project(operator, image):
        nonlocal call_count
        call_count += 1
        return project_image(operator, image)

    monkeypatch.setattr(astra.OpTomo, "FP", count_and_project)
    expected = run_reconstruction(scan, method(**options))
    assert call_count == 0
    actual = run_reconstruction(scan, method(projector="astra", **options))
    assert call_count >= 60
    assert compute_disc_psnr(actual) == pytest.approx(compute_disc_psnr(expected), abs=1.5)


def test_unavailable_operator_raises_input_error():
    with pytest.raises(dr.InputError, match="published"):
        dr.NeuralField(projector="astra")
    with pytest.raises(dr.InputError, match="'tomosipo'"):
        dr.Grid(projector="tigre")
    if not astra.use_cuda():
        for name in "astra", "tomosipo":
            with pytest.raises(dr.InputError, match=r"without CUDA|needs that package"):
                PROJECTORS[name](GEOMETRIES[3], ANGLES, dr.Volume((4, 4, 4), 0.1))


def test_point_projection_matches_tomosipo():
    ts = import_tomosipo()
    assert dr.from_tomosipo(ts.volume(shape=(2, 4, 6), size=(1, 2, 3))) == dr.Volume((2, 4, 6), 0.5)
    cone = ts.cone(angles=7, shape=(40, 48), size=(4, 3.6), src_orig_dist=3, src_det_dist=5)
    tilted = ts.rotate(pos=0, axis=(0, 1, 0.3), angles=0.3) * ts.translate((0.1, 0, 0.1)) * cone.to_vec()
    parallel = ts.parallel(angles=7, shape=(40, 48), size=(2, 2.4))
    point = 0.2, -0.3, 0.25  # z, y, x
    for tomosipo_geometry, expected_type in (cone, dr.ConeBeam), (tilted, dr.VectorBeam), (parallel, dr.ParallelBeam):
        geometry, angles = dr.from_tomosipo(tomosipo_geometry)
        assert type(geometry) is expected_type
        projections = dr.simulate(
            phantoms.blob(point[::-1], 0.06, 1), geometry, angles, 0 * angles, noise=0
        ).projections
        cell_positions = np.indices((40, 48)) - np.array([19.5, 23.5])[:, None, None]
        centroids = np.einsum("vrc,arc->va", projections, cell_positions) / projections.sum((1, 2))[:, None]
        expected = tomosipo_geometry.project_point(point)
        np.testing.assert_allclose(centroids, expected, atol=0.1)
        astra_geometry = dr.to_astra(geometry, angles, vectors=True)
        np.testing.assert_allclose(ts.from_astra(astra_geometry).project_point(point), expected, atol=1e-6)
    assert ts.from_astra(dr.to_astra(dr.Volume((2, 4, 6), 0.5))) == ts.volume(shape=(2, 4, 6), size=(1, 2, 3))


@pytest.mark.parametrize("offsets", [np.full(4, 3.0), np.array([3.0, 1, -2, 0])], ids=["constant", "varying"])
def test_extra_detector_offset_gives_axis_position_in_cells(offsets):
    fields = dr.to_astra(dr.ParallelBeam(16, 0.5), [0, 0.5, 1, 1.5]) | {"option": {"ExtraDetectorOffset": offsets}}
    geometry, angles = dr.from_astra(fields)
    views = geometry.get_view_vectors(angles)
    np.testing.assert_allclose(views.centre + offsets[:, None] * views.steps[:, -1], 0, atol=1e-12)
