import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import dynrecon as dr
from dynrecon.projection import frame_projector, joseph
from dynrecon.projection.frame_projector import PaddedFrames, TracedProjector, UprightProjector, create_frame_projector
from dynrecon.projection.rays import Beam
from dynrecon.scans.geometry import VectorBeam

CPU = torch.device("cpu")
CONE = dr.ConeBeam((13, 17), 0.2, 3.0, 2.0, 0.1)
VOLUME = dr.Volume((11, 14, 12), 0.15)
ANGLES = np.array([0.3, 1.4, 2.9, 5.0])
GUARD_SIZE = 4096


def make_vector_beam(geometry, angles, heights=0.0, row_signs=1, shear=0.0, tilt=0.0):
    """Return `geometry` at `angles` with each view raised by `heights`, and with a modified detector."""
    vectors = geometry.get_view_vectors(angles)
    poses = vectors.to_poses()
    poses[:, 2:] /= geometry.pitch[:, None]
    poses[:, int(vectors.parallel) : 2, 0] += np.reshape(heights, (-1, 1))
    poses[:, 2] *= np.reshape(row_signs, (-1, 1))
    poses[:, 2] += tilt * poses[:, 3]
    poses[:, 3, 0] += shear
    return VectorBeam(geometry.cells, geometry.cell_size, poses, vectors.parallel)


@st.composite
def draw_arguments(draw):
    """Draw (geometry, angles, volume, rays_per_cell). Pitches range from 0.1 to 20 voxels, and cones up to 45°."""
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    volume = dr.Volume(random.choice([1, 2, 7, 8, 9, 16, 21, 40], 3), 0.05)
    cells = tuple(random.choice([1, 2, 6, 8, 17, 33, 50], 2))
    cell_size = tuple(0.05 * np.exp(random.normal(0.2, 1, 2).clip(-1.5, 3)))
    offset = random.uniform(-0.3, 0.3)
    source_distance = np.linalg.norm(volume.half_extent[1:]) * random.uniform(1.1, 4) + 0.1
    geometry = dr.ConeBeam(cells, cell_size, source_distance, random.uniform(0, 1) * source_distance, offset)
    if draw(st.booleans()):
        geometry = dr.ParallelBeam(cells, cell_size, offset)
    angles = np.append(random.uniform(-7, 7, 2), random.integers(0, 4) * np.pi / 2)
    if draw(st.booleans()):
        heights = random.uniform(-1.5, 1.5, 3) * volume.half_extent[0]
        geometry = make_vector_beam(geometry, angles, heights, random.choice([-1, 1]), random.choice([0, 0.2]))
        angles = geometry.angles
    return geometry, angles, volume, draw(st.integers(1, 2))


def allocate_guarded_frames(projector):
    """Return two frames inside a buffer. An access outside them reads NaN, or overwrites a guard value."""
    storage, interior = projector.allocate_frames(2)
    buffer = torch.full((storage.numel() + 2 * GUARD_SIZE,), torch.nan, dtype=storage.dtype)
    guarded_storage = buffer[GUARD_SIZE:-GUARD_SIZE].view(storage.shape).zero_()
    guarded_interior = buffer.as_strided(interior.shape, interior.stride(), GUARD_SIZE + interior.storage_offset())
    return PaddedFrames(guarded_storage, guarded_interior), buffer


def apply_operators(projector):
    """Return the projection of random frames, and those frames plus the backprojection of random values."""
    random = np.random.default_rng(0)
    view_indices = torch.arange(len(projector.angles)).flip(0)
    frame_indices = torch.arange(len(view_indices)).clamp_max(1)
    frames, buffer = allocate_guarded_frames(projector)
    frames.interior.copy_(torch.from_numpy(random.random(frames.interior.shape)))
    projections = projector.project(frames, frame_indices, view_indices)
    values = torch.from_numpy(random.normal(size=projections.shape)).to(projections)
    buffer[:GUARD_SIZE] = buffer[-GUARD_SIZE:] = 0
    projector.backproject(values, frame_indices, view_indices, frames)
    assert not buffer[:GUARD_SIZE].any()
    assert not buffer[-GUARD_SIZE:].any()
    return projections.double(), frames.interior.double()


