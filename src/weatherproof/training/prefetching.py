"""Reading the training batches of a torch dataset, reproducibly and in worker processes."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from weatherproof.data.pixels import Pixels
from weatherproof.data.tensors import convert_to_unit_range
from weatherproof.runtime.workers import choose_worker_count, make_loader


def seed_host_generators(*entropy: int) -> None:
    """Seed the global RNGs of Python and NumPy, which some transforms use instead of torch's."""
    python_seed, numpy_seed = np.random.SeedSequence(entropy).generate_state(2).tolist()
    random.seed(python_seed)
    np.random.seed(numpy_seed)


@contextmanager
def fork_host_generators(*entropy: int) -> Iterator[None]:
    """Seed the CPU RNGs of Python, NumPy and torch, and restore their states on exit."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([]):
            seed_host_generators(*entropy)
            torch.default_generator.manual_seed(random.getrandbits(63))
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def prefetch_images(
    images: Pixels,
    batches: Iterable[tuple[int, np.ndarray]],
    seed: int,
    device: str,
    worker_count: int | None,
) -> Iterator[Tensor]:
    """Yield the float images of each (step, indices) in `batches`, on `device`.

    A random transform is seeded by (`seed`, step), so neither `worker_count` nor resuming changes
    its result. By default only a GPU has workers, since a CPU's cores are busy with the network.
    """
    if worker_count is None:
        worker_count = 0 if device == "cpu" else choose_worker_count()
    dataset = _SeededBatches(images, seed)
    loader = make_loader(dataset, worker_count, sampler=batches, pin_memory=device != "cpu")
    return (convert_to_unit_range(pixels.to(device, non_blocking=True)) for pixels in loader)


class _SeededBatches(Dataset[np.ndarray]):
    def __init__(self, images: Pixels, seed: int) -> None:
        self.images, self.seed = images, seed

    def __getitem__(self, batch: tuple[int, np.ndarray]) -> np.ndarray:
        step, indices = batch
        with fork_host_generators(self.seed, step, 1):
            return self.images[indices]
