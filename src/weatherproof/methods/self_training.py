"""Self-training: before each epoch the network pseudo-labels the site's images, and trains on them.

Soft labels and mixup keep it calibrated. No pseudo-label is reassigned to balance the classes,
since the site may have label shift. `adaptation/label_shift.py` estimates its class proportions.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from weatherproof.adaptation.label_shift import (
    AlignedClassifier,
    compute_proportions,
    estimate_proportions,
)
from weatherproof.data.augmentation import augment_images
from weatherproof.methods.base import Batch, Method, Toolkit
from weatherproof.methods.model_based import Search
from weatherproof.models.layers import find_batch_norms
from weatherproof.models.modes import freeze_temporarily

MIN_CLEAN_ACCURACY = 0.85  # at which pseudo-labelling starts, or else halfway through
INITIAL_SELECTED_FRACTION, FINAL_SELECTED_FRACTION = 0.4, 0.95  # of each predicted class
MAX_REPEATS = 2  # of a rare class's images, and of the whole site in an epoch
IN_DISTRIBUTION_THRESHOLD = 0.55  # relative to the 90th percentile of the logit margins
MIN_CLASS_FRACTION = 0.1  # of each predicted class that is retained, whatever its logit margin
TEMPERATURE = 0.5
MIN_CROP_AREA = 0.75
LABELLING_BATCH_SIZE = 128


def select_top_per_class(scores: Tensor, labels: Tensor, fraction: float) -> Tensor:
    """Return a mask of the highest-scoring `fraction` of each label's images, rounded up."""
    mask = torch.zeros_like(labels, dtype=torch.bool)
    for label in labels.unique():
        class_indices = (labels == label).nonzero()[:, 0]
        mask[
            class_indices[
                scores[class_indices].topk(math.ceil(fraction * len(class_indices))).indices
            ]
        ] = True
    return mask


def get_in_distribution_mask(logits: Tensor) -> Tensor:
    """Return a mask of the images whose highest logit is well above their mean logit.

    An out-of-distribution image has a small margin, even if its softmax is confident. So has a
    class that the shift degrades severely, so no predicted class is rejected entirely.
    """
    logit_margins = logits.amax(1) - logits.mean(1)
    is_retained = select_top_per_class(logit_margins, logits.argmax(1), MIN_CLASS_FRACTION)
    return is_retained | (logit_margins >= IN_DISTRIBUTION_THRESHOLD * logit_margins.quantile(0.9))


def compute_sampling_weights(
    probabilities: Tensor, selected_fraction: float, proportions: Tensor
) -> Tensor:
    """Return (images,) weights that select the most confident part of each predicted class.

    They are scaled towards `proportions`, so that a class which attracts errors cannot dominate.
    """
    confidence, labels = probabilities.max(1)
    weights = (proportions[labels] * len(labels) / labels.bincount()[labels]).clamp(0, MAX_REPEATS)
    return weights * select_top_per_class(confidence, labels, selected_fraction)


def apply_mixup(images: Tensor, targets: Tensor, fraction: float = 1) -> tuple[Tensor, Tensor]:
    """Blend `fraction` of the images with their neighbours, with weights from Beta(1/2, 1/2)."""
    mix_weights = torch.sin(math.pi / 2 * torch.rand(len(images), device=images.device)).square()
    mix_weights[round(fraction * len(mix_weights)) :] = 1
    return (
        images.roll(1, 0).lerp(images, mix_weights.view(-1, 1, 1, 1)),
        targets.roll(1, 0).lerp(targets, mix_weights.view(-1, 1)),
    )


