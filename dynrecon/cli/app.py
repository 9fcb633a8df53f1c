"""The `dynrecon` entry point. Subcommands import their dependencies when called, so that `--help` loads no torch."""

import logging
import sys
import textwrap
import warnings

import typer

import dynrecon as dr
from dynrecon.cli.compare import compare_methods
from dynrecon.cli.console import format_message, print_message
from dynrecon.cli.demo import run_demo
from dynrecon.cli.export import export_result
from dynrecon.cli.info import print_file_info
from dynrecon.cli.reconstruct import reconstruct_scan
from dynrecon.utils.errors import is_out_of_memory

_MAX_CAUSE_LENGTH = 200  # characters

app = typer.Typer(
    help="Dynamic CT: reconstruct an object that moves while it is scanned, and its motion.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("demo")(run_demo)
app.command("info")(print_file_info)
app.command("reconstruct")(reconstruct_scan)
app.command("compare")(compare_methods)
app.command("export")(export_result)


def main() -> None:
    """Run the command. Report input, divergence, I/O and memory errors in one line, without a traceback."""
    printed_warnings: set[str] = set()

    def print_warning_once(message: Warning | str, *_: object, **__: object) -> None:
        text = str(message)
        if text not in printed_warnings:
            printed_warnings.add(text)
            print_message(f"warning: {text}")

    # Log records would be duplicates: the commands print the scan's notes, and decoder failures raise exceptions.
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = print_warning_once
            for category in dr.ScanWarning, dr.FitWarning:
                warnings.simplefilter("default", category)
            app(prog_name="dynrecon")
    except (dr.InputError, dr.DivergenceError, OSError) as error:
        sys.exit(format_message(str(error)))
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        cause = textwrap.shorten(str(error), _MAX_CAUSE_LENGTH) or type(error).__name__
        sys.exit(format_message(f"Out of memory ({cause}). Raise the limit, or use --rows, --binning or --size."))
    finally:
        logging.disable(logging.NOTSET)
