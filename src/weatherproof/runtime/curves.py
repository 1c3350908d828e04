"""Training curves as TensorBoard events, recorded without synchronising a GPU."""

import math
import time
from collections.abc import Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor

EVENT_DIRECTORY = "tensorboard"
MAX_POINT_COUNT = 1000  # TensorBoard displays no more for each tag
FLUSH_INTERVAL_SECONDS = 2
LOSS, LEARNING_RATE = "train/loss", "train/learning_rate"
EPOCH_LOSS, VALIDATION_ACCURACY = "train/epoch_loss", "validation/accuracy"
METHOD_PREFIX = "method/"


class CurveWriter:
    """Buffers scalars on their device, and writes them to `directory`/tensorboard, if it is set.

    torch's SummaryWriter would synchronise for each scalar, start a thread, and import TensorFlow
    where that is installed.
    """

    def __init__(self, directory: Path | None, completed_steps: int, step_count: int) -> None:
        self.step_interval = math.ceil(step_count / MAX_POINT_COUNT)
        self.latest_values: dict[str, float] = {}
        self.pending: list[tuple[float, int, dict[str, Tensor | float]]] = []
        self.last_flush_time = time.monotonic()
        file_name = f"events.out.tfevents.{time.time_ns()}"
        self.path = directory and directory / EVENT_DIRECTORY / file_name
        # START makes TensorBoard discard what a killed job wrote after its last checkpoint.
        start = SessionLog(status=SessionLog.START)
        self.events = [
            Event(wall_time=time.time(), file_version="brain.Event:2"),
            Event(wall_time=time.time(), step=completed_steps + 1, session_log=start),
        ]

    @property
    def is_flush_due(self) -> bool:
        return time.monotonic() - self.last_flush_time > FLUSH_INTERVAL_SECONDS

    def add_scalars(self, step: int, scalars: Mapping[str, Tensor | float]) -> None:
        """Buffer `scalars` by tag. Tensors are cloned, since a CUDA graph reuses its outputs."""
        copies = {
            tag: value.detach().clone() if isinstance(value, Tensor) else value
            for tag, value in scalars.items()
        }
        self.pending.append((time.time(), step, copies))

    def flush(self) -> list[tuple[str, float]]:
        """Write and return the buffered (tag, value) pairs. Call it while the device is idle."""
        written = []
        for wall_time, step, scalars in self.pending:
            self.events.append(event := Event(wall_time=wall_time, step=step))
            for tag, value in scalars.items():
                written.append((tag, float(value)))
                event.summary.value.add(tag=tag, simple_value=written[-1][1])
        if self.path and self.pending:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab") as file:
                for event in self.events:
                    RecordWriter(file).write(event.SerializeToString())
        if self.pending:
            self.pending, self.events = [], []
        self.latest_values |= written
        self.last_flush_time = time.monotonic()
        return written

    def format_latest(self) -> str:
        """Describe the last loss and validation accuracy that were flushed, for a log line."""
        templates = {LOSS: ", loss {:.3g}", VALIDATION_ACCURACY: ", validation accuracy {:.1f}%"}
        return "".join(
            template.format(self.latest_values[tag])
            for tag, template in templates.items()
            if tag in self.latest_values
        )
