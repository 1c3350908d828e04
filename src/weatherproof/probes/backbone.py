"""A frozen backbone, and its features for a set of images."""

import time
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from weatherproof.data.pixels import Pixels
from weatherproof.data.tensors import hash_images
from weatherproof.evaluation.reading import prefetch_batches
from weatherproof.models.pretrained import Timm
from weatherproof.models.weights import TrainedClassifier
from weatherproof.probes.cache import FeatureCache
from weatherproof.runtime.checkpoint import Checkpoint
from weatherproof.runtime.winograd.inference import accelerate_inference
from weatherproof.schema.spec import Spec
from weatherproof.training.fine_tuning import load_backbone

# Of the class token and of the mean patch token, which haze and low resolution disturb less.
POOLING_WEIGHTS = (1, 2)
BATCH_SIZE = 64
CPU_BATCH_SIZE = 8  # whose activations stay in the processor's cache


def build_backbone(pretrained: TrainedClassifier, class_count: int) -> tuple[Timm, Spec]:
    """Return a pretrained timm network with a new head, in eval mode, and how to build it again."""
    stored = pretrained.network
    assert isinstance(stored, Timm)
    torch.manual_seed(0)  # a head's hidden layers are new if the checkpoint has no head
    network = Timm(stored.name, class_count, stored.size, stored.input_size)
    load_backbone(network, stored.state_dict())
    network.add_patch_pooling()
    options = {"input_size": network.input_size, "pools_patches": network.pools_patches}
    spec = Spec(name=network.name, options={key: x for key, x in options.items() if x})
    return network.eval().requires_grad_(False), spec


@torch.no_grad()
def extract_features(
    network: Timm,
    images: Pixels,
    corrupt: nn.Module,
    cache: FeatureCache,
    device: str,
    checkpoint_directory: Path,
    checkpoint_minutes: float,
) -> tuple[Tensor, Tensor, float]:
    """Compute the float32 features of `corrupt(images)`, resuming from `checkpoint_directory`.

    Returns:
        The (count, width) features and the (count,) digests of the corrupted images, on the CPU,
        and the seconds that they took, in this call or when `cache` was filled.
    """
    network.to(device).to(memory_format=torch.channels_last)
    accelerate_inference(network)
    corrupt.to(device)
    width = network.extract_features(torch.zeros(1, 3, *images.shape[1:3], device=device)).shape[1]
    state = nn.Module()
    state.register_buffer("features", features := torch.zeros(len(images), width))
    state.register_buffer("digests", digests := torch.full([len(images)], -1))
    # A checkpoint of release 0.3 has none.
    state.register_load_state_dict_pre_hook(lambda _, x, *__: x.setdefault("digests", digests))
    checkpoint = Checkpoint(checkpoint_directory, state, [], checkpoint_minutes)
    chunks = np.split(np.arange(len(images)), range(BATCH_SIZE, len(images), BATCH_SIZE))
    batches = prefetch_batches(images, chunks[checkpoint.completed_steps :], device)
    for step in checkpoint.iterate_steps(len(chunks), saves_last=False):
        start_time, saved_seconds = time.perf_counter(), cache.saved_seconds
        part_size = CPU_BATCH_SIZE if device == "cpu" else BATCH_SIZE
        batch = torch.cat([corrupt(part) for part in next(batches).split(part_size)]).float()
        rows = slice(step * BATCH_SIZE, (step + 1) * BATCH_SIZE)
        digests[rows] = hash_images(batch).cpu()
        if missing := cache.fill(features[rows], digests[rows]):
            results = [network.extract_features(part) for part in batch[missing].split(part_size)]
            features[rows][missing] = torch.cat(results).cpu()
        elapsed = time.perf_counter() - start_time + cache.saved_seconds - saved_seconds
        checkpoint.metadata["seconds"] = checkpoint.metadata.get("seconds", 0) + elapsed
    return features, digests, checkpoint.metadata["seconds"]
