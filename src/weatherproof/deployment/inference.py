"""Running a finished model over image files, in batches."""

import logging
import sys
from collections.abc import Iterator

import numpy as np
from torch import Tensor, nn
from tqdm import tqdm

from weatherproof.data.synthetic.signs import draw_signs
from weatherproof.deployment.images import ImageFiles
from weatherproof.errors import UserError
from weatherproof.evaluation.inference import iterate_logits, schedule_adapter_steps
from weatherproof.evaluation.model import Model
from weatherproof.evaluation.reference import Embedder, Embedding, split_embedding
from weatherproof.models.pretrained import Timm
from weatherproof.models.weights import TrainedClassifier
from weatherproof.schema.jobs import Stream
from weatherproof.schema.settings import Compute
from weatherproof.schema.spec import Spec

MIN_OPTIMISED_IMAGES = 16  # verifying an optimised network takes up to 10 forward passes

log = logging.getLogger(__name__)


def iterate_outputs(
    trained: TrainedClassifier,
    images: ImageFiles,
    network: nn.Module | None = None,
    adaptation: Spec | None = None,
    stream: Stream | None = None,
) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Yield each batch's indices into `images`, and its outputs on the CPU. Shows progress.

    `network` replaces that of `trained`. Unreadable files are included; see `ImageFiles`.
    """
    is_optimised = isinstance(trained.network, Timm) and len(images) >= MIN_OPTIMISED_IMAGES
    precision = "float32" if is_optimised else None  # as the study scores it
    model = Model(network or trained.network, trained.classes, trained.seed, precision, Compute())
    adapter = model.build_adapter(adaptation, draw_signs("test", 3, trained.size, 0))
    labels = [np.zeros(len(images))]
    steps = schedule_adapter_steps(adapter, images, labels, stream, model.seed, model.engine)
    batches = iterate_logits(adapter, images, steps, model.engine)
    interval = 0.2 if sys.stderr.isatty() else 30
    with tqdm(total=len(images), unit=" images", delay=2, mininterval=interval, leave=False) as bar:
        for step, outputs in zip(steps, batches, strict=True):
            if sys.stdout.isatty():
                bar.clear()  # the caller may print
            yield step.rows, outputs.cpu()
            bar.update(len(step.rows))


def iterate_embeddings(
    trained: TrainedClassifier, images: ImageFiles
) -> Iterator[tuple[np.ndarray, Embedding]]:
    """Yield the indices and the embedding of each batch's readable images. Report the others."""
    for rows, outputs in iterate_outputs(trained, images, Embedder(trained.network)):
        is_readable = np.array([row not in images.errors for row in rows])
        for row in rows[~is_readable]:
            log.warning("%s It is skipped.", images.errors[row])
        if is_readable.any():
            yield rows[is_readable], split_embedding(outputs[is_readable], len(trained.classes))
    if len(images.errors) == len(images):
        raise UserError("None of the images could be read.")
