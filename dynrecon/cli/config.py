"""Reading options from a TOML file, and recording the options that reproduce a run."""

import dataclasses
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from dynrecon.io.options import ScanOptions, validate_option_names
from dynrecon.utils.errors import InputError
from dynrecon.utils.input_paths import expand_paths

_PATH_OPTIONS = {
    "scan",
    "output",
    "checkpoint",
    "support",
    "prior",
    "initial",
    "truth",
    "true_velocity",
    *(field.name for field in dataclasses.fields(ScanOptions) if field.metadata["kind"] is Path),
}
_PATH_OR_NUMBER_OPTIONS = {"flats", "flats_after", "darks"}
_OUTPUT_OPTIONS = {"output", "checkpoint"}
_LIST_OPTIONS = {"frames", "methods", "centre", "shape"}
_UNRECORDED_OPTIONS = {"config", "output", "overwrite", "quiet", "checkpoint"}


def _load_config(context: typer.Context, path: Path | None) -> Path | None:
    """Install the values in `path` as the defaults of `context`, so that the command line overrides them."""
    if path is None:
        return None
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {path}: it is not TOML in UTF-8 ({error}).") from error
    values = {name.replace("-", "_"): value for name, value in table.items()}
    validate_option_names(values, _get_option_names(context), str(path))
    defaults = {name: _format_option_value(name, value, path) for name, value in values.items()}
    for parameter in context.command.params:
        if parameter.nargs == -1 and parameter.name in defaults:
            defaults[parameter.name] = _convert_to_list(defaults[parameter.name])
    context.default_map = _resolve_paths(defaults, path.parent)
    return path


ConfigOption = Annotated[
    Path | None,
    typer.Option(help="A TOML file of options. The command line overrides it.", callback=_load_config, is_eager=True),
]


def _get_option_names(context: typer.Context) -> list[str]:
    """Return the option names of all subcommands, because several subcommands may read the same file."""
    commands = context.find_root().command.commands.values()  # type: ignore[attr-defined]
    names = {parameter.name for command in commands for parameter in command.params}
    return sorted(names - {"config"})


def _format_option_value(name: str, value: object, config_path: Path) -> str | list[str]:
    """Convert a TOML value to a string, so that it is parsed and validated like a command-line argument."""
    if isinstance(value, list) and name == "scan":
        return [str(item) for item in value]
    if isinstance(value, list) and name in _LIST_OPTIONS:
        # The trailing comma distinguishes a list of one time from a frame count.
        return "".join(f"{item}," for item in value)
    if isinstance(value, dict | list):
        raise InputError(f"In {config_path}, {name} must be one value, as on the command line, not {value!r}.")
    return str(value)


def _convert_to_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _resolve_paths(values: dict[str, Any], base_directory: Path) -> dict[str, Any]:
    """Return a copy of `values` in which the paths, relative to `base_directory`, are absolute."""
    resolved_values = dict(values)
    for name in values.keys() & (_PATH_OPTIONS | _PATH_OR_NUMBER_OPTIONS):
        value = values[name]
        paths = [str((base_directory / Path(item).expanduser()).absolute()) for item in _convert_to_list(value)]
        if name in _PATH_OPTIONS or expand_paths(paths):
            resolved_values[name] = paths if isinstance(value, list | tuple) else paths[0]
    return resolved_values


def get_recorded_options(context: typer.Context) -> dict[str, Any]:
    """Return the options that reproduce this run from any working directory."""
    values = {
        name: value
        for name, value in context.params.items()
        if name not in _UNRECORDED_OPTIONS and value is not None and value is not False
    }
    scan_paths = _convert_to_list(values["scan"])
    values["scan"] = scan_paths[0] if len(scan_paths) == 1 else scan_paths
    return _resolve_paths(values, Path())


def list_input_options(*option_sets: Mapping[str, Any]) -> list[str]:
    """Return the absolute paths and patterns among the values of `option_sets` that name a file to read."""
    names = (_PATH_OPTIONS | _PATH_OR_NUMBER_OPTIONS | {"config"}) - _OUTPUT_OPTIONS
    values = [value for options in option_sets for name, value in options.items() if name in names and value]
    paths = [str(Path(item).absolute()) for value in values for item in _convert_to_list(value)]
    return list(dict.fromkeys(paths))
