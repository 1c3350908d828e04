"""Finding and deleting the results that a config does not use."""

import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from weatherproof.pipeline.job import get_output_path, is_finished
from weatherproof.pipeline.stages import STAGES
from weatherproof.pipeline.store import reports
from weatherproof.runtime.files import read_json
from weatherproof.runtime.locks import hold_lock
from weatherproof.runtime.progress import format_duration
from weatherproof.runtime.syntax import hash_value


def find_superseded(study: Path, used_addresses: Collection[str]) -> list[Path]:
    """List the result directories of `study` that are not in `used_addresses`.

    Reports are excluded: one may be the only remaining copy of a config and its best model.
    """
    directories = {path.parent for stage in STAGES for path in study.glob(f"{stage}/*/job.json")}
    directories -= set(reports.list_reports(study))
    return sorted(
        directory
        for directory in directories
        if f"{directory.parent.name}/{directory.name}" not in used_addresses
    )


def select_expensive(directories: list[Path]) -> list[Path]:
    """Select the directories that hold training or a long evaluation, finished or not."""
    slow_stages = ("evaluations", "searches", "features")
    candidates = (
        path for path in directories if _is_model(path) or path.parent.name in slow_stages
    )
    return [
        path
        for path in candidates
        if any(path.glob("*.safetensors")) or get_output_path(path).exists()
    ]


def get_confirmation_token(directories: list[Path]) -> str:
    """Return a token derived from the expensive results, so that it confirms only this list."""
    paths = list(map(str, select_expensive(directories)))
    return f"{len(paths)}-results-{hash_value(paths)[:4]}"


def describe_results(directories: list[Path]) -> Iterator[str]:
    """Yield a line for each directory, then the total compute time of the expensive ones."""
    durations = {directory: _read_seconds(directory) for directory in select_expensive(directories)}
    yield from (str(directory) for directory in directories if directory not in durations)
    for directory, seconds in durations.items():
        yield f"{directory}  ({'unfinished' if seconds is None else format_duration(seconds)})"
    for label, subject, is_model in [
        ("Trained models", "Their training", True),
        ("Evaluations", "They", False),
    ]:
        if selected := [
            seconds or 0
            for directory, seconds in durations.items()
            if _is_model(directory) == is_model
        ]:
            duration = format_duration(sum(selected))
            yield f"{label} among these: {len(selected)}. {subject} took {duration}."


def remove_result(directory: Path) -> bool:
    """Delete a result unless a process holds its lock. Return whether it was deleted."""
    try:
        with hold_lock(directory / ".lock", wait=False):
            # Delete job.json last, so that a partially deleted directory is found next time.
            for path in set(directory.glob("*")) - {
                directory / "job.json",
                *directory.glob(".lock*"),
            }:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
    except TimeoutError:
        return False
    shutil.rmtree(directory)
    return True


def _is_model(directory: Path) -> bool:
    return STAGES[directory.parent.name].role == "model"


def _read_seconds(directory: Path) -> float | None:
    if not is_finished(directory):
        return None
    record = read_json(directory / "record.json")
    return sum(part.get("seconds", 0) for part in record.get("history", [record]))
