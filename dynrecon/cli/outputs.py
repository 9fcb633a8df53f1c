"""The subcommands' output files and directories, and their overwrite checks."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import dynrecon as dr
from dynrecon.utils.errors import InputError

if TYPE_CHECKING:
    from dynrecon.scans.geometry import Floats


def check_overwrite(output_paths: Sequence[Path], overwrite: bool, inputs: Sequence[str]) -> None:
    """Raise `InputError` if an output path is or contains one of `inputs`, or exists and `overwrite` is false."""
    from dynrecon.utils.input_protection import check_not_input

    for output_path in output_paths:
        check_not_input(output_path, inputs)
    for output_path in output_paths:
        if output_path.exists() and not overwrite:
            raise InputError(f"{output_path} exists. Choose another output path, or pass --overwrite.")


@contextmanager
def lock_output_paths(paths: Sequence[Path]) -> Iterator[None]:
    """Keep other runs from writing `paths`. Raise `InputError` if one is doing so."""
    from dynrecon.utils.locking import lock_output_path

    with ExitStack() as stack:
        for path in {path.resolve(): path for path in paths}.values():
            stack.enter_context(lock_output_path(path))
        yield


def _get_sidecar_paths(result_path: Path, has_report: bool) -> list[Path]:
    """Return the paths of the summary figure and, if `has_report`, the HTML report."""
    suffixes = (".png", ".html") if has_report else (".png",)
    return [result_path.with_suffix(suffix) for suffix in suffixes]


def get_default_checkpoint_path(result_path: Path) -> Path:
    return result_path.with_name(f"{result_path.name}.ckpt")


def get_output_paths(result_path: Path, checkpoint_path: Path, has_report: bool) -> list[Path]:
    """Return the paths of the result and its sidecar files. Raise `InputError` if one cannot be written."""
    from dynrecon.output.export_formats import EXPORT_SUFFIXES
    from dynrecon.utils import storage

    storage.check_writable(result_path)
    if result_path.suffix.lower() in EXPORT_SUFFIXES:
        raise InputError(f"The result is HDF5. Use -o {result_path.with_suffix('.h5')}, and then dynrecon export.")
    paths = [result_path, *_get_sidecar_paths(result_path, has_report)]
    for path in paths:
        storage.check_writable(path)
        if path.resolve() == checkpoint_path.resolve():
            raise InputError(f"{path} is also the checkpoint of this run. Choose another output path.")
    return paths


def is_resuming(result_path: Path, checkpoint_path: Path) -> bool:
    """Return whether any existing output files are those of the unfinished run that wrote the checkpoint.

    The checkpoint itself rejects a run with another scan or other settings, before anything is written.
    """
    from dynrecon.solvers.checkpoint import read_fingerprint
    from dynrecon.utils import storage

    if not checkpoint_path.exists():
        return False
    if not result_path.exists():  # sidecar files may remain from a run that was killed while it wrote them
        return checkpoint_path == get_default_checkpoint_path(result_path)
    fingerprint = read_fingerprint(checkpoint_path)
    with suppress(InputError), storage.open_file(result_path) as file:
        settings = storage.read_settings(file, "result")
        is_same_run = settings["settings"].get("fingerprint") == fingerprint
        return is_same_run and not dr.StopReason(settings["stop_reason"]).finished
    return False


@contextmanager
def create_output_directory(name: str) -> Iterator[Path]:
    """Create the first of `name`, `name`-2, `name`-3, ... that does not exist. On exit, remove it if it is empty."""
    candidate_names = itertools.chain([name], (f"{name}-{index}" for index in itertools.count(2)))
    directory = next(path for path in map(Path, candidate_names) if not path.exists())
    directory.mkdir()
    try:
        yield directory
    finally:
        if not any(directory.iterdir()):
            directory.rmdir()


def write_outputs(
    result: dr.Result, scan: dr.Scan, result_path: Path, times: Floats | None = None, *, has_report: bool = True
) -> None:
    """Write the sidecar files and the result file. The result file is last, because it marks the run as complete."""
    sidecar_paths = _get_sidecar_paths(result_path, has_report)
    try:
        for path in sidecar_paths:
            dr.export(result, path, scan=scan)
    finally:
        result.save(result_path, times)
    print(result.findings)
    print("Wrote", ", ".join(map(str, [result_path, *sidecar_paths])))
