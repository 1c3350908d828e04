"""The style of all figures. Markers and dashes distinguish series in greyscale.

Sizes and colours are read from matplotlib's rcParams, so a user's style overrides them.
"""

import logging
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib.style
import pandas as pd
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from weatherproof.analysis.naming import METHODS
from weatherproof.config.settings import PAPER_METHODS

log = logging.getLogger(__name__)

_COLOURS = ["#000000", "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#5B3A9E", "#56B4E9"]
_COLOURS += ["#882255", "#A6761D", "#777777"]
RC_PARAMS: dict[Any, Any] = {
    "figure.figsize": (3.3, 2.0),  # of one panel, as wide as a column of a two-column paper
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.prop_cycle": cycler(color=_COLOURS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "0.92",
    "legend.fontsize": 7,
    "legend.frameon": False,
    "legend.handlelength": 2.8,
    "legend.columnspacing": 1.2,
    "lines.linewidth": 1.1,
    "lines.markersize": 4,
    "errorbar.capsize": 1.5,
    "pdf.fonttype": 42,
}
_MARKERS = "oxPs^Dv<>*h"
_DASHES = ["-", "--", "-.", ":"]
RING_MARKER: dict[str, Any] = {
    "marker": "o",
    "markersize": 10,
    "markerfacecolor": "none",
    "color": "0.5",
}
BASELINES = ["none", *(name for name, method in METHODS.items() if method.trains_on == "clean")]


@contextmanager
def apply_style(style: str | None) -> Iterator[None]:
    """Apply RC_PARAMS and then the user's `style`, a name or a path, within the context."""
    user_styles = [str(Path(style).expanduser())] if style else []
    with matplotlib.style.context([RC_PARAMS, *user_styles]):
        if rcParams["text.usetex"]:
            log.warning(
                "report.style: text.usetex is ignored, as labels contain names and % signs."
            )
        rcParams.update({"text.usetex": False, "text.parse_math": False})
        yield


class Styles:
    """Assigns each method the same marker and colour in every figure."""

    def __init__(self, methods: Iterable[str], known: Iterable[str] = PAPER_METHODS) -> None:
        self.order = list(dict.fromkeys([*known, *methods]))
        self.colours = rcParams["axes.prop_cycle"].by_key().get("color", _COLOURS)

    def __call__(self, method: str, sibling: int = 0) -> dict[str, Any]:
        """Return line properties. `sibling` is the variant's index among those of `method`."""
        index = self.order.index(method)
        colour = self.colours[index % len(self.colours)]
        return {
            "color": colour,
            "marker": _MARKERS[index % len(_MARKERS)],
            "markerfacecolor": rcParams["axes.facecolor"] if sibling % 2 else colour,
            "linestyle": ":"
            if method in BASELINES and not sibling
            else _DASHES[sibling % len(_DASHES)],
        }


def get_error_bars(rows: pd.DataFrame, value: str) -> pd.Series | None:
    """Return the standard deviation of `value` over seeds, or None if there is one seed."""
    spread = rows.get(f"{value}_sd")
    return None if spread is None or spread.isna().all() else spread


def create_panels(count: int, line_count: float = 0) -> tuple[Figure, list[Axes]]:
    """Return a figure and `count` axes, each tall enough for `line_count` lines of text.

    One or two panels fill a column of a paper. More span two columns, two to a row.
    """
    width, height = rcParams["figure.figsize"]
    column_count = 1 if count <= 2 else 2
    row_count = -(-count // column_count)
    height = max(height, _convert_lines_to_inches(line_count + 3))
    figure = Figure((width * column_count, height * row_count), layout="constrained")
    return figure, [
        figure.add_subplot(row_count, column_count, index + 1) for index in range(count)
    ]


def wrap_label(name: str, width: int = 48) -> str:
    """Wrap `name` at `width` characters, as a network's name can be wider than a panel."""
    return textwrap.fill(name, width)


def add_shared_legend(figure: Figure) -> None:
    """Add one legend below the panels, in as many columns as fit, and enlarge the figure for it."""
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries |= dict(zip(map(wrap_label, labels), handles, strict=True))
    for columns in range(min(len(entries), 6), 0, -1):
        legend = figure.legend(entries.values(), entries, loc="outside lower center", ncols=columns)
        width, height = (pixels / figure.dpi for pixels in legend.get_window_extent().size)
        if width < figure.get_figwidth() - 0.1 or columns == 1:
            figure.set_figheight(figure.get_figheight() + height)
            return
        legend.remove()


def _convert_lines_to_inches(line_count: float) -> float:
    return float(line_count * 1.5 * rcParams["font.size"] / 72)
