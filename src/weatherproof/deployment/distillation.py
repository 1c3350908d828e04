"""Knowledge distillation of a finished model into a small timm network, on unlabelled images."""

import logging
import os
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from weatherproof.data.image_set import ImageSet
from weatherproof.data.pixels import LazyImages
from weatherproof.data.sources.file_tree import Member
from weatherproof.deployment.distillation_loss import Distillation, fit_projection
from weatherproof.deployment.images import ImageFiles, Paths, list_image_files
from weatherproof.deployment.inference import iterate_embeddings
from weatherproof.deployment.model import ModelSource, resolve_model
from weatherproof.deployment.output_file import claim_output, exit_on_sigterm
from weatherproof.errors import UserError
from weatherproof.evaluation.inference import predict_logits
from weatherproof.evaluation.reference import Embedder, Embedding, build_reference, split_embedding
from weatherproof.models.architectures import describe_architecture, profile_architecture
from weatherproof.models.pretrained import Timm, load_from_hub
from weatherproof.models.weights import WEIGHTS_FILE, TrainedClassifier
from weatherproof.probes.backbone import build_backbone
from weatherproof.probes.logistic import Head, fit_logistic_regression
from weatherproof.schema.framing import Framing
from weatherproof.schema.spec import Spec
from weatherproof.training.fitting import fit

DEFAULT_STUDENT, DEFAULT_SIZE, DEFAULT_EPOCHS = "timm/edgenext_small.usi_in1k", 160, 4
RECIPE = {"batch_size": 16, "rate": 3e-4, "backbone_rate": 1, "weight_decay": 0}
AUGMENTATIONS = ["crop", "colour"]  # a flip may change the class
SOFTENING = 2  # divides the teacher's calibrated logits, which reveals its second choices
FROZEN_FRACTION = 0.07  # of the parameters: a convnet's first stages, which are slow to train
MAX_REPEAT_COUNT = 3  # of a small domain's images in an epoch
HOLDOUT_FRACTION, MAX_HOLDOUT_COUNT = 0.1, 200  # of each domain
MAX_HEAD_IMAGE_COUNT = 4096
MIN_IMAGE_COUNT = 20

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DistilResult:
    student: TrainedClassifier
    path: Path  # of the weights file
    # By domain: the percentage of its held-out images on which the student predicts the teacher's
    # class, and their number.
    agreement: dict[str, tuple[float, int]]

    def __str__(self) -> str:
        lines = [
            f"  {name}: {percentage:.1f}% of {count}"
            for name, (percentage, count) in self.agreement.items()
        ]
        megabytes = self.path.stat().st_size / 1e6
        summary = (
            f"Wrote {self.path}: {megabytes:.1f} MB. Agreement with the teacher on held-out images:"
        )
        return "\n".join([summary, *lines])


