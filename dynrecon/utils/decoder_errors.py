"""Conversion of the errors of third-party decoders into one `InputError` for a damaged file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dynrecon.utils.errors import InputError


@contextmanager
def convert_decoder_errors(path: Path | str, format_name: str) -> Iterator[None]:
    """Convert any exception from a third-party decoder of `path` into an `InputError`.

    Decoders raise arbitrary exception types on damaged input, so all are caught. The block must therefore contain only
    calls to the decoder, and no `yield`: otherwise a bug in dynrecon is reported as a damaged file.
    """
    try:
        yield
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise InputError(f"Cannot read {path}: {str(error.strerror).lower()}.") from error
    except MemoryError as error:
        raise InputError(f"Cannot read {path}: out of memory. It is too large, or its header is damaged.") from error
    except Exception as error:
        cause = " ".join(str(error).split()) or type(error).__name__
        raise create_damaged_file_error(path, format_name, cause) from error


def create_damaged_file_error(path: Path | str, format_name: str, cause: str) -> InputError:
    """Return the error for a file that violates its format."""
    return InputError(f"Cannot read {path}: it is damaged, incomplete or not {format_name} ({cause}).")