def assert_matches_traced_projector(arguments):
    actual = apply_operators(UprightProjector(*arguments, CPU, torch.float32))
    expected = apply_operators(TracedProjector(*arguments, CPU, torch.float64))
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)


@settings(max_examples=200)
@given(draw_arguments())
def test_upright_projector_matches_traced_projector(arguments):
    assume(UprightProjector(*arguments, CPU, torch.float32).is_applicable)
    assert_matches_traced_projector(arguments)


@given(draw_arguments())
def test_upright_projector_matches_torch_reference(arguments):
    geometry, angles, volume, _ = arguments
    projector = UprightProjector(geometry, angles, volume, 1, CPU, torch.float32)
    assume(projector.is_applicable)
    paths = joseph.trace_rays(Beam(geometry, angles).get_all_rays(slice(None)), volume)
    pairs = torch.tensor([0, 0, 1]), torch.arange(3)
    frames = projector.allocate_frames(2)
    frames.interior.copy_(torch.from_numpy(np.random.default_rng(0).random(frames.interior.shape)))
    expected_frames = frames.interior.double()
    expected_rays = joseph.project_reference(expected_frames, paths, *pairs)
    rays = projector.project(frames, *pairs)
    torch.testing.assert_close(rays.flatten(1).double(), expected_rays, atol=1e-5, rtol=1e-5)
    joseph.backproject_reference(expected_rays, paths, *pairs, expected_frames)
    projector.backproject(rays, *pairs, frames)
    torch.testing.assert_close(frames.interior.double(), expected_frames, atol=1e-5, rtol=1e-5)


def test_upright_projector_is_accurate_in_tall_volume():
    assert_matches_traced_projector(
        (dr.ConeBeam((2500, 3), 0.13, 300.0, 150.0), ANGLES, dr.Volume((2048, 3, 2), 0.1), 1)
    )


def test_chunked_transpose_matches_traced_projector(monkeypatch):
    monkeypatch.setattr(frame_projector, "_UPRIGHT_RAY_CHUNK_SIZE", 2 * 13 * 17)
    assert_matches_traced_projector((CONE, ANGLES, VOLUME, 1))


@pytest.mark.parametrize(
    ("geometry", "expected_class"),
    [
        pytest.param(CONE, UprightProjector, id="cone"),
        pytest.param(dr.ParallelBeam((6, 9), 0.3), UprightProjector, id="parallel"),
        pytest.param(dr.ConeBeam((13, 40), 0.2, 1.6, 0.0), UprightProjector, id="wide cone"),
        pytest.param(make_vector_beam(CONE, ANGLES, heights=ANGLES / 5), UprightProjector, id="helical"),
        pytest.param(make_vector_beam(CONE, ANGLES, row_signs=-1), UprightProjector, id="rows along -z"),
        pytest.param(make_vector_beam(CONE, ANGLES, row_signs=[1, -1, 1, 1]), TracedProjector, id="mixed row order"),
        pytest.param(make_vector_beam(CONE, ANGLES, tilt=0.01), TracedProjector, id="tilted"),
        pytest.param(dr.ConeBeam((40, 9), 0.3, 3.0, 2.0), TracedProjector, id="z dominant"),
        pytest.param(dr.ParallelBeam((6, 9), (0.001, 0.3)), TracedProjector, id="dense rows"),
    ],
)
def test_projector_class_depends_on_geometry(geometry, expected_class):
    angles = getattr(geometry, "angles", ANGLES)
    assert type(create_frame_projector(geometry, angles, VOLUME, 1, CPU, torch.float32)) is expected_class
