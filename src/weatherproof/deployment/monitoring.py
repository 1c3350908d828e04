"""`monitor`: detecting distribution shift, and estimating accuracy, without labels."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import nnls
from scipy.special import chdtrc
from torch import Tensor

from weatherproof.deployment.images import ImageFiles, Paths, list_image_files
from weatherproof.deployment.inference import iterate_embeddings
from weatherproof.deployment.model import ModelSource, resolve_model
from weatherproof.errors import UserError
from weatherproof.evaluation.proportions import bound_accuracy
from weatherproof.evaluation.reference import Embedding, Reference, read_temperature, sample_rows
from weatherproof.formatting import format_count, format_list
from weatherproof.models.weights import TrainedClassifier

MIN_IMAGE_COUNT = 20  # below which the absence of a shift is not shown, nor an accuracy
MIN_SHIFT = 0.02  # squared distance between means, in the whitened units of `Reference`
NOISE_MARGIN = 2  # times the squared distance that sampling alone would give
MIN_MIX_CHANGE, MIX_SIGNIFICANCE = 0.15, 0.001  # total variation, and its p-value
MAX_ESTIMATE_GAP = 25  # points between the two estimates, beyond which their mean is not given
MAX_SITE_GAP, BENIGN_SITE_GAP = 40, 10  # see `Reference.gaps`
MAX_LOGIT_COUNT = 2**22  # that are kept for the estimate
MIN_REFERENCE_RATIO = 2  # reference images for each predicted class


@dataclass(frozen=True)
class ClassFrequency:
    name: str
    percent: float  # of the predictions on the new images
    reference_percent: float


@dataclass(frozen=True)
class Monitoring:
    """Rates are percentages. `shifted` is None if there are too few images to exclude a shift."""

    images: int
    unreadable: int
    shifted: bool | None
    shift: float  # see `measure_shift`
    class_mix_changed: bool
    estimated_accuracy: float | None
    accuracy_range: tuple[float, float] | None  # if its ends are too far apart for an estimate
    classes: list[ClassFrequency]  # by falling `percent`

    def __str__(self) -> str:
        images = format_count(self.images, "image")
        lines = [
            {
                True: f"Shifted: the {images} differ from those that the model was made for "
                f"(shift {self.shift:.2f}, threshold {MIN_SHIFT}).",
                False: f"Not shifted: the {images} resemble those that the model was made for.",
                None: f"Too few images to exclude a shift: {self.images} of {MIN_IMAGE_COUNT}.",
            }[self.shifted]
        ]
        if self.class_mix_changed:
            changes = sorted(self.classes, key=lambda x: x.reference_percent - x.percent)
            changes = changes[:1] + [x for x in changes[1:] if x.percent >= x.reference_percent + 1]
            names = (f"{x.name} {x.percent:.0f}% (was {x.reference_percent:.0f}%)" for x in changes)
            meaning = "which may be errors" if self.shifted else "which alone is no failure"
            lines.append(
                f"The predicted class mix has changed, {meaning}: {format_list(names, 3)}."
            )
        if self.estimated_accuracy is not None:
            lines.append(f"Estimated accuracy: {self.estimated_accuracy:.0f}%.")
        elif self.accuracy_range:
            low, high = self.accuracy_range
            lines.append(
                f"No accuracy estimate: it is about {low:.0f}% or less if the classes are as "
                f"frequent as in training, and up to {high:.0f}% if the predicted mix is right."
            )
        elif self.images >= MIN_IMAGE_COUNT:
            lines.append("No accuracy estimate: the model had too few validation images.")
        if self.shifted:
            lines.append("Label some for `weatherproof evaluate`, or adapt the model to them.")
        return "\n".join(lines)


def monitor(model: ModelSource, images: Paths, reference: Paths | None = None) -> Monitoring:
    """Compare unlabelled `images` with those that `model` was made for.

    Args:
        model: A path that `load_classifier` takes, or what it returns.
        images: Image files, directories, archives, or tables with a column `file`.
        reference: Images to compare with, in place of the summary that is stored with the model.
    """
    trained = resolve_model(model)
    files = ImageFiles(list_image_files(images), trained.framing)
    summary = _load_reference(trained, reference)
    batches = (embedding for _, embedding in iterate_embeddings(trained, files))
    return assess_batches(summary, batches, len(files), trained.classes)


def _load_reference(trained: TrainedClassifier, paths: Paths | None) -> Reference:
    if paths is None:
        if not trained.reference:
            raise UserError(
                "This model stores no summary of the images that it was made for. Name a directory "
                "of them with --reference."
            )
        return Reference.decode(trained.reference)
    files = list_image_files(paths)
    sample = [files[row] for row in sample_rows(len(files), len(trained.classes))]
    parts = (x for _, x in iterate_embeddings(trained, ImageFiles(sample, trained.framing)))
    embedding = Embedding(*map(torch.cat, zip(*parts, strict=True)))
    predicted_count = len(embedding.logits.argmax(1).unique())
    required_count = max(MIN_IMAGE_COUNT, MIN_REFERENCE_RATIO * predicted_count)
    if len(embedding.logits) < required_count:
        raise UserError(
            f"The reference needs at least {required_count:,} images, and has "
            f"{len(embedding.logits):,}."
        )
    return Reference.from_embeddings([embedding], temperature=read_temperature(trained.reference))


def assess_batches(
    reference: Reference, batches: Iterable[Embedding], file_count: int, classes: Sequence[str]
) -> Monitoring:
    """Assess the embeddings of the readable ones among `file_count` images, in bounded memory."""
    total, spread = torch.zeros_like(reference.scale, dtype=torch.float64), 0.0
    counts, kept_logits = torch.zeros(len(classes)), []
    stride = 1 + file_count * len(classes) // MAX_LOGIT_COUNT
    for logits, features in batches:
        whitened = reference.whiten(features)
        total += whitened.sum(0)
        spread += float(torch.cdist(whitened, reference.means).amin(1).square().sum())
        kept_logits.append(logits[-int(counts.sum()) % stride :: stride] / reference.temperature)
        counts += logits.argmax(1).bincount(minlength=len(classes))
    image_count = int(counts.sum())
    shift, noise, weights = measure_shift(reference, total / image_count, spread / image_count**2)
    is_shifted = shift > max(MIN_SHIFT, (NOISE_MARGIN - 1) * noise)

    domain_indices = reference.counts.nonzero()[:, 0]
    domain_weights = torch.zeros(len(reference.counts)).index_add_(0, domain_indices, weights)
    proportions = domain_weights @ (reference.counts / reference.counts.sum(1, keepdim=True))
    mixes = [*reference.counts, proportions * reference.counts.sum()]
    estimate, accuracy_range = None, None
    has_enough_images = image_count >= MIN_IMAGE_COUNT
    if has_enough_images and reference.temperature.isfinite():
        low, high = bound_accuracy(torch.cat(kept_logits), proportions)
        if is_shifted:
            estimate = (low + high) / 2 if high - low <= MAX_ESTIMATE_GAP else None
        elif (gap := float(domain_weights @ reference.gaps)) <= MAX_SITE_GAP:
            estimate = max(0, high - max(0, gap - BENIGN_SITE_GAP) / 2)
        else:
            low = max(0, high - gap)
        accuracy_range = (low, high) if estimate is None else None
    frequencies = zip(classes, (counts / image_count).tolist(), proportions.tolist(), strict=True)
    return Monitoring(
        images=image_count,
        unreadable=file_count - image_count,
        shifted=is_shifted or (False if has_enough_images else None),
        shift=max(0, shift),
        class_mix_changed=all(has_mix_changed(counts, mix) for mix in mixes),
        estimated_accuracy=estimate,
        accuracy_range=accuracy_range,
        classes=sorted(
            (ClassFrequency(name, 100 * new, 100 * old) for name, new, old in frequencies),
            key=lambda frequency: -frequency.percent,
        ),
    )


def measure_shift(
    reference: Reference, mean: Tensor, mean_variance: float
) -> tuple[float, float, Tensor]:
    """Fit the whitened `mean` of some images as a mixture of the reference's group means.

    Any change of class proportions is such a mixture, so only other shifts leave a residual.

    Returns:
        The squared residual less its sampling noise, that noise, and the (groups,) weights.
    """
    offsets = (reference.means - mean).double().numpy()
    # Minimising |offsets.T @ w|² + (sum(w) - 1)² gives the simplex's optimum, up to a factor.
    system = np.vstack([offsets.T, np.ones(len(offsets))])
    weights = nnls(system, np.eye(1, len(system), len(system) - 1)[0])[0]
    weights /= weights.sum()
    group_counts = reference.counts[reference.counts > 0].numpy()
    noise = mean_variance + float((weights**2 / group_counts).sum())
    return float(np.square(weights @ offsets).sum()) - noise, noise, torch.tensor(weights).float()


def has_mix_changed(counts: Tensor, reference_counts: Tensor) -> bool:
    """Whether two (classes,) counts differ both materially and by a chi-squared test."""
    table = torch.stack([counts, reference_counts]).double()
    table = table[:, table.sum(0) > 0]
    expected = table.sum(1, keepdim=True) * table.sum(0) / table.sum()
    statistic = float(((table - expected).square() / expected).sum())
    variation = (table / table.sum(1, keepdim=True)).diff(dim=0).abs().sum() / 2
    p_value = chdtrc(table.shape[1] - 1, statistic)
    return bool(variation > MIN_MIX_CHANGE and p_value < MIX_SIGNIFICANCE)
