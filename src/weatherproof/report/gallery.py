"""Select a study's figures, name them and save them."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from weatherproof.analysis import sweeps
from weatherproof.analysis.display_names import DisplayNames
from weatherproof.analysis.naming import SEARCH_METHODS, format_origin, slugify
from weatherproof.analysis.row_filters import (
    Tables,
    select_graded,
    select_matched_corruption,
    select_unadapted,
    split_by_origin,
)
from weatherproof.report import cost_figures, curves, ranking_figures, training_figures
from weatherproof.report.style import Styles, apply_style

DPI = 200  # the report's CSS assumes this value


def save_figures(tables: Tables, output_directory: Path, style: str | None) -> None:
    """Save every figure as PNG and PDF. `style` is a matplotlib style's name or path."""
    output_directory.mkdir(parents=True, exist_ok=True)
    names = DisplayNames(tables)
    tables = {
        name: table.assign(adapter=table.adaptation.map(names.typeset_adapter))
        if name in ("recipes", "summary", "reliability")
        else table
        for name, table in names.apply(tables).items()
    }
    with apply_style(style):
        for name, figure in _make_figures(tables, names):
            figure.savefig(output_directory / f"{name}.png", dpi=DPI)
            figure.set_layout_engine("none")  # the layout is solved; solving it again is slow
            figure.savefig(output_directory / f"{name}.pdf", metadata={"CreationDate": None})


def _make_figures(tables: Tables, names: DisplayNames) -> Iterator[tuple[str, Figure]]:
    """A file is named after the config's name of its corruption, whatever that one's label."""
    styles, trains = Styles(tables["runs"].method), "training" in tables
    if "sweep" in tables:
        split = "validation" if "validation" in set(tables["metrics"].split) else "test"
        yield "sweep", ranking_figures.plot_sweep(tables["sweep"], split)
    elif "recipes" in tables:
        for _, rows in tables["recipes"].dropna(subset="accuracy").groupby("question", sort=False):
            corruption = rows.corruption.iloc[0]
            if not (trains and _has_curve(tables["summary"], corruption)):
                name = f"recipes {names.get_name('corruption', corruption)}".strip()
                yield slugify(name), ranking_figures.plot_recipes(rows)
    if "summary" in tables and "sweep" not in tables:
        scores = select_graded(tables["summary"])
        yield from (
            _make_method_figures(scores, styles, names) if trains else _make_adapter_figures(scores)
        )
    if trains:
        yield from _make_training_figures(tables, styles)
    if "reliability" in tables:
        bins = _select_main_variants(
            select_matched_corruption(sweeps.select_best_points(tables["reliability"], tables))
        )
        yield "reliability", curves.plot_reliability(bins, styles if trains else None)
    if "risk-coverage" in tables:
        yield "risk-coverage", ranking_figures.plot_risk_coverage(tables["risk-coverage"])
    if "adaptation-curve" in tables:
        yield "adaptation", curves.plot_error_by_batch_size(tables["adaptation-curve"])


def _make_method_figures(
    summary: pd.DataFrame, styles: Styles, names: DisplayNames
) -> Iterator[tuple[str, Figure]]:
    for corruption, rows in select_unadapted(summary).groupby("corruption", sort=False):
        for origin, scores in _list_curves(rows):
            name = slugify(f"{names.get_name('corruption', corruption)} {origin}".strip())
            titles = f"{format_origin(origin)} {corruption}, ".lstrip() + scores.classifier
            yield (
                f"severity-{name}",
                curves.plot_severity_curves(_select_main_variants(scores), titles, styles),
            )
            trained = scores[scores.train_severity != ""]
            if trained.train_severity.nunique() > 1:
                search_rows = trained[trained.method.isin(SEARCH_METHODS)]
                figure = curves.plot_severity_curves(
                    search_rows if len(search_rows) else trained, titles, styles
                )
                yield f"training-severity-{name}", figure


def _make_adapter_figures(summary: pd.DataFrame) -> Iterator[tuple[str, Figure]]:
    for origin, scores in _list_curves(summary):
        # A mean over corruptions must be over the same ones at each severity.
        corruption_counts = scores.groupby("severity").corruption.transform("nunique")
        complete = scores[corruption_counts == scores.corruption.nunique()]
        if any(_list_curves(complete)):
            yield slugify(f"adapters {origin}".strip()), curves.plot_adapter_curves(complete)


def _make_training_figures(tables: Tables, styles: Styles) -> Iterator[tuple[str, Figure]]:
    if "sweep" not in tables:
        yield "training-time", cost_figures.plot_training_time(tables["table1-cost"])
        if (frontier := tables.get("frontier")) is not None and frontier.variant.nunique() > 2:
            real = frontier[frontier.origin == "real"] if "origin" in frontier else frontier
            yield "accuracy-against-cost", cost_figures.plot_pareto_frontier(real, styles)
    if (epochs := sweeps.select_best_points(tables["training"], tables)).epoch.nunique() > 1:
        yield "training-loss", curves.plot_training_loss(epochs, styles)
        if training_figures.list_curve_columns(epochs):
            yield "training-curves", training_figures.plot_training_curves(epochs, styles)


def _list_curves(rows: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield (origin, rows) for each origin that has at least two severities."""
    return (
        (origin, part)
        for origin, part in split_by_origin(rows)
        if part.severity[part.severity > 0].nunique() > 1
    )


def _has_curve(summary: pd.DataFrame, corruption: str) -> bool:
    """Return whether a severity curve shows the images on which `corruption` is ranked."""
    return any(
        origin != "drawn" for origin, _ in _list_curves(summary[summary.corruption == corruption])
    )


def _select_main_variants(rows: pd.DataFrame) -> pd.DataFrame:
    """Keep the baselines, and the models of the highest training severity."""
    return rows[rows.train_severity.isin(["", rows.train_severity.max()])]
