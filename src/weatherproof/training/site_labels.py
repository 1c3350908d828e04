"""Training on the few labelled images of a partly labelled site."""

from collections.abc import Iterable

import numpy as np

from weatherproof.data.image_set import UNLABELLED, ImageSet, concatenate_sets

MAX_REPEAT_COUNT = 8
MAX_FRACTION = 0.25  # of the clean image count, above which site images are not repeated


def add_site_labels(clean: ImageSet, sites: Iterable[ImageSet]) -> ImageSet:
    """Append to `clean` the labelled images of each partly labelled set, repeated if they are few.

    The labels of a fully labelled set stay hidden: it is a benchmark, and only `oracle` sees them.
    """
    parts = [clean]
    for site in (site for site in sites if site.is_partly_labelled):
        indices = np.flatnonzero(site.labels != UNLABELLED)
        repeat_count = np.clip(int(MAX_FRACTION * len(clean) / len(indices)), 1, MAX_REPEAT_COUNT)
        parts.append(site[np.tile(indices, repeat_count)])
    return concatenate_sets(parts) if len(parts) > 1 else clean
