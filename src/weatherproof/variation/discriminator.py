"""The least-squares patch discriminator (Mao et al. 2017) that trains variation models."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from weatherproof.variation.convolution import Convolution


class Discriminator(nn.Module):
    """Scores patches of images in [-1, 1] at several scales: 1 for real, 0 for generated."""

    def __init__(self, width: int, scale_count: int, weight_std: float | None = None) -> None:
        super().__init__()
        self.critics = nn.ModuleList(_build_critic(width, weight_std) for _ in range(scale_count))

    def forward(self, images: Tensor) -> list[Tensor]:
        scores: list[Tensor] = []
        for critic in self.critics:
            if scores:
                images = F.avg_pool2d(images, 3, stride=2, padding=1, count_include_pad=False)
            scores.append(critic(images).float())
        return scores

    def compute_discriminator_loss(self, real: Tensor, generated: Tensor) -> Tensor:
        """Return the discriminator's loss on `real` and `generated` batches of equal size."""
        score_pairs = (scores.chunk(2) for scores in self(torch.cat([real, generated.detach()])))
        return torch.stack(
            [
                (real_scores - 1).square().mean() + generated_scores.square().mean()
                for real_scores, generated_scores in score_pairs
            ]
        ).sum()

    def compute_generator_loss(self, generated: Tensor) -> Tensor:
        """Return the generator's adversarial loss."""
        return torch.stack([(scores - 1).square().mean() for scores in self(generated)]).sum()


def standardise_images(real: Tensor, generated: Tensor) -> tuple[Tensor, ...]:
    """Standardise both batches by the statistics of `real`, which may have low contrast."""
    std, mean = torch.std_mean(real)
    return tuple(
        ((images - mean) / (2 * std + 0.02)).contiguous(memory_format=torch.channels_last)
        for images in (real, generated)
    )


def step_optimiser(optimiser: torch.optim.Optimizer, loss: Tensor) -> None:
    """Minimise `loss` by one step, computing gradients only for the parameters of `optimiser`."""
    optimiser.zero_grad()
    with torch.autocast(loss.device.type, enabled=False):
        loss.backward(
            inputs=[parameter for group in optimiser.param_groups for parameter in group["params"]]
        )
        optimiser.step()
    # Autocast would otherwise reuse its cached casts of the weights from before the step.
    torch.clear_autocast_cache()


def _build_critic(width: int, weight_std: float | None) -> nn.Sequential:
    widths = [3, width, 2 * width, 4 * width]
    critic = nn.Sequential()
    for in_channels, out_channels in pairwise(widths):
        critic.extend(
            [Convolution(in_channels, out_channels, 4, 2, weight_std=weight_std), nn.LeakyReLU(0.2)]
        )
    return critic.append(Convolution(widths[-1], 1, 1, weight_std=weight_std))
