"""The median step duration, which excludes warm-up, compilation and interruptions."""

import statistics
import time

import torch


class Stopwatch:
    """Appends seconds per step to `step_durations`. It synchronises a GPU every 16 steps."""

    def __init__(self, device: str, step_durations: list[float]) -> None:
        self.on_gpu = device != "cpu"
        self.step_durations = step_durations
        self.step_count = 0
        self.start_time = time.perf_counter()

    def record_step(self) -> None:
        self.step_count += 1
        if not self.on_gpu or self.step_count == 16:
            self._record_duration()

    def pop_median(self) -> float:
        """Return the median step duration in seconds, and clear the recorded durations."""
        if self.step_count:
            self._record_duration()
        median = statistics.median(self.step_durations)
        self.step_durations.clear()
        return median

    def _record_duration(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()
        now = time.perf_counter()
        self.step_durations.append((now - self.start_time) / self.step_count)
        self.step_count, self.start_time = 0, now
