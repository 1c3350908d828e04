"""Safeguards for selecting a model on a site's unlabelled images."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from weatherproof.analysis.naming import BASELINE_METHODS, PROBES, RECIPE_KEYS
from weatherproof.analysis.row_filters import select_unadapted

MIN_CONFIDENT_COUNT, MIN_CONFIDENT_FRACTION = 10, 0.1  # of the site's images
MAX_OVERTURNED = 15  # percent


def measure_overturned(site: pd.DataFrame, clean: pd.DataFrame) -> pd.Series:
    """Return, by recipe, the percentage of its baseline's confident predictions that it changes.

    Mutual information rewards spreading predictions over all classes, which is wrong under label
    shift. A prediction as confident as the median clean one is probably right, so a recipe that
    changes many is suspect. The value is NaN if the baseline has too few such predictions.

    Args:
        site: Rows of `validation` on the site's unlabelled images.
        clean: Rows of `validation` on clean images.
    """
    thresholds = {
        row.run: np.median(row.outputs.confidence) for row in select_unadapted(clean).itertuples()
    }
    baselines = select_unadapted(
        site[site.method.isin(BASELINE_METHODS) & site.run.isin(thresholds)]
    )
    percentages = []
    for row in site.itertuples():
        references = baselines[baselines.classifier == row.classifier].itertuples()
        changes = (
            _compare_outputs(reference.outputs, row.outputs, thresholds[reference.run])
            for reference in references
            if reference.seed == row.seed
        )
        percentages.append(min(changes, default=np.nan))
    return site.assign(overturned=percentages).groupby(RECIPE_KEYS).overturned.mean()


def _compare_outputs(baseline: Any, other: Any, threshold: float) -> float:
    is_confident = baseline.confidence >= threshold
    required_count = max(MIN_CONFIDENT_COUNT, MIN_CONFIDENT_FRACTION * len(is_confident))
    if is_confident.sum() < required_count or len(other.predicted) != len(is_confident):
        return np.nan
    return 100 * float(np.mean((baseline.predicted != other.predicted)[is_confident]))


def list_superseded_probes(recipes: pd.DataFrame) -> Iterator[Any]:
    """Yield each linear probe whose backbone has an adapted probe among these eligible recipes.

    An adapted probe has already been compared with the linear probe, on the neighbourhoods of
    the features. That is better evidence than mutual information.
    """
    probes = recipes[recipes.method.isin(PROBES)]
    is_adapted = ~probes.method.isin(BASELINE_METHODS)
    yield from probes.index[~is_adapted & probes.classifier.isin(probes.classifier[is_adapted])]
