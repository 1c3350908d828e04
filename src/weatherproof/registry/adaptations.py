"""The built-in test-time adaptation methods, with their settings and their defaults."""

from functools import partial
from typing import Annotated, Literal

from pydantic import Field

from weatherproof.registry.entries import Adaptation, Settings
from weatherproof.schema.fields import Auto, Count, Items, NormalisedName, Nullable, Positive, Real

PositiveFraction = Annotated[Positive, Field(le=1)]


class BatchnormSettings(Settings):
    batch_size: Count | Auto = "auto"
    prior: Annotated[Real, Field(ge=0)] | Auto = 16.0
    curve: Items[Count] = []


class TentSettings(Settings):
    batch_size: Count | Auto = "auto"
    optimiser: Annotated[Literal["auto", "sgd", "adam"], NormalisedName] = "auto"
    rate: Nullable[Positive] = None


class EataSettings(TentSettings):
    beta: Nullable[Annotated[Real, Field(ge=0)]] = None
    similarity: Nullable[Positive] = None


class SarSettings(TentSettings):
    rho: Positive = 0.05
    collapse: Nullable[Annotated[Real, Field(ge=0)]] = None


class RoidSettings(TentSettings):
    pass


class CmfSettings(TentSettings):
    pass


class ZeroSiamSettings(Settings):
    batch_size: Count | Auto = "auto"
    rate: Nullable[Positive] = None
    projection_rate: Nullable[Positive] = None


class SpaSettings(ZeroSiamSettings):
    mask_probability: Nullable[PositiveFraction] = None
    noise_fraction: Nullable[PositiveFraction] = None


class NeoSettings(Settings):
    batch_size: Count | Auto = "auto"
    momentum: Nullable[PositiveFraction] = None


class LameSettings(Settings):
    batch_size: Count | Auto = "auto"
    neighbours: Annotated[Count, Field(ge=2)] = 5


_make_gradient_adaptation = partial(Adaptation, needs="affine_norm", learns=True)
_make_batchnorm = partial(
    Adaptation,
    target="weatherproof.adaptation.batchnorm:BatchNorm",
    section=BatchnormSettings,
    options=lambda section: {"prior": section.prior, "batch_size": section.batch_size},
    needs="batch_norm",
    learns=False,
)

# fmt: off
ADAPTATIONS = [
    _make_batchnorm(name="batchnorm"),
    _make_batchnorm(name="batchnorm-single", batch_size=lambda _: 1),
    _make_batchnorm(name="batchnorm-full", batch_size=lambda _: None, passes=2),
    _make_batchnorm(name="batchnorm-sorted", shuffle=False),
    _make_batchnorm(name="batchnorm-site", target="weatherproof.adaptation.site:SiteStatistics",
                    options=lambda norm: {"prior": 16.0 if norm.prior == "auto" else norm.prior},
                    frozen=True),
    _make_gradient_adaptation(name="tent", target="weatherproof.adaptation.tent:Tent",
                              section=TentSettings, passes=2.5),
    _make_gradient_adaptation(name="eata", target="weatherproof.adaptation.eata:Eata",
                              section=EataSettings, passes=2.5,
                              prepares=lambda options: options["beta"] != 0),
    _make_gradient_adaptation(name="sar", target="weatherproof.adaptation.sar:Sar",
                              section=SarSettings, passes=5),
    _make_gradient_adaptation(name="roid", target="weatherproof.adaptation.roid:Roid",
                              section=RoidSettings, passes=4, memory=1.35),
    _make_gradient_adaptation(name="cmf", target="weatherproof.adaptation.cmf:Cmf",
                              section=CmfSettings, passes=4, memory=1.35),
    _make_gradient_adaptation(name="zerosiam", target="weatherproof.adaptation.zerosiam:ZeroSiam",
                              section=ZeroSiamSettings, passes=2.5),
    _make_gradient_adaptation(name="spa", target="weatherproof.adaptation.spa:Spa",
                              section=SpaSettings, passes=6, memory=1.35),
    Adaptation(name="neo", target="weatherproof.adaptation.neo:Neo", section=NeoSettings,
               needs=None, learns=True, memory=0.4),
    Adaptation(name="lame", target="weatherproof.adaptation.lame:Lame", section=LameSettings,
               needs=None, learns=False),
]
# fmt: on