class SelfTraining(Method):
    uses_unlabelled = True
    prior = 16  # the N of batch-norm adaptation during pseudo-labelling
    mixup_fraction = 1.0  # the fraction of the site's images that mixup blends
    shares: Tensor
    site_proportions: Tensor  # as estimated by the last labelling
    images_until_labelling: Tensor  # clean ones; finite only if labelling starts within an epoch
    rows: Tensor  # indices of this epoch's pseudo-labelled images, at most len(clean)
    targets: Tensor
    weights: Tensor

    def __init__(self, tools: Toolkit, **options: float) -> None:
        super().__init__(tools, **options)
        assert tools.corrupted is not None
        self.site, clean = tools.corrupted, tools.clean
        sample_count = min(len(self.site), len(clean))
        self.register_buffer("shares", compute_proportions(clean.labels, clean.class_count))
        self.register_buffer("site_proportions", self.shares.clone())
        self.register_buffer("images_until_labelling", torch.tensor(math.inf))
        self.register_buffer("rows", torch.arange(sample_count))
        self.register_buffer("targets", torch.zeros(sample_count, clean.class_count))
        self.register_buffer("weights", torch.zeros(sample_count))

    def counterpart(self, batch: Batch) -> Tensor | None:
        return None

    @torch.no_grad()
    def before_epoch(self, epoch: int, epochs: int) -> None:
        with freeze_temporarily(self.tools.network):
            if (
                self.weights.any()
                or epoch >= epochs / 2
                or self._measure_clean_accuracy() >= MIN_CLEAN_ACCURACY
            ):
                self._update_pseudo_labels(
                    INITIAL_SELECTED_FRACTION
                    + (FINAL_SELECTED_FRACTION - INITIAL_SELECTED_FRACTION)
                    * epoch
                    / max(1, epochs - 1)
                )
            elif epochs == 1:
                self.images_until_labelling.fill_(len(self.tools.clean) / 2)

    def objective(self, batch: Batch) -> Tensor:
        if not self.weights.any():
            if self.images_until_labelling.sub_(len(batch.labels)) >= 0:
                return super().objective(batch)
            with torch.no_grad(), freeze_temporarily(self.tools.network):
                self._update_pseudo_labels(INITIAL_SELECTED_FRACTION)
        site_fraction = min(1, MAX_REPEATS * len(self.site) / len(self.tools.clean))
        site_batch_size = max(2, math.ceil(site_fraction * len(batch.labels)))
        indices = torch.multinomial(self.weights, site_batch_size, replacement=True)
        site = augment_images(self.site[self.rows[indices]], ["crop"], MIN_CROP_AREA)
        site, targets = apply_mixup(
            self.tools.augment(site), self.targets[indices], self.mixup_fraction
        )
        images, labels = self.append_counterpart(batch)
        logits = self.tools.classify(torch.cat([images, site])).float()
        pseudo_label_loss = F.cross_entropy(logits[len(labels) :], targets, reduction="sum")
        return (
            self.tools.compute_total_loss(logits[: len(labels)], labels) + pseudo_label_loss
        ) / len(batch.labels)

    def _measure_clean_accuracy(self) -> float:
        clean = self.tools.clean
        indices = torch.randperm(len(clean), device=self.rows.device)[:LABELLING_BATCH_SIZE]
        predictions = torch.cat(
            [self.tools.network(clean[batch]).argmax(1) for batch in indices.split(32)]
        )
        return float((predictions == clean.labels[indices]).float().mean())

    def _load_source(self, indices: Tensor) -> Tensor:
        return self.append_counterpart(Batch.from_indices(self.tools.clean, indices))[0]

    def _predict_site(self) -> tuple[Tensor, Tensor]:
        """Return the logits of `rows`, and the class proportions to sample them towards."""
        network = self.tools.network
        if not find_batch_norms(network):
            batches = self.rows.split(LABELLING_BATCH_SIZE)
            logits = torch.cat([network(self.site[batch]).float() for batch in batches])
            # Without alignment, label shift cannot be told from a class that attracts errors.
            return logits, estimate_proportions(logits, self.shares).lerp(self.shares, 0.5)
        teacher = AlignedClassifier(network, self.tools.clean, self.prior, self._load_source)
        previous = self.site_proportions if self.weights.any() else None
        reference = teacher.select_reference(self.site, previous)
        logits = teacher.predict_logits(self.site, self.rows, reference)
        return logits, estimate_proportions(logits, self.shares)

    def _update_pseudo_labels(self, selected_fraction: float) -> None:
        self.rows = torch.randperm(len(self.site), device=self.rows.device)[: len(self.rows)]
        logits, self.site_proportions = self._predict_site()
        self.targets = (logits / TEMPERATURE).softmax(1)
        in_distribution = get_in_distribution_mask(logits)
        self.weights = torch.zeros_like(self.weights)
        probabilities = logits[in_distribution].softmax(1)
        self.weights[in_distribution] = compute_sampling_weights(
            probabilities, selected_fraction, self.site_proportions
        )


class MdaSelfTraining(SelfTraining, Search):
    """The stored statistics already cover the variation model's images, so they count for half."""

    prior = LABELLING_BATCH_SIZE
    # its pseudo-labels are accurate, and more mixup would make it underconfident
    mixup_fraction = 0.25
    counterpart = Search.counterpart
