"""Read-only access to HDF5 files, including their links, units and string types.

h5py decodes lazily, so any of its calls may fail on a damaged file. `Group` and `Dataset` wrap each call in its own
error handler. The format readers use only these classes, and so run outside any handler.
"""

import math
import posixpath
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import hdf5plugin  # noqa: F401 (importing it registers the compression filters)
import numpy as np

from dynrecon.io import hdf_virtual
from dynrecon.io.hdf_links import find_file
from dynrecon.io.stack import MAX_VIEW_COUNT, Axes, FrameStack
from dynrecon.io.units import Quantity, parse_timestamp
from dynrecon.scans.geometry import Floats
from dynrecon.utils.decoder_errors import convert_decoder_errors, create_damaged_file_error
from dynrecon.utils.errors import InputError, format_option_name

_FORMAT_NAME = "HDF5"
_MAX_VIRTUAL_DEPTH = 8


def is_hdf5(path: Path) -> bool:
    with convert_decoder_errors(path, _FORMAT_NAME):
        return h5py.is_hdf5(path)


@contextmanager
def open_root_group(path: Path) -> Iterator[Group]:
    """Open the file at `path` for reading. Exceptions from the caller's block propagate unchanged."""
    if not path.is_file():
        raise InputError(f"Cannot read {path}: there is no such file.")
    with convert_decoder_errors(path, _FORMAT_NAME):
        handle = h5py.File(path, "r")
    with handle:
        yield Group(handle, path)


def _decode_text(value: Any) -> str:
    """Convert bytes, a string or an array of either to a string. Array elements are joined by colons."""
    if isinstance(value, np.ndarray):
        return ":".join(map(_decode_text, value.ravel()))
    if isinstance(value, bytes):
        return value.decode(errors="replace").strip()
    return str(value or "").strip()


class _Node:
    """A group or a dataset."""

    def __init__(self, handle: Any, file_path: Path, name: str = "/") -> None:
        self._handle = handle
        self.file_path = file_path  # the file that was opened, even if an external link leads out of it
        self.name = name  # the absolute path from the root of that file

    def is_same_object(self, other: _Node) -> bool:
        """Return whether both refer to one object in the file, through any links."""
        with convert_decoder_errors(self.file_path, _FORMAT_NAME):
            return self._handle == other._handle

    def read_attribute(self, name: str) -> Any:
        """Return an attribute's value, or None if it is absent."""
        with convert_decoder_errors(self.file_path, _FORMAT_NAME):
            return self._handle.attrs.get(name)

    def read_text_attribute(self, name: str, default: str | None = None) -> str:
        """Return an attribute as a string. Without a `default`, the attribute is required."""
        value = self.read_attribute(name)
        if value is not None:
            return _decode_text(value)
        if default is None:
            raise InputError(f"{self.file_path} is damaged or incomplete: {self.name} has no attribute {name!r}.")
        return default

    def read_number_attribute(self, name: str, default: float | None = None) -> Any:
        """Return a finite numeric attribute in its stored dtype. Without a `default`, the attribute is required."""
        value = self.read_attribute(name)
        if value is None:
            value = default
        array = np.asarray(value)
        if array.dtype.kind not in "iuf" or array.size != 1 or not np.isfinite(array).all():
            raise InputError(
                f"{self.file_path} is damaged or incomplete: the attribute {name!r} of {self.name} must be a finite "
                f"number, not {array.tolist()!r}."
            )
        return value


