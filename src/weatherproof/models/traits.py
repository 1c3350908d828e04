"""Detecting a network's traits by running it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from weatherproof.errors import UserError
from weatherproof.models.layers import (
    depends_on_batch,
    find_affine_norms,
    find_batch_norms,
    requires_multiple_samples,
)
from weatherproof.registry import build_component
from weatherproof.registry.entries import Classifier, Traits
from weatherproof.schema.spec import Spec

ATTENTION_FUNCTIONS = ("scaled_dot_product_attention", "multi_head_attention_forward")


@torch.no_grad()
def detect_traits(spec: Spec, size: int) -> Traits:
    """Return the traits of a user's network. Raise `UserError` unless it returns logits."""
    network = build_component(Classifier, spec, classes=10, size=size)
    images = torch.rand(4, 3, size, size)
    initial_modes = [module.training for module in network.modules()]
    starts_in_eval = initial_modes != [module.training for module in network.train().modules()]
    output = network.eval()(images)
    if not (isinstance(output, Tensor) and output.ndim == 2):
        actual = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise UserError(
            f"classifiers: in eval mode {spec.name} must return its logits as one tensor of shape "
            f"(batch, classes), not {actual}."
        )
    return detect_layer_traits(network, images)._replace(
        depends_on_batch=depends_on_batch(network, images), arrives_in_eval=starts_in_eval
    )


@torch.no_grad()
def detect_layer_traits(network: nn.Module, images: Tensor) -> Traits:
    """Return the traits that need no tensor values, so that the meta device suffices."""
    with _AttentionDetector() as detector:
        has_pooled_batch_norm = requires_multiple_samples(network, images)
    has_batch_norm = bool(find_batch_norms(network))
    norms = find_affine_norms(network).values()
    has_only_layer_norm = bool(norms) and all(isinstance(norm, nn.LayerNorm) for norm in norms)
    return Traits(
        batch_norm=has_batch_norm,
        affine_norm=bool(find_affine_norms(network)),
        requires_multiple_samples=has_pooled_batch_norm,
        is_transformer=detector.has_attention and not has_batch_norm,
        is_layer_norm_cnn=has_only_layer_norm and not (detector.has_attention or has_batch_norm),
    )


class _AttentionDetector(TorchFunctionMode):
    has_attention = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        self.has_attention |= name in ATTENTION_FUNCTIONS or (
            name == "softmax" and args[0].ndim > 2
        )
        return func(*args, **(kwargs or {}))
