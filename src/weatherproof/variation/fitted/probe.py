"""Scoring a candidate: train on its images, and measure the predictions on the site's.

A fit can lower the distance without learning the corruption. No candidate optimises this score.
"""

from copy import deepcopy

import torch
from torch import Tensor
from torch.nn import functional as F

from weatherproof.models.thumbnail import make_thumbnails
from weatherproof.variation.fitted.context import (
    Corrupt,
    FitContext,
    fork_seeded_rng,
    iterate_cosine_schedule,
)

PROBE_STEPS = 120
BATCH_SIZE = 64


def run_probe(context: FitContext, corrupt: Corrupt, effort: float) -> float:
    """Briefly train a copy of the reference network on the images of `corrupt`.

    Return its `compute_mutual_information` on the site's images.
    """
    clean, engine = context.clean, context.engine
    network = deepcopy(context.reference).train().requires_grad_()
    optimiser = torch.optim.Adam(network.parameters(), fused=True)
    with fork_seeded_rng(engine.device):
        batches = context.sample_index_batches(clean, 3072)
        with torch.no_grad():
            images = torch.cat([make_thumbnails(corrupt(clean[indices])) for indices in batches])
        labels = clean.labels[torch.cat(batches)]
        for _ in iterate_cosine_schedule(optimiser, round(effort * PROBE_STEPS), 0.004):
            context.on_batch()
            indices = torch.randint(len(labels), (BATCH_SIZE,), device=engine.device)
            with engine.autocast():
                loss = F.cross_entropy(network(images[indices]).float(), labels[indices])
            loss.backward()
        network.eval()
        with torch.no_grad(), engine.autocast():
            logits = [
                network(context.site[indices])
                for indices in context.sample_index_batches(context.site)
            ]
    return compute_mutual_information(torch.cat(logits), context.proportions)


def compute_mutual_information(logits: Tensor, proportions: Tensor) -> float:
    """Return the mutual information of image and predicted label, in nats.

    It is high if the (images, classes) `logits` are confident and diverse. Errors scatter over the
    classes, so the marginal entropy is capped at that of the site's `proportions`.
    """
    probabilities = logits.float().softmax(1)
    entropy = torch.special.entr
    marginal_entropy = entropy(probabilities.mean(0)).sum().minimum(entropy(proportions).sum())
    return float(marginal_entropy - entropy(probabilities).sum(1).mean())