def distil(
    model: ModelSource,
    images: Paths,
    output_directory: str | PathLike[str],
    *,
    student: str = DEFAULT_STUDENT,
    size: int | None = None,
    epochs: int = DEFAULT_EPOCHS,
    allow: str | Collection[str] = (),
) -> DistilResult:
    """Train a pretrained `student` to imitate `model`, and save it as an ordinary classifier.

    Args:
        model: The teacher: a `TrainedClassifier`, or a path that `load_classifier` takes.
        images: Directories, archives or tables, one for each domain, the source first. Single
            image files together are one more domain. No label is read.
        output_directory: Receives `weights.safetensors`, and `training/` with TensorBoard events
            and the checkpoint from which the same call resumes.
        student: `timm/ARCHITECTURE.TAG`.
        size: The side of the student's images. None is the teacher's, within 64 to 160.
        epochs: The number of passes over the images.
        allow: The custom classes that may be imported, as for `load_classifier`.
    """
    path = Path(output_directory, WEIGHTS_FILE)
    if path.exists():
        raise UserError(f"{path} exists. Delete it, or choose another output directory.")
    if epochs < 1 or not (size is None or 16 <= size <= 1024):
        raise UserError(f"Expected epochs >= 1 and size from 16 to 1024, not {epochs} and {size}.")
    teacher, domains = resolve_model(model, allow), _list_domains(images)
    files = [file for members in domains.values() for file in members]
    size = size or min(max(teacher.size, 64), DEFAULT_SIZE)
    network, spec, framing = _build_student(student, size, teacher)
    path.parent.mkdir(parents=True, exist_ok=True)
    with exit_on_sigterm(), tempfile.TemporaryFile(dir=path.parent) as cache:
        log.info("running the teacher on %s images", f"{len(files):,}")
        rows, targets = _run_teacher(teacher, ImageFiles(files, teacher.framing))
        dataset = ImageSet(
            _cache_pixels(ImageFiles([files[row] for row in rows], framing), cache),
            targets.logits.argmax(1).numpy(),
            rows.astype(str),
            np.array(teacher.classes),
        )
        domain_indices = np.repeat(range(len(domains)), [*map(len, domains.values())])[rows]
        splits = {
            name: _split_rows(np.flatnonzero(domain_indices == index))
            for index, name in enumerate(domains)
            if index in domain_indices
        }
        training_rows = _balance_domains([training for training, _ in splits.values()])
        job_directory = path.parent / "training" / spec.name.removeprefix("timm/")
        _train_student(network, dataset, targets, training_rows, epochs, job_directory)

        log.info("calibrating the student")
        held_out = {name: rows for name, (_, rows) in splits.items() if len(rows)}
        temperature, agreement = _calibrate_student(network, dataset, targets.logits, held_out)
        sets = [dataset[np.concatenate(split)] for split in splits.values()]
        reference = build_reference(network, len(teacher.classes), sets, temperature=temperature)
        trained = TrainedClassifier(
            network.cpu(), teacher.classes, framing, 0, temperature, reference
        )
        with claim_output(path):
            trained.save(path, spec)
    return DistilResult(trained, path, agreement)


def _list_domains(images: Paths) -> dict[str, list[Member]]:
    """Return the images of each path. One that an earlier path also names belongs to the later,
    so that none is both trained on and held out."""
    domain_names: dict[str, tuple[str, Member]] = {}
    for path in [images] if isinstance(images, str | PathLike) else images:
        members = list_image_files(path)
        name = "single files" if [x.path for x in members] == [str(Path(path))] else str(path)
        domain_names |= {os.path.abspath(member.path): (name, member) for member in members}
    if len(domain_names) < MIN_IMAGE_COUNT:
        raise UserError(
            f"Distillation needs at least {MIN_IMAGE_COUNT} images, and got {len(domain_names)}."
        )
    domains: dict[str, list[Member]] = {}
    for name, member in domain_names.values():
        domains.setdefault(name, []).append(member)
    return domains


def _build_student(name: str, size: int, teacher: TrainedClassifier) -> tuple[Timm, Spec, Framing]:
    """The student sees the same part of an image as its teacher, at the nearest size it takes."""
    name = f"timm/{name.removeprefix('timm/')}"
    try:
        has_fixed_size = describe_architecture(name).has_fixed_size
        size = profile_architecture(name, size).input_size
    except UserError as error:
        raise UserError(f"student: {str(error).removeprefix('classifiers: ')}") from error
    framing = teacher.framing._replace(size=size)
    pretrained, _ = load_from_hub(name, None, size, input_size=size if has_fixed_size else None)
    network, spec = build_backbone(replace(teacher, network=pretrained), len(teacher.classes))
    counts = [f"{_count_parameters(x):,}" for x in (network, teacher.network)]
    if _count_parameters(network) >= _count_parameters(teacher.network):
        log.warning("The student has %s parameters, and its teacher only %s.", *counts)
    return network, spec, framing


def _count_parameters(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters())


def _run_teacher(teacher: TrainedClassifier, images: ImageFiles) -> tuple[np.ndarray, Embedding]:
    """Return the indices of the readable images, their calibrated logits and centred features."""
    batches = [
        (rows, logits / teacher.temperature, F.normalize(features).half())
        for rows, (logits, features) in iterate_embeddings(teacher, images)
    ]
    rows, logits, features = zip(*batches, strict=True)
    if (count := sum(map(len, rows))) < MIN_IMAGE_COUNT:
        raise UserError(f"Distillation needs {MIN_IMAGE_COUNT} readable images, and got {count}.")
    mean = torch.stack([batch.float().sum(0) for batch in features]).sum(0) / count
    return np.concatenate(rows), Embedding(torch.cat(logits), torch.cat(features).sub_(mean))


