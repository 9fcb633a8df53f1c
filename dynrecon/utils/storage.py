"""The HDF5 files of dynrecon: a kind, a format version, settings as JSON, and named arrays."""

import json
import os
import uuid
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from dynrecon.utils.chunks import find_contiguous_ranges, split_into_chunks
from dynrecon.utils.decoder_errors import convert_decoder_errors, create_damaged_file_error
from dynrecon.utils.errors import InputError
from dynrecon.utils.hdf_writer import HDFWriter, open_writer
from dynrecon.utils.json_conversion import convert_to_json_types

PathLike = str | os.PathLike[str]

FORMAT_VERSION = 1
FORMAT_PREFIX = "dynrecon "
_CONTAINER_FORMAT = "HDF5"
_READ_CHUNK_SIZE = 1 << 20  # elements


def split_indices(indices: NDArray[Any], shape: tuple[int, ...]) -> list[NDArray[Any]]:
    """Split `indices` into the first axis of an array of `shape` into chunks of bounded size, of at least one row."""
    return split_into_chunks(indices, shape[1:], _READ_CHUNK_SIZE)


def read_rows(array: Any, indices: NDArray[Any]) -> NDArray[Any]:
    """Read only the rows `indices` of a sliceable `array`, with one slice for each contiguous range."""
    chunks = [np.asarray(array[rows.start : rows.stop]) for rows in find_contiguous_ranges(indices)]
    return chunks[0] if len(chunks) == 1 else np.concatenate(chunks)


def iterate_chunks(array: Any) -> Iterator[tuple[int, NDArray[Any]]]:
    """Yield (start index, chunk) along the first axis of a sliceable `array`."""
    for chunk_indices in split_indices(np.arange(array.shape[0]), array.shape):
        yield int(chunk_indices[0]), read_rows(array, chunk_indices)


def check_writable(path: PathLike) -> None:
    """Raise `InputError` if no file can be written at `path`."""
    path = Path(path)
    if path.is_dir():
        raise InputError(f"Cannot write {path}: it is a directory. Pass a file name.")
    if not path.parent.is_dir():
        raise InputError(f"Cannot write {path}: the directory {path.parent} does not exist.")
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"Cannot write {path}: the directory {path.parent} is read-only.")


@contextmanager
def describe_write_errors(path: PathLike) -> Iterator[None]:
    """Make an `OSError` from the block name `path`, instead of a temporary file or none."""
    try:
        yield
    except OSError as error:
        described_error = type(error)(f"Cannot write {path}: {error.strerror or error}.")
        described_error.errno = error.errno
        raise described_error from error


@contextmanager
def replace_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block exits without an exception."""
    check_writable(path)
    target_path = Path(path).resolve()
    temporary_path = target_path.with_name(f".{uuid.uuid4().hex}{target_path.suffix}")
    try:
        with describe_write_errors(path):
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            temporary_path.replace(target_path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def create_file(
    path: PathLike, kind: str, settings: Mapping[str, Any], arrays: Mapping[str, Any]
) -> Iterator[HDFWriter]:
    """Write a file atomically, and yield its writer so that the caller can add datasets."""
    settings_json = json.dumps(convert_to_json_types(kind, settings)).encode()
    with replace_atomically(path) as temporary_path, open_writer(temporary_path) as writer:
        # Only other programs read `format`: HDF5 can loop forever on a damaged string of variable length.
        writer.file.attrs.update(format=FORMAT_PREFIX + kind, version=FORMAT_VERSION)
        writer.file.attrs.update(kind=np.bytes_(kind), settings=np.bytes_(settings_json))
        array_checksums = {}
        for name, array in arrays.items():
            blocks = _ChecksummedBlocks(array)
            writer.write_dataset(name, array.shape, array.dtype, blocks)
            array_checksums[name] = blocks.checksum
        checksums = {"settings": zlib.crc32(settings_json), "arrays": array_checksums}
        writer.file.attrs["checksums"] = np.bytes_(json.dumps(checksums))
        yield writer


class _ChecksummedBlocks:
    """The (index expression, values) blocks of a sliceable array. `checksum` covers those that have been read."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self.checksum = zlib.crc32(np.array(array.shape, "<i8").data)

    def __iter__(self) -> Iterator[tuple[Any, NDArray[Any]]]:
        array = self._array
        for start, chunk in iterate_chunks(array) if array.shape else [(0, np.asarray(array))]:
            self.checksum = zlib.crc32(np.ascontiguousarray(chunk, array.dtype).data, self.checksum)
            yield slice(start, start + len(chunk)) if array.shape else (), chunk


def compute_checksum(array: Any) -> int:
    """Return the CRC-32 of the shape and the values of a sliceable `array`."""
    blocks = _ChecksummedBlocks(array)
    for _ in blocks:
        pass
    return blocks.checksum


