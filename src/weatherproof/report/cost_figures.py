"""Figures of training cost."""

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from weatherproof.report.curves import plot_lines
from weatherproof.report.style import (
    RING_MARKER,
    Styles,
    add_shared_legend,
    create_panels,
    get_error_bars,
    wrap_label,
)


def plot_training_time(costs: pd.DataFrame) -> Figure:
    """Plot each variant's training minutes, as in Figure 5 of "From Snow to Rain"."""
    names = [wrap_label(name, 24) for name in costs.variant]
    figure, (axes,) = create_panels(1, len(names) * max(1 + name.count("\n") for name in names))
    spread = get_error_bars(costs, "minutes")
    bars = axes.barh(names, costs.minutes, xerr=spread, color="0.6", height=0.7)
    axes.bar_label(bars, [f"{minutes:.3g}" for minutes in costs.minutes], padding=3)
    axes.set_xlabel("Training time (minutes)")
    axes.margins(x=0.22)
    axes.locator_params("x", nbins=5)
    axes.grid(axis="y", visible=False)
    axes.invert_yaxis()
    return figure


def plot_pareto_frontier(frontier: pd.DataFrame, styles: Styles) -> Figure:
    figure, (axes,) = create_panels(1)
    plot_lines(axes, frontier, "minutes", "accuracy", styles, linestyle="none")
    best = frontier[frontier.unbeaten].sort_values("minutes")
    axes.plot(best.minutes, best.accuracy, linewidth=0.7, label="Pareto frontier", **RING_MARKER)
    axes.set(xscale="log", xlabel="Training time (minutes)", ylabel="Accuracy (%)")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.margins(0.08)
    add_shared_legend(figure)
    return figure
