"""`dynrecon compare`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import dynrecon as dr
from dynrecon.cli import console, options, outputs
from dynrecon.cli.config import ConfigOption


@options.add_scan_options
def compare_methods(
    scan_options: dict[str, Any],
    scan: options.ScanArgument,
    config: ConfigOption = None,
    methods: Annotated[
        str | None, typer.Option(help="A subset of fbp,sirt,tv,grid,field,transport,template,default. By default, all.")
    ] = None,
    truth: Annotated[Path | None, typer.Option(help="A .npy or TIFF stack of the ground truth frames.")] = None,
    true_velocity: Annotated[Path | None, typer.Option(help="A .npy file of the ground truth velocities.")] = None,
    window: Annotated[int | None, typer.Option(help="For fbp and sirt: the number of views per frame.")] = None,
    size: options.SizeOption = None,
    pixel_size: options.PixelSizeOption = None,
    centre: options.CentreOption = None,
    shape: options.ShapeOption = None,
    effort: options.EffortOption = 1.0,
    seed: options.SeedOption = 0,
    device: options.DeviceOption = None,
    quiet: options.QuietOption = False,
) -> None:
    """Run every method on a scan, and score each on held-out views or against the ground truth.

    The table and the figure are written to a new directory, dynrecon-compare.
    """
    from dynrecon.cli import option_parsing

    loaded_scan = dr.load_scan(scan, **scan_options)
    console.print_notes(loaded_scan.about["notes"])
    volume = option_parsing.resolve_volume(loaded_scan.geometry.default_volume(), size, pixel_size, centre, shape)
    method_names = None if methods is None else methods.replace(",", " ").split()
    with outputs.create_output_directory("dynrecon-compare") as output_directory:
        comparison = dr.compare(
            loaded_scan,
            method_names,
            truth=option_parsing.read_array("--truth", truth),
            true_velocity=option_parsing.read_array("--true-velocity", true_velocity),
            window=window,
            volume=volume,
            effort=effort,
            seed=seed,
            device=device,
            progress=not quiet,
        )
        table = comparison.table()
        table_path = output_directory / "table.md"
        figure_path = output_directory / "frames.png"
        print(table)
        table_path.write_text(table + "\n", encoding="utf-8")
        comparison.plot().savefig(figure_path)
        print(f"Wrote {table_path}, {figure_path}")
