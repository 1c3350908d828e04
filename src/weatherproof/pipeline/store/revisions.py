"""The releases' changes to arithmetic. Only these make an upgrade redo a stored result.

Add to the end, and never remove one: a revision's position is part of addresses.
"""

from typing import NamedTuple


class Revision(NamedTuple):
    scope: tuple[str, ...]  # `stages/runs`, `methods/mat`, or a module's name
    reason: str  # completes "..., because"


REVISIONS: list[Revision] = [
    Revision(("stages/duplicates",), "corrupted twins are now looked for, in every training set"),
    Revision(("variations/auto", "variations/chain"), "a chain has more operations to choose from"),
    Revision(
        ("methods/self-training", "methods/mda-self-training"),
        "self-training now leaves out objects of no known class",
    ),
    Revision(("stages/duplicates",), "re-encoded and resized copies are now detected"),
    Revision(
        ("methods/self-training", "methods/mda-self-training"),
        "self-training now allows for label shift, and uses the site's images in a single epoch",
    ),
    Revision(
        ("variations/auto", "variations/chain", "variations/filter"),
        "variation models are now fitted at the site's class proportions",
    ),
    Revision(("variations/spectrum",), "`spectrum` now changes little when a site gains images"),
    Revision(("stages/probes",), "a probe now stores a reference for `weatherproof monitor`"),
]
