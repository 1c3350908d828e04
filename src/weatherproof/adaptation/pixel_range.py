"""Relating a network's input, which a user may have normalised, to pixel values in [0, 1]."""

import torch
from torch import Tensor, nn

from weatherproof.errors import UserError


def find_normalisation(network: nn.Module, images: Tensor) -> tuple[Tensor, Tensor] | None:
    """Return the (channels, 1, 1) mean and deviation that a timm network was pretrained with."""
    if images.ndim != 4:
        raise UserError(
            "This method augments images, so it needs input of shape (batch, channels, height, "
            f"width), not of {images.ndim} dimensions."
        )
    for module in network.modules():
        config = getattr(module, "pretrained_cfg", {})
        if len(config.get("mean", ())) == images.shape[1]:
            mean, deviation = images.new_tensor([config["mean"], config["std"]])[..., None, None]
            return mean, deviation
    return None


def compute_pixel_range(
    images: Tensor, normalisation: tuple[Tensor, Tensor] | None
) -> tuple[Tensor, Tensor]:
    """Return `(black, span)` such that `(images - black) / span` is in [0, 1].

    They are 0 and 1 if `images` already is. Else they invert `normalisation` or, if that is
    unknown, cover each channel's values in the batch.
    """
    low, high = images.amin((0, 2, 3))[:, None, None], images.amax((0, 2, 3))[:, None, None]
    if normalisation is None:
        black = low.clamp(max=0)
        return black, high.clamp(min=1) - black
    mean, deviation = normalisation
    is_normalised = (low.min() < 0) | (high.max() > 1)
    black = torch.where(is_normalised, -mean / deviation, 0)
    return black, torch.where(is_normalised, 1 / deviation, 1)
