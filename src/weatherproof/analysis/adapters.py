"""Comparisons of test-time adaptation (TTA) methods."""

from collections.abc import Iterator

import pandas as pd

from weatherproof.analysis.naming import RECIPE_KEYS, SCORING_KEYS
from weatherproof.analysis.row_filters import select_unadapted
from weatherproof.analysis.statistics import aggregate_seeds, make_sample_lookup
from weatherproof.formatting import format_list

CELL_KEYS = [*RECIPE_KEYS, "corruption", "severity"]


def summarise_adapters(metrics: pd.DataFrame) -> pd.DataFrame:
    """Return the means over corrupted conditions, with a row for each recipe.

    `change` is the difference in error from the adaptation `none`, in percentage points.
    """
    rows = metrics.assign(
        error=100 - metrics.accuracy,
        ms_per_image=1000 * metrics.seconds.astype(float) / metrics.images,
    )
    corrupted = rows[rows.severity > 0]
    table = aggregate_seeds(corrupted, RECIPE_KEYS, ["error", "ece", "nll", "ms_per_image"])
    gains = (
        _compute_gains(corrupted, RECIPE_KEYS)
        .reindex(table.set_index(RECIPE_KEYS).index)
        .to_numpy()
    )
    for index, name in ((1, "change_high"), (2, "change_low"), (0, "change")):
        table.insert(4, name, -gains[:, index])
    clean_errors = rows[rows.severity == 0].groupby(RECIPE_KEYS).error.mean().rename("clean_error")
    corruption_counts = corrupted.groupby(RECIPE_KEYS).corruption.nunique().rename("corruptions")
    return (
        table.drop(columns="ms_per_image_sd")
        .join(clean_errors, RECIPE_KEYS)
        .join(corruption_counts, RECIPE_KEYS)
    )


def tabulate_gains(metrics: pd.DataFrame) -> pd.DataFrame:
    """Return each condition's adapted accuracy beside the same model's unadapted accuracy."""
    baselines = select_unadapted(metrics)[[*SCORING_KEYS, "accuracy"]].rename(
        columns={"accuracy": "unadapted"}
    )
    paired = metrics[metrics.adaptation != "none"].merge(baselines, on=SCORING_KEYS)
    table = aggregate_seeds(
        paired.assign(adapted=paired.accuracy), [*CELL_KEYS, "synthetic"], ["unadapted", "adapted"]
    )
    table["synthetic"] = table.pop("synthetic")
    return table.join(_compute_gains(metrics, CELL_KEYS), CELL_KEYS)


def _compute_gains(rows: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Return accuracy gains, paired by model and by image. `keys` start with RECIPE_KEYS."""
    get_samples = make_sample_lookup(rows, keys)
    adapted = list(rows[rows.adaptation != "none"].groupby(keys).indices)
    gains = [
        get_samples(key).compute_gap(get_samples((key[0], "none", *key[2:]))) for key in adapted
    ]
    index = pd.MultiIndex.from_tuples(adapted, names=keys)
    return pd.DataFrame(gains, index, ["gain", "gain_low", "gain_high"], dtype=float)


def describe_regressions(table: pd.DataFrame) -> Iterator[str]:
    """Yield a warning for each adaptation in `table` that increases a model's mean error."""
    for adaptation, rows in table[table.change.round(1) > 0].groupby("adaptation", sort=False):
        worst = rows.sort_values("change", ascending=False)
        is_significant = (rows.change_low > 0).any()
        yield (
            f"{adaptation} does worse than no adaptation for {format_list(worst.variant)}: "
            f"its mean error over the conditions is {'up to ' * (len(rows) > 1)}"
            f"{worst.change.iloc[0]:.1f} points "
            f"higher{'' if is_significant else ', which is not significant'}."
        )
