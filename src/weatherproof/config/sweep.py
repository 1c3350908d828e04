"""The points of a sweep: one config for each combination of the swept values."""

from collections.abc import Iterator, Mapping
from functools import reduce
from itertools import product
from math import prod
from typing import Any, NamedTuple

from weatherproof.config.loading import load_config, merge_configs
from weatherproof.config.settings import Config
from weatherproof.errors import UserError

MAX_POINTS = 256
_ALREADY_COMPARED = "is a list whose entries are compared already. Put the values there."
_SEPARATE_STUDY = "makes another study, with a report of its own."
_UNSWEEPABLE = {
    **dict.fromkeys(
        ["methods", "classifiers", "variations", "seeds", "corruptions"], _ALREADY_COMPARED
    ),
    **dict.fromkeys(
        ["train_corruptions", "train_severities", "batchnorm.curve"], _ALREADY_COMPARED
    ),
    **{f"evaluation.{key}": _ALREADY_COMPARED for key in ("adaptations", "streams", "severities")},
    **{
        f"evaluation.{key}": _SEPARATE_STUDY
        for key in ("split", "ece_bins", "temperature", "transfer")
    },
    "evaluation.overlaps": _SEPARATE_STUDY,
    **{f"dataset.{key}": _SEPARATE_STUDY for key in ("kind", "path", "clean", "url", "checksum")},
    **{
        f"dataset.{key}": _SEPARATE_STUDY
        for key in ("file_column", "label_column", "missing_labels")
    },
    **dict.fromkeys(["study", "sweep", "report.style"], _SEPARATE_STUDY),
}


class SweepPoint(NamedTuple):
    swept: dict[str, Any]  # each swept setting's validated value
    config: Config


def expand_sweep(config: Config) -> list[SweepPoint]:
    """Return a point for each combination in `config.sweep`, or one point if it is empty."""
    if not (axes := dict(_list_axes(config.sweep))):
        return [SweepPoint({}, config)]
    base = config.model_dump()
    paths = {key: _split_key(key) for key in axes}
    if (count := prod(map(len, axes.values()))) > MAX_POINTS:
        raise UserError(f"sweep: has {count:,} combinations. The limit is {MAX_POINTS}.")
    sweep_points: list[SweepPoint] = []
    for values in product(*axes.values()):
        changes = map(_nest_value, paths.values(), values)
        try:
            point_config = load_config(reduce(merge_configs, changes, base))
        except UserError as error:
            location = ", ".join(
                f"{key} = {value}" for key, value in zip(axes, values, strict=True)
            )
            raise UserError(f"sweep: at {location}: {error}") from error
        validated = point_config.model_dump()
        swept = {
            key: reduce(lambda section, name: section[name], path, validated)
            for key, path in paths.items()
        }
        if any(swept == point.swept for point in sweep_points):
            raise UserError(f"sweep: {swept} is listed more than once.")
        sweep_points.append(SweepPoint(swept, point_config))
    return sweep_points


def _list_axes(sweep: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, list[Any]]]:
    """`search: {steps: [1, 2]}` is the same as `search.steps: [1, 2]`."""
    for name, values in sweep.items():
        if (key := f"{prefix}{name}") in _UNSWEEPABLE:
            raise UserError(f"sweep: {key} {_UNSWEEPABLE[key]}")
        if isinstance(values, Mapping):
            yield from _list_axes(values, f"{key}.")
        elif values in (None, []):
            raise UserError(f"sweep: {key} needs a list of values, such as [1, 2, 5].")
        else:
            yield key, values if isinstance(values, list) else str(values).split(",")


def _split_key(key: str) -> list[str]:
    """Split a dotted `key`. The name of a class or of a timm network may itself contain dots."""
    for section in ("custom", "training.per_classifier"):
        if key.startswith(f"{section}."):
            return [*section.split("."), *key.removeprefix(f"{section}.").rsplit(".", 1)]
    return key.split(".", 1)


def _nest_value(path: list[str], value: Any) -> Any:
    return {path[0]: _nest_value(path[1:], value)} if path else value
