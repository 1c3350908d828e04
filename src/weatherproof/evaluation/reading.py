"""Prefetching of image batches, which overlaps reading with GPU computation."""

import math
import mmap
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from weatherproof.data.pixels import LazyImages, Pixels
from weatherproof.data.tensors import convert_to_tensor
from weatherproof.errors import UserError
from weatherproof.runtime.workers import MAX_WORKER_COUNT, choose_worker_count, make_loader


def prefetch_batches(images: Pixels, chunks: Sequence[np.ndarray], device: str) -> Iterator[Tensor]:
    """Yield a float (batch, 3, height, width) tensor on `device` for each index array."""
    arrays: Iterator[np.ndarray]
    if device == "cpu":  # its cores are busy with the network
        arrays = (images[rows] for rows in chunks)
    elif isinstance(images, LazyImages) and images.decodes and len(chunks) > 1:
        arrays = read_in_processes(images, chunks)
    else:
        arrays = read_in_threads(images, chunks)
    return (convert_to_tensor(array, device) for array in arrays)


def read_in_threads(images: Pixels, chunks: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    with ThreadPoolExecutor(MAX_WORKER_COUNT) as pool:
        futures = (pool.submit(images.__getitem__, rows) for rows in chunks)
        pending = deque(islice(futures, MAX_WORKER_COUNT))
        while pending:
            pending.extend(islice(futures, 1))
            yield pending.popleft().result()


def read_in_processes(images: LazyImages, chunks: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    """Use processes, since decoding small files holds the GIL, which delays kernel launches.
    Each yielded array is valid until the next is requested."""
    worker_count = min(choose_worker_count(), len(chunks))
    ring = _RingBuffer(images, chunks, worker_count + 1)
    loader = make_loader(ring, worker_count, prefetch_factor=1)
    for chunk_index, error_message in enumerate(loader):
        if error_message:
            raise UserError(error_message)
        yield ring.get_slot(chunk_index)


class _RingBuffer(Dataset[str]):
    """Workers fill these slots in turn. A DataLoader would fault in new shared memory for each
    batch, and a container may have too little of it."""

    def __init__(self, images: LazyImages, chunks: Sequence[np.ndarray], slot_count: int) -> None:
        self.images, self.chunks = images, chunks
        shape = (slot_count, max(map(len, chunks)), *images.image_shape)
        memory = mmap.mmap(-1, math.prod(shape) * images.dtype.itemsize)
        self.slots = np.frombuffer(memory, images.dtype).reshape(shape)

    def __len__(self) -> int:
        return len(self.chunks)

    def __getitem__(self, chunk_index: int) -> str:
        """Fill a slot. Return an error's message, which a DataLoader would wrap in a traceback."""
        try:
            self.get_slot(chunk_index)[:] = self.images[self.chunks[chunk_index]]
        except UserError as error:
            return str(error)
        return ""

    def get_slot(self, chunk_index: int) -> np.ndarray:
        return self.slots[chunk_index % len(self.slots), : len(self.chunks[chunk_index])]
