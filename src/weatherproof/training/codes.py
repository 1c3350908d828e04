"""A cache of each training image's code, with bounded memory use."""

import os
import tempfile
import weakref
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from weatherproof.data.tensors import DeviceImages
from weatherproof.methods.base import Batch
from weatherproof.variation.base import Variation

MAX_MEMORY_BYTES = 2**30
MAX_GPU_BYTES = 4 * 2**30
MAX_DISK_BYTES = 16 * 2**30
CHUNK_SIZE = 64


class CodeCache:
    """Caches codes in memory, or else in a temporary file. Above both limits, it re-encodes."""

    def __init__(self, variation: Variation, images: DeviceImages, enabled: bool = True) -> None:
        """Disable the cache for augmented images, which differ in every epoch."""
        self.get_codes: Callable[[Batch], Tensor] = lambda batch: variation.encode(batch.images)
        self.sample_code = variation.encode(images[:1])[0]
        required_bytes = len(images) * self.sample_code.nbytes
        chunks = (
            variation.encode(images[i : i + CHUNK_SIZE]) for i in range(0, len(images), CHUNK_SIZE)
        )
        if type(variation).encode is Variation.encode or not enabled:
            return
        if required_bytes <= (MAX_MEMORY_BYTES if self.sample_code.is_cpu else MAX_GPU_BYTES):
            self._cache_in_memory(chunks, len(images))
        elif required_bytes <= MAX_DISK_BYTES and self.sample_code.is_cpu:
            self._cache_on_disk(chunks)

    def __call__(self, batch: Batch) -> Tensor:
        return self.get_codes(batch)

    def _cache_in_memory(self, chunks: Iterator[Tensor], image_count: int) -> None:
        codes = self.sample_code.new_empty(image_count, *self.sample_code.shape)
        for rows, chunk in zip(codes.split(CHUNK_SIZE), chunks, strict=True):
            rows.copy_(chunk)
        self.get_codes = lambda batch: codes.index_select(0, batch.indices)

    def _cache_on_disk(self, chunks: Iterator[Tensor]) -> None:
        file = tempfile.TemporaryFile()  # noqa: SIM115 - closed with this object
        weakref.finalize(self, file.close)
        for chunk in chunks:
            file.write(chunk.contiguous().view(torch.uint8).numpy().tobytes())
        file.flush()
        sample_code = self.sample_code

        def read_codes(batch: Batch) -> Tensor:
            codes = sample_code.new_empty(len(batch.indices), *sample_code.shape)
            rows = codes.view(torch.uint8).numpy()
            for row, index in zip(rows, batch.indices.tolist(), strict=True):
                os.preadv(file.fileno(), [row], index * sample_code.nbytes)
            return codes

        self.get_codes = read_codes
