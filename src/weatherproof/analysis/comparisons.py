"""Significance tests and ranks of methods, including Tables 2 and 3 of "From Snow to Rain"."""

from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from weatherproof.analysis.row_filters import is_highest_severity, select_unadapted
from weatherproof.analysis.statistics import (
    apply_holm_correction,
    get_sample_summary,
    make_sample_lookup,
    run_welch_test,
)

METRICS = ("accuracy", "ece")
CELL_KEYS = ["adaptation", "corruption", "severity"]


def compare_variants(first: Any, second: Any, metric: str) -> dict[str, Any]:
    """Return Welch's test of `metric` between two rows of `aggregate_seeds`."""
    test = run_welch_test(get_sample_summary(first, metric), get_sample_summary(second, metric))
    names = {"method_1": first["variant"], "method_2": second["variant"], "metric": metric}
    return {**names, "mean_1": first[metric], "mean_2": second[metric], **test._asdict()}


def compare_best_mda_and_mat(summary: pd.DataFrame) -> pd.DataFrame:
    """Return Table 2. The pair is selected post hoc, by accuracy at the highest severity."""
    rows = []
    severest = select_unadapted(summary[is_highest_severity(summary)])
    for corruption, scores in severest.groupby("corruption", sort=False):
        ranked = scores.sort_values("accuracy", ascending=False, kind="stable")
        mda, mat = (ranked[ranked.method == method] for method in ("mda", "mat"))
        if len(mda) and len(mat):
            pair = mda.iloc[0], mat.iloc[0]
            keys = {"corruption": corruption, "severity": pair[0].severity, "adaptation": "none"}
            rows += [keys | compare_variants(*pair, metric) for metric in METRICS]
    return pd.DataFrame(rows)


def compare_all_pairs(summary: pd.DataFrame) -> pd.DataFrame:
    """Test every pair of variants, with Holm's correction within each condition and metric."""
    families = []
    for cell, scores in summary.groupby(CELL_KEYS, sort=False):
        pairs = list(combinations(scores.to_dict("records"), 2))
        for metric in METRICS if pairs else ():
            keys = dict(zip(CELL_KEYS, cell, strict=True))
            family = pd.DataFrame([keys | compare_variants(*pair, metric) for pair in pairs])
            families.append(family.assign(p_holm=apply_holm_correction(family.p.to_numpy())))
    return pd.concat(families, ignore_index=True) if families else pd.DataFrame()


def compute_mrr(summary: pd.DataFrame) -> pd.DataFrame:
    """Return Table 3, the mean reciprocal rank for each adaptation. Ties share their mean rank."""
    # Rounded, so that the order in which seeds were summed breaks no tie.
    cells = summary.round(9).groupby(CELL_KEYS)
    ranks = cells.accuracy.rank(ascending=False), cells.ece.rank()
    scored = summary.assign(mrr=(1 / ranks[0] + 1 / ranks[1]) / 2)
    table = scored.groupby(["adaptation", "variant"], sort=False).mrr.mean().reset_index()
    table["adapted"] = table.adaptation != "none"
    order = ["adapted", "adaptation", "mrr"]
    return table.sort_values(order, ascending=[True, True, False]).drop(columns="adapted")


def add_image_intervals(pairs: pd.DataFrame, metrics: pd.DataFrame) -> pd.DataFrame:
    """Return `pairs` with an interval of each accuracy gap that includes image sampling error."""
    get_samples = make_sample_lookup(metrics, ["variant", *CELL_KEYS])

    def compute_bounds(row: Any) -> tuple[float, ...]:
        cell = row.adaptation, row.corruption, row.severity
        first, second = get_samples((row.method_1, *cell)), get_samples((row.method_2, *cell))
        return first.compute_gap(second)[1:]

    bounds = [
        compute_bounds(pair) if pair.metric == "accuracy" else (np.nan,) * 2
        for pair in pairs.itertuples()
    ]
    table = pairs.copy()
    if bounds:
        table[["with_images_low", "with_images_high"]] = bounds
    return table
