"""Conditions: a split, with an optional corruption type and severity."""

from typing import NamedTuple

# In the order of CURE-TSR's challenge numbers, 01 to 12.
CURE_TSR = (
    "decolorization",
    "lens-blur",
    "codec-error",
    "darkening",
    "dirty-lens",
    "exposure",
    "gaussian-blur",
    "noise",
    "rain",
    "shadow",
    "snow",
    "haze",
)
# ImageNet-C's 15 test corruptions in the published order, then its 4 holdouts.
IMAGENET_C = (
    *("gaussian-noise", "shot-noise", "impulse-noise"),
    *("defocus-blur", "glass-blur", "motion-blur", "zoom-blur"),
    *("snow", "frost", "fog", "brightness"),
    *("contrast", "elastic-transform", "pixelate", "jpeg-compression"),
    *("speckle-noise", "gaussian-blur", "spatter", "saturate"),
)
SYNTHETIC_CORRUPTIONS = tuple(dict.fromkeys([*CURE_TSR, *IMAGENET_C]))
SPLITS = ("train", "validation", "test")
SEVERITIES = (1, 2, 3, 4, 5)
SITE = 6  # internal severity value of a site (a target domain), which has no severity


class Condition(NamedTuple):
    """One split, `train`, `validation` or `test`: clean, at a site, or under a corruption."""

    split: str
    corruption: str = ""
    severity: int = 0

    @property
    def can_be_published(self) -> bool:
        """Published datasets have neither sites nor a validation split."""
        return self.split != "validation" and self.severity != SITE

    def __str__(self) -> str:
        if self.severity == SITE:
            return f"{self.split}-{self.corruption}"
        return f"{self.split}-{self.corruption}-{self.severity}" if self.severity else self.split


TRAIN, VALIDATION, TEST = map(Condition, SPLITS)  # the clean images
