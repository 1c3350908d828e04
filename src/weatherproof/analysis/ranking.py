"""Rank a study's recipes, each a variant with an adaptation, and select among them.

If there are validation images, they select, and test images are only reported.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from weatherproof.analysis import label_free
from weatherproof.analysis.naming import (
    CONTROLS,
    RECIPE_KEYS,
    SCORING_KEYS,
    format_condition,
    format_severities,
)
from weatherproof.analysis.row_filters import is_highest_severity, select_unadapted, split_by_origin
from weatherproof.analysis.statistics import AccuracySamples, aggregate_seeds
from weatherproof.formatting import format_count
from weatherproof.schema.conditions import SITE

# The selection criterion: accuracy on validation images of the corruption; predictions on a site's
# unlabelled images; accuracy on clean validation images; or, failing those, on test images.
Basis = Literal["validation", "unlabelled", "clean", "test"]
MATERIAL_GAP = 5  # points of accuracy; no cost saving justifies a larger gap
COST_TOLERANCE = 1.1  # a smaller ratio of times may be measurement noise
GAP_COLUMNS = ["behind", "behind_low", "behind_high"]
COLUMNS = [
    *("corruption", "severity", *RECIPE_KEYS, "accuracy", "accuracy_sd", "accuracy_low"),
    *("accuracy_high", "balanced_accuracy", "ece", "ece_sd", "clean", "clean_sd", "majority"),
    *("validation", "validation_sd", "mutual_information", "clean_validation", "basis", "rank"),
    *(
        *GAP_COLUMNS,
        "minutes",
        "ms_per_image",
        "cost",
        "flag",
        "far_behind",
        "control",
        "recommended",
    ),
    *(
        "kept",
        "run",
        "seed",
        "model",
        "method",
        "variation",
        "family",
        "way",
        "way_label",
        "overturned",
    ),
]


class Question(NamedTuple):
    """A target for which recipes are ranked, with its rows of `metrics` and `validation`."""

    name: str
    corruption: str  # empty if the question covers several
    test: pd.DataFrame
    validation: pd.DataFrame
    clean_test: pd.DataFrame
    clean_validation: pd.DataFrame

    @property
    def basis(self) -> Basis:
        if len(self.validation):
            return "validation" if self.validation.accuracy.notna().all() else "unlabelled"
        return "clean" if len(self.clean_validation) else "test"

    @property
    def evidence(self) -> pd.DataFrame:
        """The rows that rank the recipes."""
        return {"clean": self.clean_validation, "test": self.test}.get(self.basis, self.validation)


def get_ranking_stream(streams: Sequence[str]) -> str:
    """Return the one stream in which adapters are ranked: deployment dictates the stream."""
    return "reset" if "reset" in streams else streams[0]


def list_questions(
    metrics: pd.DataFrame, validation: pd.DataFrame, trains: bool
) -> Iterator[Question]:
    """Yield a question for each corruption at its highest severity.

    A study that trains nothing and has no validation images is a TTA benchmark, with one question
    for all corruptions.
    """
    if not trains and validation.empty and len(metrics) and metrics.severity.max() != SITE:
        _, real = next(split_by_origin(metrics))
        rows = real[real.severity > 0]
        names, severities = rows.corruption.unique(), sorted(rows.severity.unique())
        name = " and ".join(names) if len(names) <= 2 else format_count(len(names), "corruption")
        name += f" at {format_severities(severities)}"
        yield Question(name, "", rows, validation, real[real.severity == 0], validation)
        return
    for corruption in dict.fromkeys([*metrics.corruption, *validation.corruption]):
        splits = [rows[rows.corruption == corruption] for rows in (metrics, validation)]
        severest = [rows[is_highest_severity(rows)] for rows in splits]
        severity = next((rows.severity.iloc[0] for rows in severest if len(rows)), SITE)
        clean = (rows[rows.severity == 0] for rows in splits)
        question = Question(format_condition(corruption, severity), corruption, *severest, *clean)
        if len(question.evidence):
            yield question


def rank_recipes(question: Question, runs: pd.DataFrame, settings: list[str]) -> pd.DataFrame:
    """Return a row for each recipe, in the study's order, with COLUMNS and the swept `settings`.

    `rank` orders the selectable recipes. `kept` marks the first with a weights file, and
    `recommended` the cheapest that is not significantly worse than the first.
    """
    evidence, basis = question.evidence, question.basis
    all_rows = pd.concat([rows for rows in (question.test, evidence) if len(rows)])
    # The two may overlap.
    all_rows = all_rows.drop_duplicates([*RECIPE_KEYS, *SCORING_KEYS, "split"])
    descriptors = ["classifier", "method", "variation", "family", "way", "way_label", "severity"]
    descriptors += settings
    table = all_rows.groupby(RECIPE_KEYS, sort=False)[descriptors].first()
    table = table.join(
        [*_summarise_scores(question), _compute_costs(all_rows, runs), _select_best_seeds(question)]
    )
    table["control"] = table.method.isin(CONTROLS)
    diverged = all_rows[all_rows.run.isin(runs.folder[runs.diverged])]
    faults = _flag_recipes(
        diverged, question.clean_validation if basis == "unlabelled" else evidence
    )
    table["flag"] = pd.Series(_flag_recipes(diverged, question.test) | faults, dtype=str)
    table["flag"] = table.flag.fillna("")

    order = [key for key in _sort_recipes(question) if not table.control[key]]
    behind = (
        list(_list_far_behind(question.clean_validation, order)) if basis == "unlabelled" else []
    )
    table["far_behind"], faults = table.index.isin(behind), faults | dict.fromkeys(behind, "")
    superseded = []
    if basis == "unlabelled":
        table["overturned"] = label_free.measure_overturned(evidence, question.clean_validation)
        faults |= dict.fromkeys(table.index[table.overturned > label_free.MAX_OVERTURNED], "")
        superseded = [*label_free.list_superseded_probes(table[~table.index.isin(faults)])]
    order.sort(key=lambda key: (key in faults, key in superseded))
    table["rank"] = pd.Series({key: rank for rank, key in enumerate(order, 1)}, dtype=float)
    eligible = [key for key in order if key not in faults]
    if eligible and basis in ("validation", "test"):
        samples = {
            key: AccuracySamples.from_rows(rows) for key, rows in evidence.groupby(RECIPE_KEYS)
        }
        gaps = {
            key: samples[eligible[0]].compute_gap(samples[key])
            for key in samples
            if key != eligible[0]
        }
        table[GAP_COLUMNS] = [gaps.get(key, (np.nan,) * 3) for key in table.index]
        worse = {
            recipe
            for recipe, gap in gaps.items()
            if gap.low > 0 or round(gap.mean, 9) > MATERIAL_GAP
        }
        comparable = [recipe for recipe in eligible if recipe not in worse]
        cheapest = [
            recipe
            for recipe in comparable
            if table.cost[recipe] <= COST_TOLERANCE * min(map(table.cost.get, comparable))
        ]
        # The first that needs no adapter.
        eligible = [min(cheapest, key=lambda recipe: not table.model[recipe])]
    saved = [key for key in order if basis != "test" and table.model[key]][:1]
    if basis in ("unlabelled", "clean"):  # no gap on the corruption itself can be measured
        eligible = [key for key in saved if key in eligible]
    # A collapse on the test images withdraws the recommendation, and selects no other recipe.
    table["recommended"] = table.index.isin(eligible) & (table.flag == "")
    table["kept"] = table.index.isin(saved)
    table = table.assign(corruption=question.corruption, basis=basis).reset_index()
    if not question.corruption:
        table["severity"] = np.nan
    return table.reindex(columns=[*COLUMNS, *settings])


def _get_sort_keys(question: Question) -> tuple[list[str], list[bool]]:
    """Return the sort columns and their `ascending` flags. NLL breaks ties in accuracy."""
    if question.basis == "unlabelled":
        return ["mutual_information"], [False]
    return ["accuracy", "nll"], [False, True]


def _sort_recipes(question: Question) -> list[Any]:
    columns, ascending = _get_sort_keys(question)
    # Rounded, so that the order in which seeds were summed breaks no tie.
    means = question.evidence.groupby(RECIPE_KEYS, sort=False)[columns].mean().round(9)
    return list(means.sort_values(columns, ascending=ascending, kind="stable").index)


def _select_best_seeds(question: Question) -> pd.DataFrame:
    """Test images never select a seed: without validation images, the first is used."""
    rows, (columns, ascending) = question.evidence, _get_sort_keys(question)
    if question.basis != "test":
        rows = rows.sort_values(columns, ascending=ascending, kind="stable")
    return rows.groupby(RECIPE_KEYS)[["run", "seed", "model"]].first()


def _summarise_scores(question: Question) -> Iterator[pd.DataFrame]:
    def average_seeds(rows: pd.DataFrame, name: str, *extra_columns: str) -> pd.DataFrame:
        table = aggregate_seeds(
            rows.assign(**{name: rows.accuracy}), RECIPE_KEYS, [name, *extra_columns]
        )
        return table.set_index(RECIPE_KEYS).drop(columns="seeds")

    if len(test := question.test):
        bounds = {
            key: AccuracySamples.from_rows(rows).compute_interval()[1:]
            for key, rows in test.groupby(RECIPE_KEYS)
        }
        table = average_seeds(test, "accuracy", "balanced_accuracy", "ece", "majority")
        table[["accuracy_low", "accuracy_high"]] = [bounds[key] for key in table.index]
        yield table
    if len(question.clean_test):
        yield average_seeds(question.clean_test, "clean")
    if question.basis == "unlabelled" and len(question.clean_validation):
        yield average_seeds(question.clean_validation, "clean_validation")
    if question.basis != "test":
        yield average_seeds(question.evidence, "validation", "mutual_information")


def _compute_costs(rows: pd.DataFrame, runs: pd.DataFrame) -> pd.DataFrame:
    """`cost` is the minutes to train, including the variation model, and to predict once."""
    minutes = (runs.minutes + runs.variation_minutes).groupby(runs.folder).first()
    rows = rows.assign(
        minutes=rows.run.map(minutes),
        ms_per_image=1000 * rows.seconds.astype(float) / rows.images,
        frozen=rows.model != "",
    )
    recipes = rows.groupby(RECIPE_KEYS, sort=False)
    table = recipes[["minutes", "ms_per_image"]].mean()
    # Remove timing noise: adaptation never saves time, and frozen statistics cost none.
    unadapted_ms = (
        select_unadapted(rows).groupby("variant").ms_per_image.mean().reindex(table.index, level=0)
    )
    inference_ms = np.fmax(table.ms_per_image.mask(recipes.frozen.any()), unadapted_ms)
    image_count = select_unadapted(rows).groupby(["variant", "seed"]).images.sum().max()
    return table.assign(
        ms_per_image=inference_ms,
        cost=table.minutes + inference_ms.fillna(0) * image_count / 60_000,
    )


def _flag_recipes(diverged: pd.DataFrame, rows: pd.DataFrame) -> dict[Any, str]:
    """Flag a recipe if one of its seeds diverged, or collapsed in half the conditions."""
    fractions = (
        rows.collapsed.astype(float).groupby([rows[key] for key in (*RECIPE_KEYS, "seed")]).mean()
    )
    collapsed = {key[:2]: "collapsed" for key in fractions.index[fractions >= 0.5]}
    return collapsed | {key: "diverged" for key, _ in diverged.groupby(RECIPE_KEYS)}


def _list_far_behind(clean: pd.DataFrame, recipes: list[Any]) -> Iterator[Any]:
    """Yield the recipes whose models are significantly and materially worse on `clean` images.

    They are compared unadapted, since a site's statistics do not apply to clean images.
    """
    variants = {variant for variant, _ in recipes}
    samples = {
        name: AccuracySamples.from_rows(rows).pool_seeds()
        for name, rows in select_unadapted(clean).groupby("variant")
        if name in variants
    }
    for recipe in recipes if samples else ():
        gap = max(samples.values(), key=lambda sample: sample.seeds.mean()).compute_gap(
            samples[recipe[0]]
        )
        if gap.low > 0 and gap.mean > MATERIAL_GAP:
            yield recipe
