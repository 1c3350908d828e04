"""The table of recipes by corruption, with their clean score and their mean."""

import pandas as pd

from weatherproof.analysis.naming import RECIPE_KEYS
from weatherproof.analysis.row_filters import select_matched_corruption, split_by_origin
from weatherproof.analysis.statistics import aggregate_seeds

VALUES = ["accuracy", "error", "ece"]


def tabulate_by_corruption(metrics: pd.DataFrame) -> pd.DataFrame:
    """Return VALUES over seeds, for each recipe and `scope`: clean, corruption or mean.

    A corruption's value is the mean over its severities. The scope `mean` weights corruptions
    equally, and covers only the recipes that were scored under all of them. Real and synthetic
    images are never averaged: if there are both, the column `origin` separates them.
    """
    metrics = metrics.assign(adaptation=metrics.label, error=100 - metrics.accuracy)
    keys, parts = [*RECIPE_KEYS, "scope", "corruption"], []
    for origin, rows in split_by_origin(select_matched_corruption(metrics)):
        corrupted = rows[rows.severity > 0].assign(scope="corruption")
        means = corrupted.groupby([*keys, "seed"], sort=False)[VALUES].mean().reset_index()
        counts = means.groupby(RECIPE_KEYS).corruption.transform("nunique")
        complete = means[(counts == means.corruption.nunique()) & (counts > 1)]
        scopes = [
            rows[rows.severity == 0].assign(scope="clean", corruption=""),
            means,
            complete.assign(scope="mean", corruption=""),
        ]
        parts += [
            aggregate_seeds(scope, keys, VALUES).assign(**{"origin": origin} if origin else {})
            for scope in scopes
            if len(scope)
        ]
    return pd.concat(parts, ignore_index=True)
