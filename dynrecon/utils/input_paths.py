"""The compact list of files in `Scan.about["inputs"]`."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

_MAX_LISTED_FILE_COUNT = 16  # of one numbered series


def compact_paths(paths: Iterable[Path]) -> list[str]:
    """Return the distinct absolute `paths`. A long numbered series in one directory becomes one glob pattern."""
    paths_by_pattern: dict[str, list[str]] = defaultdict(list)
    for path in dict.fromkeys(path.absolute() for path in paths):
        name_pattern = re.sub(r"[0-9]+", "[0-9]*", glob.escape(path.stem)) + glob.escape(path.suffix)
        paths_by_pattern[os.path.join(glob.escape(str(path.parent)), name_pattern)].append(str(path))
    entries = []
    for pattern, series_paths in paths_by_pattern.items():
        entries += series_paths if len(series_paths) <= _MAX_LISTED_FILE_COUNT else [pattern]
    return entries


def expand_paths(entries: Iterable[str]) -> list[Path]:
    """Return the existing files that the `entries` of `compact_paths` stand for."""
    paths = []
    for entry in entries:
        paths += [entry] if os.path.lexists(entry) else glob.glob(entry)
    return list(map(Path, paths))
