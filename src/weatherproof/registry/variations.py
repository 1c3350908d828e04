"""The built-in variation models, with their settings and their defaults."""

from functools import partial
from typing import Annotated

from pydantic import Field

from weatherproof.registry.entries import Settings, VariationModel
from weatherproof.schema.fields import Count, Positive, Width


class MunitSettings(Settings):
    iterations: Count = 30000
    batch_size: Count = 1
    rate: Positive = 1e-4
    width: Width = 64
    halvings: Annotated[Count, Field(le=3)] = 2
    blocks: Annotated[Count, Field(le=256)] = 4
    mlp_width: Width = 256


class OverlaySettings(Settings):
    iterations: Count = 2000
    batch_size: Count = 32
    rate: Positive = 0.002
    width: Width = 16


class FittedSettings(Settings):
    effort: Annotated[Positive, Field(le=100)] = 1.0


class ChainSettings(FittedSettings):
    pass


class FilterSettings(FittedSettings):
    pass


class AutoSettings(FittedSettings):
    pass


_make_fitted = partial(
    VariationModel, pass_ms=0.1, image_mb=0.3, needs_reference=True, timing_proxy="filter"
)

# fmt: off
VARIATIONS = [
    VariationModel(name="munit", target="weatherproof.variation.munit.model:Munit",
                   section=MunitSettings, pass_ms=2.0, image_mb=3.5, resident_mb=1300,
                   passes=lambda batch: 60 + 50 * batch, learner_images=14,
                   size_constraints=lambda section: (32, 2**section.halvings)),
    VariationModel(name="overlay", target="weatherproof.variation.overlay:Overlay",
                   section=OverlaySettings, pass_ms=0.1, image_mb=0.3,
                   learner_images=4),
    _make_fitted(name="chain", target="weatherproof.variation.fitted.chain:Chain",
                 section=ChainSettings, passes=lambda _: 200_000),
    _make_fitted(name="filter", target="weatherproof.variation.fitted.filter:Filter",
                 section=FilterSettings, passes=lambda _: 150_000),
    _make_fitted(name="auto", target="weatherproof.variation.fitted.auto:Auto",
                 section=AutoSettings, passes=lambda _: 700_000),
    VariationModel(name="spectrum", target="weatherproof.variation.spectrum:Spectrum",
                   pass_ms=0.4, image_mb=0.4, passes=lambda _: 512, needs_reference=True),
]
# fmt: on
