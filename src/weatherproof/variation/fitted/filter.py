"""A learned linear filter with several modes, for corruptions that no chain describes."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from weatherproof.variation.fitted.base import Fitted
from weatherproof.variation.fitted.context import FitContext
from weatherproof.variation.fitted.signals import convolve_by_fft, rotate_noise
from weatherproof.variation.overlay import KNOTS, quantise_images, recolour_images

MODE_COUNT = 4
KERNEL_SIZE = 15
SIGNED_KERNEL_SIZE = 5
GAIN_MAP_SIZE = 8  # cells per side
STEPS = 200
IDENTITY_LOGIT = 5  # of a kernel's centre, at which its other taps vanish


class Modes(nn.Module):
    """A value that all modes share, plus an offset for each mode."""

    def __init__(self, scale: float, *shape: int) -> None:
        super().__init__()
        self.scale = scale  # a learning-rate multiplier, since Adam normalises its steps
        self.shared = nn.Parameter(torch.zeros(shape))
        self.own = nn.Parameter(0.02 * torch.randn(MODE_COUNT, *shape))

    def forward(self) -> Tensor:
        return self.scale * (self.shared + self.own / 2)


class Filter(Fitted):
    """A mode is a kernel for each channel and each pixel of a 2x2 block, a colour mix, a tone
    curve, a gain map and noise. z blends the modes, and its last component rotates the noise."""

    z_size = MODE_COUNT + 1
    noise_channels = 3

    def __init__(self, effort: float) -> None:
        super().__init__(effort)
        shapes = [(1, 1), (3, 1), (1, 4)]
        self.logits = nn.ModuleList(Modes(4, *shape, KERNEL_SIZE, KERNEL_SIZE) for shape in shapes)
        self.signed = Modes(0.3, 1, 1, SIGNED_KERNEL_SIZE, SIGNED_KERNEL_SIZE)
        self.mix, self.bends = Modes(0.3, 3, 4), Modes(1, len(KNOTS))
        self.exposure, self.gains = Modes(1, 1, 1, 1), Modes(0.5, 1, GAIN_MAP_SIZE, GAIN_MAP_SIZE)
        self.grain = Modes(0.2, 4, 1, 1)

    @property
    def expected_batch_count(self) -> float:
        return self.effort * STEPS

    @property
    def description(self) -> str:
        return "passed through a free filter" if self.mix.own.any() else "left as it is"

    def build_kernels(self) -> Tensor:
        """Return (modes, channels, 4, TAPS, TAPS) weights that sum to 1, at first the identity."""
        common, by_channel, by_pixel = (part() for part in self.logits)
        logits = common + by_channel + by_pixel
        centre = F.pad(logits.new_ones(1, 1), [KERNEL_SIZE // 2] * 4)
        positive = (logits + 8 * centre).flatten(3).softmax(3).view_as(logits)
        signed = F.pad(self.signed(), [(KERNEL_SIZE - SIGNED_KERNEL_SIZE) // 2] * 4)
        return positive + signed - centre * signed.sum((3, 4), keepdim=True)

    def decode(self, code: Tensor, z: Tensor, noise: Tensor) -> Tensor:
        with torch.autocast(code.device.type, enabled=False):
            return self._apply_filter(code, z, noise)

    def _apply_filter(self, code: Tensor, z: Tensor, noise: Tensor) -> Tensor:
        def blend_modes(values: Tensor) -> Tensor:
            return torch.tensordot((6 * z[:, :MODE_COUNT]).softmax(1), values, 1)

        height, width = code.shape[2:]
        padded = F.pad(code, [0, width % 2, 0, height % 2], "replicate")
        phases = convolve_by_fft(padded[:, :, None], blend_modes(self.build_kernels()))
        phase_pixels = [phases[:, :, phase, phase // 2 :: 2, phase % 2 :: 2] for phase in range(4)]
        images = F.pixel_shuffle(torch.stack(phase_pixels, 2).flatten(1, 2), 2)[
            ..., :height, :width
        ]
        mix = blend_modes(self.mix()) + torch.eye(3, 4, device=z.device)
        images = recolour_images(images, mix, blend_modes(self.bends()))
        gains = blend_modes(self.gains() + self.exposure()).exp()
        images = images * F.interpolate(gains, (height, width), mode="bilinear")
        colour, grey, rows, columns = blend_modes(self.grain()).split(1, 1)
        noise = rotate_noise(noise, z[:, MODE_COUNT])
        bands = rows * noise[:, :1, :, :1] + columns * noise[:, 1:2, :1]
        return quantise_images(images + colour * noise + grey * noise[:, 2:].flip(3) + bands)

    def fit(self, context: FitContext) -> None:
        if context.has_only_label_shift:
            self._set_identity()
        else:
            context.minimise_distance(self, self.parameters(), self.effort * STEPS, 0.03)

    @torch.no_grad()
    def _set_identity(self) -> None:
        for parameter in self.parameters():
            parameter.zero_()
        self.get_parameter("logits.0.shared")[..., KERNEL_SIZE // 2, KERNEL_SIZE // 2] = (
            IDENTITY_LOGIT
        )
