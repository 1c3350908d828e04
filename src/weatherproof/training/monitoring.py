"""What the training loop reports: curves, and the accuracy on validation images."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from weatherproof.data.image_set import ImageSet
from weatherproof.data.tensors import DeviceImages
from weatherproof.models.modes import freeze_temporarily
from weatherproof.models.outputs import get_logits
from weatherproof.runtime import curves
from weatherproof.runtime.checkpoint import Checkpoint
from weatherproof.training.prefetching import fork_host_generators
from weatherproof.training.step import Trainer


class Monitor:
    """Observes a `Trainer` without changing its state or any RNG's."""

    def __init__(
        self,
        trainer: Trainer,
        validation: ImageSet | None,
        directory: Path | None,
        checkpoint: Checkpoint,
        step_count: int,
    ) -> None:
        self.trainer, self.checkpoint = trainer, checkpoint
        self.validation = DeviceImages(validation, trainer.engine.device) if validation else None
        self.writer = curves.CurveWriter(directory, checkpoint.completed_steps, step_count)
        # This epoch's samples of the method's scalars, by tag.
        self.samples: dict[str, list[float]] = checkpoint.metadata.setdefault("scalars", {})

    def record_step(self, batch_index: int, loss: Tensor, learning_rate: float) -> None:
        if batch_index % self.writer.step_interval == 0:
            scalars: dict[str, Tensor | float] = {curves.LOSS: loss}
            scalars[curves.LEARNING_RATE] = learning_rate
            for name, value in self.trainer.method.logged_scalars.items():
                scalars[curves.METHOD_PREFIX + name] = value
            self.writer.add_scalars(self.checkpoint.completed_steps + 1, scalars)

    def flush(self) -> None:
        for tag, value in self.writer.flush():
            if tag.startswith(curves.METHOD_PREFIX):
                self.samples.setdefault(tag, []).append(value)

    def finish_epoch(self, mean_loss: float) -> dict[str, Any]:
        """Write the epoch's scalars, and return its further columns of the history."""
        scalars, columns = {curves.EPOCH_LOSS: mean_loss}, {}
        if self.validation is not None:
            accuracy = measure_accuracy(self.trainer, self.validation)
            scalars[curves.VALIDATION_ACCURACY] = columns["validation_accuracy"] = accuracy
        self.writer.add_scalars(self.checkpoint.completed_steps + 1, scalars)
        self.flush()
        columns |= {tag: sum(values) / len(values) for tag, values in self.samples.items()}
        self.samples.clear()
        return columns


@torch.no_grad()
def measure_accuracy(trainer: Trainer, images: DeviceImages) -> float:
    """Return the network's accuracy on `images` in eval mode, in percent."""
    network, device = trainer.network, trainer.engine.device
    # Some layers, such as quantisation observers, update their buffers in eval mode too.
    buffers = {buffer: buffer.clone() for buffer in network.buffers()}
    with (
        fork_host_generators(0),
        torch.random.fork_rng([] if device == "cpu" else [device]),
        trainer.use_plain_layers(),
        freeze_temporarily(network),
        trainer.engine.autocast(),
    ):
        predictions = [
            get_logits(network(images[start : start + trainer.batch_size])).argmax(1)
            for start in range(0, len(images), trainer.batch_size)
        ]
    for buffer, value in buffers.items():
        if buffer.shape == value.shape:
            buffer.copy_(value)
    return 100 * int((torch.cat(predictions) == images.labels).sum()) / len(images)
