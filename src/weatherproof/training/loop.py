"""The epoch loop, with checkpoints."""

import logging
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from weatherproof.data.image_set import ImageSet
from weatherproof.runtime.checkpoint import Checkpoint
from weatherproof.runtime.stopwatch import Stopwatch
from weatherproof.schema.jobs import RunSettings
from weatherproof.training.monitoring import Monitor
from weatherproof.training.optimisers import compute_lr_factor
from weatherproof.training.prefetching import prefetch_images, seed_host_generators
from weatherproof.training.step import Trainer

log = logging.getLogger(__name__)


def make_epoch_batches(
    image_count: int, batch_size: int, seed: int, epoch: int, device: str
) -> list[Tensor]:
    """Return shuffled index batches. A final batch of 1, invalid for batch norm, is merged."""
    order = torch.from_numpy(np.random.default_rng([seed, epoch]).permutation(image_count)).to(
        device
    )
    return list(order.tensor_split(list(range(batch_size, image_count - 1, batch_size))))


def train_classifier(
    trainer: Trainer,
    settings: RunSettings,
    job_directory: Path | None,
    checkpoint_minutes: float,
    validation: ImageSet | None = None,
    worker_count: int | None = None,
) -> dict[str, Any]:
    """Train, resuming from `job_directory`. Return the history and the passes per batch.

    `validation` is scored after each epoch. `worker_count` processes read a torch dataset.
    """
    training, device = settings.training, trainer.engine.device
    shuffle_arguments = (len(trainer.data), training.batch_size, settings.seed)
    steps_per_epoch = len(make_epoch_batches(*shuffle_arguments, 0, "cpu"))
    step_count = steps_per_epoch * training.epochs

    trainer.register_buffer("loss_sum", torch.zeros((), device=device))
    loss_sum = trainer.get_buffer("loss_sum")
    checkpoint = Checkpoint(job_directory, trainer, trainer.optimisers, checkpoint_minutes)
    metadata = checkpoint.metadata
    monitor = Monitor(trainer, validation, job_directory, checkpoint, step_count)
    prefetched = None
    if trainer.data.needs_decoding:
        rows = (
            batch.numpy()
            for epoch in range(training.epochs)
            for batch in make_epoch_batches(*shuffle_arguments, epoch, "cpu")
        )
        remaining: Iterator[Any] = islice(enumerate(rows), checkpoint.completed_steps, None)
        prefetched = prefetch_images(
            trainer.data.stored, remaining, settings.seed, device, worker_count
        )
    stopwatch = Stopwatch(device, metadata.setdefault("laps", []))
    batches: list[Tensor] = []
    for step in checkpoint.iterate_steps(
        step_count, before_save=monitor.flush, format_status=monitor.writer.format_latest
    ):
        epoch, batch_index = divmod(step, steps_per_epoch)
        if trainer.has_random_transforms:  # for the images that the method reads itself
            seed_host_generators(settings.seed, step)
        if batch_index == 0 or not batches:
            batches = make_epoch_batches(*shuffle_arguments, epoch, device)
        if batch_index == 0:
            start_time = time.perf_counter()
            with trainer.engine.autocast():
                trainer.method.before_epoch(epoch, training.epochs)
            metadata["before_epoch"] = time.perf_counter() - start_time
            trainer.passes.images.clear()
        rate_factor = compute_lr_factor(training.schedule, step, step_count)
        images = None if prefetched is None else next(prefetched)
        loss = trainer.step(batches[batch_index], rate_factor, images)
        loss_sum += loss
        monitor.record_step(batch_index, loss, trainer.rate * rate_factor)
        stopwatch.record_step()
        if stopwatch.step_count == 0 and monitor.writer.is_flush_due:  # it has just synchronised
            monitor.flush()
        if batch_index == 0 and trainer.passes.images:  # a replayed CUDA graph counts none
            metadata["passes"] = {
                name: pass_count / len(batches[0])
                for name, pass_count in trainer.passes.images.items()
            }
        if batch_index == steps_per_epoch - 1:
            seconds = stopwatch.pop_median() * steps_per_epoch + metadata.get("before_epoch", 0)
            mean_loss = loss_sum.item() / steps_per_epoch
            row = {"epoch": epoch + 1, "steps": steps_per_epoch, "seconds": seconds}
            row |= {"loss": mean_loss, "learning_rate": trainer.rate * rate_factor}
            row |= monitor.finish_epoch(mean_loss)
            checkpoint.require_finite(loss_sum)  # after the curves, which show the divergence
            metadata.setdefault("history", []).append(row)
            loss_sum.zero_()
            stopwatch.start_time = time.perf_counter()  # validation is not training time
    log.info("trained for %d steps%s", step_count, monitor.writer.format_latest())
    return {"history": metadata["history"], "passes": metadata.get("passes", {})}
