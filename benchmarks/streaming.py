"""Seconds and peak memory of `dynrecon reconstruct` on scan files of increasing size, at low effort. Requires Linux."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import dynrecon as dr
import phantoms
from benchmarks import figures
from benchmarks.cases import compute_psnr
from benchmarks.harness import GIB, Row, parse_arguments, time_call, write_report


class ExtrudedSinogram:
    """Lazy 3D projections that repeat a 2D `sinogram` in every row of a square detector."""

    def __init__(self, sinogram: np.ndarray) -> None:
        self.sinogram = sinogram
        self.shape = (*sinogram.shape, sinogram.shape[1])
        self.dtype = sinogram.dtype

    def __getitem__(self, views: slice) -> np.ndarray:
        return np.repeat(self.sinogram[views][..., None, :], self.shape[1], axis=-2)


def measure_command(view_count: int, cell_count: int, effort: float) -> Row:
    phantom = phantoms.two_squares()
    cell_size = 2.2 / cell_count
    slice_scan = dr.simulate(phantom, dr.ParallelBeam(cell_count, cell_size), "golden", np.linspace(0, 1, view_count))
    projections = ExtrudedSinogram(slice_scan.projections.astype(np.float32))
    geometry = dr.ParallelBeam((cell_count, cell_count), cell_size)
    with tempfile.TemporaryDirectory() as directory:
        scan_path = Path(directory, "scan.h5")
        output_path = Path(directory, "out.h5")
        dr.Scan(projections, slice_scan.angles, slice_scan.times, geometry).save(scan_path)
        arguments = "reconstruct", scan_path, "-o", output_path, "--effort", f"{effort}", "--quiet"
        process = subprocess.Popen([sys.executable, "-m", "dynrecon", *arguments])
        (_, wait_status, usage), seconds = time_call(os.wait4, process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(wait_status)
        if process.returncode:
            raise SystemExit(f"dynrecon reconstruct failed with exit code {process.returncode}.")
        actual = dr.load_result(output_path).image([0.5], dr.Volume((1, 64, 64), 2 / 64))[0]
        expected = phantom.image([0.5], dr.Volume((64, 64), 2 / 64))
        return {
            "views": view_count,
            "cells": f"{cell_count}²",
            "file, GiB": scan_path.stat().st_size / GIB,
            "peak RSS, GiB": usage.ru_maxrss * 1024 / GIB,
            "seconds": seconds,
            "PSNR of a slice at 64²": compute_psnr(actual, expected),
        }


def main() -> None:
    args = parse_arguments(__doc__)
    scan_sizes = [(20, 16)] if args.quick else [(1024, 320), (102, 1024), (1024, 1024)]
    effort = 0.002 if args.quick else 0.05
    rows = [measure_command(view_count, cell_count, effort) for view_count, cell_count in scan_sizes]
    figure = figures.plot_bars(rows, ["views", "cells"], ["file, GiB", "peak RSS, GiB"], "GiB")
    write_report("streaming", rows, figure, args, effort=effort)


if __name__ == "__main__":
    main()
