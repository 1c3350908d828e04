"""Giving a user's timm network the memory format that a study's gets."""

import torch
from torch import Tensor, nn


def use_channels_last(network: nn.Module) -> nn.Module:
    """Make a plain timm `network` convert its input, in place, which speeds up its convolutions.

    Any other network is returned unchanged, since its code may need contiguous tensors.
    """
    if hasattr(network, "pretrained_cfg"):
        network.register_forward_pre_hook(_convert_input)
    return network


def _convert_input(_: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(
        x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in arguments
    )
