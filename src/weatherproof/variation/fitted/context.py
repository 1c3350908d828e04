"""The data that a variation model is fitted to, and the optimisation loop that fits it."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import copy

import torch
from torch import Tensor, nn

from weatherproof.adaptation.label_shift import (
    AlignedClassifier,
    compute_importance_weights,
    compute_proportions,
    resample_indices,
)
from weatherproof.data.tensors import DeviceImages
from weatherproof.models.thumbnail import THUMBNAIL_SIZE
from weatherproof.runtime.engine import Engine
from weatherproof.variation.fitted.distance import DISTANCE_TOLERANCE, Distance
from weatherproof.variation.fitted.proportions import compute_tolerance, fit_proportions

Corrupt = Callable[[Tensor], Tensor]
MAX_SITE_IMAGES = 2048
MEASURED_BATCHES = 8
BATCH_NORM_PRIOR = 16

log = logging.getLogger(__name__)


@contextmanager
def fork_seeded_rng(device: str) -> Iterator[None]:
    """Fork and reseed the RNG on `device`, so that candidates get common random numbers."""
    with torch.random.fork_rng([] if device == "cpu" else [device]):
        torch.manual_seed(torch.initial_seed())
        yield


def iterate_cosine_schedule(
    optimiser: torch.optim.Optimizer, steps: int, lr: float
) -> Iterator[int]:
    """Yield for the caller to compute gradients, then step with a cosine-decayed `lr`."""
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = lr * math.cos(math.pi / 2 * step / steps)
        optimiser.zero_grad()
        yield step
        optimiser.step()


class FitContext:
    """Labelled clean images, a site's unlabelled ones, and the reference network.

    Under label shift, `sample` draws clean images at the site's estimated class proportions, so
    that no model is fitted to a difference between classes.

    Attributes:
        proportions: The site's estimated (classes,) proportions.
        tolerance: The distance under which the site counts as explained.
        has_only_label_shift: Whether resampling alone explains the site.
    """

    def __init__(
        self, clean: DeviceImages, site: DeviceImages, reference: nn.Module, engine: Engine
    ) -> None:
        self.clean, self.site, self.engine = clean, site, engine
        self.reference = reference.to(engine.device).eval().requires_grad_(False)
        self.first: Corrupt = nn.Identity()
        self.on_batch: Callable[[], None] = lambda: None
        self.on_candidate_scored: Callable[[], None] = lambda: None  # saves a checkpoint
        self.side = clean[:1].shape[3]
        self.batch_size = max(8, round(64 * min(1, THUMBNAIL_SIZE / self.side)))
        self.distance = Distance(
            self.reference, engine, map(site.__getitem__, self.sample_index_batches(site))
        )
        self.proportions = compute_proportions(clean.labels, clean.class_count)
        self.sampling_weights: Tensor | None = None  # of the clean images; None is uniform
        self.tolerance, self.has_only_label_shift = DISTANCE_TOLERANCE, False
        with fork_seeded_rng(engine.device):
            self._correct_label_shift()

    def scale_step_count(self, requested_count: float) -> int:
        """Reduce the step count for large images, whose batch size is at its minimum."""
        return round(requested_count * min(1, 160 / self.side))

    def sample_index_batches(
        self, images: DeviceImages, count: int = MAX_SITE_IMAGES
    ) -> tuple[Tensor, ...]:
        """Return batches of distinct indices into `images`, fewer for large images."""
        order = torch.randperm(len(images), device=self.engine.device)
        return order[: count * self.batch_size // 64].split(self.batch_size)

    @torch.no_grad()
    def sample_clean(self, count: int) -> Tensor:
        """Return `count` random clean images, as (count, 3, size, size), after `self.first`."""
        self.on_batch()
        if self.sampling_weights is None:
            return self.first(self.clean.sample(count))
        return self.first(self.clean[torch.multinomial(self.sampling_weights, count, True)])

    def prepend_transform(self, first: Corrupt) -> "FitContext":
        """Return a copy whose clean images pass through `first`."""
        context = copy(self)
        context.first = first
        return context

    @torch.no_grad()
    def measure_distance(self, corrupt: Corrupt, batch_count: int) -> float:
        """Return the distance from the site of clean images after `corrupt`."""
        with fork_seeded_rng(self.engine.device):
            clean = [self.sample_clean(self.batch_size) for _ in range(batch_count)]
            return self.distance(*map(corrupt, clean)).item()

    def minimise_distance(
        self, corrupt: Corrupt, parameters: Iterable[Tensor], steps: float, lr: float
    ) -> None:
        """Lower the distance by Adam, on fresh images at each step."""
        optimiser = torch.optim.Adam(parameters, betas=(0.8, 0.95), fused=True)
        for _ in iterate_cosine_schedule(optimiser, self.scale_step_count(steps), lr):
            self.distance(corrupt(self.sample_clean(self.batch_size))).backward()

    def _correct_label_shift(self) -> None:
        """Resample the clean images, if other class proportions lower the distance."""
        source_proportions = self.proportions
        unshifted = self.measure_distance(nn.Identity(), MEASURED_BATCHES)
        if unshifted <= DISTANCE_TOLERANCE:
            return
        # A corruption biases the best-fitting proportions: darkness would select dark classes.
        # They are used only if they explain the site by themselves.
        distance = self._resample_clean(self._fit_proportions())
        self.has_only_label_shift = distance <= min(self.tolerance, unshifted / 2)
        if not self.has_only_label_shift:
            classifier = AlignedClassifier(self.reference, self.clean, BATCH_NORM_PRIOR)
            estimate = classifier.select_reference(self.site).proportions
            is_shifted = not torch.equal(estimate, source_proportions)
            if not is_shifted or (distance := self._resample_clean(estimate)) >= unshifted:
                self.proportions, self.tolerance = source_proportions, DISTANCE_TOLERANCE
                self.sampling_weights = None
                return
        log.info(
            "label shift: resampling takes the distance from %.3f to %.3f", unshifted, distance
        )

    def _fit_proportions(self) -> Tensor:
        clean, count = self.clean, sum(map(len, self.sample_index_batches(self.clean)))
        uniform = torch.ones(clean.class_count, device=self.engine.device)
        indices = resample_indices(clean.labels, uniform, count)
        batches = map(clean.__getitem__, indices.split(self.batch_size))
        return fit_proportions(self.distance, batches, clean.labels[indices], clean.class_count)

    @torch.no_grad()
    def _measure_null_distance(self) -> float:
        """Return the distance to a site of this one's size that is drawn from the clean images."""
        site = (self.sample_clean(len(batch)) for batch in self.sample_index_batches(self.site))
        distance = Distance(self.reference, self.engine, site)
        return distance(
            *(self.sample_clean(self.batch_size) for _ in range(MEASURED_BATCHES))
        ).item()

    def _resample_clean(self, proportions: Tensor) -> float:
        """Resample to `proportions` from now on, and return the clean images' distance."""
        self.proportions = proportions
        self.sampling_weights = compute_importance_weights(self.clean.labels, proportions)
        self.tolerance = compute_tolerance(self.sampling_weights) + self._measure_null_distance()
        return self.measure_distance(nn.Identity(), MEASURED_BATCHES)
