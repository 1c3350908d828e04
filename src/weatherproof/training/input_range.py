"""Giving images in [0, 1] to a method that needs them, when a user's dataset is normalised."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from weatherproof.data.image_set import ImageSet
from weatherproof.data.pixels import LazyImages
from weatherproof.training.prefetching import fork_host_generators

SAMPLE_COUNT = 32
# Bicubic resizing and random erasing put a few values outside [0, 1]. Those are clamped.
RANGE_TOLERANCE, MAX_OUTLIER_FRACTION = 0.05, 0.02
LEVEL_TOLERANCE = 1e-3  # of an 8-bit level, which is far above float32's rounding error


class Normalisation(NamedTuple):
    mean: Sequence[float]
    std: Sequence[float]

    @classmethod
    def from_values(cls, mean: Any, std: Any) -> "Normalisation":
        return cls(*(tuple(np.ravel(np.asarray(values, float))) for values in (mean, std)))


IDENTITY = Normalisation((0,), (1,))


class NormalisedNetwork(nn.Module):
    """Takes images in [0, 1], and normalises them for the user's network, `body`."""

    mean: Tensor
    std: Tensor

    def __init__(self, body: nn.Module, normalisation: Normalisation) -> None:
        super().__init__()
        self.body = body
        self.capturable = {**vars(type(body)), **vars(body)}.get("capturable")
        for name, values in normalisation._asdict().items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Any:
        return self.body((images - self.mean) / self.std)


def find_normalisation(dataset: Any) -> Normalisation | None:
    """Return the arguments of the `Normalize` in the transform of `dataset`, if it has one."""
    candidates = set(_iterate_normalisations(dataset))
    return candidates.pop() if len(candidates) == 1 else None


def _iterate_normalisations(node: Any) -> Iterator[Normalisation]:
    if type(node).__name__ == "Normalize" and hasattr(node, "mean") and hasattr(node, "std"):
        yield Normalisation.from_values(node.mean, node.std)
    attributes = getattr(node, "__dict__", {})
    for name in ("dataset", "datasets", "transform", "transforms"):
        children = attributes.get(name)
        for child in children if isinstance(children, list | tuple) else [children]:
            yield from _iterate_normalisations(child) if child is not None else ()


def sample_images(images: ImageSet) -> ImageSet:
    """Return up to SAMPLE_COUNT evenly spaced images in memory. No RNG advances."""
    sample = images[np.unique(np.linspace(0, len(images) - 1, SAMPLE_COUNT).astype(int))]
    with fork_host_generators(0):
        return replace(sample, images=sample.images[:])


def is_in_unit_range(images: ImageSet, normalisation: Normalisation = IDENTITY) -> bool:
    """Whether a sample of `images` is in [0, 1] once `normalisation` is undone."""
    if images.images.dtype == np.uint8:
        return normalisation == IDENTITY
    values = sample_images(images).images[:] * normalisation.std + normalisation.mean
    return bool((abs(values - 0.5) > 0.5 + RANGE_TOLERANCE).mean() <= MAX_OUTLIER_FRACTION)


def undo_normalisation(images: ImageSet, normalisation: Normalisation) -> ImageSet:
    """Return a lazy view of `images` in [0, 1].

    A value within rounding error of an 8-bit level becomes that level, so normalising it again
    gives the dataset's value bit for bit. If all values of a sample do, the view is uint8, so that
    as many images stay on the device as in the pipeline.
    """
    if not isinstance(source := images.images, LazyImages) or source.dtype == np.uint8:
        return images

    mean, std = (255 * np.asarray(values, np.float32) for values in normalisation)

    def read_levels(row: int) -> np.ndarray:
        scaled = source.read(row) * std + mean
        levels = np.rint(scaled)
        return np.where(abs(scaled - levels) < LEVEL_TOLERANCE, levels, scaled).clip(0, 255)

    view = copy(source)
    view.read = lambda row: read_levels(row) / 255
    if source.is_constant:
        sample = sample_images(images).images[:] * std + mean
        if abs(sample - np.rint(sample)).max() < LEVEL_TOLERANCE:
            view.read = lambda row: np.rint(source.read(row) * std + mean).clip(0, 255)
            view.dtype = np.dtype(np.uint8)
    return replace(images, images=view)
