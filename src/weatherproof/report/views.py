"""Reshape the study's tables for the report: adaptations as columns, and the best cell marked."""

from collections.abc import Iterator, Sequence

import pandas as pd

from weatherproof.analysis.cell_formatting import COMPANION_SUFFIXES, format_heading
from weatherproof.analysis.collect import PASSES
from weatherproof.analysis.naming import (
    format_condition,
    format_origin,
    format_recipe,
)
from weatherproof.analysis.pivoting import (
    MAX_LISTED_CLASSES,
    mark_best,
    pivot_metric,
    select_gain_conditions,
)
from weatherproof.analysis.ranking import GAP_COLUMNS
from weatherproof.analysis.row_filters import (
    select_matched_corruption,
    select_severity_extremes,
    select_unadapted,
)
from weatherproof.analysis.statistics import aggregate_seeds
from weatherproof.formatting import format_list

TitledTables = Iterator[tuple[str, pd.DataFrame]]
MAX_MATRIX_CLASSES = 20


def tabulate_metrics(
    rows: pd.DataFrame, values: Sequence[str], within: Sequence[str] = ()
) -> TitledTables:
    """Yield one table if only variants or only adaptations differ, and else one for each value."""
    values = [value for value in values if value in rows and rows[value].notna().any()]
    for origin, group in rows.groupby("origin", sort=False) if "origin" in rows else [("", rows)]:
        subtitle = f"{format_origin(origin)} images" * bool(origin)
        for value in values:
            group = mark_best(group, value, within)
        if group.variant.nunique() > 1 and group.adaptation.nunique() > 1:
            for value in values:
                yield (
                    f"{format_heading(value)}, {subtitle}".rstrip(", "),
                    pivot_metric(group, value, ["variant"], "adaptation"),
                )
        else:
            name = "adaptation" if group.adaptation.nunique() > 1 else "variant"
            cells = [value + suffix for value in values for suffix in ("", *COMPANION_SUFFIXES)]
            yield subtitle.capitalize(), group.filter([name, *cells])


def tabulate_accuracies(recipes: pd.DataFrame) -> TitledTables:
    """Yield the reported scores of one question's `recipes`."""
    values = ["accuracy", "balanced_accuracy", "ece", "clean"]
    if recipes.variant.nunique() > 1 and recipes.adaptation.nunique() > 1:
        values.remove("balanced_accuracy")  # the ranking has it
    return tabulate_metrics(recipes.drop(columns=["accuracy_low", "accuracy_high"]), values)


def tabulate_adapters(overview: pd.DataFrame, mce: pd.DataFrame | None) -> TitledTables:
    """Yield all metrics of a TTA benchmark."""
    rows = overview if mce is None else overview.merge(mce.drop(columns="seeds"), "left")
    values = ["error", "change", "mce", "ece", "nll", "clean_error", "ms_per_image"]
    return tabulate_metrics(rows, values)


def tabulate_ranking(recipes: pd.DataFrame) -> pd.DataFrame:
    """Return `recipes` in rank order, with the selection scores and a note on each."""
    table = recipes.sort_values("rank", kind="stable")
    table["recipe"] = list(map(format_recipe, table.variant, table.adaptation))
    marks = {"recommended": table.recommended, "in best/": table.kept, "control": table.control}
    marks["far behind on clean images"] = table.far_behind
    note_columns = [
        table.flag,
        *(mask.map({True: text, False: ""}) for text, mask in marks.items()),
    ]
    table["note"] = [", ".join(filter(None, words)) for words in zip(*note_columns, strict=True)]
    table["minutes"] = table.minutes.mask(table.minutes == 0)
    evidence = [
        "validation",
        "validation_sd",
        "mutual_information",
        "overturned",
        "clean_validation",
    ]
    scores = ["accuracy", "accuracy_low", "accuracy_high", "balanced_accuracy"]
    scores += ["clean", "clean_sd"] if table.accuracy.isna().all() else []
    return table[
        ["rank", "recipe", *evidence, *GAP_COLUMNS, *scores, "minutes", "ms_per_image", "note"]
    ]


def tabulate_by_severity(summary: pd.DataFrame) -> TitledTables:
    """Yield (metric, variants x severities) for one corruption, if it has several severities."""
    rows = select_unadapted(summary)
    if rows.severity[rows.severity > 0].nunique() > 1:
        names = ("Severity " + rows.severity.astype(str)).mask(rows.severity == 0, "Clean")
        if rows.synthetic[rows.severity > 0].nunique() > 1:
            names = names.mask(rows.synthetic, names + ", synthetic")
        for metric in ("accuracy", "ece"):
            scores = mark_best(rows.assign(column=names), metric, ["severity"])
            yield metric, pivot_metric(scores, metric, ["variant"], "column")


