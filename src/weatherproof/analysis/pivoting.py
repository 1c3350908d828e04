"""Reshape long tables for display: a column for each name, and the best cell marked."""

from collections.abc import Sequence

import pandas as pd

from weatherproof.analysis.cell_formatting import COMPANION_SUFFIXES, DIGITS
from weatherproof.analysis.naming import CONTROLS, RECIPE_KEYS, format_condition
from weatherproof.analysis.row_filters import select_severity_extremes

MAX_LISTED_CLASSES = 100  # with more, per-class accuracy is only in its CSV file
LOWER_IS_BETTER = {"ece", "nll", "error", "mean_error", "mce", "relative_mce", "clean_error"}
HIGHER_IS_BETTER = {"accuracy", "balanced_accuracy", "clean", "mrr"}
HIGHER_IS_BETTER |= {"validation", "mutual_information"}


def mark_best(
    rows: pd.DataFrame, value: str, within: Sequence[str] = (), metric: str = ""
) -> pd.DataFrame:
    """Add `<value>_best` for each group of `within`. Controls and all-way ties are not marked.

    `metric` is what the column `value` measures, if its name does not say.
    """
    if (metric := metric or value) not in LOWER_IS_BETTER | HIGHER_IS_BETTER:
        return rows
    candidates = (
        rows[value]
        .round(DIGITS.get(metric, 1))
        .mask(rows.method.isin(CONTROLS) if "method" in rows else rows[value].isna())
    )
    groups = candidates.groupby([rows[key] for key in within] or rows.index * 0)
    best = groups.transform("min" if metric in LOWER_IS_BETTER else "max")
    return rows.assign(
        **{f"{value}_best": (candidates == best) & (groups.transform("nunique") > 1)}
    )


def pivot_metric(
    rows: pd.DataFrame, value: str, row_keys: list[str], column_key: str
) -> pd.DataFrame:
    """Return a column of `value`, with its companions, for each entry of `column_key`."""
    table, names = rows[row_keys].drop_duplicates(), []
    for name, group in rows.groupby(column_key, sort=False):
        names.append(name + " " * (name in row_keys))  # a site may be called "variant"
        new_names = {
            value + suffix: names[-1] + suffix
            for suffix in ("", *COMPANION_SUFFIXES)
            if value + suffix in group
        }
        table = table.merge(
            group[[*row_keys, *new_names]].rename(columns=new_names), "left", row_keys
        )
    table.attrs["names"] = dict.fromkeys(names, value)
    return table


def select_gain_conditions(adaptation: pd.DataFrame) -> pd.DataFrame:
    """Keep the gains on clean images and at each highest severity, named in `condition`."""
    rows = select_severity_extremes(adaptation)
    names = pd.Series(map(format_condition, rows.corruption, rows.severity), rows.index)
    if rows[rows.severity == 0].groupby(RECIPE_KEYS).gain.nunique().max() > 1:
        names = names.mask(rows.severity == 0, "clean, beside " + rows.corruption)
    rows.insert(2, "condition", names)
    return rows.drop_duplicates([*RECIPE_KEYS, "condition"])
