"""Fitting with progress reports, and a checkpoint after each candidate."""

import time
from pathlib import Path

from weatherproof.runtime.checkpoint import read_checkpoint
from weatherproof.runtime.progress import ProgressReporter
from weatherproof.runtime.tensors import write_tensors
from weatherproof.variation.fitted.base import Fitted
from weatherproof.variation.fitted.context import FitContext


def fit_resumably(model: Fitted, context: FitContext, job_directory: Path) -> float:
    """Fit `model`, resuming from `job_directory`. Return the seconds of all attempts."""
    path, done, seconds = job_directory / "checkpoint.safetensors", 0, 0.0
    if checkpoint := read_checkpoint(path):
        state, metadata = checkpoint
        model.load_state_dict(state)
        done, seconds = metadata["done"], metadata["seconds"]
    total = max(1, context.scale_step_count(model.expected_batch_count))
    start_time = time.perf_counter() - seconds
    progress = ProgressReporter(job_directory, done, total)

    def count_batch() -> None:
        nonlocal done
        done = min(done + 1, total - 1)
        progress.update(done)

    def save_checkpoint() -> None:
        metadata = {"done": done, "seconds": time.perf_counter() - start_time}
        write_tensors(path, model.state_dict(), metadata)

    context.on_batch, context.on_candidate_scored = count_batch, save_checkpoint
    model.to(context.engine.device).fit(context)
    return time.perf_counter() - start_time
