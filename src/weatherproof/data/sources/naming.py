"""The names that identify a photograph across the sets of a user's dataset."""

import posixpath
from collections import Counter
from collections.abc import Iterator

import numpy as np

from weatherproof.data.image_set import UNLABELLED
from weatherproof.data.name_matching import match_names
from weatherproof.data.sources.listing import Listing, Sample
from weatherproof.data.split import get_holdout_mask
from weatherproof.schema.conditions import SITE, TRAIN, Condition
from weatherproof.schema.framing import Framing

COMPARISON_FRAMING = Framing(32, 1)


def make_names_unique(samples: list[Sample]) -> list[Sample]:
    """Qualify each repeated name with its file's directories or, failing that, its suffix."""
    name_counts = Counter(sample.name for sample in samples)
    if len(name_counts) == len(samples):
        return samples
    root = posixpath.commonpath([posixpath.dirname(sample.file.path) for sample in samples])
    used_names, renamed = {name for name, count in name_counts.items() if count == 1}, []
    for sample in samples:
        if name_counts[sample.name] > 1 and sample.label != UNLABELLED:
            prefix = f"{sample.name.partition('/')[0]}/"
            path = prefix + sample.file.path.removeprefix(f"{root}/").removeprefix(prefix)
            name = path if (stem := path.rpartition(".")[0]) in used_names else stem
            used_names.add(name)
            sample = sample._replace(name=name, short_name=sample.name)
        renamed.append(sample)
    return renamed


def decide_pairing(listing: Listing, fraction: float) -> Iterator[tuple[Condition, bool]]:
    """Yield `ImageSet.paired` for each corrupted training set whose names do not determine it.

    Args:
        listing: The dataset. Images are decoded only if their names affect the validation split.
        fraction: The validation fraction that applies if any images are held out.
    """
    clean = listing.samples.get(TRAIN, [])
    clean_names = np.array([sample.name for sample in clean], str)
    validation_names = clean_names[
        get_holdout_mask(np.array([sample.label for sample in clean]), fraction)
    ]
    for condition, samples in listing.samples.items():
        labels = np.array([sample.label for sample in samples])
        names = np.array([sample.name for sample in samples], str)
        if condition.split != "train" or not condition.corruption or all(labels == UNLABELLED):
            continue
        is_held_out = np.isin(names, validation_names)
        if UNLABELLED in labels:
            yield condition, condition.severity != SITE
        elif is_held_out.any() and not np.array_equal(
            is_held_out, get_holdout_mask(labels, fraction)
        ):
            sets = (listing.read(c, COMPARISON_FRAMING) for c in (condition, TRAIN))
            if match_names(*sets).are_coincidental:
                yield condition, False
            elif get_holdout_mask(labels[~np.isin(names, clean_names)], fraction).any():
                yield condition, True  # twins, and other images that are split on their own
