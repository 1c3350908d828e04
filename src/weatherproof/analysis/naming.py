"""Display names of variants, recipes and conditions."""

import re
from collections.abc import Sequence

from weatherproof.pipeline.plan.labels import Labels
from weatherproof.pipeline.stages import RunRow
from weatherproof.registry import get_built_in_entries
from weatherproof.registry.entries import TrainingMethod
from weatherproof.schema.conditions import SITE

RUN_KEYS = ["classifier", "method", "variation", "train_corruption", "train_severity", "seed"]
RECIPE_KEYS = ["variant", "adaptation"]
SCORING_KEYS = ["variant", "run", "seed", "corruption", "severity"]  # pair adaptations
BASELINE_METHODS = ["vanilla", "linear-probe", "pretrained"]
SEARCH_METHODS = ["mda", "mrt", "mat"]  # Robey et al. 2020, without the hybrids
METHODS = get_built_in_entries(TrainingMethod)
PROBES = [name for name, method in METHODS.items() if method.is_probe]
CONTROLS = [name for name, method in METHODS.items() if method.control]


def slugify(name: str) -> str:
    """Return `name` in a form that is safe in a file name."""
    return re.sub(r"\W+", "-", name)


def append_stream(adaptation: str, stream: str) -> str:
    return adaptation if stream == "reset" else f"{adaptation} ({stream})"


def format_recipe(variant: str, adaptation: str) -> str:
    return variant if adaptation == "none" else f"{variant} + {adaptation}"


def format_condition(corruption: str, severity: int) -> str:
    if not severity:
        return "clean images"
    return corruption if severity == SITE else f"{corruption} at severity {severity}"


def format_severities(levels: Sequence[int]) -> str:
    *leading, last = map(str, levels)
    if len(levels) > 2 and levels[-1] - levels[0] == len(leading):
        return f"severities {leading[0]} to {last}"
    return f"severities {', '.join(leading)} and {last}" if leading else f"severity {last}"


def find_varying_keys(runs: Sequence[RunRow]) -> set[str]:
    """Return the RUN_KEYS in which `runs` differ."""
    return {key for key in RUN_KEYS if len({getattr(run, key) for run in runs} - {""}) > 1}


def format_variant(run: RunRow, varying_keys: set[str], labels: Labels) -> str:
    """Return a name such as MDA5, or "MDA5 overlay" if "variation" is in `varying_keys`.

    As in "From Snow to Rain", the snow model and the rain model are one variant, each tested on its
    own corruption. A method with a label gets its training severity only if there are several.
    """
    network, method = labels["classifier"][run.classifier], labels["method"][run.method]
    has_label = run.method in labels.overrides
    if run.method in METHODS and METHODS[run.method].trains_on == "nothing" and not has_label:
        return network + " as given" * ("method" in varying_keys)
    if run.train_severity and (not has_label or "train_severity" in varying_keys):
        method += "-" * (not method[-1].isalpha()) + run.train_severity
    words = [method]
    if "+" in run.train_corruption:
        words.append(
            "+".join(map(labels["corruption"].__getitem__, run.train_corruption.split("+")))
        )
    if run.variation and "variation" in varying_keys:
        words.append(labels["variation"][run.variation])
    if "classifier" in varying_keys:
        words.append(network)
    return " ".join(words)


def append_details(name: str, point: dict[str, str], labels: Labels, stream: str = "reset") -> str:
    """Return `name` with its swept values and stream, as in "InfoMax (lr=0.001, continual)"."""
    details = [f"{labels['setting'][key]}={value}" for key, value in point.items()]
    details += [labels["stream"][stream]] if stream != "reset" else []
    return f"{name} ({', '.join(details)})" if details else name


def format_origin(origin: str) -> str:
    """Return the display name of a value of the column `origin`."""
    return "synthetic" if origin == "drawn" else origin
