"""Format a table for display: rounded, with each standard deviation beside its mean.

A table's `attrs["names"]` maps user-defined headings, which are shown as typed, to their metric.
"""

import numpy as np
import pandas as pd

from weatherproof.schema.conditions import SITE

HEADINGS = {
    "variant": "Method",
    "ece": "ECE",
    "ece_scaled": "ECE, scaled",
    "nll": "NLL",
    "nll_scaled": "NLL, scaled",
    "mce": "mCE",
    "relative_mce": "Relative mCE",
    "mrr": "MRR",
    "p": "p",
    "n": "n",
    "origin": "Images",
    "clean": "Clean accuracy",
    "validation": "Validation accuracy",
    "clean_validation": "Clean validation accuracy",
    "change": "Change in error",
    "behind": "Points behind",
    "ms_per_image": "ms per image",
    "ci_low": "95% CI from",
    "ci_high": "to",
    "site_percent": "Predictions (%)",
    "clean_percent": "Clean labels (%)",
    "overturned": "Overturned (%)",
    "z_response": "Response to z",
}
DIGITS = {"p": 3, "mrr": 3, "nll": 3, "nll_scaled": 3, "minutes": 2, "temperature": 2}
DIGITS |= {"ci_low": 2, "ci_high": 2, "difference": 2, "paper": 3, "ours": 3}
DIGITS |= {"distance_clean": 2, "distance_generated": 2, "min_confidence": 2}
DIGITS |= {"mutual_information": 3, "ms_per_image": 2, "N": 0, "n": 0, "rank": 0}
# `x_sd` is shown as "x ± sd", and `x_low` and `x_high` as "x [low, high]". `x_best` marks cells.
COMPANION_SUFFIXES = ("_sd", "_low", "_high", "_best")


def format_heading(name: str) -> str:
    return HEADINGS.get(name, name[0].upper() + name[1:].replace("_", " "))


def format_cells(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` as strings, with display headings and companion columns merged."""
    columns, names = [], table.attrs.get("names", {})
    for name in _list_visible_columns(table):
        is_integral = name.endswith(("forward", "backward")) and not (table[name] % 1).any()
        digits = DIGITS.get(names.get(name, name), 0 if is_integral else 1)
        cells = _format_column(table[name], digits)
        if (sd := table.get(f"{name}_sd")) is not None:
            cells = cells.where(sd.isna(), cells + " ± " + _format_column(sd, digits))
        if (low := table.get(f"{name}_low")) is not None:
            bounds = (
                _format_column(low, digits) + ", " + _format_column(table[f"{name}_high"], digits)
            )
            cells = cells.where(low.isna(), cells + " [" + bounds + "]")
        columns.append(cells.rename(name if name in names else format_heading(name)))
    return pd.concat(columns, axis=1)


def get_best_mask(table: pd.DataFrame) -> np.ndarray:
    """Return a boolean (rows, columns) array of the marked cells of `format_cells(table)`."""
    marks = table.reindex(columns=[f"{name}_best" for name in _list_visible_columns(table)])
    return np.asarray(marks.eq(True))


def get_numeric_mask(cells: pd.DataFrame) -> list[bool]:
    """Return whether each column of `cells`, from `format_cells`, is numeric."""
    return [column.str.fullmatch(r"[-\d. ±,\[\]]*").all() for _, column in cells.items()]


def _list_visible_columns(table: pd.DataFrame) -> list[str]:
    """Omit companion columns and empty columns."""
    companions = {name + suffix for name in table for suffix in COMPANION_SUFFIXES}
    return [
        column
        for column in table
        if column not in companions and (_format_column(table[column], 0) != "").any()
    ]


def _format_column(column: pd.Series, digits: int) -> pd.Series:
    def format_cell(value: object) -> str:
        if pd.isna(value) or (column.name == "severity" and value == SITE):
            return ""
        if isinstance(value, bool):
            return "yes" if value else ""
        return f"{value:z.{digits}f}" if isinstance(value, float) else str(value)

    return column.map(format_cell).astype(str)
