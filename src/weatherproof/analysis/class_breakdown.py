"""The selected model class by class: its confusion matrix, and what it predicts at the site."""

import numpy as np
import pandas as pd

from weatherproof.evaluation.metrics import Outputs

VANISHED_RATIO = 0.1  # of the predictions that a class's frequency in training would give
MIN_EXPECTED_COUNT = 10


def count_confusions(outputs: Outputs) -> pd.DataFrame:
    """Return a row for each pair of a true and a predicted class that occurs."""
    pairs, counts = np.unique([outputs.labels, outputs.predicted], axis=1, return_counts=True)
    true, predicted = np.array(outputs.classes)[pairs]
    return pd.DataFrame({"class": true, "predicted": predicted, "images": counts})


def tabulate_predictions(site: Outputs) -> pd.DataFrame:
    """Return each class's percentage of the `site` predictions, and of the clean training images.

    `vanished` marks a class that is predicted far more rarely than it occurs in training. If the
    model's record has no class counts, the classes are taken as equally frequent.
    """
    class_count, image_count = len(site.classes), len(site.predicted)
    counts = np.bincount(site.predicted, minlength=class_count)
    clean_counts = np.array(site.training_counts or [1] * class_count)
    clean_percent = 100 * clean_counts / clean_counts.sum()
    expected_counts = image_count * clean_percent / 100
    return pd.DataFrame(
        {
            "class": site.classes,
            "images": counts,
            "site_percent": 100 * counts / image_count,
            "clean_percent": clean_percent if site.training_counts else np.nan,
            "vanished": (expected_counts >= MIN_EXPECTED_COUNT)
            & (counts < VANISHED_RATIO * expected_counts),
        }
    )
