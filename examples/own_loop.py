"""Using a study's models in a custom PyTorch training loop."""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

import weatherproof


def fine_tune(
    run: str, variation: str, batches: Iterable[tuple[Tensor, Tensor]], allow: Collection[str] = ()
) -> torch.nn.Module:
    """Fine-tune with model-based augmentation. Return a network that adapts to each batch.

    Args:
        run: The classifier's run directory or weights file.
        variation: The variation model's directory or weights file.
        batches: Images (batch, 3, height, width) in [0, 1], with labels (batch,).
        allow: Import paths of any custom classes that the two models use.
    """
    network = weatherproof.load_classifier(run, allow).network.train()
    corrupt = weatherproof.load_variation(variation, allow)
    optimiser = torch.optim.SGD(network.parameters(), 0.01)
    for images, labels in batches:
        logits = network(torch.cat([images, corrupt(images)]))
        optimiser.zero_grad()
        cross_entropy(logits, labels.repeat(2)).backward()
        optimiser.step()
    return weatherproof.adapted(network, prior=16)
