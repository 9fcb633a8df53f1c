"""Markdown tables of scores."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any


def format_markdown_table(rows: Sequence[Mapping[str, Any]]) -> str:
    """Return a table with a column for each key of any row, in order of first occurrence."""
    column_names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [_format_row(column_names), _format_row(["---"] * len(column_names))]
    lines += [_format_row(row.get(name) for name in column_names) for row in rows]
    return "\n".join(lines)


def _format_row(values: Iterable[object]) -> str:
    return f"| {' | '.join(map(_format_cell, values))} |"


def _format_cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.4g}"
    return str(value).replace("|", r"\|")
