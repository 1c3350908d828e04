"""Training a variation model on unpaired, unlabelled images, with checkpoints."""

from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from weatherproof.data.tensors import DeviceImages
from weatherproof.runtime.checkpoint import Checkpoint
from weatherproof.runtime.cuda_graph import GraphedStep, are_capturable
from weatherproof.runtime.curves import LEARNING_RATE, LOSS, CurveWriter
from weatherproof.runtime.engine import Engine
from weatherproof.runtime.stopwatch import Stopwatch
from weatherproof.variation.base import Learner

CHECK_INTERVAL = 100


def build_training_step(
    learner: Learner, engine: Engine, *domains: DeviceImages
) -> Callable[[], Tensor]:
    """Return a function that trains once on (clean, corrupted) `domains` and returns the loss."""

    def run_step() -> Tensor:
        with engine.autocast():
            return learner.step(*(images.sample(learner.batch_size) for images in domains))

    learner.to(engine.device)
    if not (engine.cuda_graphs and are_capturable(learner)):
        return run_step
    for optimiser in learner.optimisers:
        for group in optimiser.param_groups:
            group["capturable"] = True
    return GraphedStep(run_step)


def train_learner(
    learner: Learner,
    engine: Engine,
    domains: tuple[DeviceImages, DeviceImages],
    iteration_count: int,
    job_directory: Path,
    checkpoint_minutes: float,
) -> float:
    """Train on (clean, corrupted) `domains`, resuming from a checkpoint in `job_directory`.

    Return the training time in seconds, from median step durations.
    """
    run_step = build_training_step(learner, engine, *domains)
    checkpoint = Checkpoint(job_directory, learner, learner.optimisers, checkpoint_minutes)
    metadata = checkpoint.metadata
    stopwatch = Stopwatch(engine.device, metadata.setdefault("laps", []))
    curves = CurveWriter(job_directory, checkpoint.completed_steps, iteration_count)
    for step in checkpoint.iterate_steps(
        iteration_count, before_save=curves.flush, format_status=curves.format_latest
    ):
        loss = run_step()
        if step % curves.step_interval == 0:
            rate = learner.optimisers[0].param_groups[0]["lr"] if learner.optimisers else 0
            curves.add_scalars(step + 1, {LOSS: loss.mean(), LEARNING_RATE: rate})
        stopwatch.record_step()
        if stopwatch.step_count == 0 and curves.is_flush_due:  # it has just synchronised
            curves.flush()
        if (step + 1) % CHECK_INTERVAL == 0 or step + 1 == iteration_count:
            checkpoint.require_finite(loss)
            interval_seconds = stopwatch.pop_median() * (step % CHECK_INTERVAL + 1)
            metadata["seconds"] = metadata.get("seconds", 0.0) + interval_seconds
    return metadata["seconds"]
