"""The operations that a chain selects from, with their descriptions and parameter ranges."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from weatherproof.variation.fitted import operations as op
from weatherproof.variation.fitted.jpeg import apply_jpeg


class Range(NamedTuple):
    """Maps a normalised setting in [0, 1] to a parameter's value."""

    low: float
    high: float
    starts: tuple[float, ...] = (0.5,)  # the settings that a search tries first
    log: bool = False
    length: bool = False  # its upper end is for 32 pixels, and grows with the image
    spread: float = 0.05  # how far z moves the setting, until that is fitted

    def compute_value(self, setting: Tensor, image_size: int) -> Tensor:
        high = self.high * (op.compute_length_scale(image_size) if self.length else 1)
        if self.log:
            return self.low * (high / self.low) ** setting
        return self.low + (high - self.low) * setting


class Operation(NamedTuple):
    apply: Callable[..., Tensor]
    template: str  # of the description, with a placeholder for each parameter
    parameters: tuple[Range, ...]
    noise_channels: int = 0  # channels of noise
    is_discrete: bool = False  # its parameter has no gradient, so only its `starts` are tried


def _space_evenly(count: int) -> tuple[float, ...]:
    return tuple(step / (count - 1) for step in range(count))


WEAK_TO_STRONG = (0.25, 0.5, 0.75)
TWO_SIDED = (0.15, 0.35, 0.65, 0.85)
SLOPE = Range(0.5, 4, (0.3, 0.7))

# Weights files identify an operation by its index, so append only.
# fmt: off
OPERATIONS = [
    Operation(op.apply_gaussian_blur, "blurred by {} pixels",
              (Range(0.3, 5, WEAK_TO_STRONG, True, True),)),
    Operation(op.apply_defocus, "defocused to a radius of {} pixels",
              (Range(1, 10, WEAK_TO_STRONG, True, True),)),
    Operation(op.apply_motion_blur, "smeared over {} pixels at {} degrees",
              (Range(1.5, 20, (0.4, 0.7), True, True), Range(-90, 270, (0.25, 0.375, 0.5, 0.625)))),
    Operation(op.apply_trail, "given a trail of {} pixels at {} degrees",
              (Range(1, 12, (0.35, 0.7), True, True),
               Range(-135, 405, (1 / 4, 5 / 12, 7 / 12, 3 / 4)))),
    Operation(op.apply_zoom_blur, "smeared by a zoom of {}%", (Range(0, 60, WEAK_TO_STRONG),)),
    Operation(op.pixelate_images, "pixelated to {} of the width",
              (Range(1 / 8, 23 / 32, _space_evenly(20)),), is_discrete=True),
    Operation(op.resample_images, "resampled to {} of the width",
              (Range(1 / 8, 3 / 4, _space_evenly(6)),), is_discrete=True),
    Operation(apply_jpeg, "JPEG at quality {}",
              (Range(4, 70, _space_evenly(10), True),), is_discrete=True),
    Operation(op.warp_images, "warped by {} pixels, in ripples of {}",
              (Range(0.2, 4, WEAK_TO_STRONG, True, True),
               Range(0.2, 5, (0.1, 0.7), True, True)), 2),
    Operation(op.scatter_pixels, "pixels scattered by {}, and moved {} across and {} down",
              (Range(0.5, 5, WEAK_TO_STRONG, True, True), Range(-2, 2), Range(-2, 2)), 2),
    Operation(op.add_colour_noise, "colour noise of {}, growing with brightness to the power {}",
              (Range(0.005, 0.5, (0.3, 0.55, 0.75), True), Range(0, 1, (0.05, 0.5))), 3),
    Operation(op.add_grey_noise, "grey noise of {}, in grains of {} pixels",
              (Range(0.005, 0.4, WEAK_TO_STRONG, True), Range(0.2, 2, (0.1,), True)), 1),
    Operation(op.add_impulse_noise, "{}% of values stuck at black or white",
              (Range(0.3, 40, _space_evenly(16), True),), 3, is_discrete=True),
    Operation(op.adjust_exposure, "multiplied by {}, plus {}",
              (Range(0.1, 10, (0.2, 0.4, 0.6, 0.75), True), Range(-0.4, 0.6, (0.4, 0.7)))),
    Operation(op.adjust_gamma, "gamma {}", (Range(1 / 3, 3, TWO_SIDED, True),)),
    Operation(op.adjust_contrast, "contrast times {}",
              (Range(0.03, 3, (0.1, 0.35, 0.6, 0.9), True),)),
    Operation(op.adjust_brightness, "brightened by {}", (Range(0, 0.7, WEAK_TO_STRONG),)),
    Operation(op.adjust_saturation, "saturation times {}", (Range(0, 3, (0.03, 0.17, 0.6)),)),
    Operation(op.apply_colour_cast, "red times {} and blue times {}",
              (Range(0.4, 2.5, (0.35, 0.65), True),) * 2),
    Operation(op.add_fog, "fog of density {} and smoothness {}",
              (Range(0.1, 5, (0.35, 0.6, 0.8), True), SLOPE), 1),
    Operation(op.add_veil, "a veil of brightness {}, texture {} and smoothness {}, which lets {} "
              "through and is bluer by {}",
              (Range(0, 0.8, (0.2, 0.5), spread=0.1), Range(0.005, 0.3, (0.3, 0.65), True), SLOPE,
               Range(0.2, 1.2, (0.45, 0.75)), Range(-0.4, 0.4)), 1),
    Operation(op.add_streaks,
              "streaks of brightness {}, rarity {}, width {} and length {} at {} degrees",
              (Range(0, 2, (0.2, 0.45)), Range(0, 3), Range(0.3, 3, (0.35,), True, True),
               Range(1, 20, (0.2, 0.7), True, True), Range(-45, 225, spread=0.1)), 1),
    Operation(op.add_spots, "spots of opacity {}, rarity {}, size {} and brightness {}",
              (Range(0, 1, (0.7,)), Range(0, 3, (0.35,)), Range(0.5, 5, (0.25, 0.65), True, True),
               Range(0, 1, (0.1, 0.9))), 1),
    Operation(op.apply_tone_curve, "a tone curve through {}, {}, {}, {} and {}",
              tuple(Range(0, 1, starts, spread=0.02) for starts in
                    ((0, 1), (0.25, 0.75), (0.5,), (0.25, 0.75), (0, 1)))),
    Operation(op.rotate_hue, "hues turned by {} degrees",
              (Range(-240, 240, (1 / 4, 3 / 8, 7 / 16, 9 / 16, 5 / 8, 3 / 4, 7 / 8)),)),
    Operation(op.transform_view, "turned by {} degrees, scaled by {}, bulged by {}, and moved {}% "
              "across and {}% down",
              (Range(-60, 60, (0.3, 0.5, 0.7), spread=0.1), Range(0.5, 2, (0.35, 0.5, 0.65), True),
               Range(-0.5, 0.5), Range(-30, 30), Range(-30, 30))),
    Operation(op.dilate_images, "bright parts spread by {} pixels",
              (Range(-op.MAX_DILATION, op.MAX_DILATION, (0.1, 0.3, 0.7, 0.9)),)),
    Operation(op.denoise_images,
              "smoothed over {} pixels, but for edges of {} times the usual strength",
              (Range(0.5, 5, (0.3, 0.65), True, True), Range(0.2, 5, (0.4, 0.65), True))),
]
# fmt: on
MAX_PARAMETER_COUNT = max(len(operation.parameters) for operation in OPERATIONS)
