"""The sections of the config that the library reads. config.yaml explains them."""

from typing import Annotated, Literal

from pydantic import Field

from weatherproof.schema.fields import (
    Auto,
    Count,
    Items,
    Name,
    NormalisedName,
    Nullable,
    OmitIfNone,
    Positive,
    Real,
    Section,
    UnitFraction,
    make_choice_validator,
)

AUGMENTATIONS = ("crop", "colour", "rotate", "flip")

Precision = Annotated[Literal["auto", "bfloat16", "float32"], NormalisedName]


class Recipe(Section):
    """The hyperparameters for training one classifier."""

    epochs: Count = 100
    batch_size: Annotated[Count, Field(ge=2)] = 64
    optimiser: Annotated[Literal["adadelta", "adamw", "sgd"], NormalisedName] = "adadelta"
    rate: Nullable[Positive] = None
    weight_decay: Annotated[Real, Field(ge=0)] = 0
    schedule: Annotated[Literal["constant", "one-cycle"], NormalisedName] = "constant"
    label_smoothing: UnitFraction = 0
    augment: OmitIfNone[list[str]] = None
    backbone_rate: OmitIfNone[float] = None


FINE_TUNING = Recipe(
    epochs=3,
    batch_size=32,
    optimiser="adamw",
    rate=1e-3,
    weight_decay=0.05,
    schedule="one-cycle",
    augment=["colour", "crop"],
    backbone_rate=0.03,
)


class RequestedRecipe(Section):
    """`auto` is the recipe of "From Snow to Rain" or, for a pretrained network, FINE_TUNING."""

    epochs: Count | Auto = "auto"
    batch_size: Annotated[Count, Field(ge=2)] | Auto = "auto"
    optimiser: Annotated[Literal["auto", "adadelta", "adamw", "sgd"], NormalisedName] = "auto"
    rate: Nullable[Positive] = None
    weight_decay: Annotated[Real, Field(ge=0)] | Auto = "auto"
    schedule: Annotated[Literal["auto", "constant", "one-cycle"], NormalisedName] = "auto"
    label_smoothing: UnitFraction = 0
    augment: Items[Annotated[Name, make_choice_validator(["auto", "none", *AUGMENTATIONS])]] = [
        "auto"
    ]
    backbone_rate: Annotated[Real, Field(ge=0)] | Auto = "auto"

    def resolve(self, fine_tunes: bool) -> Recipe:
        """Return the recipe with each `auto` replaced by its default."""
        defaults = FINE_TUNING if fine_tunes else Recipe()
        names = {*self.augment, *(defaults.augment or [] if "auto" in self.augment else [])}
        if self.optimiser not in ("auto", defaults.optimiser):
            defaults = defaults.model_copy(update={"rate": None})
        values = defaults.model_dump() | {
            key: value
            for key in RequestedRecipe.model_fields
            if (value := getattr(self, key)) not in ("auto", None)
        }
        values["augment"] = sorted(names & {*AUGMENTATIONS}) or None
        if not fine_tunes:
            values["backbone_rate"] = None
        return Recipe(**values)


class Compute(Section):
    device: Annotated[Literal["auto", "cpu", "cuda"], NormalisedName] = "auto"
    precision: Precision = "auto"
    compile: bool | Auto = "auto"
    cuda_graphs: bool = True
    threads: Count | Auto = "auto"
    checkpoint_minutes: Positive = 3
    max_minutes: Count = 720
