"""Testing whether equally named images of two sets show the same photographs."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from weatherproof.data.image_set import UNLABELLED, ImageSet, find_name_matches

SAMPLED_PAIR_COUNT = 48
DISTRACTOR_COUNT = 11  # images of the same class that each sampled pair is ranked against
MIN_TWIN_RATE = 1 / 3


class NameMatches(NamedTuple):
    """Equally named images, with the result of a similarity test on a sample of them."""

    pairs: list[tuple[int, int]]  # (query index, reference index)
    top_rank_rate: float  # fraction of sampled pairs that are more similar than all distractors
    p_value: float  # of that rate, under the hypothesis that the names are unrelated

    @property
    def are_twins(self) -> bool:
        return self.top_rank_rate > MIN_TWIN_RATE and self.p_value < 1e-4

    @property
    def are_coincidental(self) -> bool:
        """Stricter than `not are_twins`: an inconclusive test is neither."""
        return self.top_rank_rate <= MIN_TWIN_RATE and self.p_value > 1e-3


def match_names(query: ImageSet, reference: ImageSet) -> NameMatches:
    """Pair the images of `query` with those of `reference` by name and label.

    Cameras number their files alike, so equal names do not imply one photograph. Each sampled
    pair is therefore ranked against other images of its class in `reference`.
    """
    from scipy.special import bdtrc  # imported late: planning rarely needs SciPy

    indices, generator = find_name_matches(query.names, reference.names), np.random.default_rng(0)
    labels_agree = (query.labels == UNLABELLED) | (query.labels == reference.labels[indices])
    if not len(rows := np.flatnonzero(labels_agree & (indices >= 0))):
        return NameMatches([], 0, 1)
    is_top_ranked, chance_rates = [], []
    for row in generator.permutation(rows)[:SAMPLED_PAIR_COUNT]:
        index = indices[row]
        same_class = np.flatnonzero(reference.labels == reference.labels[index])
        distractors = generator.permutation(np.setdiff1d(same_class, index))[:DISTRACTOR_COUNT]
        candidates = _compute_gradients(reference.images[np.append(distractors, index)])
        similarities = candidates @ _compute_gradients(query.images[[row]])[0]
        is_top_ranked.append(similarities.argmax() == len(distractors))
        chance_rates.append(1 / len(similarities))
    p_value = bdtrc(sum(is_top_ranked) - 1, len(is_top_ranked), np.mean(chance_rates))
    pairs = [*zip(rows.tolist(), indices[rows].tolist(), strict=True)]
    return NameMatches(pairs, float(np.mean(is_top_ranked)), float(p_value))


def _compute_gradients(images: np.ndarray) -> np.ndarray:
    """Return unit vectors of coarse gradients, which are robust to noise, blur and exposure."""
    small = [
        Image.fromarray(image).convert("L").resize((12, 12), Image.Resampling.BOX)
        for image in images
    ]
    gradients = np.stack(np.gradient(np.array(small, float), axis=(1, 2)), 1)
    gradients = gradients.reshape(len(images), -1)
    return np.asarray(gradients / np.linalg.norm(gradients, axis=1, keepdims=True).clip(1e-9))
