"""Compare a study on the published CURE-TSR archive with the paper "From Snow to Rain"."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from weatherproof.analysis.naming import SEARCH_METHODS
from weatherproof.analysis.row_filters import select_unadapted
from weatherproof.config.settings import Config
from weatherproof.schema.conditions import SEVERITIES

# The paper's protocol is the default of each of these settings and sections.
PROTOCOL = (
    *("dataset.size", "dataset.validation", "dataset.unreal", "dataset.subset", "dataset.fit"),
    *("evaluation.severities", "corruptions", "train_corruptions"),
    *("train_severities", "methods", "classifiers", "variations", "cnn", "munit", "training"),
    *("search.samples", "search.steps", "search.step_size", "search.radius", "at", "augmix"),
    *("evaluation.split", "evaluation.ece_bins"),
)
# The values to which the defaults resolve.
RESOLVED_DEFAULTS = {
    "dataset.size": 32,
    "dataset.fit": "squash",
    "dataset.validation": 0,
    "training.rate": 1,
    "evaluation.severities": [*SEVERITIES],
}


def is_paper_study(config: Config) -> bool:
    """Return whether `config` compares the paper's methods on a dataset in CURE-TSR's layout."""
    has_methods = bool(set(SEARCH_METHODS) & set(config.methods))
    return config.source.has_reference_results and has_methods and not config.sweep


def list_departures(config: Config) -> Iterator[str]:
    """Yield a phrase for each setting of `config` that differs from the paper's protocol."""
    actual, expected = _flatten_config(config), _flatten_config(Config())
    for key in (key for key in expected if key in PROTOCOL or key.partition(".")[0] in PROTOCOL):
        if actual[key] not in (expected[key], RESOLVED_DEFAULTS.get(key, expected[key])):
            yield f"{key} is {actual[key]}, not {RESOLVED_DEFAULTS.get(key, expected[key])}"
    if len(config.seeds) != 5:
        yield f"there are {len(config.seeds)} seeds, not 5"


def _flatten_config(config: Config) -> dict[str, Any]:
    """Return values by dotted key. `training` is the first classifier's, with `auto` resolved."""
    flat: dict[str, Any] = {}
    recipe = config.training.resolve_recipe(
        first := config.classifiers[0], config.is_pretrained(first)
    )
    for name, value in (config.model_dump() | {"training": recipe.model_dump()}).items():
        if isinstance(value, dict):
            flat |= {f"{name}.{key}": item for key, item in value.items()}
        else:
            flat[name] = value
    return {key: sorted(entry) if isinstance(entry, list) else entry for key, entry in flat.items()}


def compare_with_paper(summary: pd.DataFrame, ranks: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each published value that `summary` or the MRR `ranks` also have."""
    published = pd.read_csv(Path(__file__).with_name("paper-values.csv"), comment="#", dtype=str)
    unadapted_rows = select_unadapted(summary)
    mrr = select_unadapted(ranks).set_index("variant").mrr
    rows = []
    for reference in published.fillna("").itertuples():
        same_method = unadapted_rows[
            (unadapted_rows.method == reference.method)
            & (unadapted_rows.train_severity == reference.train_severity)
        ]
        if reference.metric == "mrr":
            scores = mrr[same_method.variant.unique()]
        else:
            is_same_condition = (same_method.corruption == reference.corruption) & (
                same_method.severity == int(reference.severity)
            )
            scores = same_method[is_same_condition].set_index("variant")[reference.metric]
        keys = {key: getattr(reference, key) for key in ("corruption", "severity", "metric")}
        for variant, score in scores.items():
            values = {
                "paper": float(reference.value),
                "ours": score,
                "difference": score - float(reference.value),
            }
            rows.append({"variant": variant, **keys, **values})
    return pd.DataFrame(rows)
