"""`Projector`, forward plus adjoint, on one thread: against ASTRA in 2D, and against RTK and mbirtorch in 3D."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import astra
import numpy as np
import torch

import dynrecon as dr
from benchmarks import figures
from benchmarks.harness import Row, parse_arguments, time_call, write_report
from benchmarks.peer_projectors import ProjectorPair, create_mbirtorch_pair, create_rtk_pair
from phantoms import blob

_REPEAT_COUNT = 5
_CONE_REPEAT_COUNT = 3  # the minimum excludes the first call, which compiles
_BANDWIDTH_VALUE_COUNT = 1 << 26  # 256 MiB of float32, which exceeds the caches


def compare_projectors(size: int, view_count: int, is_fan_beam: bool) -> Row:
    angles = np.arange(view_count) * 2 * np.pi / view_count
    volume = dr.Volume((size, size), 1.0)
    rows, columns = np.meshgrid(*volume.centres(), indexing="ij")
    image = np.exp(-80 * ((columns / size - 0.1) ** 2 + (rows / size + 0.2) ** 2)).astype(np.float32)
    geometry: dr.Geometry
    if is_fan_beam:
        geometry = dr.FanBeam(size, 1.5, 2 * size, size)
        astra_geometry = astra.create_proj_geom("fanflat", 1.5, size, angles, 2 * size, size)
        astra_type = "line_fanflat"
    else:
        geometry = dr.ParallelBeam(size, 1.0)
        astra_geometry = astra.create_proj_geom("parallel", 1.0, size, angles)
        astra_type = "linear"
    projector = dr.Projector(geometry, angles, volume)
    operator = astra.OpTomo(astra.create_projector(astra_type, astra_geometry, astra.create_vol_geom(size, size)))

    def apply_operators(forward: Any, adjoint: Any) -> np.ndarray:
        projections = forward(image)
        adjoint(projections)
        return projections

    actual, seconds = time_call(apply_operators, projector, projector.T, repeat_count=_REPEAT_COUNT)
    expected, astra_seconds = time_call(apply_operators, operator.FP, operator.BP, repeat_count=_REPEAT_COUNT)
    return {
        "size": size,
        "views": view_count,
        "ASTRA projector": astra_type,
        "dynrecon, ms": 1e3 * seconds,
        "ASTRA, ms": 1e3 * astra_seconds,
        "ratio": astra_seconds / seconds,
        "difference, %": float(100 * np.linalg.norm(actual - expected) / np.linalg.norm(expected)),
    }


def report_2d(args: argparse.Namespace) -> None:
    problem_sizes = [(32, 10)] if args.quick else [(256, 360), (1024, 90)]
    rows = [
        compare_projectors(size, view_count, is_fan_beam)
        for size, view_count in problem_sizes
        for is_fan_beam in (False, True)
    ]
    label_columns = ["size", "views", "ASTRA projector"]
    figure = figures.plot_bars(rows, label_columns, ["dynrecon, ms", "ASTRA, ms"], "milliseconds")
    write_report("projector_speed", rows, figure, args)


def measure_bandwidths() -> tuple[float, float]:
    """Return the bytes per second that one thread reads from memory, and that it reads plus writes in place."""
    values = np.ones(_BANDWIDTH_VALUE_COUNT, np.float32)
    _, read_seconds = time_call(values.max, repeat_count=_REPEAT_COUNT)
    _, update_seconds = time_call(np.negative, values, out=values, repeat_count=_REPEAT_COUNT)
    return values.nbytes / read_seconds, 2 * values.nbytes / update_seconds


def create_dynrecon_pair(geometry: dr.ConeBeam, angles: np.ndarray, size: int) -> ProjectorPair:
    projector = dr.Projector(geometry, angles, dr.Volume((size,) * 3, 1.0))
    return ProjectorPair(projector, projector.T)


CONE_PROJECTORS: dict[str, Callable[[dr.ConeBeam, np.ndarray, int], ProjectorPair]] = {
    "dynrecon": create_dynrecon_pair,
    "RTK, Joseph": partial(create_rtk_pair, backprojector_name="JosephBackProjectionImageFilter"),
    "RTK, voxel-driven adjoint": partial(create_rtk_pair, backprojector_name="BackProjectionImageFilter"),
    "mbirtorch": create_mbirtorch_pair,
}


def compare_cone_projectors(size: int, view_count: int) -> list[Row]:
    """Return a row for each installed package. "difference" is from the exact line integrals of a Gaussian.

    A rate counts one read of each voxel per view for the projection, and a read and a write for the adjoint.
    """
    angles = (np.arange(view_count) + 0.3) * 2 * np.pi / view_count
    geometry = dr.ConeBeam((size, size), 1.5, 2 * size, size)
    phantom = blob((0.1 * size, -0.15 * size, 0.05 * size), 0.08 * size)
    image = phantom.image([0], dr.Volume((size,) * 3, 1.0), samples=1)[0].astype(np.float32)
    expected = dr.simulate(phantom, geometry, angles, np.zeros(view_count), noise=0, rays_per_cell=1).projections
    read_bandwidth, update_bandwidth = measure_bandwidths()
    rows: list[Row] = []
    for name, create_pair in CONE_PROJECTORS.items():
        try:
            pair = create_pair(geometry, angles, size)
        except ImportError as error:
            print(f"Skipping {name}: {error}. RTK's package is itk-rtk, and mbirtorch's is mbirtorch.")
            continue
        ordered_image = np.ascontiguousarray(image.transpose(pair.image_axes))
        actual, forward_seconds = time_call(pair.project, ordered_image, repeat_count=_CONE_REPEAT_COUNT)
        _, adjoint_seconds = time_call(pair.backproject, actual, repeat_count=_CONE_REPEAT_COUNT)
        pair_milliseconds = 1e3 * (forward_seconds + adjoint_seconds)
        rows.append(
            {
                "projector": name,
                "forward, ms": 1e3 * forward_seconds,
                "adjoint, ms": 1e3 * adjoint_seconds,
                "pair, ms": pair_milliseconds,
                "ratio": pair_milliseconds / rows[0]["pair, ms"] if rows else 1.0,
                "forward, GB/s": view_count * image.nbytes / forward_seconds / 1e9,
                "memory read, GB/s": read_bandwidth / 1e9,
                "adjoint, GB/s": 2 * view_count * image.nbytes / adjoint_seconds / 1e9,
                "memory read and write, GB/s": update_bandwidth / 1e9,
                "difference, %": float(100 * np.linalg.norm(actual - expected) / np.linalg.norm(expected)),
            }
        )
    return rows


def report_3d(args: argparse.Namespace) -> None:
    size, view_count = (16, 4) if args.quick else (192, 24)
    rows = compare_cone_projectors(size, view_count)
    figure = figures.plot_bars(rows, ["projector"], ["forward, ms", "adjoint, ms"], "milliseconds")
    write_report("projector_speed_3d", rows, figure, args, size=size, views=view_count)


def main() -> None:
    args = parse_arguments(__doc__)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        report_2d(args)
        report_3d(args)
    finally:
        torch.set_num_threads(thread_count)


if __name__ == "__main__":
    main()
