"""Selecting the logits from a network's output."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from weatherproof.errors import UserError


def get_logits(output: Any) -> Tensor:
    """Return the main logits of a network that has auxiliary outputs in training mode.

    They are the first item of a tuple, as in torchvision's Inception, or the entry `logits`.
    """
    if isinstance(output, Mapping):
        output = output.get("logits", output)
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    if not isinstance(output, Tensor):
        raise UserError(
            "A network must return its logits, a tuple that starts with them, or "
            f"a dict with the key 'logits'. It returned {type(output).__name__}."
        )
    return output


def count_classes(network: nn.Module) -> int:
    """Return the number of logits without running `network`, from its last linear layer."""
    if isinstance(network, ClassSubset):
        return len(network.indices)
    if isinstance(class_count := getattr(network, "num_classes", None), int):
        return class_count
    if layers := [layer for layer in network.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]:
        return len(layers[-1].weight)
    raise UserError(f"Cannot count the classes of {type(network).__name__}. Pass classes=COUNT.")


class LogitsOnly(nn.Module):
    """Returns `get_logits` of the output of `network`."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        return get_logits(self.network(images))


class ClassSubset(nn.Module):
    """Returns the logits of `network` at `indices`, as ImageNet-R and ImageNet-A are scored."""

    indices: Tensor

    def __init__(self, network: nn.Module, indices: Sequence[int]) -> None:
        super().__init__()
        self.network, self.training = network, network.training
        self.register_buffer("indices", torch.tensor(indices))

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images)[:, self.indices]
