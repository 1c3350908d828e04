"""Line plots with one series for each variant or adapter."""

from collections import Counter
from itertools import product
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from weatherproof.analysis.naming import format_condition
from weatherproof.report.style import (
    Styles,
    add_shared_legend,
    create_panels,
    get_error_bars,
    wrap_label,
)

MAX_PANELS = 6
MIN_BIN_COUNT = 10
AXIS_TITLES = {"accuracy": "Accuracy (%)", "ece": "ECE (%)"}


def plot_lines(
    axes: Axes, rows: pd.DataFrame, x: str, y: str, styles: Styles, **extra: Any
) -> None:
    """Plot column `y` against column `x` for each variant. `extra` overrides the line style."""
    siblings: Counter[str] = Counter()
    for (variant, method), line in rows.groupby(["variant", "method"], sort=False):
        style = styles(method, siblings[method]) | extra
        axes.errorbar(
            line[x], line[y], get_error_bars(line, y), label=variant, elinewidth=0.7, **style
        )
        siblings[method] += 1


def relabel_by_adapter(rows: pd.DataFrame) -> tuple[pd.DataFrame, Styles]:
    """Return rows and styles that give a line per adaptation. An adapter has one colour."""
    adapters = rows.adaptation.str.partition(" (")[0]
    rows = rows.assign(
        network=rows.variant, variant=rows.adapter, adaptation=rows.adapter, method=adapters
    )
    return rows, Styles(adapters, known=["none"])


def plot_severity_curves(scores: pd.DataFrame, titles: pd.Series, styles: Styles) -> Figure:
    """Plot accuracy and ECE against severity, in a pair of panels for each of `titles`."""
    pairs = scores.groupby(titles, sort=False)
    figure, grid = create_panels(2 * len(pairs))
    for axes, ((title, rows), metric) in zip(grid, product(pairs, AXIS_TITLES), strict=True):
        plot_lines(axes, rows.sort_values("severity", kind="stable"), "severity", metric, styles)
        axes.set(xlabel="Severity", ylabel=AXIS_TITLES[metric], xticks=rows.severity.unique())
        axes.set_title(wrap_label(title))
    add_shared_legend(figure)
    return figure


def plot_adapter_curves(summary: pd.DataFrame) -> Figure:
    """Plot each network's means over corruptions, with a line for each adaptation."""
    keys = ["variant", "adaptation", "adapter", "severity"]
    means, styles = relabel_by_adapter(
        summary.groupby(keys, sort=False)[[*AXIS_TITLES]].mean().reset_index()
    )
    return plot_severity_curves(means, means.network, styles)


def plot_training_loss(training: pd.DataFrame, styles: Styles) -> Figure:
    means = training.groupby(["variant", "method", "epoch"], sort=False).loss.mean().reset_index()
    figure, (axes,) = create_panels(1)
    plot_lines(axes, means, "epoch", "loss", styles, markevery=max(1, int(means.epoch.max()) // 10))
    axes.set(xlabel="Epoch", ylabel="Training loss", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    add_shared_legend(figure)
    return figure


def plot_reliability(bins: pd.DataFrame, styles: Styles | None) -> Figure:
    """Plot accuracy against confidence, with the seeds pooled and sparse bins omitted.

    Without `styles`, the lines are the adapters and the panels the networks.
    """
    bins = bins.assign(title=list(map(format_condition, bins.corruption, bins.severity)))
    if styles:
        subtitles = bins.adapter.mask(bins.adaptation == "none", "")
    else:
        bins, styles = relabel_by_adapter(bins)
        subtitles = bins.network if bins.network.nunique() > 1 else pd.Series("", bins.index)
    if bins.title.nunique() > 1 and bins.groupby(["title", subtitles]).ngroups > MAX_PANELS:
        origins = bins.synthetic.map({True: "synthetic corruptions", False: "real corruptions"})
        bins["title"] = (origins if origins.nunique() > 1 else "corruptions") + ", pooled"
    bins["title"] += subtitles.mask(subtitles != "", ", " + subtitles)
    weighted = bins.assign(**{key: bins[key] * bins.images for key in ("confidence", "accuracy")})
    keys = ["title", "variant", "method", "bin"]
    sums = weighted.groupby(keys, sort=False)[["images", "confidence", "accuracy"]].sum()
    is_full = sums.images >= min(MIN_BIN_COUNT, sums.images.max())
    conditions = sums.div(sums.images, axis=0)[is_full].reset_index().groupby("title", sort=False)
    figure, grid = create_panels(len(conditions))
    for axes, (title, rows) in zip(grid, conditions, strict=True):
        axes.plot([0, 100], [0, 100], color="0.75", linewidth=0.8)
        sorted_rows = pd.concat(
            series.sort_values("bin") for _, series in rows.groupby("variant", sort=False)
        )
        plot_lines(axes, sorted_rows, "confidence", "accuracy", styles, markersize=3)
        axes.set(xlabel="Confidence (%)", ylabel="Accuracy (%)", title=wrap_label(title))
    add_shared_legend(figure)
    return figure


def plot_error_by_batch_size(curve: pd.DataFrame) -> Figure:
    """Plot mean error against the adaptation batch size n, as in Schneider et al. 2020."""
    names = curve.adaptation.replace({"curve-zero": "N = 0", "curve-prior": "chosen N"}, regex=True)
    titles = curve.variant + ", " + curve.origin if "origin" in curve else curve.variant
    variants = curve.assign(variant=names, method=names).groupby(titles, sort=False)
    styles = Styles(names, ["none"])
    figure, grid = create_panels(len(variants))
    for axes, (title, rows) in zip(grid, variants, strict=True):
        baseline_colour = styles("none")["color"]
        axes.axhline(
            rows.unadapted_error.iloc[0], label="unadapted", color=baseline_colour, linestyle=":"
        )
        plot_lines(axes, rows.sort_values("n"), "n", "error", styles)
        axes.set(xscale="log", xlabel="Adaptation batch size, n", ylabel="Mean error (%)")
        axes.set_xticks(rows.n.unique(), [f"{n:.0f}" for n in rows.n.unique()])
        axes.set_title(wrap_label(title))
        axes.minorticks_off()
    add_shared_legend(figure)
    return figure
