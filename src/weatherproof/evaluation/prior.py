"""Selecting the batch norm prior N on holdout corruptions, as Schneider et al. (2020) do."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from pathlib import Path

import numpy as np
from torch import nn

from weatherproof.adaptation.base import Adapter
from weatherproof.data.image_set import ImageSet
from weatherproof.evaluation.inference import get_min_batch_size, predict_logits
from weatherproof.evaluation.model import Model
from weatherproof.runtime.checkpoint import Checkpoint
from weatherproof.schema.jobs import PRIORS, Stream
from weatherproof.schema.spec import Spec


def compute_errors_by_prior(
    model: Model,
    holdout: Sequence[ImageSet],
    batch_size: int | None,
    job_directory: Path,
    checkpoint_minutes: float,
) -> dict[int, float]:
    """Return each candidate prior's error in percent, averaged over the `holdout` sets.

    The search saves a checkpoint in `job_directory` every `checkpoint_minutes` and resumes from it.
    """

    @lru_cache(1)
    def build_adapter(prior: int) -> Adapter:
        return model.build_adapter(Spec(name="batchnorm", options={"prior": prior}), holdout[0])

    min_batch_size = get_min_batch_size(build_adapter(0), holdout[0].images, model.engine)
    allows_zero_prior = min(batch_size or min_batch_size, *map(len, holdout)) >= min_batch_size
    priors = [prior for prior in PRIORS if prior or allows_zero_prior]
    trials, stream = list(product(priors, holdout)), Stream(batch_size=batch_size)
    checkpoint = Checkpoint(job_directory, nn.Module(), [], checkpoint_minutes)
    errors = checkpoint.metadata.setdefault("errors", [])
    for step in checkpoint.iterate_steps(len(trials), saves_last=False):
        prior, images = trials[step]
        logits = predict_logits(
            build_adapter(prior), images.images, stream, model.seed, model.engine
        )
        errors.append(100 * float(np.mean(logits.argmax(1) != images.labels)))
    return dict(zip(priors, np.reshape(errors, (len(priors), -1)).mean(1).tolist(), strict=True))
