"""Error across conditions: mCE, error by batch size, and transfer between corruptions."""

import numpy as np
import pandas as pd

from weatherproof.analysis.naming import BASELINE_METHODS, RECIPE_KEYS, SCORING_KEYS
from weatherproof.analysis.row_filters import is_highest_severity, select_unadapted
from weatherproof.analysis.statistics import aggregate_seeds


def compute_mce(metrics: pd.DataFrame) -> pd.DataFrame:
    """Return each recipe's mCE and relative mCE (Hendrycks and Dietterich 2019), in percent.

    The reference is the seed mean of the first classifier's unadapted Vanilla, or of the first
    pretrained network. Without either there is only the plain mean error.
    """
    keys = [*RECIPE_KEYS, "seed", "corruption"]
    errors = metrics.assign(error=100 - metrics.accuracy)
    corrupted, clean = (
        errors[mask].groupby(keys, sort=False).error.mean()
        for mask in (errors.severity > 0, errors.severity == 0)
    )
    table = pd.DataFrame(
        {"mean_error": corrupted, "rise": corrupted - clean.reindex(corrupted.index)}
    ).reset_index()
    baselines = metrics[metrics.method.isin(BASELINE_METHODS)].variant
    if baselines.empty:
        return aggregate_seeds(table, RECIPE_KEYS, ["mean_error"])
    baseline_rows = select_unadapted(table[table.variant == baselines.iloc[0]])
    reference = baseline_rows.groupby("corruption")[["mean_error", "rise"]].mean()
    reference = reference.where(reference > 0)
    table["mce"] = 100 * table.mean_error / table.corruption.map(reference.mean_error)
    table["relative_mce"] = 100 * table.rise / table.corruption.map(reference.rise)
    table = aggregate_seeds(table, RECIPE_KEYS, ["mean_error", "mce", "relative_mce"])
    undefined = {"mce": reference.mean_error.hasnans, "relative_mce": reference.rise.hasnans}
    for name in (name for name, is_undefined in undefined.items() if is_undefined):
        table[[name, f"{name}_sd"]] = np.nan
    return table.assign(reference=f"unadapted {baselines.iloc[0]}")


def tabulate_error_by_batch_size(curve: pd.DataFrame, metrics: pd.DataFrame) -> pd.DataFrame:
    """Return the mean corrupted error for each batch size n, as in Schneider et al. 2020."""
    baselines = select_unadapted(metrics).assign(unadapted_error=lambda rows: 100 - rows.accuracy)
    errors = curve[curve.severity > 0].merge(baselines[[*SCORING_KEYS, "unadapted_error"]])
    errors["error"] = 100 - errors.accuracy
    table = aggregate_seeds(errors, [*RECIPE_KEYS, "n"], ["error", "N", "unadapted_error"])
    return table.drop(columns="N_sd")


def tabulate_transfer(metrics: pd.DataFrame) -> pd.DataFrame:
    """Return accuracy at the highest severity, with models as rows and corruptions as columns."""
    severest = select_unadapted(metrics[is_highest_severity(metrics)])
    index_keys = ["variant", "train_corruption"]
    table = severest.pivot_table("accuracy", index_keys, "corruption", sort=False)
    return table.add_prefix("on ").rename_axis(columns=None).reset_index()
