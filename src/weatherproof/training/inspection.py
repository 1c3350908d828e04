"""What `fit` infers about a network that a user has built."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from weatherproof.errors import UserError
from weatherproof.models.features import forward_with_features
from weatherproof.models.layers import find_affine_norms
from weatherproof.models.modes import freeze_temporarily
from weatherproof.models.outputs import get_logits
from weatherproof.models.pretrained import Timm

MAX_TRAINED_HEAD_LOSS = 0.75  # relative to that of uniform predictions
FLOPS_PER_CORE = 2.3e11  # per second, as the planner's estimates imply


def is_timm_network(network: nn.Module) -> bool:
    return isinstance(network, Timm) or hasattr(network, "pretrained_cfg")


def is_pretrained(network: nn.Module) -> bool:
    """Whether `network` has been trained: initialisation gives a norm layer a constant bias.

    Without norm layers, a timm network counts as pretrained, as it does in a config.
    """
    layers = [x for x in find_affine_norms(network).values() if not nn.parameter.is_lazy(x.weight)]
    vectors = [x.weight if getattr(x, "bias", None) is None else x.bias for x in layers]
    return any(x.min() < x.max() for x in vectors) if vectors else is_timm_network(network)


@torch.no_grad()
def compute_logits(network: nn.Module, images: Tensor) -> Tensor:
    """Return the logits of `images` in eval mode, or raise a UserError that gives their shape."""
    modes = {module: module.training for module in network.modules()}
    try:
        logits = get_logits(network.eval()(images))
    except (RuntimeError, AssertionError) as error:
        raise UserError(
            f"{type(network).__name__} failed on a float32 batch of the dataset, of shape "
            f"{tuple(images.shape)}: {error}"
        ) from error
    finally:
        for module, training in modes.items():
            module.training = training
    if logits.ndim != 2:
        raise UserError(
            f"{type(network).__name__} must return logits of shape (batch, classes), not "
            f"{tuple(logits.shape)}."
        )
    return logits


@torch.no_grad()
def find_new_head(network: nn.Module, images: Tensor, labels: Tensor) -> list[nn.Module]:
    """Return the output layers of a pretrained `network`, unless they already predict `labels`."""
    logits = compute_logits(network, images).float()
    loss = F.cross_entropy(logits, labels, ignore_index=-1)
    if loss < MAX_TRAINED_HEAD_LOSS * math.log(logits.shape[1]):
        return []
    try:
        with freeze_temporarily(network):
            return list(forward_with_features(network, images[:2]).head.args[0])  # type: ignore[attr-defined]
    except UserError:  # a softmax, a scale or pooling follows the last layer
        layers = [x for x in network.modules() if isinstance(x, nn.Linear | nn.Conv2d)]
    if not layers or len(layers[-1].weight) != logits.shape[1]:
        raise UserError("Cannot find the network's output layer. Pass head=[its new layers].")
    return [layers[-1]]


@torch.no_grad()
def estimate_pass_seconds(network: nn.Module, images: Tensor) -> float:
    """Return one image's forward time on one core. It is counted, since a timed estimate could
    compile one run and not its repetition, and their results would then differ by rounding."""
    with (
        torch.random.fork_rng([] if images.is_cpu else [images.device]),
        freeze_temporarily(network),
        FlopCounterMode(display=False) as counter,
    ):
        network(images)
    return counter.get_total_flops() / len(images) / FLOPS_PER_CORE
