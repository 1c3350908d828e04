"""Resumable scoring of image sets, which stores only per-image results."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from weatherproof.adaptation.base import Adapter
from weatherproof.data.image_set import ImageSet, concatenate_sets
from weatherproof.evaluation.inference import iterate_logits, schedule_adapter_steps
from weatherproof.runtime.checkpoint import Checkpoint
from weatherproof.runtime.engine import Engine
from weatherproof.schema.jobs import Stream


def summarise_logits(logits: Tensor, labels: Tensor) -> Tensor:
    """Return (batch, 4): the predicted class, its confidence, the NLL and the Brier score."""
    log_probabilities = logits.double().log_softmax(1)
    top = log_probabilities.max(1)
    errors = log_probabilities.exp() - F.one_hot(labels, logits.shape[1])
    nll = F.nll_loss(log_probabilities, labels, reduction="none")
    return torch.stack([top.indices, top.values.exp(), nll, errors.square().sum(1)], 1).float()


class ScoreAccumulator(nn.Module):
    """The checkpointed state: the adapter, and each image's result (`found`) and seconds."""

    found: Tensor
    seconds: Tensor

    def __init__(self, adapter: Adapter, image_count: int, column_count: int) -> None:
        super().__init__()
        self.adapter = None if adapter.stateless else adapter
        self.register_buffer("found", torch.zeros(image_count, column_count))
        self.register_buffer("seconds", torch.zeros(image_count))


def score_sets(
    adapter: Adapter,
    sets: Mapping[str, ImageSet],
    stream: Stream | None,
    seed: int,
    engine: Engine,
    keeps_logits: bool,
    job_directory: Path,
    checkpoint_minutes: float,
) -> dict[str, Any]:
    """Return, under each key, `labels_`, `seconds_`, and `logits_` or their summary, `scores_`."""
    combined = concatenate_sets(list(sets.values()))
    labels = [image_set.labels for image_set in sets.values()]
    steps = schedule_adapter_steps(adapter, combined.images, labels, stream, seed, engine)
    accumulator = ScoreAccumulator(
        adapter, len(combined), len(combined.classes) if keeps_logits else 4
    )
    adapter.reset()
    checkpoint = Checkpoint(job_directory, accumulator, adapter.optimisers, checkpoint_minutes)
    while not (
        adapter.resumable
        or (checkpoint.completed_steps < len(steps) and steps[checkpoint.completed_steps].resets)
    ):
        checkpoint.completed_steps -= 1
    first_step = checkpoint.completed_steps
    results = iterate_logits(adapter, combined.images, steps[first_step:], engine, seed)
    for step_index in checkpoint.iterate_steps(len(steps), saves_last=False):
        rows, start_time = steps[step_index].rows, time.perf_counter()
        logits = next(results)
        batch_labels = torch.from_numpy(combined.labels[rows]).to(engine.device)
        accumulator.found[rows] = (
            logits if keeps_logits else summarise_logits(logits, batch_labels)
        ).cpu()
        accumulator.seconds[rows] = seconds_per_image = (time.perf_counter() - start_time) / len(
            rows
        )
        if (
            step_index == first_step + 1 and steps[first_step].preview is None
        ):  # exclude the warm-up
            accumulator.seconds[steps[first_step].rows] = seconds_per_image
    arrays, start = dict[str, Any](), 0
    for key, images in sets.items():
        set_slice = slice(start, start := start + len(images))
        prefix = "logits" if keeps_logits else "scores"
        arrays[f"{prefix}_{key}"] = accumulator.found[set_slice].numpy()
        arrays |= {
            f"labels_{key}": images.labels,
            f"seconds_{key}": accumulator.seconds[set_slice].sum().item(),
        }
    return arrays
