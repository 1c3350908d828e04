"""One training step, the same for every method."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from weatherproof.data.augmentation import augment_images
from weatherproof.data.image_set import ImageSet
from weatherproof.data.split import remove_labels
from weatherproof.data.tensors import DeviceImages
from weatherproof.errors import UserError
from weatherproof.methods.base import Batch, Generator, Method, Toolkit
from weatherproof.models.outputs import get_logits
from weatherproof.models.pretrained import Timm, unfuse_attention
from weatherproof.registry import build_component, find_entry
from weatherproof.registry.entries import Classifier, TrainingMethod
from weatherproof.runtime.cuda_graph import GraphedStep, are_capturable
from weatherproof.runtime.engine import Engine
from weatherproof.runtime.fusion import accelerate_training
from weatherproof.schema.fields import is_custom
from weatherproof.schema.jobs import RunSettings
from weatherproof.training.codes import CodeCache
from weatherproof.training.fine_tuning import initialise_head, load_backbone
from weatherproof.training.layer_layout import LayerLayout
from weatherproof.training.method_parameters import collect_method_parameters, find_optimisers
from weatherproof.training.optimisers import DEFAULT_LEARNING_RATES, make_optimiser
from weatherproof.training.passes import PassCounter
from weatherproof.variation.base import Variation

FUSABLE = ("adadelta", "constant")


class InitialNetwork(NamedTuple):
    network: nn.Module
    head: nn.ModuleList | None = None  # the new layers of a pretrained network; None from scratch
    is_timm: bool = False  # it is timm's own module, without the wrapper `Timm`

    @classmethod
    def build(
        cls,
        settings: RunSettings,
        clean: ImageSet,
        pretrained: Mapping[str, Tensor] | None = None,
        pretrained_classes: Sequence[str] = (),
    ) -> "InitialNetwork":
        """Seed torch, and build the network of `settings` for the images `clean`.

        `pretrained` is a state dict to start from. Its head is kept if `pretrained_classes` are
        the classes of `clean`.
        """
        torch.manual_seed(settings.seed)
        shape = {"classes": len(clean.classes), "size": clean.images.shape[1]}
        network = build_component(Classifier, settings.classifier, **shape).train()
        keeps_head = list(pretrained_classes) == clean.classes.tolist()
        return cls(network, load_backbone(network, pretrained, keeps_head) if pretrained else None)


class Trainer(nn.Module):
    """A classifier, a method and an optimiser."""

    def __init__(
        self,
        settings: RunSettings,
        engine: Engine,
        clean: ImageSet,
        variation: Variation | None = None,
        corrupted: ImageSet | None = None,
        initial: InitialNetwork | None = None,
        build_method: Callable[[Toolkit], Method] | None = None,
    ) -> None:
        """`initial` and `build_method` replace the classifier and the method of `settings`."""
        super().__init__()
        self.engine, self.passes = engine, PassCounter()
        training = settings.training
        self.batch_size, self.augmentations = training.batch_size, training.augment or []
        self.data = DeviceImages(clean, engine.device)
        network, head, is_timm = initial or InitialNetwork.build(settings, clean)
        self.network: nn.Module = network.to(engine.device)
        if head is not None:
            self._prepare_fine_tuning(head, is_timm)
        layout = LayerLayout.from_network(self.network)
        accelerate_training(self.network, engine)
        self.fast_layers = LayerLayout.from_network(self.network).subtract(layout)
        self.plain_layers = layout.subtract(LayerLayout.from_network(self.network))
        self.classify = self.passes.wrap_function(
            "classifier", lambda images: get_logits(self.network(images))
        )
        entry = find_entry(TrainingMethod, settings.method.name)
        if corrupted is not None and not (entry and entry.control):
            corrupted = remove_labels(corrupted)
        tools = Toolkit(
            lambda images: self.classify(images.contiguous()),
            self.data,
            None if variation is None else self._build_generator(variation),
            None if corrupted is None else DeviceImages(corrupted, engine.device),
            self.network,
            training.label_smoothing,
            partial(augment_images, kinds=self.augmentations),
            partial(self.passes.count_pass, "classifier"),
        )
        build_method = build_method or partial(build_component, TrainingMethod, settings.method)
        with engine.autocast():  # a method may already call its tools
            self.method: Method = build_method(tools)
        self.is_custom_method = is_custom(settings.method.name)
        self.to(engine.device)
        self.rate = training.rate or DEFAULT_LEARNING_RATES[training.optimiser]
        groups = _build_parameter_groups(self.network, head, training.backbone_rate)
        method_parameters = collect_method_parameters(self.method)
        if method_parameters:
            groups.append({"params": method_parameters, "share": 1})
        self.optimiser = make_optimiser(
            training.optimiser, groups, self.rate, training.weight_decay
        )
        self.optimisers = [self.optimiser, *find_optimisers(self.method)]  # to checkpoint
        self.optimised_parameters = [*self.network.parameters(), *method_parameters]
        self.update: Callable[[], Any] = self.optimiser.step
        # torch has no fused Adadelta. A changing learning rate would recompile at each step.
        if engine.compiled and (training.optimiser, training.schedule) == FUSABLE:
            self.update = torch.compile(self.optimiser.step)
        self.compute_gradients: Callable[..., list[Tensor | None]] = (
            self._compute_loss_and_gradients
        )
        modules = [
            module for module in (self.method, self.network, variation) if module is not None
        ]
        datasets = [dataset for dataset in (tools.clean, tools.corrupted) if dataset is not None]
        resident = all(dataset.is_resident for dataset in datasets)
        self.has_random_transforms = not all(dataset.is_constant for dataset in datasets)
        if engine.cuda_graphs and resident and are_capturable(*modules):
            example_indices = torch.arange(self.batch_size, device=engine.device)
            self.compute_gradients = GraphedStep(self._compute_loss_and_gradients, example_indices)

    def step(
        self, indices: Tensor, rate_factor: float = 1.0, images: Tensor | None = None
    ) -> Tensor:
        """Train on the images at `indices`, which are `images` if they have been prefetched.

        Return the loss without synchronising the device.
        """
        arguments = (indices,) if images is None else (indices, images)
        loss, *gradients = self.compute_gradients(*arguments)
        for parameter, gradient in zip(self.optimised_parameters, gradients, strict=True):
            parameter.grad = gradient
        for group in self.optimiser.param_groups:
            group["lr"] = self.rate * rate_factor * group["share"]
        self.update()
        self.method.after_step()
        if self.is_custom_method:
            self._check_method_parameters()
        assert loss is not None
        return loss

    @contextmanager
    def use_plain_layers(self) -> Iterator[None]:
        """Run the network with its original layers, which compile nothing for a new shape."""
        self.plain_layers.restore()
        try:
            yield
        finally:
            self.fast_layers.restore()

    def _compute_loss_and_gradients(
        self, indices: Tensor, images: Tensor | None = None
    ) -> list[Tensor | None]:
        self.optimiser.zero_grad()
        images = self.data[indices] if images is None else images
        batch = Batch(
            augment_images(images, self.augmentations), self.data.labels[indices], indices
        )
        with self.engine.autocast():
            loss = self.method.objective(batch)
        loss.backward()
        return [loss.detach(), *(parameter.grad for parameter in self.optimised_parameters)]

    def _check_method_parameters(self) -> None:
        """A parameter that gets a gradient but is in no optimiser would never be trained."""
        optimised = set(self.optimised_parameters)
        if any(
            parameter.grad is not None and parameter not in optimised
            for parameter in collect_method_parameters(self.method)
        ):
            raise UserError(
                f"{type(self.method).__name__} has a parameter that was created after __init__, so "
                "the optimiser cannot train it. Create it there; nn.LazyLinear infers its width."
            )

    def _prepare_fine_tuning(self, head: nn.ModuleList, is_timm: bool) -> None:
        if is_timm or isinstance(self.network, Timm):  # which takes its images channels last
            self.network.to(memory_format=torch.channels_last)
            if self.engine.precision == "bfloat16":
                unfuse_attention(self.network)
        if head:
            with self.engine.autocast():
                initialise_head(self.network, list(head), self.data, is_timm)

    def _build_generator(self, variation: Variation) -> Generator:
        variation.to(self.engine.device).freeze(self.engine.dtype)
        with torch.no_grad(), self.engine.autocast():
            codes = CodeCache(
                variation, self.data, enabled=self.data.is_constant and not self.augmentations
            )
        decode: Callable[..., Tensor] = variation.optimise_for_engine(self.engine).decode
        if variation.compiles:
            decode = self.engine.compile_function(decode, self.batch_size)
        decode = self.passes.wrap_function("generator", decode)
        return Generator(variation.z_size, codes, variation.draw, decode)


def _build_parameter_groups(
    network: nn.Module, head: nn.Module | None, backbone_rate: float | None
) -> list[dict[str, Any]]:
    """Return the optimiser's parameter groups. `share` is a learning-rate multiplier."""
    new_parameters = [*head.parameters()] if head else []
    backbone = [
        parameter
        for parameter in network.parameters()
        if not any(parameter is new for new in new_parameters)
    ]
    groups = [(backbone, 1 if backbone_rate is None else backbone_rate), (new_parameters, 1)]
    return [
        {"params": parameters, "share": multiplier}
        for parameters, multiplier in groups
        if parameters
    ]
