"""The role and the unit that a column's name specifies."""

import re

from dynrecon.io import units
from dynrecon.scans.scan_validation import RADIANS_PER_UNIT

ROLE_PATTERNS = {
    "angle": re.compile(r"angles?|theta|omega|phi|rotation|rot|winkel|\N{GREEK SMALL LETTER THETA}"),
    "time": re.compile(r"times?|timestamps?|stamp|(uhr)?zeit|datetime|elapsed|clock|epoch"),
}
# These give a role only to a name whose other words are units of that role, and only if no other column has it.
_WEAK_PATTERNS = {"angle": re.compile(r"deg(rees)?|rad(ians)?"), "time": re.compile(r"t|date|datum|seconds")}
# Words for a duration or a rate, as in "exposure time" or "rotation speed".
_EXCLUDED_PATTERN = re.compile(
    r"exp(o|os|osure)?|count(ing)?|dwell|dead|live|step|delta|speed|velocity|integration|int|acquire|readout|shutter|"
    r"settl(e|ing)|interval|period|duration|per|remaining|error|temp(erature)?"
)
_UNSUPPORTED_UNITS = ("mrad", "gon")  # recognised so that they are rejected, not ignored


def _split_words(column_name: str) -> list[str]:
    """Return the lowercase words of a name in any case style. A degree sign is a word."""
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column_name)
    return re.findall(r"[^\W\d_]+|\N{DEGREE SIGN}", spaced_name.lower())


def infer_role(column_name: str, *, allow_weak: bool = True) -> str | None:
    """Return "angle", "time" or None. If the name matches both roles, "time" takes precedence."""
    words = _split_words(column_name)
    if any(map(_EXCLUDED_PATTERN.fullmatch, words)):
        return None
    roles = [role for role, pattern in ROLE_PATTERNS.items() if any(map(pattern.fullmatch, words))]
    if not roles and allow_weak:
        roles = [role for role in _WEAK_PATTERNS if _has_weak_role(words, role)]
    return roles[-1] if roles else None


def _has_weak_role(words: list[str], role: str) -> bool:
    other_words = [word for word in words if not _WEAK_PATTERNS[role].fullmatch(word)]
    if len(other_words) == len(words):
        return False
    if role == "angle":  # as in "stage (deg)", but not "T (deg C)"
        return not {"t", "c", "f", "k", "s"}.intersection(other_words)
    return all(find_unit(word, role) or word in ("rel", "abs", "unix", "utc", "start") for word in other_words)


def is_date_name(column_name: str) -> bool:
    return _split_words(column_name) in (["date"], ["datum"])


def find_unit(column_name: str, role: str) -> str | None:
    """Return the first unit in `column_name` that applies to `role`."""
    role_units = RADIANS_PER_UNIT if role == "angle" else units.SECONDS_PER_UNIT
    symbols = map(units.get_unit_symbol, _split_words(column_name))
    return next((symbol for symbol in symbols if symbol in role_units or symbol in _UNSUPPORTED_UNITS), None)


def is_unit_row(cells: list[str]) -> bool:
    """Return whether `cells` are the units of the names above them: all short, and one a known unit."""
    word_lists = [_split_words(cell) for cell in cells]
    has_known_unit = any(find_unit(cell, role) for cell in cells for role in ROLE_PATTERNS)
    has_known_unit |= any(units.get_unit_symbol(" ".join(words)) in units.METRES_PER_UNIT for words in word_lists)
    has_name = any(infer_role(cell, allow_weak=False) or "t" in _split_words(cell) for cell in cells)
    return has_known_unit and not has_name and max(map(len, word_lists)) <= 2