def write_file(path: PathLike, kind: str, settings: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    """Write a file atomically."""
    with create_file(path, kind, settings, arrays):
        pass


@contextmanager
def open_file(path: PathLike) -> Iterator[h5py.File]:
    """Open any HDF5 file read-only.

    An exception from the block may be due to the file or to a bug, so the file's checksums are then verified. If the
    file is intact, the exception propagates unchanged. Otherwise it becomes an `InputError`.
    """
    if not Path(path).is_file():
        cause = "it is a directory" if Path(path).is_dir() else "there is no such file"
        raise InputError(f"Cannot read {path}: {cause}.")
    with convert_decoder_errors(Path(path), _CONTAINER_FORMAT):
        file = h5py.File(path, "r")
    with file:
        try:
            yield file
        except InputError:
            raise
        except Exception as error:
            if get_file_kind(file) is not None and not validate_checksums(file, includes_arrays=True):
                raise InputError(
                    f"Cannot read {file.filename}: it is damaged, or dynrecon has a bug ({error!r}). "
                    "Files of dynrecon 0.1.0 have no checksums to decide which."
                ) from error
            raise


def validate_checksums(file: h5py.File, *, includes_arrays: bool) -> bool:
    """Raise `InputError` if `file` lacks an array, or has altered settings or, if `includes_arrays`, arrays.

    Return whether `file` has checksums. HDF5's own checksums cover neither long attributes nor deleted datasets.
    """
    with convert_decoder_errors(file.filename, _CONTAINER_FORMAT):
        checksums = json.loads(file.attrs["checksums"]) if "checksums" in file.attrs else None
        altered_name = checksums and _find_altered_entry(file, checksums, includes_arrays)
    if altered_name:
        cause = f"its entry {altered_name!r} is missing or does not match its checksum"
        raise create_damaged_file_error(file.filename, f"a dynrecon {get_file_kind(file)}", cause)
    return checksums is not None


def _find_altered_entry(file: h5py.File, checksums: Mapping[str, Any], includes_arrays: bool) -> str | None:
    if zlib.crc32(np.bytes_(file.attrs.get("settings", ""))) != checksums["settings"]:
        return "settings"
    for name, checksum in checksums["arrays"].items():
        if name not in file or (includes_arrays and compute_checksum(file[name]) != checksum):
            return name
    return None


def get_file_kind(file: h5py.File) -> str | None:
    """Return the kind of a dynrecon file, such as "scan", or None for any other file."""
    with convert_decoder_errors(file.filename, _CONTAINER_FORMAT):
        if "checksums" in file.attrs and isinstance(kind := file.attrs.get("kind"), bytes):
            return kind.decode()
        format_name = str(file.attrs.get("format"))
    return format_name.removeprefix(FORMAT_PREFIX) if format_name.startswith(FORMAT_PREFIX) else None


def is_file_of_kind(path: PathLike, kind: str) -> bool:
    """Return whether `path` is a dynrecon file of `kind`."""
    if not (Path(path).is_file() and h5py.is_hdf5(path)):
        return False
    with open_file(path) as file:
        return get_file_kind(file) == kind


def read_settings(file: h5py.File, expected_kind: str) -> dict[str, Any]:
    """Return the settings of `file`, which must have `expected_kind` and a supported format version."""
    actual_kind = get_file_kind(file)
    if actual_kind != expected_kind:
        description = f"a {actual_kind}" if actual_kind else "not a file that dynrecon wrote"
        raise InputError(f"Expected a dynrecon {expected_kind}, but {file.filename} is {description}.")
    with convert_decoder_errors(file.filename, _CONTAINER_FORMAT):
        version = int(file.attrs["version"])
    if version > FORMAT_VERSION:
        raise InputError(
            f"{file.filename} has format version {version}, and this release supports up to "
            f"{FORMAT_VERSION}. Upgrade dynrecon."
        )
    validate_checksums(file, includes_arrays=False)
    with convert_decoder_errors(file.filename, _CONTAINER_FORMAT):
        return json.loads(file.attrs["settings"])


def read_arrays(group: h5py.Group) -> dict[str, NDArray[Any]]:
    """Return every dataset below `group`, keyed by its relative path."""
    arrays = {}

    def read_dataset(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset):
            arrays[name] = np.asarray(item[()])

    with convert_decoder_errors(group.file.filename, _CONTAINER_FORMAT):
        group.visititems(read_dataset)
    return arrays


def add_key_prefix[T](prefix: str, arrays: Mapping[str, T]) -> dict[str, T]:
    """Prepend "`prefix`/" to each key, which puts the arrays in an HDF5 group."""
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def select_by_prefix[T](prefix: str, arrays: Mapping[str, T]) -> dict[str, T]:
    """Return the items whose keys start with "`prefix`/", with that prefix removed."""
    group_path = f"{prefix}/"
    return {name.removeprefix(group_path): array for name, array in arrays.items() if name.startswith(group_path)}
