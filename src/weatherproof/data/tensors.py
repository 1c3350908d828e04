"""Image sets as tensors on a device."""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from weatherproof.data.image_set import ImageSet
from weatherproof.data.pixels import LazyImages, Pixels, is_constant

MAX_RESIDENT_CPU_BYTES = 2**28
MAX_RESIDENT_GPU_BYTES = 2**31  # size limits of a device-resident set


def convert_to_unit_range(pixels: Tensor) -> Tensor:
    """Convert (batch, height, width, 3) uint8 to (batch, 3, height, width) float in [0, 1].

    Float pixels, which come from a user's dataset, keep their values.
    """
    images = pixels.permute(0, 3, 1, 2)
    if images.is_floating_point():  # a copy, so that it never aliases a dataset or a read buffer
        return images.clone(memory_format=torch.contiguous_format)
    return images.contiguous() / 255


def convert_to_tensor(images: Pixels, device: str | torch.device = "cpu") -> Tensor:
    return convert_to_unit_range(torch.from_numpy(images[:]).to(device))


class DeviceImages:
    """Indexing returns a (batch, 3, height, width) tensor in [0, 1]. A small set stays on the
    device. A large one, or one with a random transform, is read for each batch."""

    def __init__(self, images: ImageSet, device: str) -> None:
        self.labels, self.stored = torch.from_numpy(images.labels).to(device), images.images
        self.class_count = len(images.classes)
        max_bytes = MAX_RESIDENT_CPU_BYTES if device == "cpu" else MAX_RESIDENT_GPU_BYTES
        self.is_constant = is_constant(self.stored)
        byte_count = math.prod(self.stored.shape) * self.stored.dtype.itemsize
        self.is_resident = self.is_constant and byte_count <= max_bytes
        if self.is_resident:
            self.pixels = torch.from_numpy(self.stored[:]).to(device)
            self.stored = self.stored[:0]

    @property
    def needs_decoding(self) -> bool:
        """Whether each batch is decoded or transformed when it is read."""
        return isinstance(self.stored, LazyImages) and self.stored.decodes

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, indices: Tensor | slice) -> Tensor:
        if self.is_resident:
            return convert_to_unit_range(self.pixels[indices])
        rows = indices if isinstance(indices, slice) else indices.cpu().numpy()
        return convert_to_tensor(self.stored[rows], self.labels.device)

    def sample(self, count: int) -> Tensor:
        return self[torch.randint(len(self), (count,), device=self.labels.device)]


def hash_images(images: Tensor) -> Tensor:
    """Return a (batch,) int64 digest of the exact values of float32 `images`, on their device."""
    bits = images.flatten(1).view(torch.int32)
    return (bits * _get_hash_multipliers(bits.shape[1], bits.device)).sum(1)


@lru_cache(1)
def _get_hash_multipliers(count: int, device: torch.device) -> Tensor:
    """Random odd integers. The products and their sum wrap around at 64 bits."""
    return torch.from_numpy(np.random.PCG64(0).random_raw(count).view(np.int64) | 1).to(device)
