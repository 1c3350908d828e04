"""Validate user input into a config, or raise one error that lists every problem."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from weatherproof.config.checks import find_conflicts
from weatherproof.config.settings import Config
from weatherproof.errors import UserError
from weatherproof.schema.fields import suggest_nearest

_TYPES = {"int": "a whole number", "float": "a number", "finite": "a number", "string": "text"}
_TYPES |= {"bool": "true or false", "list": "a list"}
_BOUNDS = {"ge": "at least", "le": "at most", "gt": "more than", "lt": "less than"}


def load_config(
    overrides: Mapping[str, Any], files: Sequence[Path] = (), arguments: Iterable[str] = ()
) -> Config:
    """Return the defaults merged with `overrides`, or raise a UserError with every problem.

    `files` and the `key=value` `arguments` are the sources of `overrides`. They are read again to
    find repeated keys and names that YAML parsed as numbers.
    """
    defaults = Config().model_dump()
    values = merge_configs(defaults, overrides)
    problems = [problem for file in files for problem in _list_repeated_keys(file)]
    _restore_literal_names(values, files, arguments)
    try:
        config = Config.model_validate(values)
    except ValidationError as invalid:
        problems += [_format_error(error, defaults) for error in invalid.errors()]
        for section, *inner in (error["loc"] for error in invalid.errors()):
            # Fall back on the default, so that the other settings can still be checked.
            if inner and isinstance(values.get(str(section)), dict):
                values[str(section)].pop(inner[0], None)
            else:
                values.pop(str(section), None)
        config = Config.model_validate(values)
    if problems := [*filter(None, problems), *find_conflicts(config)]:
        raise UserError("\n  - ".join(["The config is invalid:", *dict.fromkeys(problems)]))
    return config


def merge_configs(base: Mapping[str, Any], override: Mapping[str, Any]) -> dict[str, Any]:
    """Merge sections deeply and replace everything else. An empty section overrides nothing."""
    merged = dict(base)
    for key, value in override.items():
        if isinstance(base.get(key), Mapping) and isinstance(value, Mapping | None):
            value = merge_configs(base[key], value or {})
        merged[str(key)] = value
    return merged


def _restore_literal_names(
    values: dict[str, Any], files: Sequence[Path], arguments: Iterable[str]
) -> None:
    """Restore a directory name such as 2027_01_02 or 1.10, which was parsed as a number."""
    dataset = values["dataset"] if isinstance(values["dataset"], dict) else {}
    for section, key in ((values, "study"), (dataset, "path")):
        if not isinstance(section.get(key), str | list | dict | None):
            documents = [yaml.load(file.read_bytes(), yaml.BaseLoader) or {} for file in files]
            documents.append(dict(argument.split("=", 1) for argument in arguments))
            literal = reduce(merge_configs, documents)
            section[key] = (literal if section is values else literal.get("dataset", {})).get(
                key, section[key]
            )


def _format_error(error: Any, defaults: dict[str, Any]) -> str:
    kind, value, context = error["type"], error["input"], error.get("ctx", {})
    if kind == "extra_forbidden":
        *parents, name = error["loc"]
        for parent in parents:  # an override under per_classifier has its parent's keys
            defaults = defaults.get(parent) or defaults
        return f"{'.'.join(error['loc'])}: no such setting. {suggest_nearest(name, defaults)}"
    # pydantic also lists an item's position, and each branch of a union.
    path = [
        part
        for part in error["loc"]
        if isinstance(part, str) and "[" not in part and part != "bool"
    ]
    key, branch = ".".join(path), str(error["loc"][-1])
    if "literal['auto']" in branch:
        return ""
    if kind == "value_error":
        return f"{key}: {context['error']}"
    if kind == "literal_error":
        choices = re.findall("'(.+?)'", context["expected"])
        return f"{key}: {value!r} is not valid. {suggest_nearest(str(value), choices)}"
    if kind == "too_short":
        return f"{key}: needs at least one entry."
    bounds = [f"{_BOUNDS[name]} {bound:.10g}" for name, bound in context.items() if name in _BOUNDS]
    expected = bounds[0] if bounds else _TYPES.get(kind.split("_")[0], "a section of keys")
    expected += (
        " or auto" if error["loc"][-1] != path[-1] and isinstance(error["loc"][-1], str) else ""
    )
    return f"{key}: must be {expected}, not {'empty' if value is None else repr(value)}."


def _list_repeated_keys(file: Path) -> Iterator[str]:
    """YAML would silently keep the last."""
    pending = [yaml.compose(file.read_bytes())]
    while pending:
        if isinstance(node := pending.pop(), yaml.MappingNode):
            pending += [value for _, value in node.value]
            for key, count in Counter(str(key.value) for key, _ in node.value).items():
                if count > 1:
                    yield f"{key}: is set {count} times in {file}. Merge them."
