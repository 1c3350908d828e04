"""Figures that compare a study's recipes, and the values of a sweep."""

from itertools import product

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from weatherproof.analysis import sweeps
from weatherproof.report.curves import relabel_by_adapter
from weatherproof.report.style import (
    RING_MARKER,
    Styles,
    add_shared_legend,
    create_panels,
    get_error_bars,
    wrap_label,
)


def plot_recipes(table: pd.DataFrame) -> Figure:
    """Plot one question's accuracies with intervals, by variant or, if only one, by adaptation."""
    points, styles = relabel_by_adapter(table)
    has_one_network = points.network.nunique() == 1 and len(points) > 1
    positions, names = pd.factorize(points.adaptation if has_one_network else points.network)
    labels = [wrap_label(text, 24) for text in names]
    series_count = 1 if has_one_network else points.adaptation.nunique()
    row_height = max(0.6 * series_count + 0.4, *(1 + label.count("\n") for label in labels))
    figure, (axes,) = create_panels(1, row_height * len(labels))
    for index, (name, rows) in enumerate(
        points.assign(y=positions).groupby("adaptation", sort=False)
    ):
        errors = np.abs([rows.accuracy - rows.accuracy_low, rows.accuracy_high - rows.accuracy])
        style = styles(rows.method.iloc[0])
        style.update(linestyle="none", elinewidth=0.7)
        y = rows.y + (0.8 * ((index + 0.5) / series_count - 0.5) if series_count > 1 else 0)
        axes.errorbar(
            rows.accuracy, y, xerr=errors, label=name if series_count > 1 else None, **style
        )
    if (majority := table.majority.max()) > table.accuracy_low.min() - 10:
        axes.axvline(majority, color="0.6", linestyle=":", label="majority class")
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlabel="Accuracy (%)", ylim=(len(labels) - 0.5, -0.5))
    axes.grid(axis="y", visible=False)
    figure.suptitle(wrap_label(table.question.iloc[0]), fontsize="medium")
    add_shared_legend(figure)
    return figure


def plot_sweep(table: pd.DataFrame, split: str) -> Figure:
    """Plot the selection score and, if `split` is "test", test accuracy against each setting."""
    titles = {"validation": "Validation accuracy (%)", "mutual_information": "Mutual information"}
    titles |= {"accuracy": "Test accuracy (%)"} if split == "test" else {}
    panel_specs = [
        (rows, setting, score)
        for (_, rows), setting in product(
            table.groupby("corruption", sort=False), sweeps.get_swept_settings(table)
        )
        for score in titles
        if rows[score].notna().any() and rows[setting].any()
    ]
    figure, grid = create_panels(len(panel_specs))
    styles = Styles(table.recipe, known=[])
    for axes, (rows, setting, score) in zip(grid, panel_specs, strict=True):
        _plot_setting(axes, rows, setting, score, styles)
        axes.set(xlabel=wrap_label(setting), ylabel=titles[score], title=rows.question.iloc[0])
    add_shared_legend(figure)
    return figure


def _plot_setting(axes: Axes, rows: pd.DataFrame, setting: str, score: str, styles: Styles) -> None:
    """Other settings stay at each recipe's best. Values are evenly spaced, as most are ratios."""
    values = sweeps.sort_setting_values(rows[setting])
    others = [key for key in sweeps.get_swept_settings(rows) if key != setting]
    for recipe, recipe_rows in rows.groupby("recipe", sort=False):
        best = recipe_rows.loc[recipe_rows.best_value.idxmax()]
        line, style = recipe_rows[(recipe_rows[others] == best[others]).all(axis=1)], styles(recipe)
        if best[setting] == "":
            axes.axhline(best[score], label=recipe, color=style["color"], linestyle=":")
            continue
        line = line.assign(x=line[setting].map(values.index)).sort_values("x")
        bars = get_error_bars(line, score)
        axes.errorbar(line.x, line[score], bars, label=recipe, elinewidth=0.7, **style)
        if best.best_value and score != "accuracy":
            axes.plot(
                values.index(best[setting]),
                best[score],
                ls="none",
                label="best value",
                **RING_MARKER,
            )
    axes.set_xticks(
        range(len(values)), [wrap_label(value, max(6, 48 // len(values))) for value in values]
    )
    axes.margins(0.1)


def plot_risk_coverage(table: pd.DataFrame) -> Figure:
    """Plot, for each question, the selected model's error against the fraction that it labels."""
    figure, (axes,) = create_panels(1)
    styles = Styles(table.question, known=[])
    for question, rows in table.groupby("question", sort=False):
        style = styles(str(question))
        style.update(markevery=max(1, len(rows) // 5))
        axes.plot(rows.coverage, rows.error, label=str(question), **style)
    axes.set(xlabel="Coverage (%)", ylabel="Error (%)", xlim=(0, 101), ylim=(0, None))
    add_shared_legend(figure)
    return figure
