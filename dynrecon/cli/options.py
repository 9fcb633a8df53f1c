"""Arguments and options that several subcommands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from dynrecon.io.options import ScanOptions

# These are assignments, not `type` statements, because typer inspects them at run time.
ScanArgument = Annotated[
    list[Path],
    typer.Argument(help="A scan's file or directory. Several, or a glob pattern, are the steps of a series."),
]
EffortOption = Annotated[float, typer.Option(help="A factor on the amount of computation: 0.1 is a preview.")]
SeedOption = Annotated[int, typer.Option(help="The random seed. The same seed gives the same result.")]
DeviceOption = Annotated[
    str | None, typer.Option(help="cpu, or a GPU such as cuda:0. By default, a GPU if one is available.")
]
QuietOption = Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress bar.")]
OverwriteOption = Annotated[bool, typer.Option("--overwrite", help="Replace existing output files.")]
SizeOption = Annotated[int | None, typer.Option(help="The image width in pixels. By default, one per detector cell.")]
PixelSizeOption = Annotated[
    float | None, typer.Option(help="In the scan's length unit. By default, the image spans the field of view.")
]
CentreOption = Annotated[
    str | None,
    typer.Option(
        help="The centre of a region, such as 0.5,-2: a length from the rotation axis along each axis of the image. "
        "--size then crops the image, and keeps the size of its pixels."
    ),
]
ShapeOption = Annotated[
    str | None, typer.Option(help="The pixels along each axis of a region, such as 64,256,256, instead of --size.")
]
FramesOption = Annotated[
    str | None,
    typer.Option(help="The times to write: a count, all, or a list such as 0,2.5,10. By default, at most 100."),
]


def create_weight_option(term_description: str) -> typer.models.OptionInfo:
    return typer.Option(help=f"The weight of {term_description}. By default, estimated from the data.")


def add_scan_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add every option of `load_scan` to `command`, which receives their values as the dictionary `scan_options`."""
    fields = dataclasses.fields(ScanOptions)

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        scan_options = {field.name: arguments.pop(field.name) for field in fields}
        command(scan_options=scan_options, **arguments)

    command_parameters = inspect.signature(command).parameters
    parameters = [parameter for name, parameter in command_parameters.items() if name != "scan_options"]
    parameters += [_create_parameter(field) for field in fields]
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


def _create_parameter(field: dataclasses.Field[Any]) -> inspect.Parameter:
    """Return the typer parameter for a field of `ScanOptions`."""
    value_type = field.metadata["kind"]
    option = typer.Option(f"--{field.name.replace('_', '-')}", help=field.metadata["help"])
    annotation = Annotated[value_type if value_type is bool else value_type | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation)
