"""A summary of the images that a model was made for, which is stored with it for monitoring."""

import base64
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn import functional as F

from weatherproof.data.image_set import ImageSet
from weatherproof.data.tensors import convert_to_tensor
from weatherproof.errors import UserError
from weatherproof.evaluation.proportions import bound_accuracy
from weatherproof.models.features import forward_with_features
from weatherproof.models.outputs import get_logits

SAMPLE_COUNT = 512  # of each domain's images, or 4 for each class if that is more
BATCH_SIZE = 32
WHITENED_RANK = 32  # principal directions, which are shrunk to the variance of the next one
VARIANCE_FLOOR = 0.1  # relative to the mean, so that an inactive unit cannot dominate
MIN_VALIDATION_COUNT = 20  # images, to show whether the confidences are calibrated
MIN_ERROR_COUNT = 5  # among them, to fit a temperature
MAX_VALUE_COUNT = 2**22  # in the class means, which bounds the header of the weights file


class Embedding(NamedTuple):
    logits: Tensor  # (count, classes)
    features: Tensor  # (count, width)


class Embedder(nn.Module):
    """Returns a network's logits and pooled features, concatenated. Where it has no linear head,
    the logits stand in for the features."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network, self.has_head = network, True

    def forward(self, images: Tensor) -> Tensor:
        if self.has_head:
            try:
                return torch.cat(forward_with_features(self.network, images)[:2], 1)
            except UserError:
                self.has_head = False
        return get_logits(self.network(images)).repeat(1, 2)


def split_embedding(outputs: Tensor, class_count: int) -> Embedding:
    """Split the (count, classes + width) outputs of an `Embedder`."""
    return Embedding(outputs[:, :class_count], outputs[:, class_count:])


class Reference(NamedTuple):
    """A group is the images of one domain, such as the source or a site, with one predicted class.

    Distances are in whitened units, in which an image's mean squared distance to its group is 1.
    """

    scale: Tensor  # (width,)
    directions: Tensor  # (rank, width), orthonormal
    shrinkage: Tensor  # (rank,), from 0 to 1
    means: Tensor  # (groups, width), whitened
    counts: Tensor  # (domains, classes); the groups are its nonzero cells, in order
    # At which the mean confidence on validation images is their accuracy. NaN if that is unknown.
    temperature: Tensor
    # (domains,): the width of `bound_accuracy` under the source's class proportions. Predictions
    # that collapse at a site widen it, but so does a true label shift.
    gaps: Tensor

    @classmethod
    def from_embeddings(
        cls,
        domains: list[Embedding],
        validation: tuple[Tensor, Tensor] | None = None,
        temperature: float = math.nan,
    ) -> "Reference":
        """Summarise `domains`, the source first. `validation` has held-out logits and labels.

        `temperature` is used if they are too few.
        """
        class_count = domains[0].logits.shape[1]
        cells = [index * class_count + x.logits.argmax(1) for index, x in enumerate(domains)]
        counts = torch.cat(cells).bincount(minlength=len(domains) * class_count)
        groups = torch.cat(cells).unique(return_inverse=True)[1]
        features = torch.cat([domain.features for domain in domains])
        means = features.new_zeros(int(groups.max()) + 1, features.shape[1])
        means = means.index_add_(0, groups, features) / counts[counts > 0, None]
        residuals = features - means[groups]
        variances = residuals.square().mean(0)
        scale = (variances + VARIANCE_FLOOR * variances.mean() + 1e-12).sqrt()
        standardised = residuals[:: 1 + len(residuals) // 4096] / scale
        _, singular_values, directions = torch.linalg.svd(standardised, full_matrices=False)
        # With few images, the leading directions are mostly sampling noise.
        rank = min(WHITENED_RANK, len(singular_values) // 4, (len(features) - len(means)) // 16)
        shrinkage = 1 - singular_values[rank] / singular_values[:rank].clamp(min=1e-12)
        if validation and len(validation[1]) >= MIN_VALIDATION_COUNT:
            temperature = _match_confidence(*validation)
        counts = counts.view(len(domains), class_count).float()
        proportions = counts[0] / counts[0].sum()
        bounds = [bound_accuracy(site.logits / temperature, proportions) for site in domains[1:]]
        gaps = torch.tensor([0.0, *(high - low for low, high in bounds)])
        reference = cls(
            scale,
            directions[:rank],
            shrinkage,
            means,
            counts,
            torch.tensor(float(temperature)),
            gaps,
        )
        variance = reference.whiten(residuals).square().sum() / max(1, len(features) - len(means))
        reference = reference._replace(scale=scale * variance.sqrt().clamp(min=1e-6))
        return reference._replace(means=reference.whiten(means))

    def whiten(self, features: Tensor) -> Tensor:
        standardised = features / self.scale
        return standardised - (standardised @ self.directions.T * self.shrinkage) @ self.directions

    def encode(self) -> str | None:
        """Return text for the header of a weights file, or None if the reference is too large."""
        if self.means.numel() > MAX_VALUE_COUNT:
            return None
        tensors = {name: tensor.contiguous() for name, tensor in self._asdict().items()}
        return base64.b64encode(safetensors.torch.save(tensors)).decode()

    @classmethod
    def decode(cls, text: str) -> "Reference":
        try:
            return cls(**safetensors.torch.load(base64.b64decode(text)))
        except (SafetensorError, TypeError, ValueError) as error:
            raise UserError(f"The model's monitoring reference is damaged: {error}") from error


def _match_confidence(logits: Tensor, labels: Tensor) -> float:
    is_correct = logits.argmax(1) == labels
    if (~is_correct).sum() < MIN_ERROR_COUNT:
        return 1.0

    def measure_gap(temperature: float) -> float:
        confidences = F.softmax(logits / temperature, 1).amax(1)
        return abs(float((confidences - is_correct.float()).mean()))

    return min(torch.logspace(-3, 3, 61, base=2).tolist(), key=measure_gap)


def read_temperature(reference: str | None) -> float:
    """Return `Reference.temperature` of an encoded reference, or NaN without one."""
    return float(Reference.decode(reference).temperature) if reference else math.nan


def sample_rows(row_count: int, class_count: int) -> np.ndarray:
    """Return the sorted indices of a reproducible sample that is large enough for a reference."""
    order = np.random.default_rng(0).permutation(row_count)
    return np.sort(order[: max(SAMPLE_COUNT, 4 * class_count)])


@torch.no_grad()
def build_reference(
    network: nn.Module,
    class_count: int,
    domains: Sequence[ImageSet],
    validation: ImageSet | None = None,
    temperature: float = math.nan,
) -> str | None:
    """Return the encoded `Reference` of `network`, for `TrainedClassifier.reference`.

    Args:
        network: It is put in eval mode.
        class_count: The number of its logits.
        domains: The sets that it was made for, the source first. Their labels are not read.
        validation: Labelled images that it was not trained on.
        temperature: That which calibrates it, if it is known without `validation`.
    """

    # Not through `inference.py`: an edit to the adapters' code would then retrain every model.
    embedder, device = Embedder(network).eval(), next(network.parameters()).device

    def embed_sample(images: ImageSet) -> tuple[Embedding, Tensor]:
        rows = sample_rows(len(images), class_count)
        batches = np.split(rows, range(BATCH_SIZE, len(rows), BATCH_SIZE))
        outputs = [embedder(convert_to_tensor(images.images[x], device)).cpu() for x in batches]
        labels = torch.from_numpy(images.labels[rows])
        return split_embedding(torch.cat(outputs).float(), class_count), labels

    embeddings = [embed_sample(images)[0] for images in domains]
    if not all(part.isfinite().all() for embedding in embeddings for part in embedding):
        return None  # the network has diverged
    held_out = embed_sample(validation) if validation else None
    scored = held_out and (held_out[0].logits, held_out[1])
    return Reference.from_embeddings(embeddings, scored, temperature).encode()
