"""The paper's variation model: a clean image's content, decoded in the corrupted domain's style."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from weatherproof.runtime.engine import Engine
from weatherproof.runtime.winograd import layers as winograd
from weatherproof.variation.base import Learner, Variation
from weatherproof.variation.munit.decoder import Decoder
from weatherproof.variation.munit.encoders import build_content_encoder, build_style_encoder
from weatherproof.variation.munit.objective import MunitLearner


class Autoencoder(nn.Module):
    def __init__(self, width: int, halvings: int, blocks: int, mlp_width: int, z_size: int) -> None:
        super().__init__()
        self.content = build_content_encoder(width, halvings, blocks)
        self.style = build_style_encoder(width, halvings, z_size)
        self.decoder = Decoder(width, halvings, blocks, mlp_width, z_size)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.kaiming_normal_(layer.weight)
                nn.init.zeros_(layer.bias)


class Munit(Variation):
    capturable = True

    def __init__(
        self, width: int, halvings: int, blocks: int, mlp_width: int, batch_size: int, rate: float
    ) -> None:
        super().__init__()
        self.learner_arguments = (width, batch_size, rate)
        self.clean = Autoencoder(width, halvings, blocks, mlp_width, self.z_size)
        # With independent initialisations, the two can converge to a code that inverts colours.
        self.corrupted = deepcopy(self.clean)

    def encode(self, images: Tensor) -> Tensor:
        content = self.clean.content(2 * images - 1)
        parts = [content, self.corrupted.decoder.run_first_layer(content)]
        return torch.stack([part.permute(0, 2, 3, 1) for part in parts], 1)

    def decode(self, code: Tensor, z: Tensor, noise: Tensor) -> Tensor:
        content, first_activations = code.permute(1, 0, 4, 2, 3)
        return (self.corrupted.decoder.run_styled_layers(content, first_activations, z) + 1) / 2

    def learner(self) -> Learner:
        return MunitLearner(nn.ModuleList([self.clean, self.corrupted]), *self.learner_arguments)

    def freeze(self, dtype: torch.dtype = torch.float32) -> None:
        super().freeze()
        self.corrupted.decoder.cache_folded_kernels()
        self.to(dtype)

    def optimise_for_engine(self, engine: Engine) -> Variation:
        if not winograd.supports_engine(engine):
            return self
        shared_tensors = {id(tensor): tensor for tensor in (*self.parameters(), *self.buffers())}
        optimised = deepcopy(self, shared_tensors)
        optimised.corrupted.decoder.convert_to_winograd()
        return optimised
