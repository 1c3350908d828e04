"""MUNIT's decoder, split so that a search over z does not repeat the layer before AdaIN."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from weatherproof.runtime.winograd.layers import FrozenConvolution, supports_weights
from weatherproof.variation.convolution import Convolution, apply_convolution
from weatherproof.variation.munit.norms import normalise_features


def fold_kernel(kernel: Tensor) -> Tensor:
    """Turn a 5x5 kernel that follows nearest 2x upsampling into four 3x3 kernels that precede it.

    Neighbouring taps read copies of one pixel, so they add up: 9 products do the work of 25. The
    four kernels, one for each position in a 2x2 cell, are stacked along the output channels.
    """

    def merge_taps(taps: Tensor, dim: int) -> list[Tensor]:
        a, b, c, d, e = taps.unbind(dim)
        return [torch.stack([a + b, c + d, e], dim), torch.stack([a, b + c, d + e], dim)]

    return torch.cat([cell for rows in merge_taps(kernel, 1) for cell in merge_taps(rows, 2)])


def interleave_cells(cells: Tensor) -> Tensor:
    """Pixel-shuffle (batch, 4 * channels, h, w) to (batch, channels, 2h, 2w), channels last."""
    batch_size, _, height, width = cells.shape
    grid = cells.permute(0, 2, 3, 1).reshape(batch_size, height, width, 2, 2, -1).transpose(2, 3)
    return grid.reshape(batch_size, 2 * height, 2 * width, -1).permute(0, 3, 1, 2)


def convolve_to_rgb(features: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve to three channels, which in one `conv2d` would underuse the SIMD lanes.

    Each row of the kernel gets output channels of its own; a second convolution, all ones and
    zeros, shifts those rows into place and adds them up.
    """
    channel_count, size = kernel.shape[:2]
    row_kernels = kernel.flatten(0, 1)[:, None].permute(0, 3, 1, 2)
    rows = F.conv2d(features, row_kernels, padding=(0, size // 2))
    sum_kernel = torch.eye(channel_count * size, dtype=kernel.dtype, device=kernel.device)
    sum_kernel = sum_kernel.view(channel_count, size, 1, -1).permute(0, 3, 1, 2)
    return F.conv2d(rows, sum_kernel, bias, padding=(size // 2, 0)).float()


class UpsamplingBlock(nn.Module):
    """Nearest 2x upsampling, a 5x5 convolution, layer norm and ReLU."""

    folded: Tensor | None

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = Convolution(width, width // 2, 5)
        self.scale = nn.Parameter(torch.ones(width // 2))
        self.shift = nn.Parameter(torch.zeros(width // 2))
        self.register_buffer("folded", None, persistent=False)
        self.winograd_conv: FrozenConvolution | None = None

    def forward(self, features: Tensor) -> Tensor:
        assert self.conv.bias is not None
        if self.winograd_conv is not None:
            cells = self.winograd_conv(features)
        else:
            kernel = fold_kernel(self.conv.kernel) if self.folded is None else self.folded
            cells = apply_convolution(features, kernel, self.conv.bias.repeat(4))
        scale, shift = (
            parameter.repeat(4).view(-1, 1, 1) for parameter in (self.scale, self.shift)
        )
        return interleave_cells(normalise_features(cells, shift, scale, (1, 2, 3)).relu())


class Decoder(nn.Module):
    def __init__(self, width: int, halvings: int, blocks: int, mlp_width: int, z_size: int) -> None:
        super().__init__()
        content_width = width * 2**halvings
        self.convs = nn.ModuleList(
            Convolution(content_width, content_width, 3, bias=False) for _ in range(2 * blocks)
        )
        self.mlp = nn.Sequential(
            nn.Linear(z_size, mlp_width),
            nn.ReLU(),
            nn.Linear(mlp_width, mlp_width),
            nn.ReLU(),
            nn.Linear(mlp_width, len(self.convs) * 2 * content_width),
        )
        self.doublings = nn.Sequential(
            *(UpsamplingBlock(content_width // 2**i) for i in range(halvings))
        )
        self.paint = Convolution(width, 3, 7)

    def run_first_layer(self, content: Tensor) -> Tensor:
        """Return the normalised output of the first convolution, which is independent of z."""
        return normalise_features(self.convs[0](content))

    def run_styled_layers(self, content: Tensor, first_activations: Tensor, z: Tensor) -> Tensor:
        """Return images in [-1, 1] from `content`, its `first_activations` and z."""
        # AdaIN: z gives each instance norm a shift and a scale for every channel.
        styles = self.mlp(z).float().view(len(z), len(self.convs), 2, -1, 1, 1).movedim(0, 2)
        (shift, scale), *later_styles = styles
        features = content
        inner = (first_activations * scale + shift).to(first_activations.dtype)
        for index, (conv, style) in enumerate(zip(self.convs[1:], later_styles, strict=True), 1):
            if index % 2:
                features = features + normalise_features(conv(inner.relu()), *style)
            else:
                inner = normalise_features(conv(features), *style)
        return convolve_to_rgb(self.doublings(features), self.paint.kernel, self.paint.bias).tanh()

    def forward(self, content: Tensor, z: Tensor) -> Tensor:
        return self.run_styled_layers(content, self.run_first_layer(content), z)

    def cache_folded_kernels(self) -> None:
        """Cache the folded kernels. The weights must be frozen."""
        for stage in self.modules():
            if isinstance(stage, UpsamplingBlock):
                stage.folded = fold_kernel(stage.conv.kernel.detach())

    def convert_to_winograd(self) -> None:
        """Convert the styled layers' 3x3 convolutions, after `cache_folded_kernels`.

        They no longer train.
        """
        for index, conv in enumerate(self.convs[1:], 1):
            if supports_weights(weights := conv.get_parameter("kernel").permute(0, 3, 1, 2)):
                self.convs[index] = FrozenConvolution(weights)
        for stage in self.doublings:
            assert isinstance(stage, UpsamplingBlock)
            assert stage.folded is not None and stage.conv.bias is not None
            if supports_weights(weights := stage.folded.permute(0, 3, 1, 2)):
                stage.winograd_conv = FrozenConvolution(weights, stage.conv.bias.repeat(4))
