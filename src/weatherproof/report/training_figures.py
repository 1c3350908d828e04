"""The curves that training records for each epoch, besides the loss."""

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from weatherproof.report.curves import MAX_PANELS, plot_lines
from weatherproof.report.style import Styles, add_shared_legend, create_panels, wrap_label

METHOD_PREFIX = "method/"


def list_curve_columns(training: pd.DataFrame) -> dict[str, str]:
    """Return the axis title of each column worth a panel. Records before 0.4 have none."""
    recorded = training.dropna(axis="columns", how="all")
    titles = {}
    if "validation_accuracy" in recorded:
        titles["validation_accuracy"] = "Validation accuracy (%)"
    if "learning_rate" in recorded and recorded.learning_rate.nunique() > 1:
        titles["learning_rate"] = "Learning rate"
    scalars = (column for column in recorded.columns if column.startswith(METHOD_PREFIX))
    titles |= {column: column.removeprefix(METHOD_PREFIX) for column in scalars}
    return dict(list(titles.items())[:MAX_PANELS])


def plot_training_curves(training: pd.DataFrame, styles: Styles) -> Figure:
    """Plot each variant's mean over its runs against the epoch, in a panel for each column."""
    titles = list_curve_columns(training)
    keys = ["variant", "method", "epoch"]
    means = training.groupby(keys, sort=False)[[*titles]].mean().reset_index()
    means = means.sort_values("epoch", kind="stable")
    figure, panels = create_panels(len(titles))
    marker_interval = max(1, int(means.epoch.max()) // 10)
    for axes, (column, title) in zip(panels, titles.items(), strict=True):
        # A variant without this column keeps its rows, so that every panel has the same styles.
        plot_lines(axes, means, "epoch", column, styles, markevery=marker_interval)
        axes.set(xlabel="Epoch", ylabel=wrap_label(title, 28))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    add_shared_legend(figure)
    return figure
