"""Derive the remaining tables from the collected ones."""

from collections.abc import Callable
from pathlib import Path

import pandas as pd

from weatherproof.analysis import (
    adapters,
    comparisons,
    cost,
    imagenet_c,
    paper,
    ranking,
    robustness,
    sweeps,
)
from weatherproof.analysis.answer import Answer
from weatherproof.analysis.collect import SCALED_SCORES, SCORES
from weatherproof.analysis.row_filters import (
    Tables,
    is_highest_severity,
    select_common_corruptions,
    select_graded,
    select_matched_corruption,
    split_by_origin,
)
from weatherproof.analysis.statistics import aggregate_seeds
from weatherproof.config.settings import Config
from weatherproof.pipeline.stages import ReportSettings

VARIANT_KEYS = ["variant", "classifier", "method", "variation", "train_severity"]


def answer_questions(tables: Tables, settings: ReportSettings) -> list[Answer]:
    """Rank the recipes for each of the study's questions."""
    config = settings.config
    stream = ranking.get_ranking_stream(config.evaluation.streams)
    metrics, validation = (
        _relabel_adaptations(rows[(rows.stream == stream) | (rows.model != "")])
        for rows in (tables["metrics"], tables["validation"])
    )
    return [
        Answer(
            question,
            ranking.rank_recipes(question, tables["runs"], list(settings.runs[0].swept)),
            config.directory,
            Path("best", question.corruption if len(config.corruptions) > 1 else ""),
        )
        for question in ranking.list_questions(metrics, validation, "training" in tables)
    ]


def derive_tables(tables: Tables, answers: list[Answer], settings: ReportSettings) -> Tables:
    """Return the derived tables that have rows, by name."""
    derived = {}
    if answers:
        sentences = [
            (result.question.name, *sentence)
            for result in answers
            for sentence in result.list_sentences()
        ]
        derived["answers"] = pd.DataFrame(sentences, columns=["question", "role", "text"])
        recipes = (result.recipes.assign(question=result.question.name) for result in answers)
        derived["recipes"] = pd.concat(recipes, ignore_index=True)
        for name, parts in {
            "predicted-classes": [result.predicted_classes for result in answers],
            "confusion": [result.confusions for result in answers],
        }.items():
            named_parts = (
                part.assign(question=result.question.name)
                for part, result in zip(parts, answers, strict=True)
            )
            derived[name] = pd.concat(named_parts, ignore_index=True)
        if swept := list(settings.runs[0].swept):
            points = (
                sweeps.tabulate_sweep(result.recipes, result.question, swept) for result in answers
            )
            derived["sweep"] = pd.concat(points, ignore_index=True)
    if "training" in tables:
        runs = tables["runs"]
        derived["table1-cost"] = cost.tabulate_training_cost(
            runs[runs.variant.isin(tables["training"].variant)]
        )
    if len(tables["metrics"]):
        derived |= _derive_score_tables(tables | derived, settings.config, settings.published)
    return {name: table for name, table in derived.items() if len(table)}


def _derive_score_tables(tables: Tables, config: Config, published: bool) -> Tables:
    metrics = _relabel_adaptations(tables["metrics"])
    on_imagenet_c = config.source.scaled_by_alexnet
    values = [name for name in [*SCORES, *SCALED_SCORES, "balanced_accuracy"] if name in metrics]
    summary = aggregate_seeds(metrics, [*VARIANT_KEYS, *comparisons.CELL_KEYS, "synthetic"], values)
    summary["synthetic"] = summary.pop("synthetic")
    common = select_common_corruptions(metrics)
    pairs = comparisons.compare_all_pairs(sweeps.select_best_points(summary, tables))
    derived = {
        "summary": summary,
        "pairs": comparisons.add_image_intervals(pairs, metrics),
        "mce": _tabulate_by_origin(
            imagenet_c.compute_mce if on_imagenet_c else robustness.compute_mce,
            select_graded(common),
        ),
    }
    if "training" in tables:
        ranks = comparisons.compute_mrr(select_graded(select_common_corruptions(summary)))
        welch_table = comparisons.compare_best_mda_and_mat(select_graded(summary))
        derived["table2-welch"] = comparisons.add_image_intervals(welch_table, metrics)
        derived["table3-mrr"] = ranks if summary.variant.nunique() > 1 else ranks[:0]
        severest = common[is_highest_severity(common)]
        derived["frontier"] = _tabulate_by_origin(
            lambda rows: cost.compute_pareto_frontier(rows, tables["table1-cost"]), severest
        )
        if published and paper.is_paper_study(config):
            derived["paper"] = paper.compare_with_paper(summary, ranks)
    if (metrics.adaptation != "none").any():
        derived["adaptation"] = adapters.tabulate_gains(metrics)
    if "adaptation" in derived or "training" not in tables:
        derived["adapters"] = _tabulate_by_origin(adapters.summarise_adapters, metrics)
    if "curve-metrics" in tables:
        curve = _relabel_adaptations(tables["curve-metrics"])
        derived["adaptation-curve"] = _tabulate_by_origin(
            lambda rows: robustness.tabulate_error_by_batch_size(rows, metrics), curve
        )
    if config.evaluation.transfer:
        derived["transfer"] = robustness.tabulate_transfer(tables["metrics"])
    if published and on_imagenet_c:
        derived["paper"] = imagenet_c.compare_with_paper(metrics)
    return derived


def _relabel_adaptations(rows: pd.DataFrame) -> pd.DataFrame:
    """Label each adaptation with its stream and swept values, and drop the transfer rows."""
    return select_matched_corruption(rows.assign(adaptation=rows.label))


def _tabulate_by_origin(
    tabulate: Callable[[pd.DataFrame], pd.DataFrame], rows: pd.DataFrame
) -> pd.DataFrame:
    """Never average real with synthetic images. If there are both, add the column `origin`."""
    if not (rows.severity > 0).any():
        return pd.DataFrame()
    parts = [
        tabulate(part).assign(**{"origin": name} if name else {})
        for name, part in split_by_origin(rows)
    ]
    return pd.concat(parts, ignore_index=True)
