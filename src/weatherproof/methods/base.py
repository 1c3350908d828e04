"""The interface of training methods."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from weatherproof.data.tensors import DeviceImages
from weatherproof.models.features import ForwardPass, forward_with_features
from weatherproof.models.modes import freeze_temporarily

Classify = Callable[[Tensor], Tensor]


class Batch(NamedTuple):
    images: Tensor  # (batch, 3, height, width) in [0, 1]
    labels: Tensor
    indices: Tensor  # (batch,) indices into the training set

    @classmethod
    def from_indices(cls, data: DeviceImages, indices: Tensor) -> "Batch":
        return cls(data[indices], data.labels[indices], indices)


@dataclass(frozen=True)
class Generator:
    """A frozen variation model, with the training images' cached codes."""

    z_size: int
    code: Callable[[Batch], Tensor]
    draw: Callable[[Tensor, float], tuple[Tensor, Tensor]]  # (code, radius) -> (z, noise)
    decode: Callable[[Tensor, Tensor, Tensor], Tensor]  # (code, z, noise) -> images


@dataclass(frozen=True)
class Toolkit:
    """A method's resources. Call the network through `classify`, which counts its passes."""

    classify: Classify
    clean: DeviceImages
    generator: Generator | None = None
    corrupted: DeviceImages | None = None
    network: nn.Module = field(default_factory=nn.Identity)
    label_smoothing: float = 0
    augment: Callable[[Tensor], Tensor] = field(default_factory=nn.Identity)  # the recipe's
    count_pass: Callable[[Tensor], Tensor] = field(default_factory=nn.Identity)

    def classify_with_features(self, images: Tensor) -> ForwardPass:
        """Return `(logits, features, head)` of one pass. `features` is (batch, width)."""
        result = forward_with_features(self.network, images.contiguous())
        self.count_pass(result.logits)
        return result

    def sample_target(self, count: int) -> Tensor:
        """Return `count` random images of `corrupted`, with the recipe's augmentation."""
        assert self.corrupted is not None, "the method must set uses_unlabelled = True"
        return self.augment(self.corrupted.sample(count))

    def losses(self, images: Tensor, labels: Tensor) -> Tensor:
        """Return the (batch,) cross-entropies of `images`."""
        return F.cross_entropy(self.classify(images).float(), labels, reduction="none")

    def compute_total_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the sum of the cross-entropies, with the recipe's label smoothing."""
        smoothing = self.label_smoothing
        return F.cross_entropy(logits.float(), labels, reduction="sum", label_smoothing=smoothing)


def omit_counterpart(self: "Method", batch: Batch) -> Tensor | None:
    """The `counterpart` of a method that has none, which saves freezing the network each step."""
    return None


class Method(nn.Module):
    """The base of every method.

    Parameters that it creates in `__init__` are trained with the classifier, at `training.rate`,
    unless an optimiser among its attributes holds them. Checkpoints save its parameters, its
    buffers and those optimisers.
    """

    uses_variation: ClassVar[bool] = False
    uses_unlabelled: ClassVar[bool] = False  # `tools.corrupted`, without its labels
    needs_labels: ClassVar[bool] = True  # if False, `fit` accepts images whose label is -1
    # If True on the class itself, `fit` leaves a normalised dataset's images outside [0, 1].
    accepts_any_range: ClassVar[bool] = False

    def __init__(self, tools: Toolkit) -> None:
        super().__init__()
        self.tools = tools
        self.logged_scalars: dict[str, Tensor | float] = {}

    def log_scalar(self, name: str, value: Tensor | float) -> None:
        """Set the current value of the curve `method/<name>`. A tensor stays on its device."""
        stored = self.logged_scalars.get(name)
        if not isinstance(value, Tensor):
            self.logged_scalars[name] = float(value)
        elif value.numel() != 1:
            raise ValueError(f"log_scalar({name!r}) needs one value, not {tuple(value.shape)}.")
        elif isinstance(stored, Tensor):
            stored.copy_(value.detach().reshape(()))  # in place, so a CUDA graph replays it
        else:
            self.logged_scalars[name] = value.detach().reshape(()).to(torch.float32, copy=True)

    def counterpart(self, batch: Batch) -> Tensor | tuple[Tensor, Tensor] | None:
        """Return corrupted images, with their labels if those are not the batch's, or None.

        During this call the classifier is in eval mode and frozen.
        """
        raise NotImplementedError

    def objective(self, batch: Batch) -> Tensor:
        """Return the step's loss: cross-entropy on the clean batch plus that on its counterpart."""
        images, labels = self.append_counterpart(batch)
        return self.tools.compute_total_loss(self.tools.classify(images), labels) / len(
            batch.labels
        )

    def append_counterpart(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the images and labels of `batch` and its counterpart, concatenated.

        In one pass, batch norm normalises with the same statistics that it stores.
        """
        if type(self).counterpart is omit_counterpart:
            return batch.images, batch.labels
        with freeze_temporarily(self.tools.network):
            counterpart = self.counterpart(batch)
        if counterpart is None:
            return batch.images, batch.labels
        images, labels = (
            counterpart if isinstance(counterpart, tuple) else (counterpart, batch.labels)
        )
        return torch.cat([batch.images, images]), torch.cat([batch.labels, labels])

    def before_epoch(self, epoch: int, epochs: int) -> None:
        """Run before each of the `epochs` epochs. `epoch` starts at 0."""

    def after_step(self) -> None:
        """Run after each optimiser step, outside any CUDA graph."""


class ModelBased(Method):
    """The base of methods that are trained once for each variation model."""

    uses_variation = True

    @property
    def generator(self) -> Generator:
        assert self.tools.generator is not None
        return self.tools.generator
