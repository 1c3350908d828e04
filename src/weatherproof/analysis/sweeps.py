"""Find which swept settings affect which results, and their best values."""

import json
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from weatherproof.analysis.naming import RECIPE_KEYS, RUN_KEYS, format_recipe
from weatherproof.analysis.ranking import GAP_COLUMNS, Question
from weatherproof.analysis.row_filters import Tables
from weatherproof.analysis.statistics import make_sample_lookup
from weatherproof.formatting import format_count, format_list
from weatherproof.pipeline.stages import RunRow

Point = dict[str, str]  # a value for each setting


class Sweep:
    """A setting does not affect a result if the same jobs produce it at each of its values."""

    def __init__(self, runs: Sequence[RunRow]) -> None:
        self.settings = list(dict.fromkeys(key for run in runs for key in run.swept))
        self._values: dict[tuple[Hashable, str], set[str]] = defaultdict(set)
        for run in runs if self.settings else ():
            adaptations = {"none", *(row.adaptation for row in (*run.predictions, *run.validation))}
            for jobs in (None, *(_get_job_key(run, adaptation) for adaptation in adaptations)):
                for key, value in run.swept.items():
                    self._values[jobs, key].add(format_value(value))

    def get_affecting_values(self, run: RunRow, adaptation: str = "none") -> Point:
        """Return the swept values of `run` that affect its results under `adaptation`."""
        jobs = _get_job_key(run, adaptation) if self.settings else None
        return {
            key: format_value(value)
            for key, value in run.swept.items()
            if not 1 < len(self._values[jobs, key]) == len(self._values[None, key])
        }


def _get_job_key(run: RunRow, adaptation: str) -> Hashable:
    rows = (
        entry
        for entry in (*run.predictions, *run.validation)
        if entry.adaptation in ("none", adaptation)
    )
    scoring = frozenset(job for row in rows for job, _ in row.stored.values())
    return *(getattr(run, key) for key in RUN_KEYS), run.job, scoring


def format_value(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False).removesuffix(".0")


def format_point(point: Point) -> str:
    return ", ".join(f"{key}={value}" for key, value in point.items())


def append_point(name: str, point: Point) -> str:
    return f"{name} [{format_point(point)}]" if point else name


def tabulate_sweep(recipes: pd.DataFrame, question: Question, settings: list[str]) -> pd.DataFrame:
    """Return a row for each recipe and sweep point.

    `best_value` marks each recipe's best point by validation, and `behind` is the gap to it.
    """
    table = recipes.assign(
        recipe=list(map(format_recipe, recipes.family, recipes.way_label)),
        question=question.name,
        best_value=False,
        **dict.fromkeys(GAP_COLUMNS, np.nan),
    )
    get_samples = make_sample_lookup(question.evidence, RECIPE_KEYS)
    ranked = table[(table[settings] != "").any(axis=1) & table["rank"].notna()]
    for _, points in ranked[ranked.basis != "test"].sort_values("rank").groupby("recipe"):
        best, *others = points.itertuples()
        table.loc[best.Index, "best_value"] = bool(others) and not best.flag
        for other in others if question.basis != "unlabelled" and not best.flag else ():
            gap = get_samples((best.variant, best.adaptation)).compute_gap(
                get_samples((other.variant, other.adaptation))
            )
            table.loc[other.Index, GAP_COLUMNS] = list(gap)
    scores = [
        "validation",
        "validation_sd",
        *GAP_COLUMNS,
        "mutual_information",
        "accuracy",
        "accuracy_sd",
    ]
    scores += ["ece", "ece_sd", "minutes", "flag", "best_value"]
    return table[[*settings, "recipe", "corruption", "severity", *scores, *RECIPE_KEYS, "question"]]


def mark_best_values(table: pd.DataFrame) -> pd.DataFrame:
    """Return a table from `tabulate_sweep` for display, with each recipe's best point marked."""
    constant_columns = ["corruption", "severity"] * (table.corruption.nunique() == 1)
    shown = table.drop(columns=[*constant_columns, *RECIPE_KEYS, "question", "best_value"])
    shown.attrs["names"] = dict.fromkeys(settings := get_swept_settings(table), "")
    return shown.assign(**{f"{name}_best": table.best_value for name in settings})


def sort_setting_values(values: pd.Series) -> list[str]:
    """Return the distinct `values`: ascending if numeric, and else in their listed order."""
    distinct = pd.Series(values[values != ""].unique())
    numbers = pd.to_numeric(distinct, errors="coerce")
    return list(distinct if numbers.hasnans else distinct[numbers.argsort()])


def select_best_points(rows: pd.DataFrame, tables: Tables) -> pd.DataFrame:
    """If there is a sweep, keep each recipe at one point: its best, or else its first."""
    if "sweep" not in tables:
        return rows
    ranked = tables["sweep"].sort_values("best_value", ascending=False, kind="stable")
    best_points = ranked.drop_duplicates(["corruption", "recipe"])
    return rows.merge(best_points[[key for key in RECIPE_KEYS if key in rows]].drop_duplicates())


def get_swept_settings(table: pd.DataFrame) -> list[str]:
    """Return the names of the swept settings in a table from `tabulate_sweep`."""
    return list(table.columns[: table.columns.get_loc("recipe")])


def describe_best_values(tables: Tables) -> Iterator[str]:
    """Yield a sentence that names the best values, for each selection criterion."""
    if (table := tables.get("sweep")) is None:
        return
    winners: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for row in table[table.best_value].to_dict("records"):
        criterion = "by validation" if pd.notna(row["validation"]) else "on the unlabelled images"
        point = {key: row[key] for key in get_swept_settings(table) if row[key] != ""}
        location = f" on {row['corruption']}" * (table.corruption.nunique() > 1)
        recipe_rows = table[(table.recipe == row["recipe"]) & (table.question == row["question"])]
        tie_count = (recipe_rows.behind_low <= 0).sum()
        tie_note = (
            f" (not significantly better than {format_count(tie_count, 'other')})"
            if tie_count
            else ""
        )
        winners[criterion][format_point(point)].append(f"{row['recipe']}{location}{tie_note}")
    for criterion, points in winners.items():
        phrases = (f"{point} for {format_list(recipes)}" for point, recipes in points.items())
        yield f"Best {criterion}: {format_list(phrases, separator='; ')}."
