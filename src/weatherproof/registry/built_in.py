"""Every built-in component, with its settings and their defaults.

A job's address covers only the options that its entry selects, so `search.samples` does not
affect MAT. The upper bounds also apply to untrusted weights files.
"""

from functools import partial
from typing import Annotated

from pydantic import Field

from weatherproof.registry.adaptations import ADAPTATIONS
from weatherproof.registry.entries import (
    Classifier,
    Component,
    Dataset,
    Settings,
    TrainingMethod,
    Traits,
)
from weatherproof.registry.variations import VARIATIONS
from weatherproof.schema.fields import (
    Count,
    Integer,
    Positive,
    Seed,
    Width,
)


class DrawnSettings(Settings):
    train: Annotated[Count, Field(ge=14)] = 2000
    test: Annotated[Count, Field(ge=14)] = 1000
    seed: Seed = 0


class CnnSettings(Settings):
    width: Width = 32
    hidden: Width = 128


class ResnetSettings(Settings):
    width: Width = 32


class SearchSettings(Settings):
    samples: Count = 10
    steps: Count = 10
    step_size: Positive = 0.1
    fast_step_size: Positive = 0.5
    radius: Positive = 1.0

    def get_ascent_options(self) -> dict[str, float]:
        return {"steps": self.steps, "step_size": self.step_size, "radius": self.radius}


class AtSettings(Settings):
    steps: Count = 10
    step_size: Positive = 0.01
    radius: Positive = 8 / 255


class MixupSettings(Settings):
    alpha: Positive = 0.2


class CutmixSettings(Settings):
    alpha: Positive = 1.0


class RandaugmentSettings(Settings):
    operations: Count = 2
    magnitude: Annotated[Integer, Field(ge=0, le=30)] = 9


class DannSettings(Settings):
    weight: Positive = 1.0
    hidden: Width = 1024


class CoralSettings(Settings):
    weight: Positive = 1.0


class AugmixSettings(Settings):
    severity: Annotated[Count, Field(le=10)] = 3
    width: Count = 3
    alpha: Positive = 1.0


_make_cnn = partial(Classifier, section=CnnSettings, dense_mb=70)
_make_augmentation = partial(TrainingMethod, formula="Θ(1)", trains_on="clean", batches=1)
_make_alignment = partial(TrainingMethod, formula="Θ(1)", trains_on="corrupted", unlabelled=True)
_make_search = partial(
    TrainingMethod,
    target="weatherproof.methods.model_based:Search",
    section=SearchSettings,
    trains_on="variation",
    search_passes=lambda options: options["samples"] + 2 * options.get("steps", 0),
)
_make_adapted_probe = partial(
    TrainingMethod,
    target="weatherproof.probes.adaptation:fit_adapted_probe",
    formula=None,
    is_probe=True,
    unlabelled=True,
)

