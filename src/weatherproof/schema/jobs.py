"""The settings of each kind of job: all that determines its result, and nothing else."""

from typing import Any, Literal

from pydantic import field_serializer

from weatherproof.schema.conditions import Condition
from weatherproof.schema.fields import OmitIfNone, Section
from weatherproof.schema.framing import Framing
from weatherproof.schema.settings import Precision, Recipe
from weatherproof.schema.spec import Spec

PRIORS = (0, 1, 4, 16, 64, 256, 1024)  # the values of N that `auto` tries
ADAPTED_PIXELS = 2**24  # images that are adapted together are in memory together


class SplitSettings(Section):
    validation: float  # the fraction of the training images that is held out


class OverlapSettings(SplitSettings):
    drops: bool  # duplicates are excluded from the scores


class VariationSettings(SplitSettings):
    variation: Spec
    iterations: int
    seed: int
    precision: Precision


class RunSettings(SplitSettings):
    classifier: Spec
    method: Spec
    training: Recipe
    sets_train_mode: OmitIfNone[bool] = None  # for a network that arrives in eval mode
    # Set only for the runs that release 0.2 trained wrongly, so that others keep their addresses.
    fits_complex_head: OmitIfNone[bool] = None  # a timm head that is not one linear layer
    trains_method: OmitIfNone[bool] = None  # a user's method with parameters of its own
    seed: int
    precision: Precision


class PretrainedSettings(Section):
    classifier: Spec
    framing: Framing
    weights: str | None  # the hash of the hub's file, or the path of the user's

    @field_serializer("framing")
    def _serialise_framing(self, framing: Framing) -> tuple[Any, ...]:
        """Omit the fields after `pad` while they are None, as `OmitIfNone` would."""
        return tuple(framing if any(framing[4:]) else framing[:4])


class FeatureSettings(Section):
    condition: Condition
    seed: OmitIfNone[int] = None  # for sampling the input `variation`, which corrupts the images


class ProbeSettings(SplitSettings):
    classifier: Spec
    method: Spec


class Stream(Section):
    """The batches in which an adapter receives some conditions, and when it is reset."""

    batch_size: int | None  # n in Schneider et al. 2020; None is the whole set
    shuffle: bool = True  # False sorts by class, which biases batch statistics
    # None resets before each condition. Else they follow one another, or are shuffled together.
    across: OmitIfNone[Literal["continual", "mixed"]] = None


class PriorSettings(SplitSettings):
    batch_size: int | None
    images: OmitIfNone[int] = None  # the maximum number used from each set
    seed: OmitIfNone[int] = None  # None is the model's own
    precision: OmitIfNone[Precision] = None  # None is float32, with the network as it was trained
    class_subset: OmitIfNone[bool] = None  # keep only the logits of the dataset's classes


class AdapterSettings(PriorSettings):
    adaptation: Spec


class PredictionSettings(SplitSettings):
    split: str
    severities: list[int]  # of the input `sets`
    adaptation: Spec | None
    stream: OmitIfNone[Stream] = None
    seed: OmitIfNone[int] = None
    precision: OmitIfNone[Precision] = None
    class_subset: OmitIfNone[bool] = None

    @property
    def keys(self) -> list[str]:
        """The storage key of each set: its severity or, in a stream across sets, its index."""
        across = self.stream and self.stream.across
        return [
            str(index if across else severity) for index, severity in enumerate(self.severities)
        ]


class DataSettings(Section):
    source: str  # `dataset.kind`, or `corrupt` for a synthetic corruption
    condition: Condition
    size: OmitIfNone[int] = None
    identity: OmitIfNone[str] = None
    unreal: OmitIfNone[bool] = None
    count: OmitIfNone[int] = None
    seed: OmitIfNone[int] = None
    crop: OmitIfNone[float] = None
    interpolation: OmitIfNone[str] = None
    subset: OmitIfNone[int] = None
    pad: OmitIfNone[bool] = None
    crop_mode: OmitIfNone[str] = None
    fill: OmitIfNone[tuple[int, int, int]] = None
    bit_depth: OmitIfNone[int] = None
    squash: OmitIfNone[bool] = None  # set if requested for square images
    test: OmitIfNone[float] = None  # the fraction that is split off as test images
    converted: OmitIfNone[bool] = None  # some images need a conversion that 0.1 lacked
    colour_managed: OmitIfNone[bool] = None  # some have an ICC profile, which 0.2 ignored
    paired: OmitIfNone[bool] = None  # see `ImageSet.paired`
    unique_names: OmitIfNone[bool] = None  # repeated names are qualified; 0.2 split them wrongly

    @property
    def framing(self) -> Framing:
        assert self.size is not None
        return Framing(*(getattr(self, name) for name in Framing._fields))