def tabulate_costs(table: pd.DataFrame, with_formulas: bool) -> pd.DataFrame:
    unused = [name for name in PASSES if not table[name].any()]
    return table.drop(columns=["method", "seeds", *unused, *["formula"] * (not with_formulas)])


def tabulate_by_corruption(summary: pd.DataFrame) -> pd.DataFrame:
    """Return the mean error for each corruption, with a column for each adaptation."""
    rows = summary[summary.severity > 0].assign(error=100 - summary.accuracy)
    if rows.synthetic.nunique() > 1:
        rows["corruption"] = rows.corruption.mask(rows.synthetic, rows.corruption + ", synthetic")
    row_keys = ["variant"] * (rows.variant.nunique() > 1) + ["corruption"]
    means = rows.groupby([*row_keys, "adaptation"], sort=False).error.mean().reset_index()
    return pivot_metric(mark_best(means, "error", row_keys), "error", row_keys, "adaptation")


def tabulate_gains(adaptation: pd.DataFrame) -> pd.DataFrame:
    """Return adaptation gains on clean images and at each corruption's highest severity."""
    row_keys = ["variant"] * (adaptation.variant.nunique() > 1) + ["condition"]
    return pivot_metric(select_gain_conditions(adaptation), "gain", row_keys, "adaptation")


def tabulate_batch_sizes(metrics: pd.DataFrame) -> pd.DataFrame:
    """Return each adaptation's batch sizes n and priors N, which may differ between models."""
    groups = metrics.dropna(subset="n").groupby("adaptation", sort=False)[["n", "N"]]
    formatted = groups.agg(
        lambda values: format_list(f"{value:,g}" for value in sorted(values.dropna()))
    )
    return formatted.drop(index="none", errors="ignore").reset_index()


def tabulate_temperatures(summary: pd.DataFrame) -> pd.DataFrame:
    rows = select_severity_extremes(summary).dropna(subset="temperature")
    rows = rows.assign(
        recipe=list(map(format_recipe, rows.variant, rows.adaptation)),
        condition=list(map(format_condition, rows.corruption, rows.severity)),
    )
    values = ["temperature", "ece", "ece_scaled", "nll", "nll_scaled"]
    cells = [value + suffix for value in values for suffix in ("", "_sd")]
    return rows[["recipe", "condition", *cells]].drop_duplicates()


def tabulate_by_class(rows: pd.DataFrame, corruption: str) -> TitledTables:
    """Yield per-class accuracy for `corruption`, or for all corruptions if it is empty."""
    if rows["class"].nunique() > MAX_LISTED_CLASSES:
        return
    unadapted_rows = select_matched_corruption(
        select_unadapted(rows[rows.corruption == corruption] if corruption else rows)
    )
    for condition, scores in unadapted_rows.groupby(["corruption", "severity"], sort=False):
        means = aggregate_seeds(scores, ["class", "images", "variant"], ["accuracy"])
        table = pivot_metric(
            means.drop(columns="accuracy_sd"), "accuracy", ["class", "images"], "variant"
        )
        yield format_condition(*condition), table


def list_predicted_classes(table: pd.DataFrame, question: str) -> pd.DataFrame:
    """Of many classes, keep those that are the most frequent and those that have vanished."""
    rows = table[table.question == question].drop(columns="question")
    is_frequent = rows.images.rank(method="first", ascending=False) <= MAX_LISTED_CLASSES
    return rows.assign(vanished=rows.vanished.eq(True))[is_frequent | rows.vanished]


def pivot_confusions(table: pd.DataFrame, question: str) -> pd.DataFrame:
    """Return each true class's image count and recall, and a column for each predicted class."""
    rows = table[table.question == question]
    classes = list(dict.fromkeys([*rows["class"], *rows.predicted]))
    totals = rows.groupby("class", sort=False).images.sum()
    correct = rows[rows["class"] == rows.predicted].set_index("class").images
    result = pd.DataFrame({"images": totals, "recall": 100 * correct.div(totals, fill_value=0)})
    result = result.loc[totals.index]
    if len(classes) <= MAX_MATRIX_CLASSES:
        counts = rows.pivot(index="class", columns="predicted", values="images")
        counts = counts.reindex(columns=classes).fillna(0).astype(int)
        result = result.join(counts.add_prefix("as "))
    result = result.reset_index()
    result.attrs["names"] = {f"as {name}": "images" for name in classes}
    return result
