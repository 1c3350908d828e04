"""The baseline: the published code's work, reimplemented.

It is float32 and eager. Each call of the variation model runs both encoders. Each ascent step
computes gradients for the weights of the classifier and the decoder as well as for z. AugMix
processes one image at a time.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.transforms import AugMix

from benchmarks.plain_networks import PlainAutoencoder, build_classifier, convert_to_torch_layers
from weatherproof.registry.variations import MunitSettings
from weatherproof.variation.discriminator import Discriminator
from weatherproof.variation.munit.model import Munit

SAMPLE_COUNT = STEP_COUNT = 10


def build_autoencoder() -> PlainAutoencoder:
    return PlainAutoencoder(Munit(**MunitSettings().model_dump(exclude={"iterations"})).clean)


class PlainTrainer:
    def __init__(self, device: str, batch_size: int = 64) -> None:
        self.images = torch.rand(batch_size, 3, 32, 32, device=device)
        self.labels = torch.randint(14, (batch_size,), device=device)
        self.network = build_classifier(14).to(device)
        self.optimiser = torch.optim.Adadelta(self.network.parameters())
        self.munit = build_autoencoder().to(device)
        self.augmix = AugMix(all_ops=False)

    def step(self, method: str) -> None:
        self.network.eval()
        counterpart = None if method == "vanilla" else self.generate_counterpart(method).detach()
        self.network.train()
        self.optimiser.zero_grad()
        loss = self.compute_loss(self.images)
        (loss if counterpart is None else loss + self.compute_loss(counterpart)).backward()
        self.optimiser.step()

    def generate_counterpart(self, method: str) -> Tensor:
        if method == "augmix":
            pixels = (255 * self.images).byte().cpu()
            return torch.stack([self.augmix(image) for image in pixels]).to(self.images) / 255
        if method == "at":
            shift = self.maximise_loss(
                lambda perturbation: self.images + perturbation, 0 * self.images, 0.01, 8 / 255
            )
            return (self.images + shift).clamp(0, 1)
        z = self.sample_z() * (method != "mat")
        if method in ("mrt", "mrat"):
            samples = [self.sample_z() for _ in range(SAMPLE_COUNT)]
            images = [self.generate(z).detach() for z in samples]
            worst_index = max(
                range(SAMPLE_COUNT), key=lambda i: self.compute_loss(images[i]).item()
            )
            if method == "mrt":
                return images[worst_index]
            z = samples[worst_index]
        return self.generate(z if method == "mda" else self.maximise_loss(self.generate, z, 0.1, 1))

    def maximise_loss(
        self, render: Callable[[Tensor], Tensor], point: Tensor, step_size: float, radius: float
    ) -> Tensor:
        for _ in range(STEP_COUNT):
            point = point.detach().requires_grad_()
            self.compute_loss(render(point)).backward()
            assert point.grad is not None
            point = (point + step_size * point.grad.sign()).clamp(-radius, radius)
        return point.detach()

    def generate(self, z: Tensor) -> Tensor:
        content, _ = self.munit.encode(2 * self.images - 1)
        return (self.munit.decode(content.detach(), z) + 1) / 2

    def sample_z(self) -> Tensor:
        return 2 * torch.rand(len(self.images), 8, device=self.images.device) - 1

    def compute_loss(self, images: Tensor) -> Tensor:
        return F.cross_entropy(self.network(images), self.labels)


class PlainMunitTrainer:
    """One update of the discriminators, then one of the autoencoders, each with its own passes."""

    def __init__(self, device: str) -> None:
        self.images = [2 * torch.rand(1, 3, 32, 32, device=device) - 1 for _ in range(2)]
        self.domains = [build_autoencoder().to(device) for _ in range(2)]
        self.discriminators = [
            convert_to_torch_layers(Discriminator(64, 3, 0.02)).to(device) for _ in range(2)
        ]
        self.optimisers = [
            torch.optim.Adam(nn.ModuleList(modules).parameters(), 1e-4, (0.5, 0.999), 1e-8, 1e-4)
            for modules in (self.discriminators, self.domains)
        ]

    def step(self) -> None:
        for optimiser, compute_loss in zip(
            self.optimisers,
            (self.compute_discriminator_loss, self.compute_generator_loss),
            strict=True,
        ):
            optimiser.zero_grad()
            codes = [
                autoencoder.encode(images)
                for autoencoder, images in zip(self.domains, self.images, strict=True)
            ]
            (compute_loss(0, codes) + compute_loss(1, codes)).backward()
            optimiser.step()

    def compute_discriminator_loss(
        self, domain_index: int, codes: list[tuple[Tensor, Tensor]]
    ) -> Tensor:
        translated = self.domains[domain_index].decode(
            codes[1 - domain_index][0], torch.randn_like(codes[domain_index][1])
        )
        return self.discriminators[domain_index].compute_discriminator_loss(
            self.images[domain_index], translated
        )

    def compute_generator_loss(
        self, domain_index: int, codes: list[tuple[Tensor, Tensor]]
    ) -> Tensor:
        autoencoder = self.domains[domain_index]
        other_content = codes[1 - domain_index][0]
        random_style = torch.randn_like(codes[domain_index][1])
        translated = autoencoder.decode(other_content, random_style)
        content, style = autoencoder.encode(translated)
        return (
            10 * F.l1_loss(autoencoder.decode(*codes[domain_index]), self.images[domain_index])
            + F.l1_loss(content, other_content)
            + F.l1_loss(style, random_style)
            + self.discriminators[domain_index].compute_generator_loss(translated)
        )
