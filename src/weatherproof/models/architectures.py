"""Metadata of timm's networks. It is cached on disk, so that a second plan imports no torch."""

import difflib
import re
from functools import cache
from importlib.metadata import version
from typing import Any, NamedTuple

from weatherproof.layout import PACKAGE
from weatherproof.runtime.files import get_cached


class Architecture(NamedTuple):
    """Its `pretrained_cfg`, and what does not depend on the size of the images."""

    size: int
    crop: float
    interpolation: str
    crop_mode: str
    mean: list[float]
    has_fixed_size: bool
    parameters: int
    batch_norm: bool
    has_linear_head: bool  # as opposed to a distilled, convolutional or multi-layer head


class Profile(NamedTuple):
    """An architecture on images of one size."""

    input_size: int  # the nearest size that it can be built for
    activation_mb: float  # that training retains for each image, in float32
    traits: list[bool]  # the fields of `Traits`


def describe_architecture(name: str) -> Architecture:
    """Raise `UserError` if timm does not know `name`, which is `timm/ARCHITECTURE[.TAG]`."""
    return Architecture(*_query_timm("describe_architecture", name))


def profile_architecture(name: str, size: int) -> Profile:
    return Profile(*_query_timm("profile_architecture", name, size))


def list_timm_names() -> list[str]:
    """Return every `ARCHITECTURE.TAG` that has weights. An architecture's default tag is first."""
    return list(_query_timm("list_names"))


def suggest_timm_name(text: str) -> str:
    """Return a sentence with the name of timm's that `text` resembles, or "" if there is none."""
    query = re.sub(r"^(hf[-_]hub:)?(timm[/:])?", "", text.lower()).replace("-", "_")
    names = {name.lower().replace("-", "_"): name for name in list_timm_names()}
    for key, name in list(names.items()):
        names.setdefault(key.partition(".")[0], name)
    matches = difflib.get_close_matches(query, names, n=1, cutoff=0.8)
    return f"timm's network is written timm/{names[matches[0]]} here." if matches else ""


@cache
def _query_timm(function_name: str, *arguments: Any) -> Any:
    def run_query() -> Any:
        from weatherproof.models import introspection

        return getattr(introspection, function_name)(*arguments)

    dependency_paths = [
        PACKAGE / "models" / f"{module}.py" for module in ("introspection", "pretrained", "traits")
    ]
    return get_cached(
        ["timm", version("timm"), function_name, arguments], dependency_paths, run_query
    )
