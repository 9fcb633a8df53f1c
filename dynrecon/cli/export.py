"""`dynrecon export`."""

import dataclasses
import functools
from pathlib import Path
from typing import Annotated, Any

import typer

import dynrecon as dr
from dynrecon.cli import console, options, outputs
from dynrecon.cli.config import list_input_options
from dynrecon.io.options import ScanOptions

_OUTPUT_HELP = (
    "Volumes: .vti or .pvd (ParaView), .zarr, .tif (ImageJ) or .ome.tif. Figures: .png, .pdf or .svg. Movies: .gif or "
    ".mp4. The report: .html. Tracks, curves or the frames' times: .csv. The options of the run: .toml. May be "
    "repeated. By default, a .tif and a .gif, or a .csv for --points and --labels, in the result's directory."
)
_QUANTITY_HELP = (
    "For volumes and figures: image, velocity, displacement, displacement_error, strain, volumetric_strain, "
    "equivalent_strain, principal_strain or change_times. By default, the image."
)
_REFERENCE_TIME_HELP = "The time from which motion is measured. By default, the first of several frames."
_POINTS_HELP = "For .csv: a text table of points to track, with a header such as name,x,y,z. y increases with the row."
_LABELS_HELP = "For .csv and the report: a TIFF or .npy image of the regions to follow, in which 0 is the background."


def export_result(
    result: Annotated[Path, typer.Argument(help="A result file of dynrecon reconstruct.")],
    output: Annotated[list[Path] | None, typer.Option("--output", "-o", help=_OUTPUT_HELP)] = None,
    quantity: Annotated[str | None, typer.Option(help=_QUANTITY_HELP)] = None,
    frames: options.FramesOption = None,
    reference_time: Annotated[float | None, typer.Option(help=_REFERENCE_TIME_HELP)] = None,
    gauge_length: Annotated[float | None, typer.Option(help="The length over which the strain is averaged.")] = None,
    size: Annotated[int | None, typer.Option(help="The image width in pixels. By default, as reconstructed.")] = None,
    pixel_size: options.PixelSizeOption = None,
    centre: options.CentreOption = None,
    shape: options.ShapeOption = None,
    points: Annotated[Path | None, typer.Option(help=_POINTS_HELP)] = None,
    labels: Annotated[Path | None, typer.Option(help=_LABELS_HELP)] = None,
    label_name: Annotated[list[str] | None, typer.Option(help="For .csv: as in 2=pore. May be repeated.")] = None,
    component: Annotated[str | None, typer.Option(help="For figures: one component, such as x, zz or 1.")] = None,
    grey_range: Annotated[
        tuple[float, float] | None, typer.Option(help="For figures and the report: the attenuation of black and white.")
    ] = None,
    colour_range: Annotated[
        tuple[float, float] | None, typer.Option(help="For figures: the two ends of the quantity's colour bar.")
    ] = None,
    opacity: Annotated[float | None, typer.Option(help="For figures: of the quantity over the image, 0 to 1.")] = None,
    fps: Annotated[float, typer.Option(help="For movies: frames per second.")] = 10.0,
    scan: Annotated[
        list[Path] | None, typer.Option(help="For the report's residual: the scan, if it has moved. May be repeated.")
    ] = None,
    overwrite: options.OverwriteOption = False,
) -> None:
    """Write the image, the displacement or the strain as volumes, tables, figures, a movie or a report."""
    from dynrecon.cli import export_options, option_parsing
    from dynrecon.output import export_formats
    from dynrecon.result import list_inputs

    loaded_result = dr.load_result(result)
    table_paths = [str(path.absolute()) for path in (points, labels) if path is not None]
    default_suffixes = [".tif", ".gif"] if quantity in (None, "image") else [".tif"]
    if table_paths:
        default_suffixes = [".csv"]
    suffix_by_path = {
        path: ".toml" if path.suffix.lower() == ".toml" else export_formats.validate_export_path(path, quantity)
        for path in output or [result.with_suffix(suffix) for suffix in default_suffixes]
    }
    suffixes = list(suffix_by_path.values())
    times = option_parsing.parse_frame_times(frames, loaded_result.times)
    if times is not None:
        for suffix in set(suffixes) - {".toml"}:
            export_formats.validate_export_times(loaded_result, times, suffix)
    volume = None
    if any(value is not None for value in (size, pixel_size, centre, shape)):
        volume = option_parsing.resolve_volume(loaded_result.volume, size, pixel_size, centre, shape)
    format_options = export_options.read_table_options(loaded_result, points, labels, label_name)
    format_options |= {"component": component, "grey_range": grey_range, "colour_range": colour_range}
    options_by_suffix = export_options.distribute_options(format_options | {"opacity": opacity}, suffixes)
    loaded_scan = None
    if scan or ".html" in suffixes:
        scan_path = (scan[0] if len(scan) == 1 else scan) if scan else _get_recorded_scan_path(loaded_result)
        loaded_scan = _reload_scan(loaded_result, scan_path, is_required=bool(scan))
    export_path = functools.partial(
        dr.export,
        loaded_result,
        times=times,
        volume=volume,
        quantity=quantity,
        reference_time=reference_time,
        gauge_length=gauge_length,
        fps=fps,
        scan=loaded_scan,
    )

    inputs = list_inputs(loaded_result, loaded_scan) + list_input_options(loaded_result.settings.get("command", {}))
    output_paths = [file_path for path in suffix_by_path for file_path in export_formats.list_output_paths(path)]
    with outputs.lock_output_paths(output_paths):
        outputs.check_overwrite(output_paths, overwrite, inputs + table_paths)
        for path, suffix in suffix_by_path.items():
            if suffix == ".toml":
                _write_recorded_options(loaded_result, path)
            else:
                export_path(path, **options_by_suffix[suffix])
            written_paths = filter(Path.exists, export_formats.list_output_paths(path))
            print("Wrote", ", ".join(map(str, written_paths)))


def _get_recorded_scan_path(result: dr.Result) -> Any:
    return result.settings.get("command", {}).get("scan") or result.settings.get("scan", {}).get("path")


def _reload_scan(result: dr.Result, path: Any, is_required: bool) -> dr.Scan | None:
    """Load `path`, which may be a list, with the scan options recorded in `result`.

    On failure, raise `InputError` if `is_required`. Otherwise print a note and return None.
    """
    recorded_options = result.settings.get("command") or result.settings.get("scan", {}).get("options", {})
    scan_option_names = {field.name for field in dataclasses.fields(ScanOptions)}
    scan_options = {name: value for name, value in recorded_options.items() if name in scan_option_names}
    try:
        if path is None:
            raise dr.InputError("The result names no scan file.")
        return dr.load_scan(path, **scan_options)
    except dr.InputError as error:
        if is_required:
            raise
        console.print_notes([f"{error} For the residual, give --scan."])
        return None


def _write_recorded_options(result: dr.Result, path: Path) -> None:
    import tomli_w

    from dynrecon.utils import storage

    if "command" not in result.settings:
        raise dr.InputError(
            f"Cannot write {path}: the result was not made by dynrecon reconstruct, so it records no options. "
            "For its settings, run dynrecon info."
        )
    with storage.replace_atomically(path) as temporary_path:
        temporary_path.write_text(tomli_w.dumps(result.settings["command"]), "utf-8")
