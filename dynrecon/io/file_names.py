"""The names of a scan's files: patterns, order, counters, and the names of flats and darks."""

import glob
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from natsort import natsorted

from dynrecon.utils.lazy_array import Indices

_NUMBER_PATTERN = re.compile(r"(?:(?<![^\W_])-)?[0-9]+(?:[.,][0-9]+)?")
_REFERENCE_NAME_PATTERN = re.compile(
    r"(?:^|[_\W])(?:(?P<flat>flat|white)|dark)[_ -]?(?:field)?s?"
    r"(?:[_ -]?(?:(?P<after>after|post|end)|before|pre|start))?[_\W\d]*$",
    re.IGNORECASE,
)
_MAX_STRAY_FRACTION = 0.1  # of a sample's own files, that other projections in its directory may amount to
_MIN_STEP_FILE_COUNT = 8


def expand_pattern(pattern: Path) -> list[Path]:
    """Return the paths that match a glob `pattern`. Brackets are literal where paths with such names exist."""
    if literal_matches := glob.glob(str(pattern).replace("[", "[[]")):
        return list(map(Path, literal_matches))
    directory = next(parent for parent in pattern.absolute().parents if parent.is_dir())
    matches = glob.glob(str(pattern.absolute().relative_to(directory)), root_dir=directory)
    return [directory / match for match in matches]


def get_name_template(name: str) -> str:
    """Return `name` with an asterisk for each number."""
    return _NUMBER_PATTERN.sub("*", name)


def sort_paths(paths: Iterable[Path]) -> list[Path]:
    """Sort in natural order: frame_2 before frame_10, and in one series -5 before 0.25 before 0.5."""
    series: dict[tuple[Path, str], list[Path]] = defaultdict(list)
    for path in natsorted(paths, key=lambda path: (str(path.parent), _get_stem(path))):
        series[path.parent, get_name_template(_get_stem(path))].append(path)
    sorted_paths = []
    for series_paths in series.values():
        numbers = _parse_numbers(series_paths).tolist()
        sorted_paths += [path for _, path in sorted(zip(numbers, series_paths, strict=True))]
    return sorted_paths


def sort_numbered_paths(paths: list[Path]) -> list[Path]:
    """Sort the paths that differ only in their numbers, and keep the positions of all others."""
    series = defaultdict(list)
    for path in sort_paths(paths):
        series[get_name_template(str(path))].append(path)
    iterators = {template: iter(series_paths) for template, series_paths in series.items()}
    return [next(iterators[get_name_template(str(path))]) for path in paths]


def _get_stem(path: Path) -> str:
    return path.name if path.is_dir() else path.stem


def _parse_numbers(paths: list[Path]) -> np.ndarray:
    """Return the numbers that vary among names of one template, shaped (paths, numbers)."""
    columns = []
    for texts in zip(*(_NUMBER_PATTERN.findall(_get_stem(path)) for path in paths), strict=True):
        fields = [re.split("[.,]", text) for text in texts]
        has_constant_integer_part = all(len(parts) == 2 and parts[0] == fields[0][0] for parts in fields)
        if has_constant_integer_part and any(re.fullmatch("[1-9][0-9]*0", parts[1]) for parts in fields):
            # A counter follows the point, as in scan1.9 and scan1.10.
            texts = tuple(parts[1] for parts in fields)
        if all(text.startswith("-") for text in texts):  # a separator, and not a sign
            texts = tuple(text[1:] for text in texts)
        if len(set(texts)) > 1:
            columns.append([float(text.replace(",", ".")) for text in texts])
    return np.array(columns).reshape(len(columns), len(paths)).T


def _is_one_series(paths: list[Path]) -> bool:
    return len({get_name_template(_get_stem(path)) for path in paths}) == 1


def split_restarting_series(paths: list[Path]) -> list[list[Path]]:
    """Split sorted `paths` where their last number starts again, as from step1_059 to step2_000."""
    if not _is_one_series(paths) or (numbers := _parse_numbers(paths)).shape[1] < 2:
        return [paths]
    start_indices = np.flatnonzero(np.diff(numbers[:, :-1], axis=0).any(1)) + 1
    counter_steps = np.diff(numbers[:, -1])
    bounds = [0, *start_indices.tolist(), len(paths)]
    is_restarting = (counter_steps[start_indices - 1] < 0).all() and np.median(counter_steps) == 1
    if not is_restarting or np.diff(bounds).min() < _MIN_STEP_FILE_COUNT:
        return [paths]
    return [paths[start:stop] for start, stop in itertools.pairwise(bounds)]


def get_step_numbers(path: Path) -> list[str]:
    """Return the numbers in the name of `path` before its counter."""
    return _NUMBER_PATTERN.findall(path.stem)[:-1]


def find_acquisition_indices(paths: list[Path], reference_paths: list[Path]) -> Indices | None:
    """Return each of the sorted `paths`' index in its numbered series, or None if no number is missing.

    If the flats and darks in `reference_paths` share the projections' counter, their numbers are not missing.
    """
    if len(paths) < 3 or not _is_one_series(paths) or not (numbers := _parse_numbers(paths)).size:
        return None
    counters = numbers[:, 0]
    steps = np.diff(counters)
    step = np.quantile(steps, 0.5, method="lower")
    if steps.min() <= 0 or np.abs(steps / step - np.round(steps / step)).max() > 0.1 or steps.min() < 0.9 * step:
        return None
    indices = np.append(0, np.round(steps / step).cumsum()).astype(np.intp)
    reference_numbers = [int(match[-1]) for path in reference_paths if (match := re.findall("[0-9]+", path.stem))]
    if step == 1 and not np.isin(reference_numbers, counters).any():
        skipped_counts = np.searchsorted(np.unique(reference_numbers), counters)
        indices -= skipped_counts - skipped_counts[0]
    return None if indices[-1] == len(paths) - 1 else indices


def infer_reference_types(paths: list[Path], get_size: Callable[[Path], int]) -> list[str | None]:
    """Return "flat", "dark", "flat after", "dark after" or None for each of the files or directories at `paths`.

    A name such as egg_white is a sample's, and gives None, if it is the largest series and the others are far smaller.
    """
    names = [_get_stem(path) for path in paths]
    matches = [_REFERENCE_NAME_PATTERN.search(name) for name in names]
    size_by_template: dict[str | None, int] = defaultdict(int)
    if any(match and match.start() for match in matches):
        for path, name, match in zip(paths, names, matches, strict=True):
            if (match is None or match.start()) and (size := get_size(path)):
                size_by_template[match and get_name_template(name)] += size
    projection_size = size_by_template.pop(None, 0)
    sample_template = None
    if size_by_template:
        # The names of a sample's flats extend its own, so its name is the shortest.
        template = min(size_by_template, key=lambda template: (len(str(template)), -size_by_template[template]))
        is_ambiguous_name = re.search("white|dark", str(template), re.IGNORECASE)
        size = size_by_template.pop(template)
        is_largest = size > max(size_by_template.values(), default=0) and _MAX_STRAY_FRACTION * size > projection_size
        if is_ambiguous_name and is_largest:
            sample_template = template
    return [
        None if match is None or get_name_template(name) == sample_template else _get_reference_type(match)
        for name, match in zip(names, matches, strict=True)
    ]


def _get_reference_type(match: re.Match[str]) -> str:
    frame_type = "flat" if match["flat"] else "dark"
    return f"{frame_type} after" if match["after"] else frame_type
