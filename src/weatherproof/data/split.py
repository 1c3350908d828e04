"""Holding out validation images."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from weatherproof.data.image_set import UNLABELLED, ImageSet, concatenate_sets
from weatherproof.errors import UserError

Loader = Callable[[Path], ImageSet]

BLOCK_COUNT = 4
DEFAULT_VALIDATION_FRACTION = 0.1  # under `dataset.validation: auto`, if any is held out


def get_holdout_mask(labels: np.ndarray, fraction: float) -> np.ndarray:
    """Return a boolean mask of `fraction` of each class in `labels`, in evenly spaced blocks.

    Neighbouring files are often frames of one video; a random split would put near copies of
    every validation image into training.
    """
    mask = np.zeros(len(labels), bool)
    for label in np.unique(labels):
        class_indices = np.flatnonzero(labels == label)
        holdout_positions = np.arange(
            min(round(fraction * len(class_indices)), len(class_indices) - 1)
        )
        for segment, block in zip(
            np.array_split(class_indices, BLOCK_COUNT),
            np.array_split(holdout_positions, BLOCK_COUNT),
            strict=True,
        ):
            start = (len(segment) - len(block)) // 2
            mask[segment[start : start + len(block)]] = True
    return mask


def remove_labels(images: ImageSet) -> ImageSet:
    return replace(images, labels=np.full_like(images.labels, UNLABELLED))


class ValidationSplit:
    """Splits every training condition consistently with the clean training set."""

    def __init__(self, clean: ImageSet, fraction: float, load: Loader = ImageSet.load) -> None:
        self.load = load
        mask = get_holdout_mask(clean.labels, fraction)
        self.validation_names, self.validation_fraction = clean.names[mask], fraction
        self.clean = clean[~mask] if fraction else clean
        self.clean_validation = clean[mask]
        if fraction and not mask.any():
            raise UserError(
                f"dataset.validation is {fraction}, too small to hold out any image. Increase it, "
                "or set it to 0."
            )

    def load_training_sets(self, paths: Iterable[Path]) -> ImageSet:
        """Concatenate the sets at `paths` without their validation images. A partly labelled
        site is returned complete, with its labels."""
        return concatenate_sets([self.load_training(path) for path in paths])

    def load_training(self, path: Path) -> ImageSet:
        images = self.load(path)
        return images[~self._get_validation_mask(images)] if self.validation_fraction else images

    def load_validation(self, path: Path) -> ImageSet:
        """Load the held-out images or, if none is labelled, all images without labels."""
        images = self.load(path)
        mask = self._get_validation_mask(images) & (images.labels != UNLABELLED)
        return images[mask] if mask.any() else remove_labels(images)

    def _get_validation_mask(self, images: ImageSet) -> np.ndarray:
        """Mask the twins of the clean validation images and, in a fully labelled set, a fraction
        of the images that have no twin."""
        is_paired = not images.is_partly_labelled if images.paired is None else images.paired
        mask = np.isin(images.names, self.validation_names) & is_paired
        if UNLABELLED in images.labels:
            return mask
        if not mask.any():
            return get_holdout_mask(images.labels, self.validation_fraction)
        if images.paired:  # set by planning if there are enough other images to hold some out
            has_no_twin = ~(mask | np.isin(images.names, self.clean.names))
            mask[has_no_twin] = get_holdout_mask(
                images.labels[has_no_twin], self.validation_fraction
            )
        return mask
