"""Reporting a job's progress to its log, and to a file that the study's ETA is computed from."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from weatherproof.runtime.files import read_optional_json, write_json

PROGRESS_FILE = "progress.json"
MIN_INTERVAL_SECONDS, MAX_INTERVAL_SECONDS = 5, 30


def format_duration(seconds: float, decimals: int = 1) -> str:
    for unit, unit_seconds in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.{decimals}f} {unit}"
    return f"{seconds:.0f} s"


class JobTiming(NamedTuple):
    seconds: float  # for the whole job
    left: float = 0  # seconds remaining
    line: str = ""  # the last progress message

    @classmethod
    def read(cls, directory: Path) -> "JobTiming | None":
        return cls(**fields) if (fields := read_optional_json(directory / PROGRESS_FILE)) else None

    def write(self, directory: Path) -> None:
        write_json(directory / PROGRESS_FILE, self._asdict())


class ProgressReporter:
    """Logs the remaining time, and writes PROGRESS_FILE in `directory`, at growing intervals."""

    def __init__(
        self,
        directory: Path | None,
        completed_steps: int,
        total_steps: int,
        format_status: Callable[[], str] = str,
    ) -> None:
        self.directory, self.format_status = directory, format_status
        self.total_steps = total_steps
        self.interval = MIN_INTERVAL_SECONDS
        self.last_report = (completed_steps, time.monotonic())

    def update(self, completed_steps: int) -> None:
        previous_steps, previous_time = self.last_report
        now = time.monotonic()
        if now - previous_time < self.interval or completed_steps == previous_steps:
            return
        self.last_report = (completed_steps, now)
        self.interval = min(2 * self.interval, MAX_INTERVAL_SECONDS)
        step_seconds = (now - previous_time) / (completed_steps - previous_steps)
        remaining_seconds = (self.total_steps - completed_steps) * step_seconds
        line = (
            f"step {completed_steps:,} of {self.total_steps:,} "
            f"({completed_steps / self.total_steps:.0%}), {format_duration(remaining_seconds)} left"
        )
        logging.getLogger(__name__).info("%s%s", line, self.format_status())
        if self.directory:
            JobTiming(self.total_steps * step_seconds, remaining_seconds, line).write(
                self.directory
            )
