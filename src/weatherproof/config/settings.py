"""The config's settings, with their types and defaults. config.yaml explains them."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, create_model, field_serializer, field_validator

from weatherproof.data.settings import DatasetConfig
from weatherproof.layout import RESULTS
from weatherproof.models.architectures import suggest_timm_name
from weatherproof.registry import COMPONENTS, build_component, get_built_in_entries, get_entry
from weatherproof.registry.adaptations import BatchnormSettings
from weatherproof.registry.entries import (
    Adaptation,
    Classifier,
    Component,
    Dataset,
    Settings,
    TrainingMethod,
    VariationModel,
)
from weatherproof.schema.fields import (
    Arguments,
    Count,
    Items,
    JoinedSet,
    Name,
    NonEmptyItems,
    NormalisedName,
    Nullable,
    Section,
    Seed,
    Text,
    make_choice_validator,
)
from weatherproof.schema.settings import Compute, Recipe, RequestedRecipe
from weatherproof.schema.spec import Spec

if TYPE_CHECKING:
    from weatherproof.data.sources.source import Source


PAPER_METHODS = ("vanilla", "at", "augmix", "mda", "mrt", "mat", "mdat", "mrat")

StreamName = Annotated[Literal["reset", "continual", "mixed", "sorted"], NormalisedName]
MethodName = Annotated[
    Name, make_choice_validator(get_built_in_entries(TrainingMethod), custom=True)
]
ClassifierName = Annotated[
    Name, make_choice_validator(get_built_in_entries(Classifier), True, suggest_timm_name)
]
VariationName = Annotated[
    Name, make_choice_validator(get_built_in_entries(VariationModel), custom=True)
]
AdaptationName = Annotated[
    Name, make_choice_validator(["none", *get_built_in_entries(Adaptation)], custom=True)
]


class Training(RequestedRecipe):
    per_classifier: dict[str, RequestedRecipe] = {}

    @field_serializer("per_classifier")
    def _serialise_overrides(self, recipes: dict[str, RequestedRecipe]) -> dict[str, Any]:
        return {name: recipe.model_dump(exclude_unset=True) for name, recipe in recipes.items()}

    def resolve_recipe(self, classifier: str, fine_tunes: bool = False) -> Recipe:
        """Return the recipe for `classifier`, with its overrides applied and `auto` resolved."""
        overrides = self.model_dump()["per_classifier"].get(classifier, {})
        return self.model_copy(update=overrides).resolve(fine_tunes)


class Evaluation(Section):
    split: Annotated[Literal["test", "validation"], NormalisedName] = "test"
    severities: Nullable[NonEmptyItems[Annotated[Count, Field(le=5)]]] = None
    ece_bins: Count = 15
    transfer: bool = False
    temperature: bool = False
    adaptations: NonEmptyItems[AdaptationName] = ["none"]
    streams: NonEmptyItems[StreamName] = ["reset"]
    overlaps: Annotated[Literal["drop", "keep"], NormalisedName] = "drop"
    holdout_corruptions: Items[Name] = []
    logits: Annotated[Literal["all", "dataset"], NormalisedName] = "all"

    @property
    def adapted(self) -> list[str]:
        return [name for name in self.adaptations if name != "none"]


class Report(Section):
    style: Nullable[Text] = None


class Study(Section):
    study: Text = "paper"
    dataset: DatasetConfig = DatasetConfig()
    corruptions: NonEmptyItems[Name] = ["snow", "rain"]
    train_corruptions: Nullable[NonEmptyItems[JoinedSet]] = None
    train_severities: NonEmptyItems[Annotated[JoinedSet, make_choice_validator(list("12345"))]] = [
        "2",
        "5",
    ]
    seeds: NonEmptyItems[Seed] = [0, 1, 2, 3, 4]
    methods: NonEmptyItems[MethodName] = [*PAPER_METHODS]
    classifiers: NonEmptyItems[ClassifierName] = ["cnn"]
    variations: NonEmptyItems[VariationName] = ["munit"]
    variation_seeds: Annotated[Literal["shared", "per-seed"], NormalisedName] = "shared"
    custom: dict[str, Arguments] = {}
    reads: dict[str, Items[Text]] = {}
    weights: dict[str, Text] = {}
    sweep: dict[str, Any] = {}
    labels: dict[Text, Text] = {}
    training: Training = Training()
    evaluation: Evaluation = Evaluation()
    report: Report = Report()
    compute: Compute = Compute()

    @field_validator("study")
    @classmethod
    def _check_directory_name(cls, name: str) -> str:
        if not re.fullmatch(r"(?![.\s])[^/\\{}<>\n\t]+", name):
            raise ValueError("must be a directory name, without / \\ { } < > or a leading dot.")
        return name

    @property
    def directory(self) -> Path:
        return RESULTS / self.study

    @property
    def source(self) -> "Source":
        spec = self.make_spec(get_entry(Dataset, self.dataset.kind))
        source: Source = build_component(Dataset, spec, self.dataset)
        return source

    @property
    def method_entries(self) -> list[TrainingMethod]:
        return [get_entry(TrainingMethod, name) for name in self.methods]

    @property
    def training_data_kinds(self) -> set[str]:
        """The `trains_on` values of the methods."""
        return {method.trains_on for method in self.method_entries}

    @property
    def trains(self) -> bool:
        return self.training_data_kinds != {"nothing"}

    @property
    def has_training_split(self) -> bool:
        return self.trains or bool(self.validation_fraction)

    @property
    def validation_fraction(self) -> float:
        """The fraction of training images held out. It is 0 until planning resolves `auto`."""
        return 0.0 if self.dataset.validation == "auto" else float(self.dataset.validation)

    @property
    def settings_requiring_validation(self) -> list[str]:
        """The keys of the settings that require validation images."""
        requirements = {
            "evaluation.temperature": self.evaluation.temperature,
            "evaluation.split": self.evaluation.split == "validation",
            "batchnorm.prior": self.holdouts and self.holdout_split == "validation",
        }
        return [key for key, needed in requirements.items() if needed]

    @property
    def drops_overlaps(self) -> bool:
        """A published test set stays complete, so that its scores compare with published ones."""
        return self.evaluation.overlaps == "drop" and self.source.is_user_defined

    @property
    def holdouts(self) -> list[str]:
        """The holdout corruptions on which the prior N is selected, if it is `auto`."""
        is_auto = self.get_section(BatchnormSettings).prior == "auto"
        return self.evaluation.holdout_corruptions if is_auto else []

    @property
    def holdout_split(self) -> str:
        """The validation split or, failing that, the test split, as in Schneider et al. 2020."""
        trained = self.has_training_split and not self.source.benchmark_size
        return "validation" if trained else "test"

    def with_validation_fraction(self, fraction: float) -> Self:
        dataset = self.dataset.model_copy(update={"validation": fraction})
        return self.model_copy(update={"dataset": dataset})

    def is_pretrained(self, classifier: str) -> bool:
        return get_entry(Classifier, classifier).on_hub or classifier in self.weights

    def get_section[S: Settings](self, kind: type[S]) -> S:
        section: S = getattr(self, kind.get_section_key())
        return section

    def make_spec(self, entry: Component) -> Spec:
        """Return the name and constructor options of `entry`."""
        if entry.section is None:
            return Spec(name=entry.name, options=self.custom.get(entry.name, {}))
        return Spec(name=entry.name, options=entry.options(self.get_section(entry.section)))


if TYPE_CHECKING:
    Config = Study
else:  # each component adds its own section
    _sections = {
        entry.section.get_section_key(): (entry.section, entry.section())
        for entry in COMPONENTS
        if entry.section
    }
    Config = create_model("Config", __base__=Study, **_sections)