# fmt: off
COMPONENTS: list[Component] = [
    Dataset(name="cure-tsr", target="weatherproof.data.sources.cure_tsr:CureTsr"),
    Dataset(name="folder", target="weatherproof.data.sources.folder:FolderSource"),
    Dataset(name="gtsrb", target="weatherproof.data.sources.gtsrb:Gtsrb"),
    Dataset(name="drawn", target="weatherproof.data.sources.synthetic:SyntheticSource",
            section=DrawnSettings),
    Dataset(name="imagenet-c", target="weatherproof.data.sources.imagenet_c:ImageNetC"),
    Dataset(name="cifar-10-c", target="weatherproof.data.sources.cifar_c:Cifar10C"),
    Dataset(name="cifar-100-c", target="weatherproof.data.sources.cifar_c:Cifar100C"),

    _make_cnn(name="cnn", target="weatherproof.models.cnn:Cnn",
              traits=Traits(False, False), pass_ms=0.15, image_mb=1.3),
    _make_cnn(name="cnn-bn", target="weatherproof.models.cnn:BatchNormCnn",
              traits=Traits(True, True, requires_multiple_samples=True), pass_ms=0.2, image_mb=1.9),
    Classifier(name="resnet", target="weatherproof.models.resnet:ResNet",
               section=ResnetSettings, traits=Traits(True, True), pass_ms=0.25, image_mb=1.2),
    Classifier(name="resnet-thumbnail", target="weatherproof.models.thumbnail:ThumbnailResNet",
               traits=Traits(True, True), pass_ms=0.08, image_mb=0.6),
    Classifier(name="timm/NAME", target="weatherproof.models.pretrained:Timm",
               traits=None, on_hub=True, pass_ms=0.5, image_mb=2),

    *VARIATIONS,

    TrainingMethod(name="vanilla", target="weatherproof.methods.vanilla:Vanilla",
                   label="Vanilla", formula="Θ(1)", trains_on="clean", batches=1),
    TrainingMethod(name="at", target="weatherproof.methods.adversarial:AdversarialTraining",
                   label="AT", formula="Θ(R)", trains_on="clean", section=AtSettings,
                   search_passes=lambda options: 2 * options["steps"]),
    TrainingMethod(name="augmix", target="weatherproof.methods.augmix:AugMix",
                   label="AugMix", formula="Θ(1)", trains_on="clean", section=AugmixSettings),
    TrainingMethod(name="augmix-jsd", target="weatherproof.methods.augmix:AugMixJsd", batches=3,
                   label="AugMix-JSD", formula="Θ(1)", trains_on="clean", section=AugmixSettings),
    _make_augmentation(name="mixup", target="weatherproof.methods.mixing:Mixup",
                       label="Mixup", section=MixupSettings),
    _make_augmentation(name="cutmix", target="weatherproof.methods.mixing:CutMix",
                       label="CutMix", section=CutmixSettings),
    _make_augmentation(name="randaugment", target="weatherproof.methods.randaugment:RandAugment",
                       label="RandAugment", section=RandaugmentSettings),
    _make_alignment(name="dann", target="weatherproof.methods.dann:Dann",
                    label="DANN", section=DannSettings),
    _make_alignment(name="coral", target="weatherproof.methods.coral:Coral",
                    label="Deep CORAL", section=CoralSettings),
    _make_search(name="mda", label="MDA", formula="Θ(1)",
                 options=lambda section: {"samples": 1, "radius": section.radius}),
    _make_search(name="mrt", label="MRT", formula="Θ(k)",
                 options=lambda section: {"samples": section.samples, "radius": section.radius}),
    _make_search(name="mat", label="MAT", formula="Θ(T)",
                 options=lambda section: {"samples": 0, **section.get_ascent_options()}),
    _make_search(name="mdat", label="MDAT", formula="Θ(T)",
                 options=lambda section: {"samples": 1, **section.get_ascent_options()}),
    _make_search(name="mrat", label="MRAT", formula="Θ(k+T)",
                 options=lambda section: {"samples": section.samples,
                                          **section.get_ascent_options()}),
    TrainingMethod(name="mat-fast", target="weatherproof.methods.mat_fast:MatFast",
                   label="MAT-fast", formula="Θ(1)", trains_on="variation", section=SearchSettings,
                   options=lambda search: {"step_size": search.fast_step_size,
                                           "radius": search.radius}),
    TrainingMethod(name="self-training", target="weatherproof.methods.self_training:SelfTraining",
                   label="Self-training", formula="Θ(1)", trains_on="corrupted", unlabelled=True,
                   timing_proxy="vanilla"),
    _make_search(name="mda-self-training", label="MDA+self-training", formula="Θ(1)",
                 target="weatherproof.methods.self_training:MdaSelfTraining",
                 unlabelled=True, batches=3, timing_proxy="mda",
                 options=lambda section: {"samples": 1, "radius": section.radius}),
    TrainingMethod(name="linear-probe", target="weatherproof.probes.linear:fit_linear_probe",
                   label="Linear probe", formula=None, trains_on="clean", is_probe=True),
    _make_adapted_probe(name="adapted-probe", label="Adapted probe", trains_on="corrupted"),
    _make_adapted_probe(name="mda-adapted-probe", label="MDA+adapted probe", trains_on="variation"),
    TrainingMethod(name="oracle", target="weatherproof.methods.oracle:Oracle",
                   label="Oracle", formula="Θ(1)", trains_on="corrupted", control=True),
    TrainingMethod(name="pretrained", target="weatherproof.models.pretrained:load_from_hub",
                   label="Pretrained", formula=None, trains_on="nothing"),

    *ADAPTATIONS,
]
# fmt: on
