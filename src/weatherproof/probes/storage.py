"""Features on disk. In memory they are an `ImageSet` whose `images` are (count, width) floats, so
that they are split and labelled exactly as the images are."""

from pathlib import Path

import numpy as np

from weatherproof.data.image_set import ImageSet
from weatherproof.runtime.files import write_atomically

HEAD_FILE = "head.npz"  # beside a probe's weights: `weight` and `bias`
DIGESTS_KEY = "digests"  # of the images, beside their features; see `cache.py`


def save_features(path: Path, images: ImageSet, features: np.ndarray, digests: np.ndarray) -> None:
    columns = {key: x for key, x in vars(images).items() if key != "images" and x is not None}
    columns[DIGESTS_KEY] = digests
    with write_atomically(path) as temporary_path:
        np.savez(temporary_path, features=features, **columns)


def load_features(path: Path) -> ImageSet:
    with np.load(path) as stored:
        columns = {key: stored[key] for key in stored if key != DIGESTS_KEY}
    if "paired" in columns:
        columns["paired"] = bool(columns["paired"])
    return ImageSet(columns.pop("features"), **columns)
