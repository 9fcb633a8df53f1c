"""Bar charts, line plots and image grids for the benchmarks' reports."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.harness import Row


def plot_bars(rows: Sequence[Row], label_columns: Sequence[str], value_columns: Sequence[str], xlabel: str) -> Figure:
    """Plot one group of bars per row, labelled by `label_columns`, with one bar for each of `value_columns`."""
    group_height = len(value_columns) + 1
    figure = Figure(figsize=(7, 1.2 + 0.2 * len(rows) * group_height), layout="constrained")
    axes = figure.subplots()
    positions = np.arange(len(rows)) * group_height
    for offset, column in enumerate(value_columns):
        bars = axes.barh(positions + offset, [row[column] for row in rows], 1, label=column)
        axes.bar_label(bars, fmt=" %.3g")
    labels = [", ".join(str(row[column]) for column in label_columns) for row in rows]
    axes.set_yticks(positions + (len(value_columns) - 1) / 2, labels)
    axes.set(xlabel=xlabel, xmargin=0.1)
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=3)
    return figure


def plot_curves(curves: Mapping[str, tuple[Any, Any]], **axis_settings: Any) -> Figure:
    """Plot each (x, y) pair in `curves`, labelled by its key."""
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    for label, (x, y) in curves.items():
        axes.plot(x, y, marker="o" if len(x) < 10 else "", label=label)
    axes.set(**axis_settings)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", fontsize=9)
    return figure


def plot_images(rows: Mapping[str, Mapping[str, np.ndarray]], credit: str = "") -> Figure:
    """Plot each entry of `rows` as a row of titled images, in the range 0 to 1. A 1D signal is plotted as a line."""
    column_count = max(map(len, rows.values()))
    figure = Figure(figsize=(2 * column_count + 0.3, 2.3 * len(rows) + 0.3), layout="constrained")
    axes_grid = figure.subplots(len(rows), column_count, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for axes_row, (name, images) in zip(axes_grid, rows.items(), strict=True):
        axes_row[0].set_ylabel(name, fontsize=9)
        for unused_axes in axes_row[len(images) :]:
            unused_axes.set_visible(False)
        for axes, (title, values) in zip(axes_row, images.items(), strict=False):
            if values.ndim == 1:
                axes.plot(values, lw=0.5)
            else:
                axes.imshow(values.clip(0, 1), "gray", vmin=0, vmax=1)
            axes.set_title(title, fontsize=9)
    figure.supxlabel(credit, fontsize=7, wrap=True)
    return figure
