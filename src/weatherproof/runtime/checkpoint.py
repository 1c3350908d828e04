"""Checkpoints from which training resumes exactly, after any step."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from weatherproof.errors import UserError
from weatherproof.runtime.files import rename_to_backup
from weatherproof.runtime.progress import ProgressReporter
from weatherproof.runtime.tensors import CorruptFileError, read_tensors, write_tensors

CHECKPOINT_FILE = "checkpoint.safetensors"

log = logging.getLogger(__name__)


class Checkpoint:
    """Saves a module, its optimisers, the RNG states and JSON metadata. Restores them if saved.

    Without a `job_directory` it only reports progress.
    """

    def __init__(
        self,
        job_directory: Path | None,
        module: nn.Module,
        optimisers: Sequence[torch.optim.Optimizer],
        interval_minutes: float,
    ) -> None:
        self.path = job_directory and job_directory / CHECKPOINT_FILE
        self.module = module
        self.optimisers = optimisers
        self.interval_minutes = interval_minutes
        self.completed_steps = 0
        self.metadata: dict[str, Any] = {}
        if contents := self.path and read_checkpoint(self.path):
            self._restore(*contents)

    def iterate_steps(
        self,
        step_count: int,
        saves_last: bool = True,
        before_save: Callable[[], object] = lambda: None,
        format_status: Callable[[], str] = str,
    ) -> Iterator[int]:
        """Yield the steps that remain; save periodically, on a signal and after the last.

        `format_status` returns the end of each progress message.
        """
        directory = self.path and self.path.parent
        progress = ProgressReporter(directory, self.completed_steps, step_count, format_status)
        last_save_time = time.monotonic()
        can_defer = self.path and threading.current_thread() is threading.main_thread()
        signal_context: Any = _defer_signals() if can_defer else nullcontext([])
        with signal_context as received_signals:
            while self.completed_steps < step_count:
                yield self.completed_steps
                self.completed_steps += 1
                should_stop = bool(received_signals)
                is_due = time.monotonic() - last_save_time > 60 * self.interval_minutes
                if should_stop or (saves_last if self.completed_steps == step_count else is_due):
                    before_save()
                    self._save()
                    last_save_time = time.monotonic()
                if should_stop:
                    raise UserError(
                        f"Stopped after step {self.completed_steps}. The same command resumes."
                    )
                progress.update(self.completed_steps)

    def require_finite(self, values: Tensor) -> None:
        if not values.isfinite().all():
            raise UserError(
                f"Training diverged: the loss or the weights were NaN or infinite by step "
                f"{self.completed_steps + 1}. Lower the learning rate, or set "
                "compute.precision to float32."
            )

    def _save(self) -> None:
        for weights in self.module.parameters():
            self.require_finite(weights)
        if self.path is None:
            return
        tensors = {f"module/{name}": tensor for name, tensor in self.module.state_dict().items()}
        for optimiser_index, optimiser in enumerate(self.optimisers):
            for index, state in optimiser.state_dict()["state"].items():
                tensors |= {
                    f"optimiser{optimiser_index}/{index}/{key}": tensor
                    for key, tensor in state.items()
                }
        tensors["random/cpu"] = torch.get_rng_state()
        if torch.cuda.is_initialized():
            tensors["random/cuda"] = torch.cuda.get_rng_state()
        write_tensors(self.path, tensors, {"done": self.completed_steps, "notes": self.metadata})

    def _restore(self, tensors: dict[str, Tensor], description: dict[str, Any]) -> None:
        def select_tensors(prefix: str) -> dict[str, Tensor]:
            return {
                key.removeprefix(prefix): tensor
                for key, tensor in tensors.items()
                if key.startswith(prefix)
            }

        self.completed_steps, self.metadata = description["done"], description["notes"]
        self.module.load_state_dict(select_tensors("module/"))
        for optimiser_index, optimiser in enumerate(self.optimisers):
            optimiser_state = optimiser.state_dict()
            for name, tensor in select_tensors(f"optimiser{optimiser_index}/").items():
                index, key = name.split("/")
                optimiser_state["state"].setdefault(int(index), {})[key] = tensor.clone()
            optimiser.load_state_dict(optimiser_state)
        torch.set_rng_state(tensors["random/cpu"])
        if torch.cuda.is_initialized() and "random/cuda" in tensors:
            torch.cuda.set_rng_state(tensors["random/cuda"])


def read_checkpoint(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
    """Return (tensors, header), or None if the file is missing or corrupt (it is then renamed)."""
    if not path.exists():
        return None
    try:
        tensors, description = read_tensors(path)
    except CorruptFileError:
        backup_name = rename_to_backup(path, "damaged").name
        log.warning(
            "the checkpoint is damaged, so the job restarts. It was renamed to %s", backup_name
        )
        return None
    log.info("resuming after step %d", description["done"])
    return tensors, description


@contextmanager
def _defer_signals() -> Iterator[list[int]]:
    """Record SIGINT and SIGTERM in the yielded list, so that the current step can finish."""
    received_signals: list[int] = []
    previous_handlers = {
        signum: signal.signal(
            signum, lambda signal_number, _: received_signals.append(signal_number)
        )
        for signum in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield received_signals
    finally:
        for signum, handler in previous_handlers.items():
            signal.signal(signum, handler)
