"""`dynrecon demo`."""

import time
from typing import Annotated, Literal

import typer

import dynrecon as dr
from dynrecon.cli import options, outputs

_IMAGE_SIZE = 64
_MIN_IMAGE_SIZE = 16
_MAX_IMAGE_SIZE = 256
_SAMPLE_HELP = "squares: two moving squares in 2D. rock: a porous rock in 3D, which is compressed until it shears."


def run_demo(
    sample: Annotated[Literal["squares", "rock"], typer.Option(help=_SAMPLE_HELP)] = "squares",
    size: Annotated[
        int, typer.Option(min=_MIN_IMAGE_SIZE, max=_MAX_IMAGE_SIZE, help="The image width in pixels.")
    ] = _IMAGE_SIZE,
    effort: options.EffortOption = 1.0,
    seed: options.SeedOption = 0,
    device: options.DeviceOption = None,
    quiet: options.QuietOption = False,
) -> None:
    """Simulate a moving sample, with one view per instant, and reconstruct it.

    The files are written to a new directory, dynrecon-demo. For the rock they include a figure of its strain.
    """
    from dynrecon.cli.demo_samples import simulate_rock, simulate_squares

    demo = simulate_rock(size, seed) if sample == "rock" else simulate_squares(size, seed)
    scan = demo.scan
    with outputs.create_output_directory("dynrecon-demo") as output_directory:
        start_time = time.perf_counter()
        result = dr.reconstruct(scan, volume=demo.volume, effort=effort, seed=seed, device=device, progress=not quiet)
        elapsed_seconds = time.perf_counter() - start_time
        score = f"PSNR {demo.compute_psnr(result):.2f} dB in {elapsed_seconds:.0f} s"
        print(f"{demo.description}, {len(scan.times)} views, one per instant: {score}")
        scan.save(output_directory / "scan.h5")
        outputs.write_outputs(result, scan, output_directory / "result.h5")
        if sample == "rock":
            figure_path = output_directory / "strain.png"
            result.plot("equivalent_strain").savefig(figure_path)
            print("Wrote", figure_path)
