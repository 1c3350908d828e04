"""The base of gradient-based TTA, which trains the norm layers' affine parameters.

There is one step per batch. Batch norm uses batch statistics, and dropout is off. The logits from
before the step are returned.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from weatherproof.adaptation.base import Adapter, BatchSize
from weatherproof.adaptation.defaults import (
    MIN_STATISTICS_IMAGES,
    SMALL_BATCH_METHODS,
    resolve_optimiser,
)
from weatherproof.errors import UserError
from weatherproof.models.layers import find_affine_norms, requires_multiple_samples
from weatherproof.models.outputs import get_logits
from weatherproof.models.traits import detect_layer_traits
from weatherproof.schema.jobs import Stream


def compute_entropy(logits: Tensor) -> Tensor:
    """Return the (batch,) entropies of (batch, classes) logits, in nats."""
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1)


def compute_entropy_margin(logits: Tensor) -> float:
    """Return E0, the entropy above which an image is excluded from the loss."""
    return 0.4 * math.log(logits.shape[1])


def flatten_tensors(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


class GradientAdapter(Adapter):
    """A subclass implements `adapt_batch`, and creates its state in `build_state`.

    Args:
        network: Any classifier that has a norm layer with a scale. It is copied.
        optimiser: `sgd`, `adam`, or `auto` for the published choice at the size of the images.
        rate: The learning rate. None is the published one for the network and the batch size.
        nesterov: Whether SGD's momentum is Nesterov's.
        batch_size: As for `Adapter`.
    """

    resumable = True
    takes_snapshot = False
    method_name: ClassVar[str] = "tent"  # selects the rules in `defaults`

    def __init__(
        self,
        network: nn.Module,
        optimiser: str = "auto",
        rate: float | None = None,
        nesterov: bool = False,
        batch_size: BatchSize = "auto",
    ) -> None:
        super().__init__(network, batch_size)
        if optimiser not in ("auto", "sgd", "adam"):
            raise UserError(f"optimiser must be auto, sgd or adam, not {optimiser!r}.")
        self.optimiser_name, self.rate, self.nesterov = optimiser, rate, nesterov
        self.supports_small_batches = self.method_name in SMALL_BATCH_METHODS
        self.network.requires_grad_(False)
        self.batch_norms: list[Any] = [
            layer for layer in self.network.modules() if isinstance(layer, _BatchNorm)
        ]
        for layer in self.batch_norms:
            layer.register_buffer("stored_mean", layer.running_mean, persistent=False)
            layer.register_buffer("stored_var", layer.running_var, persistent=False)
            layer.running_mean = layer.running_var = None
        self.weights = [
            parameter.requires_grad_()
            for layer in self.get_trainable_layers()
            for parameter in layer.parameters(False)
        ]
        if (dtype := self.weights[0].dtype) != torch.float32:
            raise UserError(
                f"The norm layers must be float32, not {dtype}. For 16 bits, whose rounding would "
                "cancel the steps, keep the network in float32 and use torch.autocast."
            )
        self.source: list[Tensor] = []
        self.initial_state: dict[str, Tensor] = {}

    @staticmethod
    def check(network: nn.Module) -> None:
        if not find_affine_norms(network):
            raise UserError("This network has no norm layer with a scale, so it cannot be adapted.")

    def get_trainable_layers(self) -> list[nn.Module]:
        """Return the layers to train."""
        return list(find_affine_norms(self.network).values())

    def build_state(self, sample: Tensor, stream: Stream) -> None:
        self.source = [parameter.detach().clone() for parameter in self.weights]
        with torch.no_grad(), self._use_stored_statistics():
            self.traits = detect_layer_traits(self.network, sample)
            self.class_count = get_logits(self.network(sample)).shape[1]
        self.optimisers = [self.build_optimiser(sample, stream.batch_size or len(sample))]

    def build_optimiser(self, sample: Tensor, batch_size: int) -> torch.optim.Optimizer:
        name, rate = resolve_optimiser(
            self.method_name,
            self.optimiser_name,
            self.rate,
            max(sample.shape[2:], default=1),
            batch_size,
            self.traits,
        )
        if name == "adam":
            return torch.optim.Adam(self.weights, rate)
        return torch.optim.SGD(self.weights, rate, momentum=0.9, nesterov=self.nesterov)

    def register_state(self, name: str, value: Tensor) -> None:
        """Add a buffer or a parameter, which `reset` restores to `value`."""
        self.initial_state[name] = value.detach().clone()
        if isinstance(value, nn.Parameter):
            self.register_parameter(name, value)
        else:
            self.register_buffer(name, value)

    @torch.no_grad()
    def reset(self) -> None:
        if self.source:
            self.assign_weights(self.source)
        for name, value in self.initial_state.items():
            getattr(self, name).copy_(value)
        for optimiser in self.optimisers:
            optimiser.state.clear()

    def get_min_batch_size(self, images: Tensor) -> int:
        if self.supports_small_batches:
            return 1
        return 2 if requires_multiple_samples(self.network, images) else 1

    def forward(self, images: Tensor) -> Tensor:
        is_small = self.supports_small_batches and len(images) < MIN_STATISTICS_IMAGES
        if len(images) == 1 and self.traits.requires_multiple_samples and not is_small:
            raise UserError(
                f"{type(self).__name__} cannot adapt this network to a batch of 1, because a batch "
                "norm layer receives one value per channel. Give it at least 2 images."
            )
        with self._use_stored_statistics() if is_small else nullcontext():
            return self.adapt_batch(images).detach()

    def adapt_batch(self, images: Tensor) -> Tensor:
        """Take one step on `images`, and return their logits from before it."""
        raise NotImplementedError

    def compute_logits(self, images: Tensor) -> Tensor:
        return get_logits(self.network(images)).float()

    def compute_gradients(self, loss: Tensor) -> list[Tensor]:
        with torch.autocast(loss.device.type, enabled=False):
            return list(torch.autograd.grad(loss, self._list_trained(), materialize_grads=True))

    def step(self, gradients: list[Tensor]) -> None:
        for parameter, gradient in zip(self._list_trained(), gradients, strict=True):
            parameter.grad = gradient
        for optimiser in self.optimisers:
            optimiser.step()

    @torch.no_grad()
    def assign_weights(self, values: list[Tensor]) -> None:
        torch._foreach_copy_(self.weights, values)

    def assign_vector(self, vector: Tensor) -> None:
        """Assign the weights from the layout of `flatten_tensors`."""
        parts = vector.split([parameter.numel() for parameter in self.weights])
        self.assign_weights(
            [part.view_as(parameter) for part, parameter in zip(parts, self.weights, strict=True)]
        )

    def _list_trained(self) -> list[Tensor]:
        return [*self.weights, *self.parameters(recurse=False)]

    @contextmanager
    def _use_stored_statistics(self) -> Iterator[None]:
        for layer in self.batch_norms:
            layer.running_mean, layer.running_var = layer.stored_mean, layer.stored_var
        try:
            yield
        finally:
            for layer in self.batch_norms:
                layer.running_mean = layer.running_var = None