def _cache_pixels(images: ImageFiles, file: IO[bytes]) -> LazyImages:
    """Decode `images` once into `file`, so that an epoch neither decodes nor holds them."""
    for start in range(0, len(images), 64):
        file.write(images[start : start + 64].tobytes())
    file.flush()
    length = int(np.prod(shape := images.image_shape))

    def read_image(row: int) -> np.ndarray:
        return np.frombuffer(os.pread(file.fileno(), length, row * length), np.uint8).reshape(shape)

    return LazyImages(len(images), shape, read_image)


def _split_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the training rows and the held-out rows."""
    shuffled = np.random.default_rng(0).permutation(rows)
    count = min(int(HOLDOUT_FRACTION * len(rows)), MAX_HOLDOUT_COUNT)
    return shuffled[count:], shuffled[:count]


def _balance_domains(domains: Sequence[np.ndarray]) -> np.ndarray:
    """Repeat the rows of the smaller domains, so that a large source does not drown a site."""
    largest = max(map(len, domains))
    return np.concatenate(
        [np.tile(rows, min(largest // len(rows), MAX_REPEAT_COUNT)) for rows in domains]
    )


def _train_student(
    network: Timm,
    dataset: ImageSet,
    targets: Embedding,
    rows: np.ndarray,
    epochs: int,
    job_directory: Path,
) -> None:
    """Fit the head to frozen features, then fine-tune all but the first layers."""
    probabilities = (targets.logits / SOFTENING).softmax(1)
    sample = np.random.default_rng(0).permutation(rows)[:MAX_HEAD_IMAGE_COUNT]
    sample, counts = np.unique(sample, return_counts=True)
    log.info("fitting the student's head to %s images", f"{len(sample):,}")
    outputs = torch.from_numpy(predict_logits(Embedder(network), dataset[sample].images))
    features = split_embedding(outputs, len(dataset.classes)).features
    mean = features.mean(0)
    scale = (features - mean).norm(dim=1).mean() + 1e-6
    features = (features - mean) / scale
    head = fit_logistic_regression(features, probabilities[sample], torch.tensor(counts), 100)
    network.cpu().set_head(*head.compose(mean, scale))
    weight = fit_projection(features, targets.features[sample])
    projection = nn.Linear(*weight.shape[::-1])
    initial = Head(weight, torch.zeros(len(weight))).compose(mean, scale)
    projection.load_state_dict(initial._asdict())

    frozen_count = FROZEN_FRACTION * _count_parameters(network)
    for parameter in network.parameters():
        frozen_count -= parameter.numel()
        parameter.requires_grad_(frozen_count < 0)
    method = partial(
        Distillation,
        probabilities=probabilities[rows],
        features=targets.features[rows],
        projection=projection,
    )
    settings: dict[str, Any] = RECIPE | {"epochs": epochs, "augment": AUGMENTATIONS}
    fit(network, dataset[rows], method, seed=0, head=[], output_directory=job_directory, **settings)


def _calibrate_student(
    network: Timm, dataset: ImageSet, teacher_logits: Tensor, held_out: dict[str, np.ndarray]
) -> tuple[float, dict[str, tuple[float, int]]]:
    """Return the temperature that best reproduces the teacher's calibrated probabilities on the
    `held_out` rows, and `DistilResult.agreement`."""
    if not held_out:
        return 1 / SOFTENING, {}
    rows = np.concatenate([*held_out.values()])
    logits = torch.from_numpy(predict_logits(network, dataset[rows].images))
    probabilities = teacher_logits[rows].softmax(1)
    temperature = min(
        torch.logspace(-2, 1, 31, base=2).tolist(),
        key=lambda value: float(F.cross_entropy(logits / value, probabilities)),
    )
    matches = (logits.argmax(1) == probabilities.argmax(1)).split([*map(len, held_out.values())])
    return temperature, {
        name: (100 * float(agrees.double().mean()), len(agrees))
        for name, agrees in zip(held_out, matches, strict=True)
    }
