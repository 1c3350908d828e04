"""A study's faults and limitations, as sentences."""

from collections import defaultdict
from collections.abc import Iterator

import pandas as pd

from weatherproof.analysis import adapters
from weatherproof.analysis.naming import format_condition, format_recipe
from weatherproof.analysis.ranking import get_ranking_stream
from weatherproof.analysis.row_filters import (
    Tables,
    select_common_corruptions,
    select_matched_corruption,
)
from weatherproof.config.settings import Config
from weatherproof.formatting import format_count, format_list
from weatherproof.registry import get_entry
from weatherproof.registry.entries import Adaptation


def list_faults(tables: Tables, config: Config) -> Iterator[str]:
    """Yield a warning for each divergence, collapse, harmful adaptation and data leak."""
    runs, metrics = tables["runs"], tables["metrics"]
    if runs.diverged.any():
        names = [f"{run.variant} (seed {run.seed})" for run in runs[runs.diverged].itertuples()]
        yield (
            f"Training diverged for {format_list(names)}: the loss ended above its start, or far "
            "above that of uniform predictions. Lower the learning rate, training.rate."
        )
    if collapses := list(_describe_collapses(pd.concat([metrics, tables["validation"]]))):
        yield (
            "Collapsed, predicting one class for nearly every image: "
            f"{format_list(collapses, separator='; ')}."
        )
    if "adapters" in tables:
        yield from adapters.describe_regressions(tables["adapters"])
    if "duplicates" in tables and not config.drops_overlaps:
        yield from _describe_overlaps(tables["duplicates"], ", which inflates the scores")


def list_limitations(tables: Tables, config: Config) -> Iterator[str]:
    """Yield a sentence for each thing that the study could not measure or compare."""
    metrics, validation, trains = tables["metrics"], tables["validation"], "training" in tables
    tested = set(metrics[metrics.severity > 0].corruption)
    for name in (name for name in config.corruptions if name not in tested):
        yield (
            f"{name} has no labelled test images, so test accuracy and calibration there could "
            f"not be measured. Put some in test-{name}/<class>/."
        )
    if "duplicates" in tables and config.drops_overlaps:
        yield from _describe_overlaps(tables["duplicates"], ", which the scores leave out")
    if validation.empty and (trains or config.sweep):
        missing = " or ".join(["best/"] * trains + ["best value"] * bool(config.sweep))
        bias = " The test images rank the recipes, so the winner's score is optimistic."
        yield (
            f"Without validation images there is no {missing}; dataset.validation: 0.1 holds some "
            f"out of the training images.{bias if 'recipes' in tables else ''}"
        )
    if len(metrics) and config.evaluation.split == "validation":
        yield "Every score is on validation images, so it is optimistic for whatever they selected."
    if trains and len(config.seeds) < 2:
        yield (
            "With one seed there are no standard deviations, so the variance of training is "
            "unknown."
        )
    if (metrics.stream != "reset").any():
        stream = get_ranking_stream(streams := config.evaluation.streams)
        if stream != "reset" and len(validation):
            yield "Adapters are validated in the stream reset alone. List it to have them ranked."
        elif len(streams) > 1:
            yield f"Recipes are ranked in the stream {stream} alone."
    matched = select_matched_corruption(metrics)
    if len(common := select_common_corruptions(matched)) < len(matched):
        corruptions = ", ".join(common.corruption.unique())
        yield (
            f"Means and ranks over corruptions cover only {corruptions}: no other has every method."
            if corruptions
            else "No corruption has every method, so there are no means or ranks over corruptions."
        )
    if "mce" in tables and "reference" not in tables["mce"]:
        yield "mCE needs Vanilla as its reference, so the plain mean error is given instead."
    for name, applied in pd.concat([metrics, validation]).groupby("classifier").adaptation:
        if skipped := [
            adaptation for adaptation in config.evaluation.adapted if adaptation not in set(applied)
        ]:
            state = "unadapted" if set(applied) == {"none"} else f"without {', '.join(skipped)}"
            required_layers = {get_entry(Adaptation, adaptation).needs for adaptation in skipped}
            layer = "norm layer" if "affine_norm" in required_layers else "batch norm"
            yield f"{name} has no {layer}, so it is left {state}."
    curve = tables.get("curve-metrics")
    if curve is not None and curve.groupby("adaptation").n.nunique().nunique() > 1:
        yield "N = 0 has no point at n = 1, where this network's output would be constant."
    if "temperature" in metrics and metrics[metrics.stream == "reset"].temperature.hasnans:
        yield (
            "Some temperatures could not be fitted, and are left empty: the fit ran to its "
            "bound, as it does when every validation image is classified correctly. Hold out more."
        )
    if trains and len(tables["runs"].drop_duplicates(["hardware", "threads", "precision"])) > 1:
        yield "The runs differ in hardware, threads or precision, so their costs do not compare."


def _describe_collapses(scored: pd.DataFrame) -> Iterator[str]:
    """Recipes that collapsed in the same conditions are named together."""
    recipes_by_condition = defaultdict(list)
    collapsed = scored[scored.collapsed.eq(True) & scored.accuracy.notna()]
    for recipe, rows in collapsed.groupby(["variant", "label"], sort=False):
        conditions = list(dict.fromkeys(map(format_condition, rows.corruption, rows.severity)))
        location = (
            conditions[0] if len(conditions) == 1 else format_count(len(conditions), "condition")
        )
        location += "" if (rows.split == "test").any() else " in validation"
        seed_count = rows.seed.nunique()
        seed_note = (
            f" ({format_count(seed_count, 'seed')})" if seed_count < scored.seed.nunique() else ""
        )
        recipes_by_condition[location].append(format_recipe(*recipe) + seed_note)
    return (
        f"{format_list(names)} on {location}" for location, names in recipes_by_condition.items()
    )


def _describe_overlaps(duplicates: pd.DataFrame, outcome: str) -> Iterator[str]:
    splits = (duplicates[key].str.partition("-")[0] for key in ("test_set", "train_set"))
    for (split, other), rows in duplicates.groupby(list(splits), sort=False):
        copies = ", some as corrupted twins" if (rows.match == "name").any() else ""
        yield (
            f"The {'training' if other == 'train' else other} images include "
            f"{format_count(len(rows), f'{split} image')}{copies}{outcome}. "
            "See tables/duplicates.csv."
        )
