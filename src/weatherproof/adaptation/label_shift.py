"""Batch-norm adaptation that corrects covariate shift and leaves label shift alone.

A site's feature statistics differ from the source's because its images look different (covariate
shift), and because its class proportions differ (label shift). Plain batch-norm adaptation removes
both, and so spreads the predictions for a class-imbalanced batch over all classes. Here the site's
statistics are mapped to those of source images that are resampled to the site's class proportions.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from weatherproof.data.tensors import DeviceImages
from weatherproof.models.layers import find_batch_norms

BATCH_SIZE = 128
SAMPLE_SIZE = 256  # site images, and source images, that each candidate is evaluated on
REFINEMENT_COUNT = 2  # more fixed-point iterations amplify a weak network's class bias
# Total variation distances at which an estimate of label shift starts to count, and counts fully.
MIN_SHIFT, FULL_SHIFT = 0.2, 0.4
EPSILON = 1e-5


def compute_proportions(labels: Tensor, class_count: int) -> Tensor:
    """Return the (class_count,) relative frequencies of `labels`."""
    return torch.bincount(labels, minlength=class_count) / len(labels)


def compute_total_variation(first: Tensor, second: Tensor) -> float:
    """Return the total variation distance, in [0, 1], between two class distributions."""
    return float((first - second).abs().sum() / 2)


def estimate_proportions(logits: Tensor, source: Tensor) -> Tensor:
    """Return the class proportions of (images, classes) `logits`, shrunk towards `source`.

    Errors under covariate shift move the predicted proportions too, so within `MIN_SHIFT` of
    `source` the result is `source` exactly.
    """
    estimate = compute_proportions(logits.argmax(1), len(source))
    excess = compute_total_variation(estimate, source) - MIN_SHIFT
    return source.lerp(estimate, min(1, max(0, excess / (FULL_SHIFT - MIN_SHIFT))))


def compute_importance_weights(labels: Tensor, proportions: Tensor) -> Tensor:
    """Return a sampling probability for each of `labels`, so that classes occur in `proportions`.

    Classes without an image are ignored. If that leaves none, the probabilities are uniform.
    """
    weights = proportions[labels] / torch.bincount(labels)[labels]
    return weights / weights.sum() if weights.any() else torch.full_like(weights, 1 / len(labels))


def resample_indices(labels: Tensor, proportions: Tensor, count: int) -> Tensor:
    """Return `count` shuffled indices into `labels`, whose classes occur in `proportions`.

    Systematic resampling keeps each class's count within 1 of its expectation.
    """
    order = torch.randperm(len(labels), device=labels.device)
    order = order[labels[order].argsort(stable=True)]
    weights = compute_importance_weights(labels, proportions)[order]
    order, weights = order[weights > 0], weights[weights > 0]
    # CUDA's cumsum is not deterministic.
    positions = torch.searchsorted(
        weights.cpu().double().cumsum(0)[:-1], (torch.arange(count) + torch.rand(())) / count
    )
    return order[positions[torch.randperm(count)].to(labels.device)]


class Reference(NamedTuple):
    """Source images that are resampled to some class proportions, as the network sees them."""

    proportions: Tensor  # (classes,)
    moments: list[Tensor]  # (2, channels) input mean and variance, for each batch-norm call
    logits: Tensor  # (images, classes)


class AlignedClassifier:
    """Classifies site images, with each batch norm's input aligned to resampled source images.

    Args:
        network: A classifier with batch norm. It is copied.
        source: The labelled source images.
        prior: The pseudo-count of the source statistics, `N` of Schneider et al. 2020.
        load_source: Maps indices into `source` to the images that the network is trained on.
    """

    def __init__(
        self,
        network: nn.Module,
        source: DeviceImages,
        prior: float,
        load_source: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.network, self.labels, self.prior = deepcopy(network).eval(), source.labels, prior
        self.load_source = load_source or source.__getitem__
        self.layers = find_batch_norms(self.network)
        self.source_proportions = compute_proportions(source.labels, source.class_count)
        self._update_running_statistics()

    @torch.no_grad()
    def predict_logits(self, site: DeviceImages, indices: Tensor, reference: Reference) -> Tensor:
        """Return the (len(indices), classes) logits of `site[indices]`, aligned to `reference`."""
        batches = split_evenly(indices, BATCH_SIZE)
        return torch.cat([self._classify(site[batch], reference.moments) for batch in batches])

    @torch.no_grad()
    def select_reference(self, site: DeviceImages, proportions: Tensor | None = None) -> Reference:
        """Return the reference that fits `site` better: at `proportions`, or at the source's.

        By default `proportions` are estimated from the unadapted predictions, and then refined.
        """
        indices = torch.randperm(len(site), device=self.labels.device)[:SAMPLE_SIZE]

        def evaluate_proportions(proportions: Tensor) -> tuple[Reference, Tensor]:
            reference = self._measure_reference(proportions)
            return reference, self.predict_logits(site, indices, reference)

        if proportions is None:
            logits = torch.cat([self.network(site[batch]) for batch in indices.split(BATCH_SIZE)])
            for _ in range(REFINEMENT_COUNT):
                _, logits = evaluate_proportions(
                    estimate_proportions(logits, self.source_proportions)
                )
            proportions = estimate_proportions(logits, self.source_proportions)
        if torch.equal(proportions, self.source_proportions):
            return self._measure_reference(proportions)
        candidates = map(evaluate_proportions, (self.source_proportions, proportions))
        return min(
            candidates, key=lambda pair: compute_covariance_mismatch(pair[0].logits, pair[1])
        )[0]

    def _sample_source(self, proportions: Tensor) -> Iterator[Tensor]:
        indices = resample_indices(self.labels, proportions, min(SAMPLE_SIZE, len(self.labels)))
        return map(self.load_source, split_evenly(indices, BATCH_SIZE // 2))

    @torch.no_grad()
    def _update_running_statistics(self) -> None:
        """At a high learning rate they lag behind the weights, which biases the predictions."""
        layers = [layer for layer in self.layers if isinstance(layer, _BatchNorm)]
        for layer in layers:
            layer.train()
        for batch_count, images in enumerate(self._sample_source(self.source_proportions), 1):
            for layer in layers:
                layer.momentum = 1 / batch_count
            self.network(images)
        self.network.eval()

    def _measure_reference(self, proportions: Tensor) -> Reference:
        batch_moments: list[list[Tensor]] = []
        logits = []
        for images in self._sample_source(proportions):
            batch_moments.append([])
            with _hook_inputs(
                self.layers, lambda features: batch_moments[-1].append(_compute_moments(features))
            ):
                logits.append(self.network(images).float())
        by_call = (torch.stack(call).unbind(1) for call in zip(*batch_moments, strict=True))
        moments = [
            torch.stack([means.mean(0), variances.mean(0) + means.var(0, correction=0)])
            for means, variances in by_call
        ]
        return Reference(proportions, moments, torch.cat(logits))

    def _classify(self, images: Tensor, moments: Iterable[Tensor]) -> Tensor:
        remaining, weight = iter(moments), len(images) / (len(images) + self.prior)

        def align_features(features: Tensor) -> Tensor:
            source_mean, source_variance = source = next(remaining)
            mean, variance = source.lerp(_compute_moments(features), weight)
            scale = ((source_variance + EPSILON) / (variance + EPSILON)).sqrt()
            shift, shape = source_mean - scale * mean, (-1, *[1] * (features.dim() - 2))
            return torch.addcmul(shift.view(shape), features, scale.view(shape)).to(features.dtype)

        with _hook_inputs(self.layers, align_features):
            return self.network(images).float()


def compute_covariance_mismatch(first: Tensor, second: Tensor) -> float:
    """Return the cosine distance between the covariance matrices of two sets of logits.

    Alignment matches each channel's mean and variance whatever the class proportions. It does not
    match how the classes' logits covary, so this is small only if the proportions are right.
    """

    def compute_covariance(logits: Tensor) -> Tensor:
        centred = logits.double() - logits.mean(1, keepdim=True)
        centred = centred - centred.mean(0)
        return (centred.T @ centred).flatten()

    return 1 - float(F.cosine_similarity(compute_covariance(first), compute_covariance(second), 0))


def split_evenly(indices: Tensor, max_size: int) -> tuple[Tensor, ...]:
    """Split into batches of almost equal size, so that none is too small for its statistics."""
    return indices.tensor_split(math.ceil(len(indices) / max_size))


def _compute_moments(features: Tensor) -> Tensor:
    """Return the (2, channels) mean and variance of (batch, channels, ...) features."""
    rows = features.movedim(1, -1).reshape(-1, features.shape[1]).float()
    mean = rows.mean(0)
    return torch.stack([mean, (rows - mean).square_().mean(0)])  # torch.var is far slower here


@contextmanager
def _hook_inputs(
    layers: Iterable[nn.Module], hook: Callable[[Tensor], Tensor | None]
) -> Iterator[None]:
    """Call `hook` on each layer's input, which it replaces unless it returns None."""
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(lambda _, inputs: hook(inputs[0])))
        yield