class Dataset(_Node):
    """A sliceable HDF5 dataset."""

    def __init__(self, handle: h5py.Dataset, file_path: Path, name: str) -> None:
        super().__init__(handle, file_path, name)
        with convert_decoder_errors(file_path, _FORMAT_NAME):
            shape = handle.shape
        self.shape: tuple[int, ...] = (0,) if shape is None else shape  # None is a null dataspace
        self.ndim = len(self.shape)
        self.size = math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        with convert_decoder_errors(self.file_path, _FORMAT_NAME):
            return self._handle.dtype

    def __getitem__(self, key: Any) -> Any:
        with convert_decoder_errors(self.file_path, _FORMAT_NAME):
            return self._handle[key]

    def read_unit(self) -> str | None:
        return self.read_text_attribute("units", "") or self.read_text_attribute("unit", "") or None

    def read_vector(self) -> Floats:
        """Return all values as a flat float64 array. ISO dates are converted to Unix time."""
        if self.size > MAX_VIEW_COUNT:
            raise InputError(f"{self.name} has {self.size:,} values, above the limit of {MAX_VIEW_COUNT:,} views.")
        if not self.size:
            return np.zeros(0)
        values = np.ravel(self[()])
        if values.dtype.kind in "biuf":
            return values.astype(np.float64)
        message = f"In {self.file_path}, {self.name} contains neither numbers nor ISO dates"
        if values.dtype.kind not in "SO":
            raise InputError(f"{message}: its dtype is {values.dtype}.")
        texts = list(map(_decode_text, values))
        timestamps = [parse_timestamp(text) if text else np.nan for text in texts]
        if None in timestamps:
            raise InputError(f"{message}: one value is {texts[timestamps.index(None)][:40]!r}.")
        return np.array(timestamps)

    def read_texts(self) -> list[str]:
        return list(map(_decode_text, np.ravel(self[()])))

    def read_time_unit(self) -> str | None:
        """Return the unit of `read_vector`'s values as times."""
        return "s" if self.dtype.kind in "SO" else self.read_unit()

    def get_containing_file(self) -> Path:
        """Return the file that stores the dataset, which is not `file_path` behind an external link."""
        with convert_decoder_errors(self.file_path, _FORMAT_NAME):
            return Path(self._handle.file.filename).absolute()

    def validate_storage(self, depth: int = 0) -> set[Path]:
        """Reject unwritten values and missing sources, which HDF5 reads as zeros. Return the virtual sources' files."""
        containing_file = self.get_containing_file()
        with convert_decoder_errors(self.file_path, _FORMAT_NAME):
            is_virtual = self._handle.is_virtual
        if is_virtual:
            return self._validate_virtual_sources(containing_file, depth)
        written_fraction = self._compute_written_fraction()
        if written_fraction < 1:
            gigabyte_count = self.size * self.dtype.itemsize / 1e9
            raise InputError(
                f"{containing_file} is incomplete: {self.name} claims a shape of {self.shape}, or "
                f"{gigabyte_count:,.3f} GB, but {math.floor(100 * written_fraction)}% was written."
            )
        return set()

    def _compute_written_fraction(self) -> float:
        if not self.size:
            return 1
        with convert_decoder_errors(self.file_path, _FORMAT_NAME):
            chunk_shape = self._handle.chunks
        if not chunk_shape:
            with convert_decoder_errors(self.file_path, _FORMAT_NAME):
                byte_count = self._handle.id.get_storage_size()
            return 1 if byte_count else 0
        with convert_decoder_errors(self.file_path, _FORMAT_NAME):
            written_chunk_count = self._handle.id.get_num_chunks()
        chunk_counts = (-(-size // chunk_size) for size, chunk_size in zip(self.shape, chunk_shape, strict=False))
        return written_chunk_count / math.prod(chunk_counts)

    def _validate_virtual_sources(self, containing_file: Path, depth: int) -> set[Path]:
        with convert_decoder_errors(self.file_path, _FORMAT_NAME):
            mappings = self._handle.virtual_sources()
        subject = f"In {containing_file}, the virtual dataset {self.name}"
        if depth > _MAX_VIRTUAL_DEPTH:
            raise InputError(f"{subject} refers to itself, or through more than {_MAX_VIRTUAL_DEPTH} others.")
        if (index := hdf_virtual.find_unmapped_index(mappings, self.shape)) is not None:
            raise InputError(f"{subject} has no source for index {index}, so it is incomplete.")
        mappings_by_source = defaultdict(list)
        for mapping in mappings:
            mappings_by_source[mapping.file_name, mapping.dset_name].append(mapping)
        source_files = set()
        for (file_name, dataset_path), source_mappings in mappings_by_source.items():
            reference = f"{subject} refers to {dataset_path} in {file_name}"
            source_file = find_file(containing_file, file_name)
            if source_file is None:
                raise InputError(f"{reference}, which is missing.")
            with open_root_group(source_file) as root:
                source = root.find_dataset(dataset_path)
                if source is None:
                    raise InputError(f"{reference}, which is missing.")
                if not all(hdf_virtual.fits_source(mapping, source.shape) for mapping in source_mappings):
                    raise InputError(f"{reference}, which is incomplete: its shape is only {source.shape}.")
                source_files |= {source_file, source.get_containing_file(), *source.validate_storage(depth + 1)}
        return source_files


class Group(_Node):
    """An HDF5 group. A `path` is relative to the group, or absolute. An `option_name` is the option that sets it."""

    def join_path(self, path: str) -> str:
        """Return `path` as an absolute path."""
        return posixpath.join(self.name, path)

    def _find_handle(self, path: str) -> Any:
        with convert_decoder_errors(self.file_path, _FORMAT_NAME):
            return self._handle.get(path)

    def find_group(self, path: str) -> Group | None:
        handle = self._find_handle(path)
        return Group(handle, self.file_path, self.join_path(path)) if isinstance(handle, h5py.Group) else None

    def find_dataset(self, path: str) -> Dataset | None:
        """Return the dataset at `path` without validating its storage, or None if there is none."""
        handle = self._find_handle(path)
        return Dataset(handle, self.file_path, self.join_path(path)) if isinstance(handle, h5py.Dataset) else None

    def list_names(self) -> list[str]:
        with convert_decoder_errors(self.file_path, _FORMAT_NAME):
            return list(self._handle)

    def list_groups(self) -> list[Group]:
        """Return this group and all groups below it. An external link is followed if it is a direct member."""
        paths: list[str] = []
        with convert_decoder_errors(self.file_path, _FORMAT_NAME):
            self._handle.visit(paths.append)
        groups = [self, *filter(None, map(self.find_group, paths))]
        if self.name == "/":
            for group in filter(None, map(self.find_group, self.list_external_links())):
                groups += group.list_groups()
        return groups

    def list_external_links(self) -> list[str]:
        """Return the names of the members that are in other files."""
        return [name for name in self.list_names() if isinstance(self._read_link(name), h5py.ExternalLink)]

    def dereference_paths(self, path: str) -> list[str] | None:
        """Return the targets of the object references at `path`, or None if there is no such dataset."""
        dataset = self.find_dataset(path)
        if dataset is None or h5py.check_ref_dtype(dataset.dtype) is None:
            return None
        references = np.ravel(dataset[()])
        with convert_decoder_errors(self.file_path, _FORMAT_NAME):
            return [self._handle[reference].name for reference in references]

    def has_link(self, path: str) -> bool:
        """Return whether `path` exists, even as a dangling link."""
        parent_path, _, name = path.rstrip("/").rpartition("/")
        parent = self.find_group(parent_path) if parent_path else self
        return parent is not None and name in parent.list_names()

    def get_dataset(self, path: str, option_name: str | None = None) -> Dataset:
        """Return the dataset at `path`, or raise `InputError` if it is missing or incomplete."""
        if dataset := self.find_dataset(path):
            dataset.validate_storage()
            return dataset
        if self._find_handle(path) is None and self.has_link(path):
            raise self.create_link_error(path)
        error_hint = f" Set {format_option_name(option_name)}." if option_name else ""
        raise InputError(f"{self.file_path} has no dataset {path}.{error_hint}")

    def create_link_error(self, path: str) -> InputError:
        """Return the error for a link whose target cannot be opened. It names the last link of a chain."""
        visited_paths = {path}
        link = self._read_link(path)
        while isinstance(link, h5py.SoftLink) and link.path not in visited_paths and self.has_link(link.path):
            path = link.path
            visited_paths.add(path)
            link = self._read_link(path)
        if not isinstance(link, h5py.SoftLink | h5py.ExternalLink):
            return create_damaged_file_error(self.file_path, _FORMAT_NAME, f"{path} cannot be opened")
        target = f"{link.path} in {link.filename}" if isinstance(link, h5py.ExternalLink) else link.path
        return InputError(
            f"In {self.file_path}, {path} is a dangling link to {target}. Copy the target too, or repair the link."
        )

    def _read_link(self, path: str) -> Any:
        with convert_decoder_errors(self.file_path, _FORMAT_NAME):
            return self._handle.get(path, getlink=True)

    def read_timestamp(self, *paths: str) -> float | None:
        """Return the first ISO date and time at one of `paths` as Unix time, or None if there is none."""
        return next(filter(None, (parse_timestamp(self.read_text(path)) for path in paths)), None)

    def read_vector(self, path: str, option_name: str | None = None) -> Floats:
        """Return the dataset at `path` as a flat float64 array."""
        return self.get_dataset(path, option_name).read_vector()

    def read_text(self, path: str) -> str:
        """Return the string at `path`, or "" if there is none."""
        dataset = self.find_dataset(path)
        return _decode_text(dataset[()]) if dataset and dataset.size == 1 else ""

    def read_quantity(self, *paths: str) -> Quantity | None:
        """Return the median and the unit at the first of `paths` at which it is a finite number other than zero."""
        return next(filter(None, map(self._read_median, paths)), None)

    def _read_median(self, path: str) -> Quantity | None:
        dataset = self.find_dataset(path)
        if dataset is None or dataset.dtype.kind not in "iuf" or not 0 < dataset.size <= MAX_VIEW_COUNT:
            return None
        value = float(np.median(dataset[()]))
        return Quantity(value, dataset.read_unit()) if value and math.isfinite(value) else None


def create_frame_stack(root: Group, path: str, axes: Axes, option_name: str | None = None) -> FrameStack:
    """Return a lazy stack of the dataset at `path`, which remains readable after `root` is closed."""
    dataset = root.find_dataset(path) or root.get_dataset(path, option_name)
    source_files = dataset.validate_storage()
    file_path = root.file_path.resolve()

    @contextmanager
    def open_dataset() -> Iterator[Dataset]:
        for source_file in source_files:
            if not source_file.is_file():
                raise InputError(f"Cannot read {path} in {file_path}: its source {source_file} is missing.")
        with open_root_group(file_path) as reopened_root:
            # Storage validation is slow, so `get_dataset` runs only to report a dataset that has been removed.
            yield reopened_root.find_dataset(path) or reopened_root.get_dataset(path)

    return FrameStack.from_opener(open_dataset, axes, file_path)
