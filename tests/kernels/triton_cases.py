"""Comparisons of each Triton kernel with the CPU's kernel or its torch definition.

Triton selects its interpreter on import, so without a GPU the cases run in a subprocess:
`python -m tests.kernels.triton_cases interpret|compile OUTPUT_PATH` writes each case's traceback, or null, as JSON.
"""

import json
import sys
import traceback
from functools import partial
from pathlib import Path

import numpy as np
import torch

import dynrecon as dr
from dynrecon.kernels import template_step as cpu_step_kernels
from dynrecon.models.template_model import allocate_voxels, get_interior
from dynrecon.objective.voxel_prior import VoxelPrior
from dynrecon.projection.frame_projector import PROJECTOR_CHECK, TracedProjector, TritonProjector
from dynrecon.projection.voxel_backprojection import (
    BACKPROJECTION_CHECK,
    backproject_reference,
    backproject_with_triton,
)
from dynrecon.projection.warp import SplineAxis, Warp, allocate_template
from dynrecon.scans.geometry import VectorBeam
from dynrecon.solvers.template.voxel_optimiser import VoxelOptimiser

CPU = torch.device("cpu")
ARCHITECTURES = (80, 90)
TOLERANCES = {torch.float32: 2e-5, torch.float64: 1e-12}


def make_random_values(*shape, dtype=torch.float32):
    return torch.from_numpy(np.random.default_rng(shape).random(shape)).to(dtype)


def compare_projector(geometry, shape, device, dtype=torch.float32, rays_per_cell=1, use_64_bit_indices=False):
    angles = getattr(geometry, "angles", np.array([0.0, 2.1, 4.0]))
    volume = dr.Volume(shape, 0.2)
    frame_count = 1 if use_64_bit_indices else 2
    results = []
    for projector_class, projector_device in (TritonProjector, device), (TracedProjector, CPU):
        projector = projector_class(geometry, angles, volume, rays_per_cell, projector_device, dtype)
        frames = projector.allocate_frames(frame_count)
        frames.interior.copy_(make_random_values(frame_count, *shape, dtype=dtype))
        if use_64_bit_indices:  # a single frame may have any stride, and its stride selects the index type
            storage = frames.storage
            frames = frames._replace(storage=storage.as_strided(storage.shape, (2**31, *storage.stride()[1:])))
        view_indices = torch.arange(len(angles), device=projector_device).flip(0)
        frame_indices = torch.arange(len(angles), device=projector_device).clamp_max(frame_count - 1)
        projections = projector.project(frames, frame_indices, view_indices)
        values = make_random_values(*projections.shape, dtype=dtype).to(projector_device) - 0.5
        projector.backproject(values, frame_indices, view_indices, frames)
        results.append((projections, frames.interior))
    return list(zip(*results, strict=True))


def make_oblique_beam(is_parallel):
    """Return a tilted detector in three views, whose central rays are steepest along z, y and x."""
    directions = np.array([[1.0, 0.8, -0.3], [0.2, -1.0, 0.5], [-0.7, 0.1, 1.0]])
    column_steps = np.cross(directions, [0.3, 0.5, 0.8])
    row_steps = np.cross(directions, column_steps)
    sources = directions if is_parallel else -3 * directions
    return VectorBeam((7, 6), 0.3, np.stack([sources, directions + 0.1, row_steps, column_steps], 1), is_parallel)


def compare_backprojection(shape, detector_shape, device, dtype=torch.float32):
    volume = dr.Volume(shape, 0.05)
    views = make_random_values(3, *detector_shape, dtype=dtype)
    matrices = 4 * make_random_values(3, 3, volume.ndim + 1, dtype=dtype) - 2
    matrices[:, 2] /= 8
    matrices[:, 2, -1] = 1
    expected = make_random_values(*shape, dtype=dtype)
    actual = expected.to(device, copy=True)
    backproject_reference(views, matrices, volume, expected)
    backproject_with_triton(views.to(device), matrices.to(device), volume, actual)
    return [(actual, expected)]


def create_warp(shape, cell_counts, device):
    positions = [torch.linspace(0, count, size, device=device) for size, count in zip(shape, cell_counts, strict=True)]
    return Warp([SplineAxis.from_positions(*pair) for pair in zip(positions, cell_counts, strict=True)])


def compare_warp(shape, cell_counts, has_gain, device):
    ndim = len(shape)
    voxels = make_random_values(*(9, 8, 10)[:ndim]).requires_grad_()
    coefficients = make_random_values(2, ndim + has_gain, *(count + 3 for count in cell_counts))
    coefficients[:, :ndim] = 16 * coefficients[:, :ndim] - 4  # some samples are outside the template
    coefficients.requires_grad_()
    frame_gradient = make_random_values(2, *shape) - 0.5
    expected_frames = create_warp(shape, cell_counts, CPU).apply_reference(voxels, coefficients)
    expected_gradients = torch.autograd.grad(expected_frames, (voxels, coefficients), frame_gradient)

    warp = create_warp(shape, cell_counts, device)
    template = allocate_template(voxels.shape, device).copy_(voxels.detach())
    template_gradient = allocate_template(voxels.shape, device)
    coefficients = coefficients.detach().to(device)
    frames = warp.allocate_frames(2).zero_()
    warp.apply(template, coefficients, frames, use_triton=True)
    frame_gradient = warp.allocate_frames(2).copy_(frame_gradient)
    coefficient_gradient = warp.backpropagate(template, coefficients, frame_gradient, template_gradient, True)
    actual = frames, template_gradient, coefficient_gradient
    return list(zip(actual, (expected_frames.detach(), *expected_gradients), strict=True))


