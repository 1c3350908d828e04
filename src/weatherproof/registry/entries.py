"""The planner's metadata for each kind of component. This module does not import torch."""

import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

from weatherproof.errors import UserError
from weatherproof.schema.fields import Section
from weatherproof.schema.spec import Options


class Settings(Section):
    """A component's own section of the config. `MunitSettings` is the section `munit`."""

    @classmethod
    def get_section_key(cls) -> str:
        return cls.__name__.removesuffix("Settings").lower()


@dataclass(frozen=True, kw_only=True)
class Component:
    kind: ClassVar[str]

    name: str
    target: str  # package.module:Name
    section: type[Settings] | None = None
    options: Callable[[Any], Options] = dict  # selects constructor arguments from the section
    # the component timed instead, if this one's work depends on data
    timing_proxy: str | None = None

    @property
    def id(self) -> str:
        return f"{self.kind}/{self.name.partition('/')[0]}"

    def load(self) -> Any:
        """Import and return `target`. A user's module may be in the working directory."""
        if self.name == self.target and str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        try:
            return pkgutil.resolve_name(self.target)
        except (ImportError, AttributeError, SyntaxError, ValueError) as error:
            raise UserError(f"cannot load {self.name}: {error}") from error

    @classmethod
    def from_import_path(cls, name: str) -> Any:
        """Make the entry for a user's `package.module:Name`."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Dataset(Component):
    kind = "datasets"


@dataclass(frozen=True, kw_only=True)
class Network(Component):
    """Costs are for one 32x32 image, at the section's default width, on one core."""

    pass_ms: float
    image_mb: float  # the activations that training keeps


class Traits(NamedTuple):
    batch_norm: bool
    affine_norm: bool  # it has a normalisation layer with a trainable scale
    # a batch norm gets one value per channel from each image
    requires_multiple_samples: bool = False
    depends_on_batch: bool = False  # even unadapted
    arrives_in_eval: bool = False
    is_transformer: bool = False  # it has attention and no batch norm
    is_layer_norm_cnn: bool = False  # as ConvNeXt: layer norm, and no attention or other norm


@dataclass(frozen=True, kw_only=True)
class Classifier(Network):
    kind = "classifiers"

    traits: Traits | None  # None: read from the hub's metadata, or inspect an instance
    on_hub: bool = False  # if so, its costs are per 25 million parameters
    dense_mb: float = 0  # weights that grow with the image's area

    @classmethod
    def from_import_path(cls, name: str) -> "Classifier":
        return cls(name=name, target=name, traits=None, pass_ms=2, image_mb=2)


@dataclass(frozen=True, kw_only=True)
class VariationModel(Network):
    kind = "variations"

    passes: Callable[[int], int] = lambda batch: 8 * batch  # in one iteration of its training
    learner_images: float = 4  # its training keeps this many times `image_mb` for each image
    resident_mb: float = 0  # its weights and optimisers, or its codes while a classifier trains
    # Image size: minimum, divisor.
    size_constraints: Callable[[Any], tuple[int, int]] = lambda _: (1, 1)
    needs_reference: bool = False  # fitting requires a classifier trained on clean images

    @classmethod
    def from_import_path(cls, name: str) -> "VariationModel":
        return cls(name=name, target=name, pass_ms=2, image_mb=2, resident_mb=1100)


@dataclass(frozen=True, kw_only=True)
class TrainingMethod(Component):
    kind = "methods"

    label: str
    trains_on: Literal["nothing", "clean", "variation", "corrupted"]
    formula: str | None  # complexity per batch, as in Table 1 of "From Snow to Rain"
    unlabelled: bool = False  # it also trains on the corrupted images, without their labels
    batches: int = 2  # per training step: the clean batch and its counterpart
    search_passes: Callable[[Options], int] = lambda _: 0  # network passes to find a counterpart
    is_probe: bool = False  # it fits a linear head to frozen features; `target` is that function
    control: bool = False  # it uses labels that other methods lack, so is never recommended

    @property
    def reads_corrupted(self) -> bool:
        return self.trains_on == "corrupted" or self.unlabelled

    @classmethod
    def from_import_path(cls, name: str) -> "TrainingMethod":
        return cls.from_class(name, Component(name=name, target=name).load())

    @classmethod
    def from_class(cls, name: str, method_class: Any) -> "TrainingMethod":
        if not hasattr(method_class, "uses_variation"):
            raise UserError(f"{name} must be a subclass of weatherproof.Method.")
        unlabelled = method_class.uses_unlabelled
        trains_on: Any = (
            "variation" if method_class.uses_variation else "corrupted" if unlabelled else "clean"
        )
        return cls(
            name=name,
            target=name,
            label=name,
            trains_on=trains_on,
            unlabelled=unlabelled,
            formula=None,
        )


@dataclass(frozen=True, kw_only=True)
class Adaptation(Component):
    kind = "adaptations"

    needs: Literal["batch_norm", "affine_norm"] | None  # a trait of the network
    learns: bool  # it carries state from batch to batch, and takes gradients
    passes: float = 1  # through the network, for each image
    memory: float = 1  # if it learns, as a multiple of Tent's
    batch_size: Callable[[int], int | None] = lambda requested: requested  # None is the whole set
    shuffle: bool = True
    frozen: bool = False  # it adapts once, to training images, and yields a static network
    prepares: Callable[[Options], bool] = lambda _: False  # on clean images

    @classmethod
    def from_import_path(cls, name: str) -> "Adaptation":
        if not hasattr(Component(name=name, target=name).load(), "get_min_batch_size"):
            raise UserError(f"{name} must be a subclass of weatherproof.Adapter.")
        return cls(name=name, target=name, needs=None, learns=True, passes=3)
