"""The training cost of each method, and the Pareto frontier of accuracy and cost."""

import pandas as pd

from weatherproof.analysis.collect import PASSES
from weatherproof.analysis.naming import CONTROLS, METHODS
from weatherproof.analysis.row_filters import select_unadapted
from weatherproof.analysis.statistics import aggregate_seeds

FORMULAS = {name: method.formula for name, method in METHODS.items()}


def tabulate_training_cost(runs: pd.DataFrame) -> pd.DataFrame:
    """Return Table 1: each variant's complexity, counted passes per batch, and training minutes."""
    described = runs.groupby("variant", sort=False)[["method", *PASSES]].first().reset_index()
    described.insert(2, "formula", described.method.map(FORMULAS))
    return described.merge(aggregate_seeds(runs, ["variant"], ["minutes"]), on="variant")


def compute_pareto_frontier(metrics: pd.DataFrame, costs: pd.DataFrame) -> pd.DataFrame:
    """Return each variant's mean accuracy and minutes. `unbeaten` marks the Pareto-optimal ones."""
    table = aggregate_seeds(select_unadapted(metrics), ["variant", "method"], ["accuracy"])
    table = table.merge(costs[["variant", "minutes"]], on="variant")
    candidates = table[~table.method.isin(CONTROLS)]
    table["unbeaten"] = [
        row.method not in CONTROLS
        and not ((candidates.accuracy >= row.accuracy) & (candidates.minutes < row.minutes)).any()
        for row in table.itertuples()
    ]
    return table