def compare_template_step(shape, device):
    from dynrecon.kernels.gpu import template_step as gpu_step_kernels

    results = []
    for kernels, kernel_device in (gpu_step_kernels, device), (cpu_step_kernels, CPU):
        template = allocate_voxels(dr.Volume(shape), kernel_device)
        values = make_random_values(4, *template.shape)
        template.copy_(2 * values[0])
        optimiser = VoxelOptimiser(template, VoxelPrior(0.3, 0.7, 0.2, 0.01))
        optimiser._settings[cpu_step_kernels.STEP_SIZE] = 0.3
        state = optimiser.gradient, optimiser.means, optimiser.squares
        for tensor, initial_values in zip(state, values[1:], strict=True):
            tensor.copy_(initial_values)
        optimiser.apply_kernels(kernels)
        results.append([get_interior(tensor) for tensor in state])
    return list(zip(*results, strict=True))


def run_device_check(check, variant, device):
    return check.run(device, *variant)


CONE_BEAM = dr.ConeBeam((35, 6), (0.07, 0.5), 3.0, 2.0, 0.1)
FAN_BEAM = dr.FanBeam(131, 0.04, 3.0, 2.0, -0.2)

# Together these reach every line of every kernel, so they are also compiled ahead of time.
COMPILED_CASES = {
    "joseph cone": partial(compare_projector, CONE_BEAM, (5, 8, 7)),
    "joseph parallel 2D float64": partial(compare_projector, dr.ParallelBeam(9, 0.3), (8, 7), dtype=torch.float64),
    "joseph 64-bit indices": partial(compare_projector, make_oblique_beam(True), (6, 5, 7), use_64_bit_indices=True),
    "backprojection 3D": partial(compare_backprojection, (3, 7, 35), (5, 9)),
    "backprojection 2D float64": partial(compare_backprojection, (7, 35), (1, 9), dtype=torch.float64),
    "warp 3D with gain": partial(compare_warp, (35, 4, 5), (15, 1, 2), True),
    "warp 2D": partial(compare_warp, (18, 35), (2, 3), False),
    "template step 3D": partial(compare_template_step, (13, 3, 14)),
    "template step 2D": partial(compare_template_step, (5, 270)),
}
CASES = COMPILED_CASES | {
    "joseph fan": partial(compare_projector, FAN_BEAM, (8, 7)),
    "joseph fan 64-bit indices": partial(compare_projector, FAN_BEAM, (3, 9), use_64_bit_indices=True),
    "joseph oblique cone": partial(compare_projector, make_oblique_beam(False), (9, 5, 7)),
    "joseph oblique cone float64": partial(compare_projector, make_oblique_beam(False), (5, 9, 7), dtype=torch.float64),
    "joseph one slice": partial(compare_projector, dr.ParallelBeam((2, 4), 0.45), (1, 6, 7), rays_per_cell=2),
    "backprojection 2D": partial(compare_backprojection, (35, 7), (1, 9)),
    "backprojection one cell": partial(compare_backprojection, (2, 3, 4), (1, 1)),
    "warp 3D": partial(compare_warp, (6, 4, 5), (1, 2, 1), False),
    "warp 2D with gain": partial(compare_warp, (5, 40), (1, 20), True),
    "projector check 2D": partial(run_device_check, PROJECTOR_CHECK, (2, False, torch.float32)),
    "projector check 3D": partial(run_device_check, PROJECTOR_CHECK, (3, True, torch.float32)),
    "backprojection check 2D": partial(run_device_check, BACKPROJECTION_CHECK, (2, torch.float32)),
    "backprojection check 3D": partial(run_device_check, BACKPROJECTION_CHECK, (3, torch.float32)),
}


def assert_case_matches(name, device=CPU):
    for actual, expected in CASES[name](device):
        scale = float(expected.abs().max())
        assert scale > 0
        torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=TOLERANCES[expected.dtype] * scale)


def assert_case_compiles(name):
    """Run a case with each kernel launch replaced by a compilation for each of `ARCHITECTURES`."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import JITFunction, mangle_type

    binaries = []

    def compile_kernel(kernel, *arguments, grid, warmup, num_warps=4, **constants):
        signature = dict(zip(kernel.arg_names, map(mangle_type, arguments), strict=False))
        source = ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants)
        for architecture in ARCHITECTURES:
            target = GPUTarget("cuda", architecture, 32)
            binaries.append(triton.compile(source, target=target, options={"num_warps": num_warps}).asm["cubin"])

    JITFunction.run = compile_kernel
    CASES[name](CPU)
    assert binaries
    assert all(binaries)


def main(mode, output_path):
    modes = {"interpret": (assert_case_matches, CASES), "compile": (assert_case_compiles, COMPILED_CASES)}
    run_case, names = modes[mode]
    failures = dict.fromkeys(names)
    for name in names:
        try:
            run_case(name)
        except Exception:
            failures[name] = traceback.format_exc()
    Path(output_path).write_text(json.dumps(failures))


if __name__ == "__main__":
    main(*sys.argv[1:])
